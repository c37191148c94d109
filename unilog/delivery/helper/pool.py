"""The trainer's helper processes. Importing an SDK takes seconds, so its runs share one, and the next run finds it.

Runs are served side by side only if they have the same destination and surroundings: what hangs for one would hang
for the other too. An idle helper takes on the surroundings of its next run. One that had a job go wrong is not kept.
"""

from __future__ import annotations

import atexit
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from unilog.backends import Backend
from unilog.backends.base import traits_of
from unilog.delivery.destinations import Destination
from unilog.delivery.helper.messages import Begin, News, Request, Stop, Surroundings
from unilog.util.notices import tell
from unilog.util.secret_names import may_be_secret
from unilog.util.threads import no_fork

_LAUNCH = """import gc, json, sys
gc.disable()
sys.path[:] = json.loads(sys.stdin.buffer.readline())
from unilog.delivery.helper.process import main
main(int(sys.argv[1]), sys.argv[2])"""
_MOST_IDLE = 2
# Variables that an interpreter or SDK may read only once, as it may any secret.
_READ_ONCE = re.compile(
    r"HOME$|LD_|PYTHON(?!HASHSEED)|AWS_|AZURE_|GOOGLE_|DATABRICKS_|MLFLOW_(?!RUN_ID|EXPERIMENT_|TRACKING_URI)"
)
# Variables that frameworks set between runs, and that mean nothing to a tracker.
_FOR_TRAINING = ("PL_", "PYTHONHASHSEED", "CUDA_", "TORCH", "KMP_")


class Helper:
    """One process of `unilog.delivery.helper.process`, for one class of backend."""

    def __init__(self, backend: Backend, surroundings: Surroundings) -> None:
        self._kind = type(backend)
        self._surroundings = surroundings
        self._key = ""  # of the destination that it serves
        self._owner = os.getpid()
        self._jobs: dict[int, Callable[[News], None]] = {}
        self._retired = False
        self._is_being_read = False
        self._writing = threading.RLock()
        # Not multiprocessing: that would run a script without a main guard again, and daemonic workers may not use it.
        with no_fork():
            self._process = subprocess.Popen(
                [sys.executable, "-c", _LAUNCH, str(self._owner), traits_of(backend).sdk or ""],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0,
                env=surroundings.environment,
                start_new_session=True,  # Ctrl-C, and a signal to the trainer's group, must leave it to finish
            )  # fmt: skip
        assert self._process.stdout is not None
        self._lines = open(self._process.stdout.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._write(json.dumps(surroundings.path).encode() + b"\n")

    @property
    def is_ours(self) -> bool:
        """False in a fork of the trainer."""
        return self._owner == os.getpid()

    @property
    def is_idle(self) -> bool:
        return self.is_ours and not self._jobs

    def fit(self, destination: Destination, surroundings: Surroundings) -> int:
        """0 if it cannot take such a job; more if it knows the destination already."""
        if not self.is_ours or self._retired or self._kind is not type(destination.backend):
            return 0
        if self._process.poll() is not None or _read_once(surroundings) != _read_once(self._surroundings):
            return 0
        if self._key != destination.key:
            return 0 if self._jobs else 1
        return 0 if self._jobs and not _are_alike(surroundings, self._surroundings) else 2

    def admit(self, request: Begin, key: str, listener: Callable[[News], None]) -> None:
        self._key = key
        self._surroundings = request.surroundings
        self._jobs[request.job] = listener

    def send(self, request: Request) -> None:
        self._write(pickle.dumps(request))

    def _write(self, message: bytes) -> None:
        assert self._process.stdin is not None
        with self._writing, suppress(OSError, ValueError):  # it has died, and will be started again
            while message:
                message = message[self._process.stdin.write(message) :]

    def attend(self, job: int) -> int | None:
        """Pass on the news of all its jobs, in turn with their threads, until `job` has left or the process has ended.

        Returns its exit code, if it has.
        """
        with _changed:
            _changed.wait_for(lambda: not self._is_being_read or job not in self._jobs)
            if job not in self._jobs:
                return self._process.returncode
            self._is_being_read = True
        try:
            while job in self._jobs:
                if line := self._lines.readline():
                    with suppress(ValueError):  # torn by its death, or printed by a site hook
                        self._pass_on(News.model_validate_json(line))
                else:
                    self.end()
        finally:
            with _changed:
                self._is_being_read = False
                _changed.notify_all()
            self._close_if_ended()
        return self._process.returncode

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
            is_spent = self._retired and not self._jobs
            _changed.notify_all()
        if is_spent:
            self.end()
        elif not went_well:
            self.send(Stop(job))
        _end_surplus()

    def retire(self) -> None:
        self._retired = True

    def end(self) -> None:
        """With whatever an SDK has started there, such as a program that fetches a token."""
        self.retire()
        if self._process.returncode is None and hasattr(os, "killpg"):
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # it may be stuck on a disk
            self._process.wait(2)
        with _changed:
            self._jobs.clear()
            with suppress(ValueError):
                _helpers.remove(self)
            _changed.notify_all()
        self._close_if_ended()

    def _close_if_ended(self) -> None:
        with _changed:
            if self not in _helpers and not self._is_being_read:
                for pipe in filter(None, (self._lines, self._process.stdin, self._process.stdout)):
                    pipe.close()


_helpers: list[Helper] = []
_changed = threading.Condition()  # over the helpers and their jobs. Reentrant, since a signal handler may close a run


def begin(request: Begin, destination: Destination, listener: Callable[[News], None]) -> Helper:
    """Give the job to the helper that fits it best, or else to a new one."""
    with _changed:
        helper = _find(destination, request.surroundings)
        helper.admit(request, destination.key, listener)
    helper.send(request)
    return helper


def warm_up(destination: Destination) -> None:
    """Have a helper import the SDK, for a run that will open later."""
    with _changed, suppress(OSError):  # it is tried again, and reported, when the run opens
        _find(destination, Surroundings.here())
    _end_surplus()


def _find(destination: Destination, surroundings: Surroundings) -> Helper:
    fits = {helper: helper.fit(destination, surroundings) for helper in list(_helpers)}
    if any(fits.values()):
        helper = max(fits, key=fits.__getitem__)
        _helpers.remove(helper)
    else:
        helper = Helper(destination.backend, surroundings)
    _helpers.append(helper)  # the latest to be used comes last
    return helper


def end_idle(keep: int = 0) -> None:
    """End the helpers that no run is using, but for the `keep` that were used last."""
    with _changed:
        surplus = [helper for helper in reversed(_helpers) if helper.is_idle][keep:]
        for helper in surplus:
            helper.retire()
    for helper in surplus:
        helper.end()


def _end_surplus() -> None:
    end_idle(keep=_MOST_IDLE)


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


atexit.register(end_idle)  # before the hook that closes runs is registered, so that this comes after it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
