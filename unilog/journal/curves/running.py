"""Running totals and best values. The journal holds neither, so that a rewind has only lines to take back. Pure."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from unilog.journal.entries import Series, reductions_of


@dataclass
class Extremes:
    lowest: float
    highest: float
    step: int
    """The furthest that the series has got."""


@dataclass
class Running:
    totals: dict[str, float] = field(default_factory=dict)
    bests: dict[str, Series] = field(default_factory=dict)
    """Each series of best values, by the series that it follows."""
    watched: set[str] = field(default_factory=set)
    """The series whose extremes are kept: those in `bests`, and any that may join them later."""
    extremes: dict[str, Extremes] = field(default_factory=dict)

    def declare(self, series: Series) -> None:
        name = series["name"]
        if "best_of" in series:
            self.bests[series["best_of"]] = series
            self.watched.add(series["best_of"])
        if reductions_of(series)[0] == "total":
            self.totals.setdefault(name, 0.0)
        else:
            self.totals.pop(name, None)

    def add_up(self, values: dict[str, float]) -> dict[str, float]:
        """A line's values, with each amount replaced by its total. One that is not finite adds nothing."""
        totals = {name: total + values[name] for name, total in self.totals.items() if name in values}
        totals = {name: total for name, total in totals.items() if math.isfinite(total)}
        self.totals.update(totals)
        return values | totals

    def observe(self, step: int, values: Mapping[str, float]) -> list[str]:
        """Take the merged values of a step or evaluation. Returns the series that have a best value to report."""
        due = []
        for name, value in values.items():
            if name not in self.watched:
                continue
            known = self.extremes.get(name)
            before = self.best(name)
            if known is None:
                if math.isnan(value):
                    continue
                known = self.extremes.setdefault(name, Extremes(value, value, step))
            known.lowest = min(known.lowest, value)  # in this order, NaN never wins
            known.highest = max(known.highest, value)
            known.step = max(known.step, step)
            if name in self.bests and (step == known.step or self.best(name) != before):
                due.append(name)
        return due

    def best(self, name: str) -> dict[str, float]:
        """The best value of a series, under its own name. Empty if there is none."""
        series = self.bests.get(name)
        known = self.extremes.get(name)
        if series is None or known is None:
            return {}
        return {series["name"]: known.lowest if series["reduce"] == "min" else known.highest}
