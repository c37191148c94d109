"""The one merge rule. It joins micro-batches, validation batches, ranks, windows and epochs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import mul

Part = tuple[dict[str, float], float]
"""Values, and the weight that they share."""

NONFINITE = "nonfinite/"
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


@dataclass
class AccumulatorState:
    parts: list[Part]
    totals: dict[str, _Total]
    count: int


class Accumulator:
    """Merges values by name. Adding only queues them; the arithmetic is done by column, many rows at a time."""

    __slots__ = ("_count", "_parts", "_reducers", "_totals")

    def __init__(self, reducers: Mapping[str, str]) -> None:
        self._reducers = reducers
        self._parts: list[Part] = []
        self._totals: dict[str, _Total] = {}
        self._count = 0

    def state(self) -> AccumulatorState:
        return AccumulatorState(self._parts, self._totals, self._count)

    @classmethod
    def restored(cls, reducers: Mapping[str, str], state: AccumulatorState) -> Accumulator:
        accumulator = cls(reducers)
        accumulator._parts = state.parts
        accumulator._totals = state.totals
        accumulator._count = state.count
        return accumulator

    def __bool__(self) -> bool:
        return bool(self._parts or self._totals)

    def add(self, values: dict[str, float], weight: float) -> None:
        self._parts.append((values, weight))
        if len(self._parts) >= _FOLD_AT:
            self._fold()

    def merge(self, other: Accumulator) -> None:
        self._parts += other.contents()
        if len(self._parts) >= _FOLD_AT:
            self._fold()

    def contents(self) -> Sequence[Part]:
        """Parts that give the same result, found with as little work as possible."""
        return self.parts() if self._totals else self._parts

    def split(self) -> dict[str, Accumulator]:
        """The same values, each name by itself."""
        apart: dict[str, Accumulator] = defaultdict(lambda: Accumulator(self._reducers))
        for values, weight in self.contents():
            for name, value in values.items():
                apart[name].add({name: value}, weight)
        return apart

    def result(self) -> dict[str, float]:
        """Each name's value, and a count under ``nonfinite/<name>`` where finite and other values were mixed."""
        if (merged := self._unmerged()) is not None:
            return merged
        self._fold()
        merged = {}
        for name, total in self._totals.items():
            merged[name] = total.bad_sum if total.order < 0 else total.result(self._reducers.get(name, "mean"))
            if total.bad and total.order >= 0:
                merged[NONFINITE + name] = float(total.bad)
        return merged

    def parts(self) -> list[Part]:
        """As few parts as give the same result, here and merged with others."""
        if self._unmerged() is not None:
            return list(self._parts)
        self._fold()
        finite: dict[float, dict[str, float]] = defaultdict(dict)
        others: list[dict[str, float]] = []
        for name, total in self._totals.items():
            if total.order >= 0:
                finite[total.weight][name] = total.result(self._reducers.get(name, "mean"))
            others += [{} for _ in range(total.bad - len(others))]
            for values in others[: total.bad]:
                values[name] = total.bad_sum
        return [(values, weight) for weight, values in finite.items()] + [(values, 1.0) for values in others]

    def _unmerged(self) -> dict[str, float] | None:
        """All values, if no name occurs twice."""
        if self._totals:
            return None
        merged: dict[str, float] = {}
        count = 0
        for values, _ in self._parts:
            merged.update(values)
            count += len(values)
            if len(merged) < count:
                return None
        return merged

    def _fold(self) -> None:
        groups = defaultdict(list)
        for order, (values, weight) in enumerate(self._parts, self._count):
            groups[tuple(values)].append((order, weight, *values.values()))
        self._count += len(self._parts)
        self._parts = []
        for names, rows in groups.items():
            orders, weights, *columns = zip(*rows, strict=True)
            for name, column in zip(names, columns, strict=True):
                total = self._totals.get(name) or self._totals.setdefault(name, _Total())
                total.add(self._reducers.get(name, "mean"), column, weights, orders)
