"""How far a run has got, as a whole and in each series. Pure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from unilog.journal import lines
from unilog.journal.entries import Media, Scalars
from unilog.journal.lines import AXIS
from unilog.journal.names import EPOCH
from unilog.journal.rewinds import Rewind


@dataclass
class Position:
    step: int = 0
    """Where the latest attempt stands."""
    epoch: int = 0
    reach: int = 0
    """The furthest step with anything on it."""
    floor: int = 0
    """How far the series go that a rewind of others has left alone."""
    shared_reach: int = 0
    """The furthest step that a rewind would take a sharer's values back from."""
    carried_at: int = 0
    """The step of the last checkpoint whose earlier steps the journal lacks."""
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
class Reach:
    """How far each series has got."""

    run_steps: dict[str, int] = field(default_factory=dict)
    """The furthest step of the run on which it can have a value. Media are here too."""
    own_steps: dict[str, int] = field(default_factory=dict)
    """The step of its last number, unless a rewind has taken that back."""

    def add(self, line: Scalars | Media) -> None:
        if line["t"] == "media":
            _extend(self.run_steps, [line["name"]], lines.run_step(line))
        elif lines.stream_of(line) == AXIS:
            steps = dict.fromkeys(line["values"], line["step"])
            self.run_steps.update(steps)
            self.own_steps.update(steps)
        else:
            _extend(self.run_steps, line["values"], lines.run_step(line))
            _extend(self.own_steps, line["values"], line["step"])

    def take_back(self, rewind: Rewind) -> None:
        for name in rewind.again or self.run_steps:
            if rewind.takes(name, self.run_steps.get(name, -1)):
                self.run_steps[name] = rewind.again[name] - 1 if rewind.again else rewind.step
                self.own_steps.pop(name, None)

    def assume(self, names: Iterable[str], step: int) -> None:
        """Lines up to `step` were left out, and may have held any of `names`."""
        unsure = [name for name in names if self.own_steps.get(name, -1) <= step]
        _extend(self.run_steps, unsure, step)
        for name in unsure:
            self.own_steps.pop(name, None)

    def furthest(self) -> int:
        """The last step that any series can have a value on."""
        return max((min(step, self.own_steps.get(name, step)) for name, step in self.run_steps.items()), default=0)

    def ends_on_axis(self) -> dict[str, int]:
        """The last step of each scalar series, without those whose steps lag behind the run's or count other things."""
        return {name: step for name, step in self.own_steps.items() if step == self.run_steps.get(name)}


def _extend(steps: dict[str, int], names: Iterable[str], step: int) -> None:
    for name in names:
        steps[name] = max(step, steps.get(name, step))
