"""A run's curves and media, as far as one summary of it goes."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from unilog.journal import media
from unilog.journal.bucket.fetch import fetch_or_tell
from unilog.journal.curves.axes import Axes, Axis, SeriesAxis, axis_for, own_axis_of, series_for
from unilog.journal.curves.records import RecordReader
from unilog.journal.entries import Series, is_total
from unilog.journal.names import find_series
from unilog.journal.summary import Summary
from unilog.loggables import Artifact, Loggable
from unilog.loggables.artifact import is_replaced
from unilog.reading.store.points import Points
from unilog.reading.store.segments import Column
from unilog.util.cadences import Cadences, cadence
from unilog.util.notices import Notices

_OUTLINE_PARTS = 40


class Curve:
    """A series' points, by step. Those of one step are in the order in which they were logged.

    A column is read when it is first used, and belongs to this object alone.
    """

    def __init__(self, points: Points, name: str, is_total: bool = False) -> None:
        self._points = points
        self._name = name
        self._is_total = is_total

    def __len__(self) -> int:
        return len(self.steps) if self._is_total else self._points.count(self._name)

    def lies_with(self, other: Curve) -> bool:
        """Whether its points have the same steps, epochs and times. It reads no column."""
        return not (self._is_total or other._is_total) and self._points.lie_together(self._name, other._name)

    def values_by(self, other: Curve) -> NDArray[np.float64]:
        """The values, where it `lies_with` the other, whose steps then serve both."""
        return other._in_order(self._points.column(self._name, "values"))

    @functools.cached_property
    def steps(self) -> NDArray[np.int64]:
        return self._in_order(self._logged_steps)

    @functools.cached_property
    def epochs(self) -> NDArray[np.int64]:
        return self._by_step("epochs")

    @functools.cached_property
    def times(self) -> NDArray[np.float64]:
        return self._by_step("times")

    @functools.cached_property
    def values(self) -> NDArray[np.float64]:
        return self._by_step("values")

    @functools.cached_property
    def _logged_steps(self) -> NDArray[np.int64]:
        return self._points.column(self._name, "steps")

    @functools.cached_property
    def _order(self) -> NDArray[np.intp] | None:
        """None if the points were logged in order. Of a total that late amounts have corrected, the last counts."""
        steps = self._logged_steps
        if not (steps[1:] < steps[:-1] + self._is_total).any():
            return None
        order = np.argsort(steps, kind="stable")
        return order[np.append(np.diff(steps[order]) > 0, True)] if self._is_total else order

    def _by_step(self, column: Column) -> NDArray[Any]:
        return self._in_order(self._points.column(self._name, column))

    def _in_order(self, logged: NDArray[Any]) -> NDArray[Any]:
        return logged if self._order is None else logged[self._order]


class _Curves(Mapping[str, Curve]):
    """It keeps no curve, so that going through many long runs takes the memory of one series."""

    def __init__(self, points: Points, declared: Mapping[str, Series]) -> None:
        self.points = points
        self._declared = declared
        self._names = dict.fromkeys(points.curve_names())

    def __getitem__(self, name: str) -> Curve:
        if name not in self._names:
            raise KeyError(name)
        return Curve(self.points, name, name in self._declared and is_total(self._declared[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class Outline:
    """A curve in a few numbers. `lowest` and `highest` are of its finite values."""

    last: float
    lowest: float | None
    highest: float | None
    points: int
    means: list[float]
    """Of at most 40 equal parts."""


@dataclass(frozen=True)
class MediaCount:
    kind: type[Loggable]
    """Of the series' last value."""
    count: int


def _is_replaced(value: object) -> bool:
    try:
        return is_replaced(value)
    except (OSError, ValueError):  # it is damaged, and says so to whoever uses it
        return False


class Contents:
    def __init__(self, folder: Path, summary: Summary) -> None:
        self.folder = folder
        self.summary = summary
        self.notices = Notices()
        self._curves: dict[int | str, _Curves] = {}
        self._axes: dict[str | None, Axes] = {}

    def fetch(self) -> None:
        """Bring the journal, if only a bucket's summary is here so far."""
        if self.summary.cursors is not None:
            fetch_or_tell(self.folder)
            self.summary = Summary.load(self.folder)

    def curves(self, every: int | str = 1) -> Mapping[str, Curve]:
        every = cadence(every)
        if every not in self._curves:
            self.fetch()
            self._curves[every] = _Curves(Points(self.folder, self.summary, every, self.notices), self.summary.series)
        return self._curves[every]

    def _any_curves(self) -> _Curves:
        """Names and media are the same at every cadence."""
        if not self._curves:
            self.curves()
        return next(iter(self._curves.values()))

    def media(self, name: str) -> list[tuple[int, Loggable]]:
        """By step, without checkpoints that later ones have replaced."""
        stored = sorted(self._any_curves().points.media(name), key=lambda pair: pair[0])
        values = [(step, cast(Loggable, media.load(self.folder, value))) for step, value in stored]
        return [(step, value) for step, value in values if not _is_replaced(value)]

    def media_counts(self) -> dict[str, MediaCount]:
        counts = {}
        for name, chunks in self._any_curves().points.media_chunks().items():
            kind, *others = {media.kind_named(kind) for chunk in chunks for kind in chunk.kinds}
            if not others and not issubclass(kind, Artifact):
                counts[name] = MediaCount(cast(type[Loggable], kind), sum(chunk.count for chunk in chunks))
            elif values := self.media(name):
                counts[name] = MediaCount(type(values[-1][1]), len(values))
        return counts

    def positions(self, name: str, x: str | None, every: int | str = 1) -> NDArray[Any]:
        """Where the points of a curve lie on the axis `x`: a series, ``"time"`` or ``"step"``.

        None is the series' own axis, or else the step.
        """
        own = self.own_axis(name) if x is None else None
        axis = self._axis(x) if own is None else self._replayed_axes(None).own[own]
        steps = self.curves(every)[name].steps
        return steps if axis is None else axis.place_all(name, steps)

    def on_axis(self, steps: Sequence[int], x: str | None) -> NDArray[Any]:
        """Where some of the run's steps lie on the axis `x`. None is the step."""
        given = np.array(steps, np.int64)
        return given if not steps or (axis := self._axis(x)) is None else axis.place_all("", given)

    def steps_with_value(self, x: str | None) -> int | None:
        """How many steps have their own value of `x`. None unless that is a series."""
        return len(axis.steps) if isinstance(axis := self._axis(x), SeriesAxis) else None

    def own_axis(self, name: str) -> str | None:
        """What ``axes=`` has named for a series."""
        return own_axis_of(self.summary.axes, name, self.summary.series)

    def _axis(self, x: str | None) -> Axis | None:
        """What `x` puts in place of the step, or None for the step itself."""
        if (axis := axis_for(x)) is None:
            return None
        name = (isinstance(axis, SeriesAxis) and series_for(axis, self.summary.series.values())) or axis.name
        return self._replayed_axes(name).x

    def _replayed_axes(self, x: str | None) -> Axes:
        if x not in self._axes:
            self.fetch()
            cadences = Cadences("epoch", x=x)  # an axis is the same at every cadence, and this one costs least
            reader = RecordReader(self.folder, cadences, self.summary.rewinds, self.notices)
            reader.skip_towards(self.summary.offset)
            deque(reader.batches(self.summary.offset, flush=True), maxlen=0)
            self._axes[x] = reader.axes
        return self._axes[x]

    def outline(self, name: str) -> Outline:
        values = self.curves()[name].values
        is_finite = np.isfinite(values)
        finite = values if is_finite.all() else values[is_finite]
        count = min(len(values), _OUTLINE_PARTS)
        edges = len(values) * np.arange(count + 1) // count
        with np.errstate(all="ignore"):
            means = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
        lowest = float(finite.min()) if len(finite) else None
        highest = float(finite.max()) if len(finite) else None
        return Outline(float(values[-1]), lowest, highest, len(values), means.tolist())

    def match(self, name: str, known: Collection[str]) -> str | None:
        return find_series(name, known, self.summary.series.values())

    def names(self) -> list[str]:
        return sorted({*self.media_counts(), *self._any_curves()})
