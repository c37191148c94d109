"""`Bins`, and how they are found by arithmetic for each row of a matrix of finite floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unilog.loggables.base import Fields
from unilog.loggables.device import Array

_MANY = 2**14  # values in a row, from which Pillow counts them more quickly than NumPy
_PIECE = 2**13  # values, up to which BLAS starts no threads of its own
_SAMPLE = 16


@dataclass(slots=True)
class Bins:
    """What binning has found of an array's finite values."""

    edges: Array
    counts: Array
    low: float
    high: float
    centre: float
    total: float
    squares: float
    """The sum of the squared distances from `centre`."""

    def fields(self, size: int, zeros: int) -> Fields:
        """The array has `size` values. `zeros` of them were left out, as by a sparse array."""
        edges = self.edges.tolist()
        counts = self.counts.tolist()
        if zeros:
            counts[self.edges[1:-1].searchsorted(0, "right")] += zeros
        count = sum(counts)
        if not count:
            return {"edges": (0.0, 1.0), "counts": (0,), "nonfinite": size}
        mean = min(max(self.total / count, self.low), self.high)
        off_centre = mean - self.centre
        variance = (self.squares + zeros * self.centre * self.centre) / count - off_centre * off_centre
        if self.low == self.high:
            margin = max(0.5, abs(self.low) * 1e-6)
            edges = [self.low - margin, self.high + margin]
            counts = [count]
            variance = 0.0
        stats = {"min": self.low, "max": self.high, "mean": mean, "std": math.sqrt(max(variance, 0.0))}
        return {"edges": edges, "counts": counts, "nonfinite": size - count, **stats}


def suits(kind: type[np.floating[Any]], span: Any) -> Any:
    """Whether a range of this width, or each of several, can be squared within the precision `kind`."""
    limit = 1e15 if kind is np.float32 else 1e150
    return (span > 1 / limit) & (span < limit)


class Tally(NamedTuple):
    """Each row's counts, sum and sum of squares."""

    counts: Array
    totals: Array
    squares: Array

    def join(self, other: Tally) -> Tally:
        return Tally(self.counts + other.counts, self.totals + other.totals, self.squares + other.squares)


class Ruler:
    """A value's bin is ``int((value - low) * scale)``, in the precision of `low`.

    Rounding moves a value near an edge into the next bin. Moving the edge to match costs nothing per value.
    """

    def __init__(self, rows: Array, low: Array, high: Array, bins: int) -> None:
        """`low` and `high` are columns. `rows` holds some of the values, or all."""
        self._bins = bins
        self._low = low
        self._high = high
        self._scale = bins / (high - low)
        sample = np.sort(rows[:, :: rows.shape[1] // _SAMPLE + 1]).astype(low.dtype)
        self._centre = sample[:, sample.shape[1] // 2, None]  # far from the values, their squares would lose digits

    def tally(self, rows: Array) -> Tally:
        with np.errstate(all="ignore"):
            scratch = rows - self._centre
            totals, squares = _sums(scratch)
            totals += self._centre[:, 0].astype(np.float64) * rows.shape[1]
            np.subtract(rows, self._low, out=scratch)
            scratch *= self._scale
        return Tally(_occurrences(scratch, self._bins + 1), totals, squares)

    def bins(self, tally: Tally) -> list[Bins]:
        counts = tally.counts[:, :-1]
        counts[:, -1] += tally.counts[:, -1]  # the last bin is closed
        with np.errstate(all="ignore"):
            edges = np.concatenate([self._low, self._inner_edges(), self._high], axis=1)
        stats = (self._low, self._high, self._centre, tally.totals, tally.squares)
        return list(map(Bins, edges, counts, *(stat.ravel().tolist() for stat in stats)))

    def _inner_edges(self) -> Array:
        """The least float in each bin but the first. It undoes the multiplication, and then the subtraction."""
        numbers = np.arange(1, self._bins, dtype=self._low.dtype)
        distances = _least(numbers / self._scale, lambda tried: tried * self._scale >= numbers)
        rounded_up = (distances - np.nextafter(distances, 0)) / 2
        return _least(self._low + distances - rounded_up, lambda tried: tried - self._low >= distances)


def _least(guesses: Array, is_enough: Callable[[Array], Array]) -> Array:
    """The least floats that are enough. Each is a few floats from its guess at most."""
    while np.count_nonzero(short := ~is_enough(guesses)):
        np.nextafter(guesses, math.inf, out=guesses, where=short)
    while np.count_nonzero(enough := is_enough(lower := np.nextafter(guesses, -math.inf))):
        np.copyto(guesses, lower, where=enough)
    return guesses


def _sums(rows: Array) -> tuple[Array, Array]:
    """The sums of each row and of its squares. Only a piece at a time is added up in the rows' own precision."""
    pieces, left = divmod(rows.shape[1], _PIECE)
    end = rows.shape[1] - left
    totals = np.zeros(len(rows))
    squares = np.zeros(len(rows))
    for part in (rows[:, :end].reshape(len(rows), pieces, _PIECE), rows[:, None, end:]):
        if part.size:
            totals += np.einsum("ijk->ij", part).sum(1, np.float64)
            squares += (part[..., None, :] @ part[..., None]).sum((1, 2, 3), np.float64)
    return totals, squares


def _occurrences(rows: Array, size: int) -> Array:
    """How often each whole part, which is below `size`, occurs in each row. This is the slowest pass."""
    if size <= 256 and rows.shape[1] >= _MANY:
        return np.array([_count_bytes(row, size) for row in rows.astype(np.uint8)]).reshape(-1, size)
    numbers = rows.astype(np.intp)
    numbers += np.arange(len(rows))[:, None] * size
    return np.bincount(numbers.ravel(), minlength=len(rows) * size).reshape(-1, size)


def _count_bytes(data: Array, size: int) -> Array:
    """Pillow does it in a third of ``np.bincount``'s time, given them as a line of pixels with four bands."""
    from PIL import Image

    width = len(data) // 4
    found = Image.frombuffer("RGBA", (width, 1), data, "raw", "RGBA", 0, 1).histogram()
    counts: Array = np.array([found[start : start + size] for start in range(0, 1024, 256)], np.int64).sum(0)
    for number in data[4 * width :].tolist():
        counts[number] += 1
    return counts
