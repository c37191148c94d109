"""What ``define_metric`` has said of a run's names: their x axes, and the figures in their summaries."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from unilog.driver import StandInDriver

_FIGURES: dict[str, Callable[[Any], Any]] = {
    "min": np.nanmin,
    "max": np.nanmax,
    "mean": np.nanmean,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}
_RESERVED_AXES = ("step", "time")  # to unilog, unless they have a phase


@dataclass(frozen=True)
class _Rule:
    axis: str | None = None
    syncs: bool = True
    """Whether a row that lacks the axis gets its last value."""
    figures: tuple[str, ...] = ()
    best: str | None = None
    """The one of `figures` that has a series of its own."""


class Metrics:
    """The rules by name or glob. They are applied name by name, since other stand-ins may have series in the run."""

    def __init__(self, driver: StandInDriver) -> None:
        self.axes: set[str] = set()
        self._driver = driver
        self._rules: dict[str, _Rule] = {}
        self._placed: dict[str, _Rule] = {}  # the names whose axis the run knows

    def define(self, name: str, axis: str | None, syncs: bool | None, summary: str | None, goal: str | None) -> None:
        words = (summary or "").lower().replace("best", goal[:3] if goal else "min").replace(",", " ").split()
        for word in sorted(set(words) - {*_FIGURES, "copy", "none"}):
            self._driver.notices.problem(("summary", word), f"summary={word!r} of {name!r} is not kept.")
        rule = self._rules.get(name, _Rule())
        rule = replace(
            rule, figures=tuple(dict.fromkeys([*rule.figures, *(word for word in words if word in _FIGURES)]))
        )
        if rule.best is None and (best := next((word for word in words if word in ("min", "max")), None)):
            self._driver.best(name, best)
            rule = replace(rule, best=best)
        if axis is not None and axis != "_step":
            rule = replace(rule, axis=axis, syncs=syncs is not False)
            self.axes.add(axis)
        self._rules[name] = rule
        self._placed.clear()

    def _fitting(self, name: str) -> list[_Rule]:
        """The name's own rule first, and then the globs', the longest first."""
        words = [word for word in self._rules if word == name or (word.endswith("*") and fnmatchcase(name, word))]
        return [self._rules[word] for word in sorted(words, key=lambda word: (word != name, -len(word)))]

    def axes_among(self, values: dict[str, Any], last: Mapping[str, object]) -> dict[str, object]:
        """Take the axes' values out of a row. An axis that the row needs and lacks has its `last` value."""
        if not self.axes:
            return {}
        if new := values.keys() - self._placed.keys():
            self._place(new)
        needed = {rule.axis for name in values if (rule := self._placed[name]).axis and rule.syncs}
        synced = {axis: last[axis] for axis in needed if axis in last}
        return synced | {axis: values.pop(axis) for axis in self.axes.intersection(values)}

    def _place(self, names: set[str]) -> None:
        axes = {}
        for name in sorted(names):
            rule = next((rule for rule in self._fitting(name) if rule.axis and name not in self.axes), _Rule())
            self._placed[name] = rule
            if rule.axis == "_runtime":
                axes[name] = "time"
            elif rule.axis is not None:
                axes[name] = f"train/{rule.axis}" if rule.axis.lower() in _RESERVED_AXES else rule.axis
        if axes:
            self._driver.draw_against(axes)

    def figures(self, name: str) -> dict[str, float] | None:
        """What W&B's summary has for a name in place of its last value."""
        wanted = [figure for rule in self._fitting(name) for figure in rule.figures]
        history = self._driver.history() if wanted else None
        if history is None or name not in history.names or np.isnan(values := history.array(name)[1]).all():
            return None
        return {figure: float(_FIGURES[figure](values)) for figure in wanted}

    def further_figures(self, names: set[str]) -> dict[str, float]:
        """Those that no series shows, as ``summary/<name>.<figure>``."""
        found: dict[str, float] = {}
        for name in sorted(names) if any(rule.figures for rule in self._rules.values()) else ():
            rules = self._fitting(name)
            shown = {"last", next((rule.best for rule in rules if rule.best), None)}
            if any(figure not in shown for rule in rules for figure in rule.figures):
                figures = self.figures(name) or {}
                found |= {f"summary/{name}.{figure}": one for figure, one in figures.items() if figure not in shown}
        return found
