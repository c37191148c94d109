"""Counts arrays on the host into bins: one pass for their range and one for the counts.

A large array goes chunk by chunk. Small ones go together, as the rows of one chunk.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from unilog.loggables import device
from unilog.loggables.device import Array
from unilog.loggables.histograms.rulers import Bins, Ruler, Tally, suits
from unilog.util.threads import map_on_cores

_CHUNK = 2**19  # values: they stay in the processor's cache, and threads seldom meet at the GIL
_CHUNKS_A_CORE = 2  # fewer are not worth a thread
_TOGETHER = 2**18  # values of small arrays in one chunk
_FEW = 2**11  # values, up to which sorting them is quicker than making a ruler


class _Chunk(NamedTuple):
    """What the first pass finds. The range is that of the finite values."""

    start: int
    low: float
    high: float
    all_finite: bool


def count(flat: Any, bins: int, with_zero: bool = False) -> Bins:
    """`flat` is a NumPy array or a torch tensor. `with_zero`, the bins reach to 0."""
    if len(flat) <= _CHUNK:
        flat = device.to_numpy(flat)
    starts = range(0, len(flat), _CHUNK)
    cores = len(starts) // _CHUNKS_A_CORE
    chunks = [one for one in map_on_cores(functools.partial(_survey, flat), starts, cores) if one.low <= one.high]
    zero = [0.0] if with_zero or not chunks else []
    low = min([one.low for one in chunks] + zero)
    high = max([one.high for one in chunks] + zero)
    if low == high or not chunks:
        size = sum(len(_finite(flat, chunk)) for chunk in chunks)
        return Bins(np.array([low, high]), np.array([size]), low, high, centre=low, total=low * size, squares=0.0)
    first = _finite(flat, chunks[0])
    kind = next((kind for kind in (first.dtype.type, np.float64) if suits(kind, high - low)), None)
    if kind is None or len(flat) <= _FEW:
        return _count_by_sorting((_finite(flat, chunk) for chunk in chunks), _even_edges(low, high, bins, first.dtype))
    ruler = Ruler(first[None], np.array([[low]], kind), np.array([[high]], kind), bins)
    tallies = map_on_cores(lambda chunk: ruler.tally(_finite(flat, chunk)[None]), chunks, cores)
    return ruler.bins(functools.reduce(Tally.join, tallies))[0]


def count_each(tensors: Mapping[str, Any], bins: int) -> dict[str, Bins]:
    """As `count` of each flat torch tensor. On a model's hundreds of small ones, calls cost more than their work."""
    alike = defaultdict(list)
    for name, tensor in tensors.items():
        alike[tensor.numel(), tensor.dtype].append(name)
    found: dict[str, Bins] = {}
    for (size, _), names in alike.items():
        if 0 < size <= _TOGETHER // 2:
            rows = _TOGETHER // size
            for start in range(0, len(names), rows):
                found |= _count_together({name: tensors[name] for name in names[start : start + rows]}, bins)
    return {name: found.get(name) or count(tensor, bins) for name, tensor in tensors.items()}


def _count_together(tensors: Mapping[str, Any], bins: int) -> dict[str, Bins]:
    """Leaves out those that no ruler suits, such as constant ones and those with NaN."""
    rows = _values(sys.modules["torch"].cat(list(tensors.values())), 0).reshape(len(tensors), -1)
    low = rows.min(1, keepdims=True)
    high = rows.max(1, keepdims=True)
    with np.errstate(all="ignore"):
        regular = suits(rows.dtype.type, high - low)[:, 0]
    if not regular.all():
        rows = rows[regular]
    ruler = Ruler(rows, low[regular], high[regular], bins)
    return dict(zip(itertools.compress(tensors, regular), ruler.bins(ruler.tally(rows)), strict=True))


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


def _even_edges(low: float, high: float, bins: int, dtype: DTypeLike) -> Array:
    """Rounded to the values' type, which makes the counts exact."""
    shares = np.arange(bins + 1) / bins
    with np.errstate(all="ignore"):
        edges: Array = np.minimum(low * shares[::-1] + high * shares, high).astype(dtype)
    return np.maximum.accumulate(edges)


def _count_by_sorting(chunks: Iterable[Array], edges: Array) -> Bins:
    low = float(edges[0])
    high = float(edges[-1])
    found = Bins(edges, np.zeros(len(edges) - 1, np.int64), low, high, low / 2 + high / 2, total=0.0, squares=0.0)
    for values in chunks:
        below = np.sort(values).searchsorted(edges)
        below[-1] = len(values)  # the last bin is closed
        found.counts += below[1:] - below[:-1]
        with np.errstate(all="ignore"):
            wide = values.astype(np.float64)
            found.total += float(wide.sum())
            found.squares += float(np.square(wide - found.centre).sum())
    return found
