"""What a backend can do beyond `open`, `write` and `close`. A method counts only if its mixin is subclassed."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from typing_extensions import Self

from unilog.backends.base import Backend, RunInfo
from unilog.loggables import Record
from unilog.util.masking import is_secret, mask_text


class Addressed:
    """Each destination has its own cursor, so a run that is sent somewhere new arrives there whole."""

    def destination(self) -> str:
        """Where it sends, without credentials. Empty if there is only one place, such as the run's folder."""
        return ""


class PerRun:
    """Each run works on a copy, so one instance can serve many runs."""

    def for_run(self, project: str | None, name: str | None) -> Self:
        """The copy for one run, with what the caller's thread and environment say filled in.

        `project` and `name` are None unless the user gave them. Raise here for a mistake in the settings. It may be
        called just to check them, so leave nothing behind.
        """
        return copy.copy(self)

    def enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        """Do what must happen on the thread that opens the run, such as importing an SDK that has an exit hook."""


class Restorable:
    """Chooses how `unilog sync` builds this backend again."""

    def stored(self) -> dict[str, Any]:
        """The JSON data that the journal keeps. By default, the settings that were given and are no secrets."""
        return plain_settings(cast(Backend, self))

    @classmethod
    def restore(cls, settings: Mapping[str, Any], named: bool) -> Self:
        """The backend from `stored` data. With `named`, the user asked for it, and the environment may redirect it."""
        return cls(**settings)

    def do_without_credentials(self) -> bool:
        """Its server is one that only the run's folder names. Return True if it will send no credential there.

        Otherwise `unilog sync` refuses it, until the user names that server too.
        """
        return False

    def advice(self) -> str:
        """What `unilog sync` adds when it has nothing to send."""
        return ""


class Rewritable(ABC):
    """Can take back what it was sent, and so shows one clean curve after a rewind."""

    @abstractmethod
    def replace(self, batches: Iterable[Sequence[Record]]) -> None:
        """Replace all that was written by `batches`."""

    def still_has(self, run_info: RunInfo) -> bool:
        """Whether all that it was sent is still there, as far as can be seen without `open`."""
        return True


class Truncatable(Rewritable):
    """Can take back only its latest writes, so that a rewind of a long run need not write all of it again."""

    @abstractmethod
    def truncate(self, state: Mapping[str, Any]) -> None:
        """Take back all that was written since ``run_info.state`` was `state`, and bring that in line."""


class Monitored:
    """Has its own way to tell whether the tracker is working."""

    def probe(self) -> None:
        """Raise unless the tracker would take a valid write now. That tells a refused value from an outage."""
        cast(Backend, self).write([])

    def poll(self) -> None:
        """Called between writes. Raise for an outage that `write` would not notice."""


class Checkable(ABC):
    """Can tell `unilog check` whether a run would get through."""

    @abstractmethod
    def check(self, project: str) -> str | None:
        """Raise unless a run of `project` would, and leave nothing on the tracker. It may return a remark."""


class Discardable(ABC):
    """Can remove a run that turned out not to be needed. Any other backend closes it as ``finished``."""

    @abstractmethod
    def discard(self) -> None:
        """Remove the run from the tracker. Called in place of `close`."""


class Updatable(ABC):
    """Hears of changes to a run that is open."""

    @abstractmethod
    def update(self, run_info: RunInfo) -> None:
        """The run's `tags`, `status` or `adopted` have changed since `open`, or since the last call."""


class Supervised(ABC):
    """Has calls that can take long, such as a `close` that uploads. Both methods are called on other threads."""

    @abstractmethod
    def progress(self) -> int:
        """A count that rises while a call gets somewhere. `timeout` runs only while it stands still."""

    @abstractmethod
    def abandon(self) -> None:
        """Delivery has ended or was given up, perhaps in the middle of a call. End what still runs, and return soon."""


class Uploading(ABC):
    """Sends files apart from scalars, so that a slow or failing file store never holds back the curves."""

    @abstractmethod
    def upload(self, records: Sequence[Record]) -> None:
        """Store the files of values other than scalars: one value, or one step's histograms.

        `write` gets these values too, and leaves their files alone. This runs on a thread of its own, at the same
        time as `write`, and may go on after `close`.
        """


def plain_settings(backend: Backend) -> dict[str, Any]:
    """The settings that were given, as JSON data, without secrets."""
    stored = backend.model_dump(mode="json", exclude_defaults=True, fallback=lambda value: None, warnings=False)
    return {
        key: value
        for key, value in stored.items()
        if (value is not None or getattr(backend, key, None) is None)  # or else JSON has no form for it
        and not _holds_secret(key, getattr(backend, key, None), value)
    }


def _holds_secret(key: str, original: object, stored: object) -> bool:
    if isinstance(stored, dict):
        return any(_holds_secret(inner, None, value) for inner, value in stored.items()) or is_secret(key, stored)
    return hasattr(original, "get_secret_value") or is_secret(key, stored) or mask_text(str(stored)) != str(stored)
