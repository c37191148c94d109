"""The plain parts of a run's summary: how far it has got, what it is called, and its hyperparameters."""

from __future__ import annotations

from dataclasses import dataclass, field

from unilog.journal.entries import HParamsLine, Start
from unilog.journal.identity import Parent
from unilog.journal.rewinds import EPOCH, Rewind
from unilog.loggables.hparams import Leaf


@dataclass
class Axis:
    step: int = 0
    """Where the latest attempt stands."""
    epoch: int = 0
    reach: int = 0
    """The furthest step with anything on it."""
    floor: int = 0
    """How far the series go that a rewind of others has left alone."""
    val_batches: int = 0
    total_steps: int | None = None
    epoch_ends: dict[int, int] = field(default_factory=dict)
    """The step on which each number of epochs was finished."""

    def end_epoch(self, epoch: int, step: int) -> None:
        self.step = step
        self.epoch = epoch + 1
        self.reach = max(self.reach, step)
        self.epoch_ends[self.epoch] = step

    def take_back(self, rewind: Rewind, furthest: int) -> None:
        """`furthest` is how far the series go after the rewind."""
        if rewind.again:
            self.reach = furthest
            self.floor = furthest
            if EPOCH in rewind.again:
                self._end_epochs_by(rewind.again[EPOCH] - 1)
        else:
            self.reach = min(self.reach, rewind.step)
            self.floor = min(self.floor, rewind.step)
            self._end_epochs_by(rewind.step)

    def _end_epochs_by(self, step: int) -> None:
        self.epoch_ends = {number: end for number, end in self.epoch_ends.items() if end <= step}


@dataclass
class Label:
    """What the run is called, and where it comes from."""

    start: Start | None = None
    """The latest."""
    tags: dict[str, str] = field(default_factory=dict)
    parent: Parent | None = None
    adopted: bool = False

    def add_tags(self, tags: dict[str, str]) -> None:
        self.tags = {**self.tags, **tags}  # a new dict, since the old one is also the start line's


@dataclass
class Settings:
    """The run's hyperparameters."""

    values: dict[str, Leaf] = field(default_factory=dict)
    chosen: set[str] = field(default_factory=set)
    """Those that the user gave."""

    def fold(self, line: HParamsLine) -> None:
        self.values.update(line["values"])
        self.chosen.update(() if line.get("auto") else line["values"])

    def is_news(self, name: str, value: Leaf, auto: bool) -> bool:
        """A value that was found unasked never replaces the user's."""
        differs = repr(self.values.get(name, ...)) != repr(value)
        return differs and name not in self.chosen if auto else differs or name not in self.chosen
