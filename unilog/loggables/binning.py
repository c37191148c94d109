"""Counts an array's values into bins, chunk by chunk, on the array's own device.

Each method fills the same vector: the five `_STATS`, then the edges, then the counts. Edges are rounded to the
type in which values are compared with them, which makes the counts exact.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from unilog.loggables import device
from unilog.loggables.base import Fields, Later
from unilog.loggables.device import Array

MAX_BINS = 512  # the most that W&B takes
_STATS = 5  # lowest, highest, sum, sum of squared distances from the centre, centre
_HOST_CHUNK = 2**16  # fits the processor's cache
_FEW = 2**13  # values, up to which sorting them is quicker than finding exact edges for arithmetic
_PAIRED = 101  # bins, up to which a table of their pairs is small beside a chunk
_DEVICE_CHUNK = 2**22  # few kernel launches, and temporaries of some tens of megabytes


def begin(values: Any, bins: int) -> Later:
    """Bin `values` now. What is left for later is to read the result."""
    if not 1 <= bins <= MAX_BINS:
        raise ValueError(f"bins must be between 1 and {MAX_BINS}, not {bins}")
    given = device.unwrap(() if values is None else values)
    values = _stored(given)
    zeros = 0 if values is given else math.prod(given.shape) - math.prod(values.shape)
    if not device.is_torch(values) and not device.is_jax(values):
        values = device.to_numpy(values)
    size = math.prod(values.shape) + zeros
    if size > zeros and device.on_device(values):
        method = _bin_torch if device.is_torch(values) else _bin_jax()
        result = device.OnDevice(method(_flat(values), bins, zeros > 0))
        return Later(lambda: _fields(result.get(), bins, size, zeros), result)
    vector = _bin_host(_flat(values), bins, zeros > 0)
    return Later(lambda: _fields(vector, bins, size, zeros))


def _stored(values: Any) -> Any:
    """The values without the zeros that a sparse array leaves out."""
    if device.is_torch(values) and values.layout != sys.modules["torch"].strided:
        return (values.coalesce() if values.is_sparse else values).values()
    return values.tocsr().data if hasattr(values, "tocsr") else values


def _flat(values: Any) -> Any:
    """All values in memory order, so that a transposed or channels-last array is not copied."""
    if device.is_torch(values):
        return values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).reshape(-1)
    return values.ravel("K") if isinstance(values, np.ndarray) else values


def _host_chunks(flat: Any) -> Iterator[Array]:
    for start in range(0, math.prod(flat.shape), _HOST_CHUNK):
        chunk = device.to_numpy(flat[start : start + _HOST_CHUNK])
        narrow = chunk.dtype.kind == "f" and chunk.dtype.itemsize <= 4
        yield chunk.astype(np.float32 if narrow else np.float64, copy=False)


@dataclass
class _Survey:
    """What a first pass over the values finds."""

    low: float
    high: float
    dtype: np.dtype[np.floating]
    all_finite: list[bool]  # for each chunk


def _survey(flat: Any, with_zero: bool) -> _Survey:
    found = _Survey(0.0 if with_zero else math.inf, 0.0 if with_zero else -math.inf, np.dtype(np.float64), [])
    for chunk in _host_chunks(flat):
        least = float(chunk.min())
        most = float(chunk.max())
        found.all_finite.append(math.isfinite(least) and math.isfinite(most))
        if not found.all_finite[-1]:
            finite = chunk[np.isfinite(chunk)]
            least = float(finite.min(initial=math.inf))
            most = float(finite.max(initial=-math.inf))
        found.low = min(found.low, least)
        found.high = max(found.high, most)
        found.dtype = chunk.dtype
    return found


def _bin_host(flat: Any, bins: int, with_zero: bool) -> Array:
    survey = _survey(flat, with_zero)
    low = survey.low
    high = survey.high
    if low > high:
        return np.zeros(_STATS + 2 * bins + 1)
    shares = np.linspace(0, 1, bins + 1)
    edges = np.maximum.accumulate(np.clip(low * (1 - shares) + high * shares, low, high).astype(survey.dtype))
    quick = len(flat) > _FEW and 1e-15 < high - low < 1e15  # beyond these, squares would leave float32's range
    scale = bins / (high - low) if quick else 0.0
    counts = np.zeros(bins + 1, np.int64)
    total = 0.0
    squares = 0.0
    centre = None
    with np.errstate(all="ignore"):
        for chunk, is_clean in zip(_host_chunks(flat), survey.all_finite, strict=True):
            finite = chunk if is_clean else chunk[np.isfinite(chunk)]
            if not finite.size:
                continue
            if centre is None:
                sample = np.sort(finite[:: finite.size // 16 + 1])
                centre = float(sample[len(sample) // 2])
            distances = (finite if quick else finite.astype(np.float64)) - centre
            total += float(np.einsum("i->", distances)) + centre * finite.size
            squares += float(np.einsum("i,i->", distances, distances))
            if quick:
                counts += _count(_numbers(distances, scale, centre - low), bins + 1)
            else:
                counts[:-1] += np.histogram(finite, edges)[0]
    counts[-2] += counts[-1]  # the last bin is closed
    if quick and centre is not None:
        edges[1:-1] = _thresholds(lambda x: _numbers(x - centre, scale, centre - low), edges)
    return np.concatenate([[low, high, total, squares, centre or 0.0], edges, counts[:-1]])


def _numbers(distances: Array, scale: float, offset: float) -> Array:
    """Bin numbers. Overwrites `distances`."""
    distances *= scale
    distances += offset * scale
    return distances.astype(np.int16)


def _count(numbers: Array, size: int) -> Array:
    """``np.bincount``, which is the slowest pass, on half as many values: each stands for a pair of `numbers`."""
    if size > _PAIRED:
        return np.bincount(numbers, minlength=size)
    half = len(numbers) // 2
    pairs = np.bincount(numbers[:half] * size + numbers[half : 2 * half], minlength=size * size).reshape(size, size)
    counts: Array = pairs.sum(0) + pairs.sum(1)
    counts[numbers[2 * half :]] += 1
    return counts


def _thresholds(number_of: Callable[[Array], Array], edges: Array) -> Array:
    """The least float in each bin but the first, found by bisection.

    Rounding moves a value near an edge into the next bin. Moving the edge to match costs nothing per value.
    """
    integer = np.dtype(f"i{edges.itemsize}")

    def reorder(bits: Array) -> Array:  # between a float's bits and an integer of the same rank, either way
        return np.where(bits < 0, bits ^ np.iinfo(integer).max, bits)

    wanted = np.arange(1, len(edges) - 1)
    least, most = reorder(edges[[0, -1]].view(integer))
    below = np.full(len(wanted), least)
    above = np.full(len(wanted), most)
    for _ in range((int(most) - int(least)).bit_length()):
        middle = (below >> 1) + (above >> 1) + (below & above & 1)
        reached = number_of(reorder(middle).view(edges.dtype)) >= wanted
        below = np.where(reached, below, middle)
        above = np.where(reached, middle, above)
    return reorder(above).view(edges.dtype)


def _bin_torch(flat: Any, bins: int, with_zero: bool) -> Any:
    """Uses only operations that leave the host free: no boolean indexing, no bincount, no data-dependent range."""
    torch = sys.modules["torch"]
    wide = torch.float32 if flat.device.type == "mps" else torch.float64
    dtype = torch.float32 if flat.is_floating_point() and flat.element_size() <= 4 else wide
    chunks = flat.split(_DEVICE_CHUNK)
    inf = math.inf
    lows = [chunk.to(dtype).nan_to_num(inf, inf, inf).amin() for chunk in chunks]
    highs = [chunk.to(dtype).nan_to_num(-inf, -inf, -inf).amax() for chunk in chunks]
    low = torch.stack(lows).amin().to(wide)
    high = torch.stack(highs).amax().to(wide)
    if with_zero:
        low = low.clamp(max=0)
        high = high.clamp(min=0)
    shares = torch.linspace(0, 1, bins + 1, dtype=wide, device=flat.device)
    edges = (low * (1 - shares) + high * shares).clamp(low, high).to(dtype).cummax(0).values
    centre = low / 2 + high / 2
    parts = []
    for chunk in chunks:
        chunk = chunk.to(dtype)
        finite = chunk.isfinite()
        numbers = torch.bucketize(chunk, edges[1:-1], out_int32=True, right=True).masked_fill_(~finite, -1)
        counts = _count_torch(numbers, bins)
        distances = (chunk.to(wide) - centre).masked_fill_(~finite, 0)
        parts.append(torch.cat([torch.stack([distances.sum(), distances.square_().sum()]), counts.to(wide)]))
    summed = torch.stack(parts).sum(0)
    total = summed[0] + centre * summed[2:].sum()
    return torch.cat([torch.stack([low, high, total, summed[1], centre]), edges.to(wide), summed[2:]])


def _count_torch(numbers: Any, bins: int) -> Any:
    """How often each bin number occurs. Negative numbers are left out."""
    torch = sys.modules["torch"]
    if torch.are_deterministic_algorithms_enabled() and torch.__version__ < "2.8":  # these refuse histc on CUDA
        firsts = torch.arange(bins + 1, dtype=numbers.dtype, device=numbers.device)
        return torch.searchsorted(numbers.sort().values, firsts).diff()
    # CUDA counts integers deterministically; the CPU counts only floats, which are exact for one chunk.
    return torch.histc(numbers if numbers.is_cuda else numbers.float(), bins, 0, bins)


@functools.cache
def _bin_jax() -> Any:
    jax = sys.modules["jax"]
    jnp = jax.numpy

    def method(values: Any, bins: int, with_zero: bool) -> Any:
        flat = values.ravel().astype(jnp.promote_types(values.dtype, jnp.float32))
        finite = jnp.isfinite(flat)
        low = flat.min(where=finite, initial=jnp.inf)
        high = flat.max(where=finite, initial=-jnp.inf)
        shares = jnp.linspace(0, 1, bins + 1, dtype=flat.dtype)
        edges = jax.lax.cummax(jnp.clip(low * (1 - shares) + high * shares, low, high)).at[0].set(low).at[-1].set(high)
        numbers = jnp.where(finite, jnp.searchsorted(edges[1:-1], flat, side="right"), bins)
        counts = jnp.bincount(numbers, length=bins + 1)[:-1]
        total = flat.sum(where=finite)
        centre = total / finite.sum()
        stats = jnp.stack([low, high, total, jnp.square(flat - centre).sum(where=finite), centre])
        # Counts travel as two halves, since float32 holds integers exactly only up to 2**24.
        return jnp.concatenate([stats, edges, counts % 2**16, counts - counts % 2**16])

    return jax.jit(method, static_argnums=(1, 2))


def _fields(vector: Array, bins: int, size: int, zeros: int) -> Fields:
    vector = vector.astype(np.float64)
    low, high, total, squares, centre = vector[:_STATS].tolist()
    edges = vector[_STATS : _STATS + bins + 1]
    counts = vector[_STATS + bins + 1 :].reshape(-1, bins).sum(0).astype(np.int64)
    if zeros:
        counts[edges[1:-1].searchsorted(0, "right")] += zeros
    count = int(counts.sum())
    if not count:
        return {"edges": (0.0, 1.0), "counts": (0,), "nonfinite": size}
    mean = min(max(total / count, low), high)
    variance = (squares + zeros * centre * centre) / count - (mean - centre) * (mean - centre)
    if low == high:
        margin = max(0.5, abs(low) * 1e-6)
        edges = np.array([low - margin, high + margin])
        counts = np.array([count])
        variance = 0.0
    stats = {"min": low, "max": high, "mean": mean, "std": math.sqrt(max(variance, 0.0))}
    return {"edges": edges.tolist(), "counts": counts.tolist(), "nonfinite": size - count, **stats}
