"""All of a run's curves as one table, in order of steps."""

from __future__ import annotations

import itertools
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
    series: NDArray[np.signedinteger[Any]]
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
    """Series that were logged together are put in order as one, which spares most of the sorting and reading."""
    bundles = _bundles(curves.values())
    leaders = [bundle[0] for bundle in bundles]
    lengths = np.array([len(leader) for leader in leaders], np.intp)
    steps = _joined((leader.steps for leader in leaders), np.int64)
    order = np.argsort(steps, kind="stable")
    widths = np.repeat(np.array([len(bundle) for bundle in bundles], np.intp), lengths)[order]
    first_rows = np.empty_like(order)
    first_rows[order] = np.cumsum(widths) - widths
    table = LongTable(
        steps=np.repeat(steps[order], widths),
        epochs=np.repeat(_joined((leader.epochs for leader in leaders), np.int64)[order], widths),
        times=np.repeat(_joined((leader.times for leader in leaders), np.float64)[order], widths),
        series=np.empty(widths.sum(), np.min_scalar_type(-len(curves))),
        values=np.empty(widths.sum()),
    )
    numbers = itertools.count()
    for bundle, rows in zip(bundles, np.split(first_rows, np.cumsum(lengths)), strict=False):
        for column, curve in enumerate(bundle):
            table.series[column:][rows] = next(numbers)
            table.values[column:][rows] = curve.values_by(bundle[0])
    return table


def _bundles(curves: Iterable[Curve]) -> list[list[Curve]]:
    """Neighbours that have one point on each of the same steps."""
    bundles: list[list[Curve]] = []
    takes_more = False
    for curve in curves:
        if takes_more and curve.lies_with(bundles[-1][0]):
            bundles[-1].append(curve)
        else:
            bundles.append([curve])
            takes_more = bool(np.diff(curve.steps).all())
    return bundles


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
