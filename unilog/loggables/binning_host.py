"""Counts an array on the host into bins: one pass for its range and one for the counts, chunk by chunk."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unilog.loggables import device
from unilog.loggables.bins import Bins
from unilog.loggables.device import Array
from unilog.util.threads import map_on_cores

_CHUNK = 2**17  # fits the processor's cache
_CHUNKS_A_CORE = 8  # fewer are not worth a thread
_FEW = 2**11  # values, up to which sorting them is quicker than finding exact edges for arithmetic
_MANY = 2**14  # values, from which Pillow counts them more quickly than NumPy
_ROW = 2**13  # values, up to which BLAS starts no threads of its own

Float = type[np.floating[Any]]


class _Chunk(NamedTuple):
    """What the first pass finds. The range is that of the finite values."""

    start: int
    low: float
    high: float
    all_finite: bool


class _Tally(NamedTuple):
    counts: Array
    total: float
    squares: float


def count(flat: Any, bins: int, with_zero: bool) -> Bins:
    """`flat` is a NumPy array or a torch tensor. `with_zero`, the bins reach to 0."""
    if len(flat) <= _CHUNK:
        flat = device.to_numpy(flat)
    starts = range(0, len(flat), _CHUNK)
    cores = len(starts) // _CHUNKS_A_CORE
    chunks = [one for one in map_on_cores(functools.partial(_survey, flat), starts, cores) if one.low <= one.high]
    zero = [0.0] if with_zero or not chunks else []
    low = min([one.low for one in chunks] + zero)
    high = max([one.high for one in chunks] + zero)
    if not chunks:
        return Bins(np.zeros(2), np.zeros(1, np.int64), low, high, centre=0.0, total=0.0, squares=0.0)
    method = _method(_finite(flat, chunks[0]), len(flat), bins, low, high)
    tallies = map_on_cores(lambda chunk: method.tally(_finite(flat, chunk)), chunks, cores)
    counts = functools.reduce(np.add, [one.counts for one in tallies])
    total = sum(one.total for one in tallies)
    return Bins(method.edges, counts, low, high, method.centre, total, sum(one.squares for one in tallies))


def _values(flat: Any, start: int) -> Array:
    """The chunk at `start`, in single or double precision."""
    values = device.to_numpy(flat[start : start + _CHUNK])
    narrow = values.dtype.kind == "f" and values.itemsize <= 4
    return values.astype(np.float32 if narrow else np.float64, copy=False)


def _survey(flat: Any, start: int) -> _Chunk:
    values = _values(flat, start)
    low = float(np.minimum.reduce(values))
    high = float(np.maximum.reduce(values))
    if math.isfinite(low) and math.isfinite(high):
        return _Chunk(start, low, high, all_finite=True)
    finite = values[np.isfinite(values)]
    return _Chunk(start, float(finite.min(initial=math.inf)), float(finite.max(initial=-math.inf)), all_finite=False)


def _finite(flat: Any, chunk: _Chunk) -> Array:
    values = _values(flat, chunk.start)
    return values if chunk.all_finite else values[np.isfinite(values)]


def _method(first: Array, size: int, bins: int, low: float, high: float) -> _Constant | _Sorting | _Arithmetic:
    """The quickest that suits `size` values. Arithmetic needs a type in which the range's square is a normal number."""
    if low == high:
        return _Constant(low)
    if size > _FEW and first.dtype == np.float32 and 1e-15 < high - low < 1e15:
        sample = sorted(first[:: len(first) // 16 + 1].tolist())  # single precision needs a centre among the values
        return _Arithmetic(np.float32, bins, low, high, centre=sample[len(sample) // 2])
    if size > _FEW and 1e-150 < high - low < 1e150:
        return _Arithmetic(np.float64, bins, low, high, centre=low / 2 + high / 2)
    return _Sorting(first.dtype.type, bins, low, high)


class _Constant:
    """For values that are all the same."""

    def __init__(self, value: float) -> None:
        self.centre = value
        self.edges = np.array([value, value])

    def tally(self, values: Array) -> _Tally:
        return _Tally(np.array([len(values)]), self.centre * len(values), 0.0)


class _Sorting:
    """Finds the edges among the sorted values."""

    def __init__(self, kind: Float, bins: int, low: float, high: float) -> None:
        self.centre = low / 2 + high / 2
        shares = _steps(bins) / bins
        with np.errstate(all="ignore"):
            edges = np.minimum(low * shares[::-1] + high * shares, high)
            self.edges = np.maximum.accumulate(edges.astype(kind))

    def tally(self, values: Array) -> _Tally:
        below = np.sort(values).searchsorted(self.edges)
        below[-1] = len(values)  # the last bin is closed
        with np.errstate(all="ignore"):
            wide = values.astype(np.float64)
            return _Tally(below[1:] - below[:-1], float(np.add.reduce(wide)), _sum_of_squares(wide - self.centre))


class _Arithmetic:
    """A value's bin is ``int((value - low) * scale)``.

    Rounding moves a value near an edge into the next bin. Moving the edge to match costs nothing per value.
    """

    def __init__(self, kind: Float, bins: int, low: float, high: float, centre: float) -> None:
        self.centre = centre
        self._kind = kind
        self._bins = bins
        self._low = kind(low)
        self._scale = kind(bins / (high - low))
        self.edges = np.empty(bins + 1, kind)
        self.edges[0] = low
        self.edges[-1] = high
        with np.errstate(all="ignore"):
            self.edges[1:-1] = self._inner_edges()

    def _inner_edges(self) -> Array:
        """The least float in each bin but the first. It undoes the multiplication, and then the subtraction."""
        numbers = _steps(self._bins)[1:-1].astype(self._kind)
        distances = _least(numbers / self._scale, lambda tried: tried * self._scale >= numbers)
        rounded_up = (distances - np.nextafter(distances, self._kind(0))) / 2
        return _least(self._low + distances - rounded_up, lambda tried: tried - self._low >= distances)

    def tally(self, values: Array) -> _Tally:
        with np.errstate(all="ignore"):
            values = values.astype(self._kind, copy=False)
            scratch = values - self._kind(self.centre)
            total = float(np.einsum("i->", scratch)) + self.centre * len(values)
            squares = _sum_of_squares(scratch)
            np.subtract(values, self._low, out=scratch)
            scratch *= self._scale
        counts = _occurrences(scratch, self._bins + 1)
        counts[-2] += counts[-1]  # the last bin is closed
        return _Tally(counts[:-1], total, squares)


@functools.cache
def _steps(bins: int) -> Array:
    return np.arange(bins + 1.0)


def _least(guesses: Array, is_enough: Callable[[Array], Array]) -> Array:
    """The least floats that are enough. Each is a few floats from its guess at most."""
    infinity = guesses.dtype.type(math.inf)
    while np.count_nonzero(short := ~is_enough(guesses)):
        np.nextafter(guesses, infinity, out=guesses, where=short)
    while np.count_nonzero(enough := is_enough(lower := np.nextafter(guesses, -infinity))):
        np.copyto(guesses, lower, where=enough)
    return guesses


def _sum_of_squares(values: Array) -> float:
    whole = len(values) - len(values) % _ROW
    rest = values[whole:]
    total = float(rest.dot(rest))
    if whole:
        rows = values[:whole].reshape(-1, 1, _ROW)
        total += sum((rows @ rows.swapaxes(1, 2)).ravel().tolist())
    return total


def _occurrences(numbers: Array, size: int) -> Array:
    """How often each whole part, which is below `size`, occurs among `numbers`.

    This is the slowest pass. Pillow takes a third of NumPy's time for it, given the numbers as a row of pixels.
    """
    if size > 256 or len(numbers) < _MANY:
        return np.bincount(numbers.astype(np.intp), minlength=size)
    from PIL import Image

    data = numbers.astype(np.uint8)
    width = len(data) // 4
    found = Image.frombuffer("RGBA", (width, 1), data.data, "raw", "RGBA", 0, 1).histogram()
    bands = [found[start : start + size] for start in range(0, 1024, 256)]
    counts: Array = np.add.reduce(np.array(bands, np.int64))
    for number in data[4 * width :].tolist():
        counts[number] += 1
    return counts
