"""The base class of all backends."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints, model_validator

from unilog.loggables import (
    KINDS,
    Audio,
    File,
    Histogram,
    HParams,
    Image,
    MediaCell,
    Overlay,
    Record,
    Scalar,
    Table,
    Text,
    Value,
    Video,
)
from unilog.util.cadences import Cadences, cadence
from unilog.util.text import lowered, suggest

CADENCES = frozenset({"every", "span", "media_every", "include", "exclude", "x"})
PLAIN_KINDS: tuple[type[Value], ...] = (Scalar, Text, Histogram, Image, HParams, Audio, Video, Table, File)
"""The default `kinds` of a backend."""
ALL_KINDS: tuple[type[Value], ...] = (*KINDS.values(), Overlay, MediaCell)
"""The `kinds` of a backend that takes every value as it is."""

Every = Annotated[int | str, BeforeValidator(cadence)]
Span = Annotated[Literal["window", "epoch"], BeforeValidator(lowered)]
Globs = Annotated[tuple[str, ...] | None, BeforeValidator(lambda globs: (globs,) if isinstance(globs, str) else globs)]
AxisName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None


@dataclass
class RunInfo:
    """What `Backend.open` is told of the run. The backend can set `link`, and keep its own data in `state`."""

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
    tracker_id: str | None = None
    """Set by the backend: the tracker's own id for the run."""
    total_steps: int | None = None
    """The step at which training will end, once that is known."""
    status: str = "running"
    """Or ``finished``, ``failed`` or ``killed``. An ended run keeps its status while it is only being evaluated."""
    end_time: float = 0.0
    """When the run ended, once `status` is not ``running``."""
    adopted: bool = False
    """It goes on from a checkpoint whose folder is gone: continue the tracker's latest run of this `id`.

    Otherwise a tracker's run is this one only if `id` and `start_time` both agree.
    """
    output: bool = False
    """The run captures what the script prints. Without this, none of that may reach a tracker."""
    is_trial: bool = False
    """It is one of the runs that a search or a cross-validation makes of one `attach`."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Facts about a backend. Set them on its class: ``traits = Traits(sdk="mlflow", remote=True)``."""

    sdk: str | None = None
    """The module that it needs. Without it, `start` raises and says what to install."""
    package: str | None = None
    """What to install for `sdk`, if that has another name."""
    spared: tuple[str, ...] = ()
    """Heavy packages that `sdk` imports only if it finds them. A helper process hides them while it imports it."""
    remote: bool = False
    """Opening leaves a run outside the run's folder, so it waits a moment: a checkpoint may yet name another run."""
    never_hangs: bool = False
    """Its calls always return, so it can be served at exit, when Python starts no more threads."""
    confirms_at_close: bool = False
    """`write` only queues, so the cursor moves only once `close` has succeeded."""
    helper_process: bool = False
    """It runs in a helper process, which gets a pickled copy, unless it has a setting `process` that is False."""
    live_only: bool = False
    """It shows the present: no cursor, no catching up, no `unilog sync`."""
    windows_only: bool = False
    """It gets only the records on which a window of training steps ends."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The tracker's own environment variable for each setting that has one. It wins over a config file."""


class Backend(BaseModel):
    """The base class of all backends. To write one, subclass it, declare its settings as fields, and define `write`.

    `open`, `write` and `close` are called off the training thread, and again if they raise. A `ValueError` or
    `TypeError` from `write` says that the tracker refuses some value, which is then singled out and set aside. A
    `PermanentError` says that waiting will not help. Any other error is an outage.
    """

    model_config = ConfigDict(
        extra="forbid",
        arbitrary_types_allowed=True,
        hide_input_in_errors=True,
    )

    traits: ClassVar[Traits] = Traits()
    """Facts that tell unilog how to serve it."""
    kinds: ClassVar[tuple[type[Value], ...]] = PLAIN_KINDS
    """The kinds that `write` takes. Any other comes in a plainer form if it has one, and else the user is told."""

    every: Every = 1
    """How often it gets a point: a number of steps, a time such as ``"5s"``, ``"epoch"`` or ``"auto"``."""
    span: Span = "window"
    """What a point covers: the steps since the last one, or with ``"epoch"`` the epoch so far."""
    media_every: Every = 1
    """How often it gets histograms, pictures and other media. The latest in each window is sent."""
    include: Globs = None
    """Globs on the names of the series that it gets. By default it gets all."""
    exclude: Globs = None
    """Globs on the names of the series that it does not get."""
    x: AxisName = None
    """A series such as ``"tokens"``, or ``"time"``, whose value at each step takes the step's place."""

    def open(self, run_info: RunInfo) -> None:
        """Create the run that `run_info` describes on the tracker, or continue it."""

    @abstractmethod
    def write(self, records: Sequence[Record]) -> None:
        """Store the `records`, and return only once they are safe. After an error, one can come again."""

    def close(self, status: str) -> None:
        """End the run with its `status`: ``finished``, ``failed`` or ``killed``."""

    @model_validator(mode="before")
    @classmethod
    def _known_options(cls, given: object) -> object:
        if isinstance(given, dict) and cls.model_config.get("extra") == "forbid":
            check_options(cls.__name__, given, [field.alias or name for name, field in cls.model_fields.items()])
        return given


def check_options(owner: str, given: Iterable[str], known: Sequence[str]) -> None:
    for option in given:
        if option not in known:
            hint = suggest(str(option), known) or f" It takes: {', '.join(known)}."
            raise ValueError(f"{owner} has no option {option!r}.{hint}")


def cadences_of(backend: Backend) -> Cadences:
    return Cadences(**{name: getattr(backend, name) for name in CADENCES}, windows_only=backend.traits.windows_only)
