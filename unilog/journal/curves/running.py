"""Running totals and best values. The journal holds neither, so that a rewind has only lines to take back. Pure."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from unilog.journal.blocks import Block, Part, alike, stacked
from unilog.journal.entries import CarriedLine, Scalars, Series
from unilog.journal.lines import Moment, moment_of
from unilog.journal.marks import Floats, Integers

_REMEMBERED = 10_000  # steps of a total, at least, that a late amount can still correct
_MOST_UNSEEN = 256  # steps or blocks, whose extremes are found together
_LARGE = 2**15  # numbers in blocks, which are not worth holding on to


@dataclass
class Total:
    """A series' sum up to each step. An amount that comes late, as a guest's may, corrects the steps after its own."""

    so_far: float = 0.0
    steps: Integers = field(default_factory=lambda: array("q"))
    values: Floats = field(default_factory=lambda: array("d"))
    """The total on each of the latest `steps`."""
    before: float | None = None
    """The total before those, once it has had an amount."""
    is_whole: bool = True
    """Whether `steps` go back to the first."""
    late: dict[int, float] = field(default_factory=dict)
    """Amounts by step that `corrections` has yet to take in."""
    heard: Moment | None = None
    """When the last of those was logged."""
    stale_from: int | None = None
    """The first step whose point may have gone out with an earlier total."""

    def is_past(self, step: int) -> bool:
        return bool(self.steps) and step < self.steps[-1]

    def add(self, step: int, amount: float) -> float | None:
        """The total on `step`. None if the amount is late, and waits for `corrections`."""
        if self.is_past(step):
            step = step if self.is_whole else max(step, self.steps[0])
            self.late[step] = _plus(self.late.get(step, 0.0), amount)
            return None
        if self.before is None:
            self.before = self.so_far
        self.so_far = _plus(self.so_far, amount)
        if self.steps and step == self.steps[-1]:
            self.values[-1] = self.so_far
            return self.so_far
        if len(self.steps) >= 2 * _REMEMBERED:
            self.before, self.is_whole = self.values[_REMEMBERED - 1], False
            del self.steps[:_REMEMBERED], self.values[:_REMEMBERED]
        self.steps.append(step)
        self.values.append(self.so_far)
        return self.so_far

    def corrections(self, first_open: int | None) -> list[tuple[int, float]]:
        """The points to send again. Those from the step `first_open` on will be due once more."""
        first = min(self.late if self.stale_from is None else [*self.late, self.stale_from])
        steps = np.union1d(self.steps, np.array(list(self.late), np.int64))
        earlier = np.append(self.before or 0.0, self.values)[np.searchsorted(self.steps, steps, side="right")]
        values = earlier + np.cumsum([self.late.get(step, 0.0) for step in steps.tolist()])
        self.steps, self.values = array("q", steps.tolist()), array("d", values.tolist())
        self.so_far = self.values[-1]
        self.stale_from = None if first_open is None or first_open > self.steps[-1] else max(first, first_open)
        self.late = {}
        return list(itertools.dropwhile(lambda point: point[0] < first, zip(self.steps, self.values, strict=True)))


def _plus(total: float, amount: float) -> float:
    """An amount that is not finite adds nothing."""
    return total + amount if math.isfinite(total + amount) else total


def added_up(totals: Mapping[str, Total], line: Scalars) -> dict[str, float]:
    """A line's values, with each amount replaced by its total, and without those that are late."""
    values = dict(line["values"])
    for name in totals.keys() & values.keys():
        if (total := totals[name].add(line["step"], values[name])) is None:
            del values[name]
            totals[name].heard = moment_of(line)
        else:
            values[name] = total
    return values


def added_up_block(totals: Mapping[str, Total], block: Block) -> Block:
    """As `added_up`, for steps of which none is late."""
    for name in totals.keys() & block.names:
        block = replace(block, values=block.values.copy())
        column = block.values[:, block.names.index(name)]
        column[:] = list(map(totals[name].add, block.steps, column.tolist()))
    return block


@dataclass(slots=True)
class Extremes:
    lowest: float
    highest: float
    step: int
    """The furthest that the series has got."""


@dataclass
class Bests:
    """The best value so far of each series that has one."""

    series: dict[str, Series] = field(default_factory=dict)
    """Each series of best values, by the series that it follows."""
    extremes: dict[str, Extremes] = field(default_factory=dict)
    """Of every series, since its best value may be asked for later."""
    unseen: list[Part | Block] = field(default_factory=list)
    """Steps that `extremes` lacks, except in the series that have a best value."""

    def declare(self, series: Series) -> None:
        if "best_of" in series:
            self.see_all()
            self.series[series["best_of"]] = series

    def carry_on(self, line: CarriedLine) -> None:
        for name, (lowest, highest) in line["extremes"].items():
            self._see(name, line["step"], lowest, highest)

    def observe(self, step: int, values: dict[str, float]) -> list[str]:
        """Take the merged values of a step or pass. Returns the series that have a best value to report."""
        self.note((values, step))
        due = []
        if self.series and not self.series.keys().isdisjoint(values):
            for name in filter(self.series.__contains__, values):
                before = self.best(name)
                self._see(name, step, values[name], values[name])
                if (best := self.best(name)) and (step == self.extremes[name].step or best != before):
                    due.append(name)
        return due

    def note(self, merged: Part | Block) -> None:
        """Take values that nobody needs the extremes of yet."""
        self.unseen.append(merged)
        count = len(self.unseen)
        if count >= _MOST_UNSEEN or (isinstance(merged, Block) and count * merged.values.size >= _LARGE):
            self.see_all()

    def best(self, name: str) -> dict[str, float]:
        """The best value of a series, under its own name. Empty if there is none."""
        if (known := self.extremes.get(name)) is None or known.lowest > known.highest:
            return {}
        series = self.series[name]
        return {series["name"]: known.lowest if series["reduce"] == "min" else known.highest}

    def see_all(self) -> None:
        for names, group in alike(self.unseen):
            step = int(max(part.steps[-1] if isinstance(part, Block) else part[1] for part in group))
            values = stacked(group)
            found = zip(names, np.fmin.reduce(values).tolist(), np.fmax.reduce(values).tolist(), strict=True)
            for name, lowest, highest in found:
                self._see(name, step, lowest, highest)
        self.unseen = []

    def _see(self, name: str, step: int, lowest: float, highest: float) -> None:
        if (known := self.extremes.get(name)) is None:
            known = self.extremes[name] = Extremes(math.inf, -math.inf, step)
        known.lowest = min(known.lowest, lowest)  # in this order, NaN never wins
        known.highest = max(known.highest, highest)
        known.step = max(known.step, step)
