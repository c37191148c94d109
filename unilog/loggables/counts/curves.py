"""The PRCurve and ROCCurve kinds."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field, model_validator
from typing_extensions import Self

from unilog.loggables import classes as naming
from unilog.loggables import device
from unilog.loggables.base import NO_DATA, Fields, Later, Value, lazily
from unilog.loggables.classes import Classes
from unilog.loggables.counts.base import Counted, Tally, check_scores, class_axis
from unilog.loggables.device import Array
from unilog.loggables.media import Image, drawing
from unilog.loggables.table import Table
from unilog.util import limits

POINT_COLUMNS = ("class", "threshold", "true positives", "false positives")
"""The first columns of a curve's table."""
_LONGEST_TABLE = 10_000  # points
_CHUNK = 2**18  # scores that are counted at a time


def _usual_thresholds() -> tuple[float, ...]:
    """Steps of 0.005 from 0 to 1, finer ones towards both ends, and growing ones beyond, for logits and margins."""
    near = 1 / (1 + np.exp(np.arange(3, 17, 0.25)))
    far = np.sinh(np.arange(0.05, 8, 0.05)).round(2)
    return tuple(np.unique(np.r_[np.linspace(0, 1, 201), near, 1 - near, far[far > 1], -far].round(9)).tolist())


THRESHOLDS = _usual_thresholds()


class Points(NamedTuple):
    """One class's curve, from its highest threshold down. It has a point wherever a count changes."""

    thresholds: Array
    true_positives: Array
    false_positives: Array
    x: Array
    y: Array


class Curve(Counted):
    """For each class, how many of its samples and of the others have a score from each threshold up to the next."""

    thresholds: tuple[float, ...] = Field(THRESHOLDS, repr=False)
    """Rising. Scores below the first count as the first."""
    positives: tuple[tuple[int, ...], ...] = Field(repr=False)
    negatives: tuple[tuple[int, ...], ...] = Field(repr=False)
    class_axes = 1
    axes: ClassVar[tuple[str, str]]
    """What `x` and `y` are."""

    def __init__(
        self, truth: object = NO_DATA, scores: object = NO_DATA, classes: object = None, **fields: object
    ) -> None:
        kind = type(self)
        if truth is NO_DATA:
            Value.__init__(self, **fields, classes=classes)
        elif scores is NO_DATA:
            self._begin(lambda: _begin_metric(kind, truth, naming.parse(classes)), fields)
        else:
            self._begin(lambda: _begin(kind, truth, scores, naming.parse(classes)), fields)

    @model_validator(mode="after")
    def _counts_fit(self) -> Self:
        rows = {len(self.positives), len(self.negatives)}
        if rows != {len(self.classes)} or {*map(len, self.positives + self.negatives)} != {len(self.thresholds)}:
            raise ValueError("a curve has two counts for each class and threshold")
        return self

    @classmethod
    def of_totals(cls, thresholds: Any, true_positives: Any, false_positives: Any, name: str = "1") -> Self:
        """One class's curve, from the counts of all scores from each of the rising `thresholds` up."""
        totals = np.array([[device.on_host(device.copy(one)) for one in (true_positives, false_positives)]], float)
        counts = np.rint(-np.diff(totals, append=0)).astype(np.int64)
        if counts.shape[-1] != len(thresholds) or (counts < 0).any():
            raise ValueError("a curve has two counts for each threshold, which fall as the thresholds rise")
        return cls.of_tally(Tally((name,), counts, tuple(map(float, thresholds))))

    @classmethod
    def of_table(cls, rows: Iterable[Sequence[Any]]) -> Self:
        """The reverse of `table`."""
        points = [(str(name), float(threshold), int(hits), int(misses)) for name, threshold, hits, misses, *_ in rows]
        classes = {name: place for place, name in enumerate(dict.fromkeys(point[0] for point in points))}
        met = {point[1] for point in points}
        thresholds = THRESHOLDS if met <= set(THRESHOLDS) else tuple(sorted(met))
        limits.check(len(classes) * len(thresholds), limits.TABLE_CELLS, "counts")
        totals = np.zeros((len(classes), 2, len(thresholds)), np.int64)
        for name, threshold, *counts in points:
            totals[classes[name], :, np.searchsorted(thresholds, threshold)] = counts
        totals = np.maximum.accumulate(totals[..., ::-1], axis=-1)[..., ::-1]
        return cls.of_tally(Tally(tuple(classes), -np.diff(totals, append=0), thresholds))

    def points(self) -> dict[str, Points]:
        """The curve of each class that has one."""
        tally = self.tally()
        thresholds = np.array(tally.thresholds)[::-1]
        found = {}
        for name, counts in zip(tally.classes, tally.counts[..., ::-1], strict=True):
            changes = counts.any(0)
            hits, misses = counts.cumsum(1)[:, changes]
            if changes.any() and (place := self._place(hits, misses)) is not None:
                found[name] = Points(thresholds[changes], hits, misses, *place)
        return found

    @property
    def areas(self) -> dict[str, float]:
        """The area under each class's curve, for the classes that have one."""
        return {name: self._area(points.x, points.y) for name, points in self.points().items()}

    @property
    def area(self) -> float:
        """The mean of `areas`, or NaN if no class has a curve."""
        areas = list(self.areas.values())
        return sum(areas) / len(areas) if areas else math.nan

    def drawn(self) -> Image:
        """The curves as a picture, with their areas."""
        from unilog.loggables.drawing import charts

        def draw() -> Any:
            areas = self.areas
            number = {name: index for index, name in enumerate(self.classes)}
            lines = [
                charts.Line(number[name], name, areas[name], *self._outline(one.x, one.y))
                for name, one in self.points().items()
            ]
            return charts.curves(lines, self.axes, self.area, has_diagonal=isinstance(self, ROCCurve))

        return drawing(draw)

    def table(self) -> Table:
        """A row for each point. With over 10,000 points, a row for each class and its area."""

        def fields() -> Fields:
            points = self.points()
            if sum(len(one.x) for one in points.values()) > _LONGEST_TABLE:
                return {"columns": ("class", "area"), "rows": list(self.areas.items())}
            rows = [
                (name, *row)
                for name, one in points.items()
                for row in zip(*(column.round(9).tolist() for column in one), strict=True)
            ]
            return {"columns": (*POINT_COLUMNS, *self.axes), "rows": rows}

        return lazily(Table, fields)

    @staticmethod
    def _place(hits: Array, misses: Array) -> tuple[Array, Array] | None:
        """The points' `x` and `y`, if the counts define them."""
        raise NotImplementedError

    @staticmethod
    def _outline(x: Array, y: Array) -> tuple[Array, Array]:
        """The line through the points, from ``x = 0`` on, under which the area lies."""
        raise NotImplementedError

    def _area(self, x: Array, y: Array) -> float:
        x, y = self._outline(x, y)
        return float(np.diff(x) @ (y[1:] + y[:-1]) / 2)

    def _tally_of_fields(self) -> Tally:
        counts = np.array([self.positives, self.negatives], np.int64).swapaxes(0, 1)
        return Tally(self.classes, counts, self.thresholds)

    @classmethod
    def _fields_of(cls, tally: Tally) -> Fields:
        positives, negatives = tally.counts.swapaxes(0, 1).tolist()
        return {
            "classes": tally.classes,
            "thresholds": tally.thresholds,
            "positives": positives,
            "negatives": negatives,
        }


class PRCurve(Curve):
    """Precision against recall, as in ``run.log({"pr": PRCurve(y, scores)})``. Its `area` is the average precision.

    The batches of one pass, and all ranks, add up to one curve.

    Args:
        truth: The true labels, or a column of 0 and 1 for each class. Or a curve of torchmetrics, alone.
        scores: The second of two classes' score, or a score for each class, which then stands against the rest.
        classes: Their names, a dict of names by number, or their count.
    """

    kind: Literal["prcurve"] = "prcurve"
    axes = ("recall", "precision")

    def __init__(
        self, truth: object = NO_DATA, scores: object = NO_DATA, classes: object = None, **fields: object
    ) -> None:
        super().__init__(truth, scores, classes, **fields)  # or type checkers would make one up from the fields

    @staticmethod
    def _place(hits: Array, misses: Array) -> tuple[Array, Array] | None:
        return (hits / hits[-1], hits / (hits + misses)) if hits[-1] else None

    @staticmethod
    def _outline(x: Array, y: Array) -> tuple[Array, Array]:
        return np.r_[0, x.repeat(2)[:-1]], y.repeat(2)  # steps, since a straight line would flatter it


class ROCCurve(Curve):
    """The true against the false positive rate, as in ``run.log({"roc": ROCCurve(y, scores)})``.

    It takes the arguments of `PRCurve`, and adds up in the same way.
    """

    kind: Literal["roccurve"] = "roccurve"
    axes = ("false positive rate", "true positive rate")

    def __init__(
        self, truth: object = NO_DATA, scores: object = NO_DATA, classes: object = None, **fields: object
    ) -> None:
        super().__init__(truth, scores, classes, **fields)

    @staticmethod
    def _place(hits: Array, misses: Array) -> tuple[Array, Array] | None:
        return (misses / misses[-1], hits / hits[-1]) if hits[-1] and misses[-1] else None

    @staticmethod
    def _outline(x: Array, y: Array) -> tuple[Array, Array]:
        return np.r_[0, x], np.r_[0, y]


def _begin(kind: type[Curve], truth: Any, scores: Any, classes: Classes | None, ignored: int | None = None) -> Later:
    truth, scores = device.joined(truth), device.joined(scores)
    axis = class_axis(np.shape(truth), np.shape(scores), channels_first=device.is_torch(scores))
    nbytes = int(getattr(scores, "nbytes", 0))
    limits.check(nbytes, limits.VALUE_BYTES, "bytes of scores")

    def count(truth: Array, scores: Array) -> Tally:
        check_scores(scores)
        if axis is not None:
            return _each_against_rest(truth.ravel(), np.moveaxis(scores, axis, -1).reshape(truth.size, -1), classes)
        if scores.ndim == 2 and scores.shape[1] > 1 and truth.shape == scores.shape:
            return _of_columns(truth, scores, classes, ignored)
        return _of_two(truth.reshape(-1, 1), scores.reshape(-1, 1), classes)

    return kind.counting(count, naming.copy_labels(truth), device.copy(scores), nbytes=nbytes)


def _of_two(truth: Array, scores: Array, classes: Classes | None) -> Tally:
    if classes is None:
        classes = {-1 if not naming.are_names(truth) and (truth == -1).any() else 0: "0", 1: "1"}
    if len(classes) != 2:
        raise ValueError(f"one score for each sample fits two classes, and classes= names {len(classes):,}")
    return _tally(naming.places(truth, classes, "truth"), scores, [*classes.values()][1:])


def _each_against_rest(truth: Array, scores: Array, classes: Classes | None) -> Tally:
    classes = _fitting(classes, scores.shape[1])
    if scores.min() < 0 or scores.max() > 1:  # logits, which mean something only beside the other classes'
        scores = np.nan_to_num(scores.astype(np.float64)).clip(-1e300, 1e300)
        scores = np.exp(scores - scores.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    places = naming.places(truth, classes, "truth")
    return _tally(places[:, None] == np.arange(len(classes)), scores, [*classes.values()])


def _of_columns(truth: Array, scores: Array, classes: Classes | None, ignored: int | None) -> Tally:
    names = [*_fitting(classes, scores.shape[1]).values()]
    counts = None if ignored is None else truth != ignored
    is_positive = naming.places(truth if counts is None else truth * counts, {0: "0", 1: "1"}, "truth")
    return _tally(is_positive, scores, names, counts)


def _fitting(classes: Classes | None, width: int) -> Classes:
    classes = classes or naming.parse(width) or {}
    if len(classes) != width:
        raise ValueError(f"it has scores for {width:,} classes, and classes= names {len(classes):,}")
    return classes


def _tally(is_positive: Array, scores: Array, names: list[str], counts: Array | None = None) -> Tally:
    """All three arrays have a column for each class. `counts` says which of their cells do."""
    shape = (len(names), 2, len(THRESHOLDS))
    total = np.zeros(math.prod(shape), np.int64)
    rows = max(_CHUNK // len(names), 1)
    for start in range(0, len(scores), rows):
        part = slice(start, start + rows)
        bins = np.searchsorted(THRESHOLDS[1:], scores[part], side="right")
        cells = (2 * np.arange(len(names)) + (is_positive[part] == 0)) * len(THRESHOLDS) + bins
        total += np.bincount(cells.ravel() if counts is None else cells[counts[part]], minlength=total.size)
    return Tally(tuple(names), total.reshape(shape), THRESHOLDS)


def _begin_metric(kind: type[Curve], metric: Any, classes: Classes | None) -> Later:
    """From the state of a curve of torchmetrics, which holds this rank's samples alone."""
    if not hasattr(metric, "thresholds"):
        raise ValueError(f"{kind.__name__} takes the true labels and the scores")
    if metric.thresholds is None:
        if not len(metric.preds):
            raise ValueError("the metric has had no batch")
        torch = sys.modules["torch"]
        truth, scores = (torch.cat(one) if isinstance(one, list) else one for one in (metric.target, metric.preds))
        return _begin(kind, truth, scores, classes, metric.ignore_index)

    def count(thresholds: Array, matrices: Array) -> Tally:
        order = np.argsort(thresholds)
        matrices = matrices.reshape(len(order), -1, 2, 2)[order].transpose(1, 2, 3, 0)[:, ::-1]  # class, truth, guess
        totals = np.concatenate([matrices[..., :1].sum(2), matrices[:, :, 1]], axis=-1)
        names = [*_fitting(classes, max(len(totals), 2)).values()][-len(totals) :]
        lowest = float(thresholds.min()) - 1  # for the scores below the first
        return Tally(
            tuple(names), -np.diff(totals, append=0), (lowest, *thresholds[order].astype(float).round(7).tolist())
        )

    return kind.counting(count, device.copy(metric.thresholds), device.copy(metric.confmat))
