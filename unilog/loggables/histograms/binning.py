"""Counts an array's values into bins, on the array's own device."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from unilog.loggables import device
from unilog.loggables.base import Later, attempted
from unilog.loggables.histograms import on_device, on_host

MAX_BINS = 512  # the most that W&B takes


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
        result = on_device.begin(_flat(values), bins, zeros > 0)
        return Later(lambda: on_device.finish(result, bins).fields(size, zeros), result)
    found = on_host.count(_flat(values), bins, zeros > 0)
    return Later(lambda: found.fields(size, zeros))


def begin_each(named: Iterable[tuple[str, Any]], bins: int) -> dict[str, Later]:
    """As `begin` for each array. Plain torch tensors on the host are binned together, after the others."""
    begun = {}
    plain = {}
    for name, values in named:
        if _is_plain_on_host(values):
            plain[name] = _flat(values.detach())
        else:
            begun[name] = attempted(functools.partial(begin, values, bins))
    for name, found in on_host.count_each(plain, bins).items():
        begun[name] = Later(functools.partial(found.fields, plain[name].numel(), zeros=0))
    return begun


def _is_plain_on_host(values: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(values) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_dense = values.layout == torch.strided and not values.is_nested
    return is_dense and values.is_floating_point() and values.is_cpu and "cpu" in device.HOST_DEVICES


def _stored(values: Any) -> Any:
    """The values without the zeros that a sparse array leaves out."""
    if device.is_torch(values) and values.layout != sys.modules["torch"].strided:
        return (values.coalesce() if values.is_sparse else values).values()
    return values.tocsr().data if hasattr(values, "tocsr") else values


def _flat(values: Any) -> Any:
    """All values in memory order, so that a transposed or channels-last array is not copied."""
    if device.is_torch(values):
        if not values.is_contiguous():
            values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
        return values.flatten()
    return values.ravel("K") if isinstance(values, np.ndarray) else values
