"""All of a run's curves as one table, in order of steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unilog.reading.contents import Curve


@dataclass(frozen=True)
class LongTable:
    """A row for each point."""

    steps: NDArray[np.int64]
    epochs: NDArray[np.int64]
    times: NDArray[np.float64]
    series: NDArray[np.int32]
    """Each point's curve, by its place among the curves."""
    values: NDArray[np.float64]


@dataclass(frozen=True)
class WideTable:
    """A column for each series. Where one has two points on a step, that step has two rows."""

    names: list[str]
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    """By column, then row. It is NaN where there is no point."""
    present: NDArray[np.bool_]

    def rows(self) -> Iterator[list[float | None]]:
        """The step, and then each series' value or None."""
        for step, values, present in zip(self.steps.tolist(), self.values.T, self.present.T, strict=True):
            cells = zip(values.tolist(), present.tolist(), strict=True)
            yield [step, *(value if is_present else None for value, is_present in cells)]


def long(curves: Mapping[str, Curve]) -> LongTable:
    steps = _joined((curve.steps for curve in curves.values()), np.int64)
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    lengths = np.array([len(curve) for curve in curves.values()], np.intp)
    return LongTable(
        steps=steps,
        epochs=_joined((curve.epochs for curve in curves.values()), np.int64)[order],
        times=_joined((curve.times for curve in curves.values()), np.float64)[order],
        series=np.repeat(np.arange(len(curves), dtype=np.int32), lengths)[order],
        values=_joined((curve.values for curve in curves.values()), np.float64)[order],
    )


def wide(curves: Mapping[str, Curve]) -> WideTable:
    names = sorted(curves)
    steps = np.empty(0, np.int64)
    for name in names:
        own = curves[name].steps
        if not np.array_equal(own, steps):
            places = np.searchsorted(steps, own) + _repeats(own)
            is_missing = places >= np.searchsorted(steps, own, side="right")
            steps = np.sort(np.concatenate([steps, own[is_missing]]), kind="stable")
    values = np.full((len(names), len(steps)), np.nan)
    present = np.zeros(values.shape, bool)
    for column, name in enumerate(names):
        curve = curves[name]
        is_everywhere = len(curve) == len(steps)
        rows = slice(None) if is_everywhere else np.searchsorted(steps, curve.steps) + _repeats(curve.steps)
        values[column, rows] = curve.values
        present[column, rows] = True
    return WideTable(["step_" if name == "step" else name for name in names], steps, values, present)


def _repeats(steps: NDArray[np.int64]) -> NDArray[np.intp]:
    """How many earlier points lie on each point's step."""
    return np.arange(len(steps)) - np.searchsorted(steps, steps)


def _joined(columns: Iterable[NDArray[Any]], dtype: type[np.generic]) -> NDArray[Any]:
    return np.concatenate([np.empty(0, dtype), *columns])
