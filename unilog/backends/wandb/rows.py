"""Translates records into rows for W&B: plain data, which can be handed to another process."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from unilog.backends.fallbacks import as_text
from unilog.backends.replacing import counts_batches, is_system
from unilog.backends.wandb.media import fits_chart
from unilog.loggables import (
    Artifact,
    Audio,
    Counted,
    Dataset,
    File,
    Histogram,
    HParams,
    Html,
    Image,
    Record,
    Table,
    Video,
)
from unilog.loggables.record import split
from unilog.util.text import rename

AXIS = "step"
POSITION = "_unilog"
"""In every row, so that W&B's last row tells how much it has."""
LATEST = "_unilog_time"
"""The latest time of any row so far. Only in a row whose own time is earlier."""
REACH = "_unilog_step"
"""The furthest step of the training in any row so far. Only in a row whose own step is another."""
START = "_unilog_start"
"""In the summary: the start time of the run that writes there."""


@dataclass(frozen=True)
class Media:
    """A picture, sound, video or page that W&B shows in a chart as it lies in the run's folder."""

    kind: str
    path: Path
    sample_rate: int | None = None


@dataclass(frozen=True)
class Attachment:
    """A file that becomes an artifact."""

    series: str
    path: Path
    name: str


@dataclass(frozen=True)
class Parcel:
    """An artifact of ours, which becomes one of W&B's."""

    series: str
    step: int
    artifact: Artifact


@dataclass(frozen=True)
class Copied:
    """A value of another W&B run as the service gave it, with the `files` under `base` that it names."""

    value: object
    base: Path
    files: tuple[str, ...]


Cell = Copied | str | Histogram | Table | Image | Counted | Media | Attachment | Parcel


@dataclass(frozen=True)
class Row:
    """One record, under the keys that W&B gets."""

    step: int
    time: float
    position: int
    numbers: dict[str, float]
    cells: dict[str, Cell] = field(default_factory=dict)
    config: dict[str, object] = field(default_factory=dict)
    x: dict[str, float] = field(default_factory=dict)
    """The key and value of the axis, where that is not the step."""
    environments: tuple[Path, ...] = ()
    """The attempts' files, for the run's Files tab."""

    @property
    def reach(self) -> int:
        """Its step, if it shows that the training has got there."""
        return self.step if any(not is_system(key) and not counts_batches(key) for key in self.numbers) else -1


@dataclass(frozen=True)
class LastRow:
    """The position and time of a W&B run's last row, which tell how far it has got."""

    position: int = -1
    time: float = 0.0
    reach: int = field(default=-1, compare=False)

    @classmethod
    def of(cls, row: Mapping[str, object]) -> LastRow:
        """From a row or summary as W&B returns it."""
        position = row.get(POSITION)
        times = [time for time in (row.get(LATEST), row.get("_timestamp")) if isinstance(time, int | float)]
        reach = next((step for step in (row.get(REACH), row.get(AXIS)) if isinstance(step, int)), -1)
        return cls(position, max(times), reach) if isinstance(position, int) and times else cls()

    def after(self, row: Row) -> LastRow:
        return LastRow(max(self.position, row.position), max(self.time, row.time), max(self.reach, row.reach))

    def covers(self, row: Row | LastRow) -> bool:
        """Whether W&B has `row`. The time counts too: a journal that lost its tail gives its positions out again."""
        return row.position <= self.position and row.time <= self.time + 1e-4


def to_row(record: Record, folder: Path) -> Row:
    """The row of a record whose media lie in `folder`."""
    numbers, objects = split(record)
    step = record.step if record.x is None else record.x.step
    x = {} if record.x is None else {_key(record.x.name): record.x.value}
    row = Row(step, record.time, record.position, {_key(name): number for name, number in numbers.items()}, x=x)
    for name, value in objects.items():
        match value:
            case HParams():
                row.config.update(value.values)
            case Histogram():
                row.cells[_key(name)] = value
            case Dataset():
                row.config.update({f"{name}.{field}": one for field, one in value if field != "kind" and one})
            case Counted() if not fits_chart(value):
                row.cells.update({_file_key(name): value.drawn(), _file_key(f"{name}/table"): value.table()})
            case Table() | Counted():
                row.cells[_file_key(name)] = value
            case Image() if value.masks or value.boxes or value.caption:
                row.cells[_file_key(name)] = value
            case File():
                row.cells[_key(name)] = Attachment(name, folder / str(value.path), value.name)
            case Artifact():
                row.cells[_key(name)] = Parcel(name, step, value)
            case Audio():
                row.cells[_file_key(name)] = Media(value.kind, folder / str(value.path), value.sample_rate)
            case Image() | Video() | Html():
                row.cells[_file_key(name)] = Media(value.kind, folder / str(value.path))
            case _:
                row.cells[_key(name)] = as_text(value)
    return row


@functools.lru_cache(maxsize=2**16)
def _key(name: str) -> str:
    return rename(name, rf"^{AXIS}$|^_(?=(step|runtime|timestamp|wandb|unilog(_time|_step|_start)?)$)|\*", 500, "-")


def _file_key(name: str) -> str:
    return rename(name, r"[^\w /.-]|^[/._]|/$|(?<=/)[/.]|^step$", 120 if name.isascii() else 50, "-")
