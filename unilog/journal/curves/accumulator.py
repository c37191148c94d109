"""The one merge rule. It joins micro-batches, validation batches, ranks, windows and epochs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import mul

from unilog.journal.names import NONFINITE

Part = tuple[dict[str, float], float]
"""Values, and the weight that they share."""

Reducers = Mapping[str, str]
"""By name. The default is the mean."""

_FOLD_AT = 256


@dataclass(slots=True)
class _Total:
    value: float = 0.0
    weight: float = 0.0
    last: float = 0.0
    bad_sum: float = 0.0
    bad: int = 0
    order: int = -1  # of the latest finite value
    constant: bool = True

    def add(self, reducer: str, values: Sequence[float], weights: Sequence[float], orders: Sequence[int]) -> None:
        if not math.isfinite(sum(values)):
            rows = [row for row in zip(values, weights, orders, strict=True) if math.isfinite(row[0])]
            self.bad += len(values) - len(rows)
            self.bad_sum += sum(value for value in values if not math.isfinite(value))
            if not rows:
                return
            values, weights, orders = zip(*rows, strict=True)
        first = self.order < 0
        if reducer == "mean":
            self.value += sum(map(mul, values, weights))
            self.constant = self.constant and values.count(values[0] if first else self.last) == len(values)
        elif reducer == "sum":
            self.value += sum(values)
        elif reducer != "last":
            pick = min if reducer == "min" else max
            self.value = pick(values) if first else pick(self.value, pick(values))
        self.weight += sum(weights)
        if orders[-1] > self.order:
            self.last = values[-1]
            self.order = orders[-1]

    def result(self, reducer: str) -> float:
        if reducer == "mean":
            # Multiplying by the weight and dividing again would round a lone or constant value.
            return self.last if self.constant or not self.weight else self.value / self.weight
        return self.last if reducer == "last" else self.value


@dataclass(slots=True)
class Accumulator:
    """Merges values by name. Adding only queues them; the arithmetic is done by column, many rows at a time."""

    queued: list[Part] = field(default_factory=list)
    totals: dict[str, _Total] = field(default_factory=dict)
    count: int = 0
    """Of the parts that are in `totals`."""

    def add(self, values: dict[str, float], weight: float, reducers: Reducers) -> None:
        self.queued.append((values, weight))
        if len(self.queued) >= _FOLD_AT:
            self._fold(reducers)

    def merge(self, other: Accumulator, reducers: Reducers) -> None:
        self.queued += other.parts(reducers) if other.totals else other.queued
        if len(self.queued) >= _FOLD_AT:
            self._fold(reducers)

    def split(self, reducers: Reducers) -> dict[str, Accumulator]:
        """The same values, each name by itself."""
        apart: dict[str, Accumulator] = defaultdict(Accumulator)
        for values, weight in self.parts(reducers) if self.totals else self.queued:
            for name, value in values.items():
                apart[name].add({name: value}, weight, reducers)
        return apart

    def result(self, reducers: Reducers) -> dict[str, float]:
        """Each name's value, and a count under ``nonfinite/<name>`` where finite and other values were mixed.

        It may be the very dict that was added.
        """
        if (merged := self._unmerged()) is not None:
            return merged
        self._fold(reducers)
        merged = {}
        for name, total in self.totals.items():
            merged[name] = total.bad_sum if total.order < 0 else total.result(reducers.get(name, "mean"))
            if total.bad and total.order >= 0:
                merged[NONFINITE + name] = float(total.bad)
        return merged

    def peek(self, reducers: Reducers) -> dict[str, float]:
        """As `result`, but a later merge still gets the parts, and so rounds only once."""
        if self.totals:
            return self.result(reducers)
        return self.queued[0][0] if len(self.queued) == 1 else Accumulator(list(self.queued)).result(reducers)

    def parts(self, reducers: Reducers) -> list[Part]:
        """As few parts as give the same result, here and merged with others."""
        if self._unmerged() is not None:
            return list(self.queued)
        self._fold(reducers)
        finite: dict[float, dict[str, float]] = defaultdict(dict)
        others: list[dict[str, float]] = []
        for name, total in self.totals.items():
            if total.order >= 0:
                finite[total.weight][name] = total.result(reducers.get(name, "mean"))
            others += [{} for _ in range(total.bad - len(others))]
            for values in others[: total.bad]:
                values[name] = total.bad_sum
        return [(values, weight) for weight, values in finite.items()] + [(values, 1.0) for values in others]

    def _unmerged(self) -> dict[str, float] | None:
        """All values, if no name occurs twice."""
        if self.totals:
            return None
        if len(self.queued) == 1:
            return self.queued[0][0]
        merged: dict[str, float] = {}
        count = 0
        for values, _ in self.queued:
            merged.update(values)
            count += len(values)
            if len(merged) < count:
                return None
        return merged

    def _fold(self, reducers: Reducers) -> None:
        """Each name's values are taken in their order, so its result does not depend on the names beside it."""
        groups = defaultdict(list)
        for order, (values, weight) in enumerate(self.queued, self.count):
            groups[tuple(values)].append((order, weight, *values.values()))
        self.count += len(self.queued)
        self.queued = []
        by_name = defaultdict(list)
        for names, rows in groups.items():
            orders, weights, *columns = zip(*rows, strict=True)
            for name, column in zip(names, columns, strict=True):
                by_name[name].append((orders, weights, column))
        for name, (first, *others) in by_name.items():
            in_order = itertools.chain.from_iterable(zip(*one, strict=True) for one in (first, *others))
            orders, weights, column = zip(*sorted(in_order), strict=True) if others else first
            total = self.totals.get(name) or self.totals.setdefault(name, _Total())
            total.add(reducers.get(name, "mean"), column, weights, orders)
