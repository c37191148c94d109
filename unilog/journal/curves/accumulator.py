"""The one merge rule. It joins micro-batches, validation batches, ranks, windows and epochs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from unilog.journal.blocks import Block, Matrix, Part, alike, stacked
from unilog.journal.names import NONFINITE

Reducers = Mapping[str, str]
"""By name. The default is the mean."""

_MOST_QUEUED = 256
_MOST_IN_BLOCKS = 2**18  # numbers
_FEWEST_FOR_NUMPY = 16  # rows


@dataclass(slots=True)
class _Total:
    """What any reducer needs of one name's values. Only `bad` and `bad_sum` cover those that are not finite."""

    weighted: float = 0.0
    sum: float = 0.0
    weight: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf
    last: float | None = None
    bad: int = 0
    bad_sum: float = 0.0

    def add(self, value: float, weight: float) -> None:
        if not math.isfinite(value):
            self.bad += 1
            self.bad_sum += value
            return
        self.weighted += value * weight
        self.sum += value
        self.weight += weight
        if value < self.lowest:
            self.lowest = value
        if value > self.highest:
            self.highest = value
        self.last = value

    def merge(self, later: _Total) -> None:
        self.weighted += later.weighted
        self.sum += later.sum
        self.weight += later.weight
        self.lowest = min(self.lowest, later.lowest)
        self.highest = max(self.highest, later.highest)
        self.last = self.last if later.last is None else later.last
        self.bad += later.bad
        self.bad_sum += later.bad_sum

    def result(self, reducer: str) -> float:
        if self.last is None:
            return self.bad_sum
        # Multiplying by the weight and dividing again would round a lone or constant value.
        if reducer == "mean" and self.weight and self.lowest != self.highest:
            return self.weighted / self.weight
        return {"sum": self.sum, "min": self.lowest, "max": self.highest}.get(reducer, self.last)


def _add_rows(totals: Sequence[_Total], values: Matrix, weights: list[float]) -> None:
    """What `_Total.add` makes of each row in turn, to the bit. So no result depends on when the queue was folded."""
    lowest, highest = values.min(axis=0), values.max(axis=0)
    is_finite = np.isfinite(lowest) & np.isfinite(highest)
    sums = _added([total.sum for total in totals], values)
    is_unweighted = set(weights) == {1} and all(total.sum == total.weighted for total in totals)
    column = np.array(weights, np.float64)[:, None]
    weighted = sums if is_unweighted else _added([total.weighted for total in totals], values * column)
    starts = list({total.weight for total in totals})
    weight_after = dict(zip(starts, _added(starts, column), strict=True))
    found = zip(is_finite.tolist(), sums, weighted, lowest.tolist(), highest.tolist(), values[-1].tolist(), strict=True)
    for number, (total, (is_sound, sum_, weighted_sum, low, high, last)) in enumerate(zip(totals, found, strict=True)):
        if is_sound:
            total.sum, total.weighted, total.weight, total.last = sum_, weighted_sum, weight_after[total.weight], last
            total.lowest, total.highest = min(total.lowest, low), max(total.highest, high)
        else:
            for value, weight in zip(values[:, number].tolist(), weights, strict=True):
                total.add(value, weight)


def _rows_of(part: Part | Block) -> Iterable[Iterable[float]]:
    return part.values.tolist() if isinstance(part, Block) else [part[0].values()]


def _added(starts: list[float], values: Matrix) -> list[float]:
    rows = np.empty((len(values) + 1, len(starts)))
    rows[0], rows[1:] = starts, values
    # NumPy adds rows one after the other, except along its fast axis, which is what a single column has.
    sums: list[float] = (np.add.reduce(rows) if len(starts) > 1 else np.add.accumulate(rows)[-1]).tolist()
    return sums


@dataclass(slots=True)
class Accumulator:
    """Merges values by name. Adding only queues them; the arithmetic is done by column, many rows at a time."""

    queued: list[Part | Block] = field(default_factory=list)
    totals: dict[str, _Total] = field(default_factory=dict)
    in_blocks: int = 0
    """How many numbers the queue's blocks hold."""

    def add(self, values: dict[str, float], weight: float) -> None:
        self.queued.append((values, weight))
        if len(self.queued) >= _MOST_QUEUED:
            self.fold()

    def add_block(self, block: Block) -> None:
        self.queued.append(block if len(block) > 1 else (block.row(0), block.weights[0]))
        self.in_blocks += block.values.size
        if len(self.queued) >= _MOST_QUEUED or self.in_blocks >= _MOST_IN_BLOCKS:
            self.fold()

    def merge(self, later: Accumulator) -> None:
        if later.totals:
            self.fold()
            later.fold()
            for name, total in later.totals.items():
                self._total(name).merge(total)
            return
        self.queued += later.queued
        if len(self.queued) >= _MOST_QUEUED:
            self.fold()

    def split(self) -> dict[str, Accumulator]:
        """The same values, each name by itself."""
        if (merged := self._unmerged()) is None:
            self.fold()
            return {name: Accumulator(totals={name: total}) for name, total in self.totals.items()}
        weights = {name: part[1] for part in self.queued if isinstance(part, tuple) for name in part[0]}
        return {name: Accumulator([({name: value}, weights[name])]) for name, value in merged.items()}

    def result(self, reducers: Reducers) -> dict[str, float]:
        """Each name's value, and a count under ``nonfinite/<name>`` where finite and other values were mixed.

        It may be the very dict that was added.
        """
        if (merged := self._unmerged()) is not None:
            return merged
        self.fold()
        merged = {}
        for name, total in self.totals.items():
            merged[name] = total.result(reducers.get(name, "mean"))
            if total.bad and total.last is not None:
                merged[NONFINITE + name] = float(total.bad)
        return merged

    def parts(self, reducers: Reducers) -> list[Part]:
        """As few parts as give the same result, here and merged with others."""
        if self._unmerged() is not None:
            return [part for part in self.queued if isinstance(part, tuple)]
        self.fold()
        finite: dict[float, dict[str, float]] = defaultdict(dict)
        others: list[dict[str, float]] = []
        for name, total in self.totals.items():
            if total.last is not None:
                finite[total.weight][name] = total.result(reducers.get(name, "mean"))
            others += [{} for _ in range(total.bad - len(others))]
            for values in others[: total.bad]:
                values[name] = total.bad_sum
        return [(values, weight) for weight, values in finite.items()] + [(values, 1.0) for values in others]

    def fold(self) -> None:
        """Do the arithmetic that is queued."""
        for names, group in alike(self.queued):
            totals = list(map(self._total, names))
            weights = [one for part in group for one in (part.weights if isinstance(part, Block) else part[1:])]
            if len(weights) >= _FEWEST_FOR_NUMPY:
                with np.errstate(all="ignore"):
                    _add_rows(totals, stacked(group), weights)
                continue
            rows = itertools.chain.from_iterable(map(_rows_of, group))
            for row, weight in zip(rows, weights, strict=True):
                for total, value in zip(totals, row, strict=True):
                    total.add(value, weight)
        self.queued = []
        self.in_blocks = 0

    def _total(self, name: str) -> _Total:
        return self.totals.get(name) or self.totals.setdefault(name, _Total())

    def _unmerged(self) -> dict[str, float] | None:
        """All values, if no name occurs twice."""
        if self.totals:
            return None
        merged: dict[str, float] = {}
        count = 0
        for part in self.queued:
            if isinstance(part, Block):
                return None
            if len(self.queued) == 1:
                return part[0]
            merged.update(part[0])
            count += len(part[0])
            if len(merged) < count:
                return None
        return merged
