"""The trainer's helper processes. Importing an SDK takes seconds, so its runs share one, and the next run finds it.

Runs are served side by side only if they have the same destination and surroundings: what hangs for one would hang
for the other too. An idle helper takes on the surroundings of its next run. One that had a job go wrong is not kept.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress

from unilog.backends import Backend
from unilog.delivery.destinations import Destination
from unilog.delivery.helper.messages import Begin, News, Stop, Surroundings
from unilog.util.child import Child, Spares
from unilog.util.notices import tell
from unilog.util.secret_names import may_be_secret

# Variables that an interpreter or SDK may read only once, as it may any secret.
_READ_ONCE = re.compile(
    r"HOME$|LD_|PYTHON(?!HASHSEED)|AWS_|AZURE_|GOOGLE_|DATABRICKS_|MLFLOW_(?!RUN_ID|EXPERIMENT_|TRACKING_URI)"
)
# Variables that frameworks set between runs, and that mean nothing to a tracker.
_FOR_TRAINING = ("PL_", "PYTHONHASHSEED", "CUDA_", "TORCH", "KMP_")


class Helper(Child):
    """One process of `unilog.delivery.helper.process`, for one class of backend."""

    def __init__(self, backend: Backend, surroundings: Surroundings) -> None:
        is_built_in = type(backend).__module__.startswith("unilog.")  # a subclass may use more of the SDK
        super().__init__(
            "unilog.delivery.helper.process", backend.traits.sdk or "", surroundings.environment, surroundings.path,
            backend.traits.spared if is_built_in else (),
        )  # fmt: skip
        self._kind = type(backend)
        self._surroundings = surroundings
        self._key = ""  # of the destination that it serves
        self._jobs: dict[int, Callable[[News], None]] = {}
        self._retired = False
        self._is_being_read = False

    def fit(self, destination: Destination, surroundings: Surroundings) -> int:
        """0 if it cannot take such a job; more if it knows the destination already."""
        if not self.is_alive or self._retired or self._kind is not type(destination.backend):
            return 0
        if _read_once(surroundings) != _read_once(self._surroundings):
            return 0
        if self._key != destination.key:
            return 0 if self._jobs else 1
        return 0 if self._jobs and not _are_alike(surroundings, self._surroundings) else 2

    def admit(self, request: Begin, key: str, listener: Callable[[News], None]) -> None:
        self._key = key
        self._surroundings = request.surroundings
        self._jobs[request.job] = listener
        self.send(request)

    def attend(self, job: int) -> None:
        """Pass on the news of all its jobs, in turn with their threads, until `job` has left or the process ends."""
        with _changed:
            _changed.wait_for(lambda: not self._is_being_read or job not in self._jobs)
            if job not in self._jobs:
                return
            self._is_being_read = True
        try:
            while job in self._jobs:
                self._pass_on(self.receive())
        except EOFError:
            self.release(job, went_well=False)
        finally:
            with _changed:
                self._is_being_read = False
                _changed.notify_all()

    def _pass_on(self, news: News) -> None:
        if news.job is not None and (listener := self._jobs.get(news.job)):
            listener(news)
        elif news.level is not None and news.text is not None:
            tell(news.level, news.text)

    def release(self, job: int, went_well: bool) -> None:
        """Hear no more of `job`. Unless it `went_well`, the process ends as soon as no other run needs it."""
        with _changed:
            if self._jobs.pop(job, None) is None:
                return
            self._retired |= not went_well
            if is_idle := not self._jobs:
                _busy.discard(self)
            _changed.notify_all()
        if is_idle and self._retired:
            self.end()
        elif is_idle:
            _spares.keep(self)
        elif not went_well:
            self.send(Stop(job))


_busy: set[Helper] = set()
_spares: Spares[Helper] = Spares(most=2)
_changed = threading.Condition()  # over the busy helpers and their jobs. Reentrant: a signal handler may close a run
end_idle = _spares.end


def begin(request: Begin, destination: Destination, listener: Callable[[News], None]) -> Helper:
    """Give the job to the helper that fits it best, or else to a new one."""

    def fit(helper: Helper) -> int:
        return helper.fit(destination, request.surroundings)

    with _changed:
        helper = next(filter(fit, _busy), None) or _spares.take(fit)
        helper = helper or Helper(destination.backend, request.surroundings)
        _busy.add(helper)
        helper.admit(request, destination.key, listener)
    return helper


def warm_up(destination: Destination) -> None:
    """Have a helper import the SDK, for a run that will open later."""
    surroundings = Surroundings.of(destination.backend)

    def fit(helper: Helper) -> int:
        return helper.fit(destination, surroundings)

    with _changed, suppress(OSError):  # it is tried again, and reported, when the run opens
        if not any(map(fit, _busy)) and _spares.best(fit) is None:
            _spares.keep(Helper(destination.backend, surroundings))


def _read_once(surroundings: Surroundings) -> dict[str, str]:
    variables = surroundings.environment.items()
    return {name: value for name, value in variables if _READ_ONCE.match(name) or may_be_secret(name)}


def _are_alike(one: Surroundings, other: Surroundings) -> bool:
    differing = one.environment.items() ^ other.environment.items()
    same_place = one.folder == other.folder and one.path == other.path
    return same_place and all(name.startswith(_FOR_TRAINING) for name, _ in differing)


def _after_fork() -> None:
    global _changed
    _changed = threading.Condition()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
