"""What the page's scripts are given. Numbers and pictures lie in `Pools`, and are named here by offsets."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["curve", "histogram", "picture", "result", "table", "text"]
Cell = bool | int | float | str | None


@dataclass(frozen=True)
class Points:
    """`count` positions and values, from these offsets in the pools."""

    x: int
    y: int
    count: int
    steps: int | None = None
    """Where the positions are no steps: the offset of those."""


@dataclass(frozen=True)
class NotFinite:
    what: Literal["NaN", "+∞", "-∞"]
    count: int
    first: float


@dataclass(frozen=True)
class Line:
    """One run's curve. If `points` are fewer than were `logged`, `means` cover all that were."""

    run: int
    phase: str
    logged: int
    points: Points
    means: Points | None = None
    not_finite: tuple[NotFinite, ...] = ()

    @property
    def count(self) -> int:
        return self.points.count


@dataclass(frozen=True)
class Histograms:
    """One run's histograms of a series. Their positions begin at `x`, and their steps come after those.

    From `counts` on, each has its number of values that are not finite, of edges and of bins, then the bins' counts.
    Their edges begin at `y`. Of even bins, only the outer two are given.
    """

    run: int
    logged: int
    count: int
    x: int
    y: int
    counts: int


@dataclass(frozen=True)
class Picture:
    """A PNG, or a WebP if it is `reduced`."""

    step: int
    offset: int
    size: int
    reduced: bool = False
    caption: str = ""


@dataclass(frozen=True)
class Passage:
    step: int
    text: str
    is_cut: bool = False


@dataclass(frozen=True)
class Sheet:
    """The first rows of a table that has `logged` of them."""

    step: int
    columns: list[str]
    rows: list[list[Cell | Picture]]
    logged: int


@dataclass(frozen=True)
class Frames:
    """One run's pictures, tables or texts of a series."""

    run: int
    logged: int
    frames: list[Picture] | list[Passage] | list[Sheet]

    @property
    def count(self) -> int:
        return len(self.frames)


@dataclass
class Panel:
    """A metric in all its phases, or a series of media. `absent` are the runs of which some of it found no room."""

    kind: Kind
    title: str
    items: list[Line | Histograms | Frames] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    x: str | None = None
    """The name of its own axis, if ``axes=`` has given it one."""


@dataclass
class Section:
    title: str
    folded: bool
    panels: list[Panel]


@dataclass(frozen=True)
class Reading:
    """For each run, a value of a series and the step on which it first had that."""

    cells: list[Cell]
    steps: list[int | None]


@dataclass(frozen=True)
class Column:
    """A value for each run. Numbers that JavaScript cannot hold are texts."""

    group: Literal["run", "hparam", "metric"]
    name: str
    cells: list[Cell]
    readings: dict[Literal["last", "highest", "lowest"], Reading] = field(default_factory=dict)
    best: Literal["min", "max"] | None = None


@dataclass(frozen=True)
class Happening:
    """A part of a run's story. `x` is where its step lies on the report's axis."""

    kind: Literal["fork", "resume", "rewind", "incident"]
    step: int
    text: str
    x: float = 0


@dataclass(frozen=True)
class RunRow:
    label: str
    id: str
    status: str
    started: float
    seconds: float
    story: list[Happening]
    parent: int | None = None
    """The number of the run that it was forked from."""


@dataclass
class Report:
    title: str
    written: float
    x: str
    runs: list[RunRow]
    columns: list[Column]
    shared: dict[str, str]
    """The hyperparameters on which all runs agree."""
    sections: list[Section]
    notes: list[str]
    """What is not in the file."""
    axis_remark: str = ""
    """What to know of the axis `x`."""
