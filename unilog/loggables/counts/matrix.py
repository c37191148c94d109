"""The ConfusionMatrix kind."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from unilog.loggables import classes as naming
from unilog.loggables import device
from unilog.loggables.base import NO_DATA, Fields, Later, Value, lazily
from unilog.loggables.classes import Classes
from unilog.loggables.counts.base import Counted, Tally, check_scores, class_axis, in_order
from unilog.loggables.device import Array
from unilog.loggables.media import Image, drawing
from unilog.loggables.table import Table
from unilog.util import limits

_WIDEST_TABLE = 100  # classes


class ConfusionMatrix(Counted):
    """How often each class was taken for each other, as in ``run.log({"mistakes": ConfusionMatrix(y, logits)})``.

    The batches of one pass, and all ranks, add up to one matrix.

    Args:
        truth: The true labels, as numbers or names. Or a confusion matrix of torchmetrics, alone.
        guess: The predicted labels, or scores for each class. One fraction for each sample is the second class's score.
        classes: Their names, a dict of names by number, or their count.
        counts: In place of `truth` and `guess`, a matrix that is counted already.
    """

    kind: Literal["confusionmatrix"] = "confusionmatrix"
    counts: tuple[tuple[int, ...], ...]
    """A row for each true class, and in it a column for each guess."""
    class_axes = 2

    def __init__(
        self, truth: object = NO_DATA, guess: object = NO_DATA, classes: object = None, *, counts: object = None,
        kind: str | None = None,
    ) -> None:  # fmt: skip
        if kind is not None:
            Value.__init__(self, kind=kind, classes=classes, counts=counts)
        elif guess is NO_DATA:
            self._begin(lambda: _begin_counts(getattr(truth, "confmat", counts), naming.parse(classes)))
        else:
            self._begin(lambda: _begin(truth, guess, naming.parse(classes)))

    @model_validator(mode="after")
    def _is_square(self) -> ConfusionMatrix:
        if {len(self.counts), *map(len, self.counts)} != {len(self.classes)}:
            raise ValueError("a confusion matrix has a row and a column for each class")
        return self

    def drawn(self) -> Image:
        """The matrix as a picture, in which each row is shaded by its shares."""
        from unilog.loggables.drawing import charts

        return drawing(lambda: charts.matrix(self.classes, self.tally().counts))

    def table(self) -> Table:
        """A row for each true class. With over 100 classes, a row for each pair that occurs."""

        def fields() -> Fields:
            if len(self.classes) > _WIDEST_TABLE:
                return {"columns": ("truth", "guess", "count"), "rows": self.pairs(with_zeros=False)}
            rows = [(name, *row) for name, row in zip(self.classes, self.counts, strict=True)]
            return {"columns": ("truth \\ guess", *self.classes), "rows": rows}

        return lazily(Table, fields)

    def pairs(self, with_zeros: bool) -> list[tuple[str, str, int]]:
        """Each true class with each guess, and how often that was made."""
        names = self.classes
        cells = np.argwhere(self.tally().counts >= (0 if with_zeros else 1)).tolist()
        return [(names[row], names[column], self.counts[row][column]) for row, column in cells]

    def _tally_of_fields(self) -> Tally:
        return Tally(self.classes, np.array(self.counts, np.int64))

    @classmethod
    def _fields_of(cls, tally: Tally) -> Fields:
        return {"classes": tally.classes, "counts": tally.counts.tolist()}


def _begin_counts(given: object, classes: Classes | None) -> Later:
    if given is None:
        raise ValueError("ConfusionMatrix takes the true labels and the guesses")

    def count(counts: Array) -> Tally:
        size = len(classes or counts)
        if counts.shape != (size, size):
            raise ValueError(f"counts of the shape {counts.shape} are no matrix of {size:,} classes")
        limits.check(size, limits.CLASSES, "classes")
        if not np.array_equal(counts, np.abs(np.rint(counts))):
            raise ValueError("its counts are not all whole numbers; give the matrix before it is normalised")
        return Tally(tuple((classes or _numbered(size)).values()), counts.astype(np.int64))

    return ConfusionMatrix.counting(count, device.copy(given))


def _begin(truth: Any, guess: Any, classes: Classes | None) -> Later:
    truth, guess = device.joined(truth), device.joined(guess)
    axis = class_axis(np.shape(truth), np.shape(guess), channels_first=device.is_torch(guess))
    labels = naming.copy_labels(truth)
    nbytes = 16 * int(np.prod(np.shape(truth)))
    if axis is None:
        return ConfusionMatrix.counting(
            lambda truth, guess: _of_labels(truth, guess, classes), labels, naming.copy_labels(guess), nbytes=nbytes
        )
    width = np.shape(guess)[axis]

    def count(truth: Array, highest: Array, places: Array) -> Tally:
        check_scores(highest)
        return _of_places(truth, places, width, classes)

    return ConfusionMatrix.counting(count, labels, *map(device.copy, _highest(guess, axis)), nbytes=nbytes)


def _highest(scores: Any, axis: int) -> tuple[Any, Any]:
    """Each sample's highest score and its place, found where the scores lie. NaN counts as the highest."""
    scores = device.unwrap(scores, whole=True)
    if device.is_torch(scores):
        return tuple(scores.max(axis))
    scores = scores if device.on_device(scores) else device.to_numpy(scores)
    return scores.max(axis), scores.argmax(axis)


def _of_labels(truth: Array, guess: Array, classes: Classes | None) -> Tally:
    if guess.dtype.kind == "f":
        check_scores(guess)
        is_score = not np.array_equal(guess, np.rint(guess))
        if _is_one_hot(truth) and (is_score or (_is_one_hot(guess) and len(classes or ()) == truth.shape[1])):
            return _of_places(truth.argmax(1), guess.argmax(1), truth.shape[1], classes, by_place=True)
        if is_score:
            middle = 0.5 if guess.min() >= 0 and guess.max() <= 1 else 0  # of probabilities, or else of logits
            return _of_places(truth, guess > middle, 2, classes)
    classes = classes or _met(truth, guess)
    return _tally(naming.places(truth, classes, "truth"), naming.places(guess, classes, "guess"), classes)


def _is_one_hot(array: Array) -> bool:
    is_matrix = array.ndim == 2 and array.shape[1] > 1 and not naming.are_names(array)
    return is_matrix and bool(np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all())


def _of_places(truth: Array, places: Array, width: int, classes: Classes | None, by_place: bool = False) -> Tally:
    classes = classes or _numbered(width)
    if len(classes) != width:
        raise ValueError(f"it has scores for {width:,} classes, and classes= names {len(classes):,}")
    return _tally(truth if by_place else naming.places(truth, classes, "truth"), places, classes)


def _met(truth: Array, guess: Array) -> Classes:
    """The classes that a batch shows: the numbers up to its highest, or else the labels that occur."""
    if naming.are_names(truth) != naming.are_names(guess):
        raise ValueError("one of truth and guess has names and the other numbers; say which is which with classes=")
    if naming.are_names(truth):
        names = np.union1d(truth, guess).tolist()
        limits.check(len(names), limits.CLASSES, "classes")
        return naming.parse(in_order(names)) or {}
    met = np.union1d(naming.whole(truth, "truth"), naming.whole(guess, "guess"))
    return naming.parse(met[-1] + 1 if met[0] >= 0 and met[-1] < limits.CLASSES else met) or {}


def _numbered(count: int) -> Classes:
    return {number: str(number) for number in range(count)}


def _tally(truth: Array, guess: Array, classes: Classes) -> Tally:
    size = len(classes)
    counts = np.bincount(truth.ravel() * size + guess.ravel(), minlength=size * size)
    return Tally(tuple(classes.values()), counts.reshape(size, size))
