"""Counts an array's values into bins, chunk by chunk, on the array's own device.

Each method fills the same vector: the five `_STATS`, then the edges, then the counts. Edges are rounded to the
type in which values are compared with them, which makes the counts exact.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator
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
    if not 1 <= bins <= MAX_BINS:
        raise ValueError(f"bins must be between 1 and {MAX_BINS}, not {bins}")
    values, zeros = _dense_part(device.unwrap(() if values is None else values))
    if not device.is_torch(values) and not device.is_jax(values):
        values = device.to_numpy(values)
    size = math.prod(values.shape) + zeros
    if size > zeros and device.on_device(values):
        method = _bin_torch if device.is_torch(values) else _bin_jax()
        result = device.OnDevice(method(_flat(values), bins, zeros > 0))
        return Later(lambda: _fields(result.get(), bins, size, zeros), result)
    vector = _bin_host(_flat(values), bins, zeros > 0)
    return Later(lambda: _fields(vector, bins, size, zeros))


def _dense_part(values: Any) -> tuple[Any, int]:
    """The stored values of a sparse array, and how many zeros it leaves out."""
    if device.is_torch(values) and values.layout != sys.modules["torch"].strided:
        stored = (values.coalesce() if values.is_sparse else values).values()
    elif hasattr(values, "tocsr"):
        stored = values.tocsr().data
    else:
        return values, 0
    return stored, math.prod(values.shape) - math.prod(stored.shape)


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


def _bin_host(flat: Any, bins: int, with_zero: bool) -> Array:
    low, high, dtype = (0.0, 0.0, np.dtype(float)) if with_zero else (math.inf, -math.inf, np.dtype(float))
    clean = []
    for chunk in _host_chunks(flat):
        least, most, dtype = float(chunk.min()), float(chunk.max()), chunk.dtype
        clean.append(math.isfinite(least) and math.isfinite(most))
        if not clean[-1]:
            finite = chunk[np.isfinite(chunk)]
            least, most = float(finite.min(initial=math.inf)), float(finite.max(initial=-math.inf))
        low, high = min(low, least), max(high, most)
    if low > high:
        return np.zeros(_STATS + 2 * bins + 1)
    shares = np.linspace(0, 1, bins + 1)
    edges = np.maximum.accumulate(np.clip(low * (1 - shares) + high * shares, low, high).astype(dtype))
    quick = len(flat) > _FEW and 1e-15 < high - low < 1e15  # beyond these, squares would leave float32's range
    counts = np.zeros(bins + 1, np.int64)
    total, squares, centre, scale = 0.0, 0.0, None, bins / (high - low) if quick else 0.0
    with np.errstate(all="ignore"):
        for chunk, is_clean in zip(_host_chunks(flat), clean, strict=True):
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

    wanted, (least, most) = np.arange(1, len(edges) - 1), reorder(edges[[0, -1]].view(integer))
    below, above = np.full(len(wanted), least), np.full(len(wanted), most)
    for _ in range((int(most) - int(least)).bit_length()):
        middle = (below >> 1) + (above >> 1) + (below & above & 1)
        reached = number_of(reorder(middle).view(edges.dtype)) >= wanted
        below, above = np.where(reached, below, middle), np.where(reached, middle, above)
    return reorder(above).view(edges.dtype)


def _bin_torch(flat: Any, bins: int, with_zero: bool) -> Any:
    """Uses only operations that leave the host free: no boolean indexing, no bincount, no data-dependent range."""
    torch = sys.modules["torch"]
    wide = torch.float32 if flat.device.type == "mps" else torch.float64
    dtype = torch.float32 if flat.is_floating_point() and flat.element_size() <= 4 else wide
    chunks, inf = flat.split(_DEVICE_CHUNK), math.inf
    lows = [chunk.to(dtype).nan_to_num(inf, inf, inf).amin() for chunk in chunks]
    highs = [chunk.to(dtype).nan_to_num(-inf, -inf, -inf).amax() for chunk in chunks]
    low, high = torch.stack(lows).amin().to(wide), torch.stack(highs).amax().to(wide)
    if with_zero:
        low, high = low.clamp(max=0), high.clamp(min=0)
    shares = torch.linspace(0, 1, bins + 1, dtype=wide, device=flat.device)
    edges = (low * (1 - shares) + high * shares).clamp(low, high).to(dtype).cummax(0).values
    centre, parts = low / 2 + high / 2, []
    for chunk in chunks:
        chunk = chunk.to(dtype)
        finite = chunk.isfinite()
        numbers = torch.bucketize(chunk, edges[1:-1], out_int32=True, right=True).masked_fill_(~finite, -1)
        # CUDA counts integers deterministically; the CPU counts only floats, which are exact for one chunk.
        counts = torch.histc(numbers if flat.is_cuda else numbers.float(), bins, 0, bins)
        distances = (chunk.to(wide) - centre).masked_fill_(~finite, 0)
        parts.append(torch.cat([torch.stack([distances.sum(), distances.square_().sum()]), counts.to(wide)]))
    summed = torch.stack(parts).sum(0)
    total = summed[0] + centre * summed[2:].sum()
    return torch.cat([torch.stack([low, high, total, summed[1], centre]), edges.to(wide), summed[2:]])


@functools.cache
def _bin_jax() -> Any:
    jax = sys.modules["jax"]
    jnp = jax.numpy

    def method(values: Any, bins: int, with_zero: bool) -> Any:
        flat = values.ravel().astype(jnp.promote_types(values.dtype, jnp.float32))
        finite = jnp.isfinite(flat)
        low, high = flat.min(where=finite, initial=jnp.inf), flat.max(where=finite, initial=-jnp.inf)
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
        edges, counts, variance = np.array([low - margin, high + margin]), np.array([count]), 0.0
    stats = {"min": low, "max": high, "mean": mean, "std": math.sqrt(max(variance, 0.0))}
    return {"edges": edges.tolist(), "counts": counts.tolist(), "nonfinite": size - count, **stats}
