"""Chooses what to draw of a series that is too long to draw whole. Pure."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_EXTREMES = 2
_NOT_FINITE = 3  # NaN, and the two infinities
LEAST_LIMIT = 2 + _EXTREMES + _NOT_FINITE


def thin(values: Floats, limit: int) -> Indices:
    """The indices of at most `limit` points, in order. `limit` is at least `LEAST_LIMIT`.

    They are the first and the last, and of each of some equal stretches the lowest and the highest finite value,
    the first NaN and the first infinity of each sign.
    """
    if len(values) <= limit:
        return np.arange(len(values))
    kept = _outstanding(values, (limit - 2) // _EXTREMES)
    if len(kept) > limit:
        kept = _outstanding(values, (limit - 2) // (_EXTREMES + 1))
    if len(kept) > limit:
        kept = _outstanding(values, (limit - 2) // (_EXTREMES + _NOT_FINITE))
    return kept


def _outstanding(values: Floats, stretches: int) -> Indices:
    starts = _starts(len(values), stretches)
    lengths = np.diff(starts, append=len(values))
    finite = np.isfinite(values)
    numbers = np.where(finite, values, np.nan)
    marks = [numbers == np.repeat(extreme.reduceat(numbers, starts), lengths) for extreme in (np.fmin, np.fmax)]
    if not finite.all():
        marks += [np.isnan(values), np.isposinf(values), np.isneginf(values)]
    kept = [np.array([0, len(values) - 1])]
    for mark in marks:
        marked = np.flatnonzero(mark)
        first = np.searchsorted(marked, starts)
        kept.append(marked[first[first < len(marked)]])
    return np.unique(np.concatenate(kept))


def means(positions: Floats, values: Floats, stretches: int) -> tuple[Floats, Floats]:
    """The middle and the mean value of each of some equal stretches. One with no finite value has NaN."""
    starts = _starts(len(values), stretches)
    finite = np.isfinite(values)
    middles = positions[starts + np.diff(starts, append=len(values)) // 2]
    with np.errstate(all="ignore"):
        return middles, np.add.reduceat(np.where(finite, values, 0), starts) / np.add.reduceat(finite, starts)


def _starts(length: int, stretches: int) -> Indices:
    count = min(stretches, length)
    return np.arange(count) * length // count


def coarse_to_fine(length: int) -> Iterator[int]:
    """Every index once: the last, the first, then the middle of each gap. Any beginning covers the whole evenly."""
    if length > 0:
        yield length - 1
    if length > 1:
        yield 0
    gaps = deque([(0, length - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield middle
            gaps += [(low, middle), (middle, high)]
