"""The lines of the journal, and their schema."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter
from pydantic_core import from_json, to_json
from typing_extensions import NotRequired, TypedDict

from unilog.loggables.hparams import Leaf

FORMAT = 1

Reducer = Literal["mean", "sum", "min", "max", "last"]
Status = Literal["finished", "failed", "killed"]
Role = Literal["train", "step", "point"]
"""``train`` series are throttled and get epoch means, ``step`` series are throttled only, ``point`` series neither."""


class Line(TypedDict):
    step: int
    epoch: int
    time: float


class Target(TypedDict):
    """A backend that the run was started with."""

    key: str
    type: str
    settings: dict[str, Any]


class Start(Line):
    """Begins each process's part of the run."""

    t: Literal["start"]
    format: int
    id: str
    project: str
    name: str
    tags: dict[str, str]
    host: str
    backends: list[Target]


class Series(TypedDict):
    """Comes before a series' first value. `key` is the user's own spelling."""

    t: Literal["series"]
    name: str
    key: str
    role: Role
    reduce: Reducer
    epoch_name: NotRequired[str]


class Scalars(Line):
    t: Literal["scalars"]
    values: dict[str, float]
    weight: NotRequired[float]
    at: NotRequired[int]  # the run's step, where `step` counts something else


class Media(Line):
    t: Literal["media"]
    name: str
    value: dict[str, Any]
    at: NotRequired[int]


class HParamsLine(Line):
    t: Literal["hparams"]
    values: dict[str, Leaf]
    auto: NotRequired[bool]


class Mark(Line):
    """``epoch`` ends an epoch. ``seek`` moves the run to a step and epoch, and takes nothing back."""

    t: Literal["epoch", "seek"]


class Flush(Line):
    t: Literal["flush", "end"]
    status: NotRequired[Status]


class RewindLine(Line):
    """Takes back what was logged after `step`, and the series `names` at `step` itself."""

    t: Literal["rewind"]
    names: NotRequired[list[str]]
    before: NotRequired[int]  # spares the lines from this offset on


class Count(Line):
    """``plan`` gives the step at which training will end; ``lost``, how many values could not be written."""

    t: Literal["plan", "lost"]
    count: int


Entry = Start | Series | Scalars | Media | HParamsLine | Mark | Flush | RewindLine | Count


class FormatError(ValueError):
    """The journal was written by a newer release."""


@functools.cache
def _adapter() -> TypeAdapter[Entry]:
    return TypeAdapter(Annotated[Entry, Field(discriminator="t")])


def encode(entry: object) -> bytes:
    return to_json(entry, inf_nan_mode="strings") + b"\n"


def decode(line: bytes) -> Entry:
    """Raises ValueError for a damaged line, and FormatError for one of a newer format."""
    try:
        entry = _adapter().validator.validate_json(line)
    except ValueError:
        _check_format(from_json(line))
        raise
    if entry["t"] == "start":
        _check_format(entry)
    return entry  # type: ignore[no-any-return]


def _check_format(entry: object) -> None:
    version = entry.get("format") if isinstance(entry, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise FormatError(
            f"This run has journal format {version}, which is newer than this unilog reads (up to {FORMAT}). "
            "Upgrade the unilog-ml package."
        )
