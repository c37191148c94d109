"""The calls with which a tracker's run is replaced, for trackers that cannot take points back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, cast

from pydantic import BeforeValidator

from unilog.backends.base import Backend
from unilog.backends.errors import NotReplaceable
from unilog.loggables import Record
from unilog.util.text import lowered

REPLACES = "replaces"
REPLACED_BY = "replaced_by"
SUPERSEDED = "superseded"
"""The tag of a replaced run that stays."""


class Point(NamedTuple):
    """Where a value lies. `step` is the training step, also on another axis."""

    name: str
    step: int
    time: float


@dataclass(frozen=True)
class TakenBack:
    """What a replaced run holds, and its successor is meant to lack."""

    after: int | None = None
    """All beyond this step."""
    series: dict[str, int] = field(default_factory=dict)
    """These series, each from its step on."""

    def takes(self, name: str, step: int) -> bool:
        """Whether the value of the series `name` on `step` is among it."""
        return (self.after is not None and step > self.after) or step >= self.series.get(name, step + 1)

    def __or__(self, other: TakenBack) -> TakenBack:
        after = min((step for step in (self.after, other.after) if step is not None), default=None)
        earlier = {name: min(step, self.series.get(name, step)) for name, step in other.series.items()}
        return TakenBack(after, self.series | earlier)


class Replaceable(ABC):
    """Shows one clean curve after a rewind, by going on in a new run. Runs are named by ``run_info.tracker_id``.

    unilog calls `start_successor`, writes all that stands, calls `hand_over`, uploads the files, and calls `retire`.
    After an error or a kill, any of them can be called again.
    """

    on_rewind: Annotated[Literal["replace", "overlap"], BeforeValidator(lowered)] = "replace"
    """With ``"overlap"`` the tracker's run stays, and keeps the points that were taken back."""

    @abstractmethod
    def start_successor(self) -> None:
        """Go on in a new, empty run that is labelled like the open one. Set ``tracker_id``, ``link`` and ``state``.

        Raise `NotReplaceable` to keep the open run.
        """

    @abstractmethod
    def hand_over(self, old: str, taken: TakenBack, names: Sequence[str] | None) -> None:
        """The open run has been written all curves. Mark the run `old` as replaced by it, so that `open` follows.

        `names` are the series that unilog has logged, or None if the journal lacks a part of the run.
        """

    def retire(self) -> Iterable[object]:
        """The open run has its files too. Clear up after its predecessors, and yield whenever that gets on."""
        return ()

    def last_points(self) -> Iterable[Point]:
        """The furthest points of the run that was just opened. Another machine may have sent them."""
        return ()

    def read(self, run: str) -> Iterable[Record]:
        """All points of a run, in any order. It is called only if the journal lacks some of them."""
        raise NotReplaceable("its beginning is only there, and cannot be read back")

    def write_back(self, records: Sequence[Record]) -> None:
        """Store in the open run what `read` gave."""
        cast(Backend, self).write(records)


def superseded_name(name: str) -> str:
    ending = f" ({SUPERSEDED})"
    return name.removesuffix(ending) + ending


def is_system(name: str) -> bool:
    """Whether a series describes the machine. No rewind takes those back."""
    return name.startswith("system/")


def counts_batches(name: str) -> bool:
    """Whether a series' steps count validation batches, and so say nothing of where the run stands."""
    return name.startswith("val_batch/")
