"""The lines of the journal, and their schema."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter
from pydantic_core import from_json, to_json
from typing_extensions import NotRequired, TypedDict

from unilog.journal.incidents import Incident
from unilog.loggables.hparams import Leaf

FORMAT = 2

Reducer = Literal["mean", "sum", "min", "max", "last"]
Reduction = Literal["mean", "sum", "min", "max", "last", "total"]
"""What a user can ask for. A ``total`` is stored as a ``sum``, and added up by whoever reads."""
Mode = Literal["min", "max"]
Status = Literal["finished", "failed", "killed"]
Role = Literal["train", "step", "point"]
"""``train`` series are throttled and get epoch means, ``step`` series are throttled only, ``point`` series neither."""
Repeats = Literal["kept", "replaced"]
"""What becomes of a value when its series, whose steps are taken as given, gets another on the same step."""


class Line(TypedDict):
    step: int
    epoch: int
    time: float


class StoredBackend(TypedDict):
    """A backend that the run was started with."""

    key: str
    type: str
    settings: dict[str, Any]


class Start(Line):
    """Begins an attempt. `tags` are the run's; `origin` joins them once the attempt has trained a step."""

    t: Literal["start"]
    format: int
    id: str
    project: str
    name: str
    tags: dict[str, str]
    host: str
    backends: list[StoredBackend]
    origin: NotRequired[dict[str, str]]
    adopted: NotRequired[bool]  # the run goes on from a checkpoint whose folder is gone
    imported: NotRequired[str]  # the tracker or format that this attempt was imported from


class Series(TypedDict):
    """Comes before a series' first value. `key` is the user's own spelling."""

    t: Literal["series"]
    name: str
    key: str
    role: Role
    reduce: Reducer
    epoch_name: NotRequired[str]
    repeats: NotRequired[Repeats]  # its steps are as given: only windows merge its values, and it has its own
    reducers: NotRequired[list[Reduction]]  # where `reduce` does not say all; each further one has a series of its own
    best_of: NotRequired[str]  # it has no values in the journal: it is the `reduce` so far of this other series
    joined: NotRequired[bool]  # a guest has made it, so `key` is the guest's spelling


def reductions_of(series: Series) -> list[Reduction]:
    """The first is the series' own."""
    return series.get("reducers") or [series["reduce"]]


def is_total(series: Series) -> bool:
    return reductions_of(series)[0] == "total"


class ValueLine(Line):
    at: NotRequired[int]  # for a line off the axis: the step of the run that it depends on
    evaluation: NotRequired[int]  # the number of its pass; values of different passes do not merge
    writer: NotRequired[str]  # who added it: a guest, or "" for the run's own evaluation of a named step
    offset: NotRequired[int]  # how much of that writer's file has been copied with this line
    shared: NotRequired[bool]  # a sharer's: it merges with the other sharers' values on its step


class Scalars(ValueLine):
    t: Literal["scalars"]
    values: dict[str, float]
    weight: NotRequired[float]
    done: NotRequired[bool]  # what `writer` has added so far is complete
    steps: NotRequired[list[int]]  # with `done`: only these steps are


class NamesLine(TypedDict):
    """Lists the series of the packed lines that give its offset."""

    t: Literal["names"]
    names: tuple[str, ...]


class Packed(ValueLine):
    """How a line of scalars is stored if it has more than a few. Readers see it only as `Scalars`."""

    t: Literal["packed"]
    names: int
    f4: NotRequired[bytes]  # the numbers that float32 holds exactly
    f8: NotRequired[bytes]  # the others
    wide: NotRequired[bytes]  # where there are both: a bit for each name, which is set if its number is in `f8`
    weight: NotRequired[float]


class Media(ValueLine):
    t: Literal["media"]
    name: str
    value: dict[str, object]
    artifact: NotRequired[dict[str, object]]  # the true value; `value` is a text, for readers that lack this kind
    late: NotRequired[bool]  # its encoding took so long that its step is complete already
    grew: NotRequired[bool]  # of a matrix or a curve: it takes the place of its pass's last, to which it adds batches


class HParamsLine(Line):
    t: Literal["hparams"]
    values: dict[str, Leaf]
    auto: NotRequired[bool]
    tags: NotRequired[dict[str, str]]  # added or changed; the line then has no values
    backends: NotRequired[list[StoredBackend]]  # added since the attempt began; the line then has no values
    writer: NotRequired[str]  # these two as on a line of values
    offset: NotRequired[int]


class EpochLine(Line):
    t: Literal["epoch"]
    skips: NotRequired[list[str]]  # the series for which a later rewind has taken this end back


class SeekLine(Line):
    """Moves the run to a step and epoch."""

    t: Literal["seek"]
    parent: NotRequired[tuple[str, int]]
    again: NotRequired[dict[str, int]]  # series that are logged again, each taken back from its step on
    before: NotRequired[int]  # spares the lines from this offset on


class FlushLine(Line):
    t: Literal["flush", "end"]
    status: NotRequired[Status]
    tags: NotRequired[dict[str, str]]
    quiet: NotRequired[bool]  # nobody asked: nothing has come since `step` for a while
    after_gap: NotRequired[bool]  # in a fork: its parent was started or set back here


class RewindLine(Line):
    """Takes back what was logged after `step`, and the series `names` at `step` itself."""

    t: Literal["rewind"]
    names: NotRequired[list[str]]
    before: NotRequired[int]  # spares the lines from this offset on


class Carried(TypedDict):
    """What a checkpoint holds of the curves before it."""

    series: list[Series]  # those with totals or best values, and those of the best values
    totals: dict[str, float]
    extremes: dict[str, tuple[float, float]]  # the lowest and highest value of each series that has a best one


class CarriedLine(Line):
    """The run goes on from a checkpoint whose earlier lines the journal lacks."""

    t: Literal["carried"]
    totals: dict[str, float]
    extremes: dict[str, tuple[float, float]]


class AxesLine(Line):
    """Gives the series that each name or glob means an x axis of their own: a series, ``time`` or ``step``."""

    t: Literal["axes"]
    axes: dict[str, str]


class IncidentLine(Line):
    t: Literal["incident"]
    incident: Incident


class Count(Line):
    """``plan`` gives the step at which training will end; ``lost``, how many values could not be written."""

    t: Literal["plan", "lost"]
    count: int


_Course = Start | EpochLine | SeekLine | FlushLine | RewindLine | CarriedLine | Count
Entry = Series | Scalars | Media | HParamsLine | AxesLine | IncidentLine | _Course
Stored = Entry | Packed | NamesLine


class FormatError(ValueError):
    """The journal was written by a newer release."""


@functools.cache
def _adapter() -> TypeAdapter[Stored]:
    return TypeAdapter(Annotated[Stored, Field(discriminator="t")], config=ConfigDict(val_json_bytes="base64"))


def encode(entry: object) -> bytes:
    return to_json(entry, inf_nan_mode="strings", bytes_mode="base64") + b"\n"


def decode(line: bytes) -> Stored:
    """Raises ValueError for a damaged line, and FormatError for one of a newer format."""
    try:
        entry: Stored = _adapter().validator.validate_json(line)
    except ValueError:
        _check_format(from_json(line))
        raise
    if entry["t"] == "start":
        _check_format(entry)
    return entry


def _check_format(entry: object) -> None:
    version = entry.get("format") if isinstance(entry, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise FormatError(
            f"This run has journal format {version}, which is newer than this unilog reads (up to {FORMAT}). "
            "Upgrade the unilog-ml package."
        )
