"""Counts an accelerator's array into bins where it lies, without waiting for the result.

Each method fills the same vector: the five `_STATS`, then the edges, then the counts. Edges are rounded to the
type in which values are compared with them, which makes the counts exact.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np

from unilog.loggables import device
from unilog.loggables.histograms.rulers import Bins

_STATS = 5  # lowest, highest, sum, sum of squared distances from the centre, centre
_DEVICE_CHUNK = 2**22  # few kernel launches, and temporaries of some tens of megabytes


def begin(flat: Any, bins: int, with_zero: bool) -> device.OnDevice:
    method = _bin_torch if device.is_torch(flat) else _bin_jax()
    return device.OnDevice(method(flat, bins, with_zero))


def finish(result: device.OnDevice, bins: int) -> Bins:
    vector = result.get().astype(np.float64)
    low, high, total, squares, centre = vector[:_STATS].tolist()
    edges = vector[_STATS : _STATS + bins + 1]
    counts = vector[_STATS + bins + 1 :].reshape(-1, bins).sum(0).astype(np.int64)
    return Bins(edges, counts, low, high, centre, total, squares)


def _bin_torch(flat: Any, bins: int, with_zero: bool) -> Any:
    """Bin a tensor by operations that leave the host free: no boolean indexing, bincount or data-dependent range."""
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
    edges = (low * (1 - shares) + high * shares).clamp(low, high).to(dtype).sort().values  # rounding can swap two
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
