"""The base class of all backends."""

from __future__ import annotations

import importlib.util
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator
from typing_extensions import Self

from unilog.backends.settings import Every, Globs, Span
from unilog.loggables import KINDS, Record, Value
from unilog.util.masking import is_secret, mask_text
from unilog.util.text import suggest

CADENCES = frozenset({"every", "span", "media_every", "include", "exclude"})


@dataclass
class RunInfo:
    """The run that a backend is opened for."""

    id: str
    name: str
    project: str
    dir: Path
    tags: dict[str, str] = field(default_factory=dict)
    start_time: float = 0.0
    timeout: float = 30.0
    state: dict[str, Any] = field(default_factory=dict)
    """The backend's own JSON data. It is saved with the cursor, and comes back on resume and sync."""
    link: str | None = None
    """Set by the backend: where a person can see the run."""
    total_steps: int | None = None
    """The step at which training will end, once that is known."""


class CredentialsError(Exception):
    """The tracker refused the credentials, so waiting will not help."""


class StartOver(Exception):
    """The tracker no longer has what it was sent, and needs the whole run again."""


class Backend(BaseModel):
    """Settings, and three methods. They are called off the training thread, and again if they raise.

    A `ValueError` or `TypeError` from `write` says that the tracker refuses some value, which is then singled out
    and set aside. Any other error is an outage.
    """

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, defer_build=True, hide_input_in_errors=True)

    kinds: ClassVar[tuple[type[Value], ...]] = tuple(KINDS.values())
    """The kinds that `write` takes. The user is told of any other that is logged."""

    every: Every = 1
    span: Span = "window"
    media_every: Every = 1
    include: Globs = None
    exclude: Globs = None

    def open(self, run_info: RunInfo) -> None:
        """Create the run in the tracker, or continue it."""

    @abstractmethod
    def write(self, records: Sequence[Record]) -> None:
        """Store the records. Return only once they are safe."""

    def close(self, status: str) -> None:
        """End the run as ``finished``, ``failed`` or ``killed``."""

    @model_validator(mode="before")
    @classmethod
    def _known_options(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config.get("extra") == "forbid":
            check_options(cls.__name__, given, [field.alias or name for name, field in cls.model_fields.items()])
        return given

    # What follows is between the core and the built-in backends.

    _sdk: ClassVar[str | None] = None
    """The module that it needs, which is also the name of the extra that installs it."""
    _remote: ClassVar[bool] = False
    """Opening leaves a run outside our folder."""
    _confirms_at_close: ClassVar[bool] = False
    """`write` only queues, so the cursor may move only once `close` has succeeded."""
    _live_only: ClassVar[bool] = False
    """It shows the present: no cursor, no catching up."""
    _windows_only: ClassVar[bool] = False

    def _resolve(self, project: str | None, name: str | None) -> Self:
        """The backend to use for one run, with what the caller's thread and environment say filled in.

        `project` and `name` are None unless the user gave them.
        """
        if self._sdk and importlib.util.find_spec(self._sdk) is None:
            package = {"rerun": "rerun-sdk"}.get(self._sdk, self._sdk)
            raise ImportError(f"The {type(self).__name__} backend needs its SDK. Run: pip install {package}")
        return self

    def _enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        """Do what must happen on the opener's thread, before our exit hook is registered."""

    def _destination(self) -> str | None:
        """Where it sends. Each destination has its own cursor."""
        return None

    def _settings(self) -> dict[str, Any]:
        """What the journal keeps, so that `unilog sync` can build this backend again."""
        stored = self.model_dump(mode="json", exclude_defaults=True, fallback=lambda value: None, warnings=False)
        return {
            key: value
            for key, value in stored.items()
            if value is not None and not _holds_secret(key, getattr(self, key, None), value)
        }

    @classmethod
    def _restore(cls, settings: Mapping[str, Any], named: bool) -> Self:
        """The backend for `unilog sync`. With `named`, the user asked for it, and the environment may redirect it."""
        return cls(**settings)

    def _still_has(self, run_info: RunInfo) -> bool:
        """Whether all that it was sent is still there, as far as can be seen without asking a tracker."""
        return True

    def _advice(self) -> str:
        """What `unilog sync` adds when it has nothing to send."""
        return ""

    def _replace(self, batches: Iterable[Sequence[Record]]) -> None:
        """After a rewind, replace all that was written by `batches`, if the tracker allows that."""

    def _probe(self) -> None:
        """Raise unless the tracker would take a valid write now."""
        self.write([])

    def _poll(self) -> None:
        """Called between writes. Raises for an outage that `write` would not notice."""

    def _discard(self) -> None:
        """Close a run that turned out not to be needed, and remove it if the tracker allows that."""
        self.close("finished")


class BuiltIn(Backend):
    """Each run works on a copy, so one instance can serve many runs."""

    def _resolve(self, project: str | None, name: str | None) -> Self:
        return super()._resolve(project, name).model_copy()

    def _destination(self) -> str | None:
        return ""


def _holds_secret(key: str, original: Any, stored: Any) -> bool:
    if isinstance(stored, dict):
        return any(_holds_secret(inner, None, value) for inner, value in stored.items()) or is_secret(key, stored)
    return hasattr(original, "get_secret_value") or is_secret(key, stored) or mask_text(str(stored)) != str(stored)


def check_options(owner: str, given: Iterable[str], known: Sequence[str]) -> None:
    for option in given:
        if option not in known:
            hint = suggest(str(option), known) or f" It takes: {', '.join(known)}."
            raise ValueError(f"{owner} has no option {option!r}.{hint}")
