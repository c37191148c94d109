"""Brings arrays from an accelerator to the host without making the training thread or stream wait."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
HOST_DEVICES = frozenset({"cpu"})  # torch devices that can be read at once
_this_thread = threading.local()


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def on_device(value: Any) -> bool:
    return value.device.type not in HOST_DEVICES if is_torch(value) else is_jax(value)


def unwrap(value: Any) -> Any:
    """The plain, graph-free array inside a Keras variable, a sharded tensor or a tensor with a graph."""
    if type(value).__module__.startswith("keras") and hasattr(value, "value"):
        value = value.value
    if is_torch(value):
        value = value.detach()
        if hasattr(value, "to_local"):  # reading a DTensor would start a collective
            value = value.to_local()
        if value.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing():
            raise ValueError("it was logged while a CUDA graph was being captured; log it after the replay")
    elif is_jax(value) and isinstance(value, sys.modules["jax"].core.Tracer):
        raise ValueError("it is a JAX tracer; return it from the jitted function and log it there")
    return value


def to_numpy(value: Any) -> Array:
    """A host array as NumPy, without a copy where its type allows."""
    if is_torch(value):
        torch = sys.modules["torch"]
        if value.is_floating_point() and value.dtype not in (torch.float16, torch.float32, torch.float64):
            value = value.float()
        value = value.cpu().numpy()
    elif type(value).__module__.startswith("tensorflow"):  # NumPy cannot convert its 0-d bfloat16
        value = value.numpy()
    array = np.asarray(value)
    if array.dtype.kind == "V" and not array.dtype.names:  # bfloat16 and the 8-bit floats
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype.name} values, not real numbers")
    return array


class OnDevice:
    """A fresh array that nothing else will change, on its way to the host."""

    __slots__ = ("_array", "_event", "_host")

    def __init__(self, array: Any) -> None:
        self._array = array
        self._host: Array | None = None
        self._event = None
        if not is_torch(array):
            array.copy_to_host_async()
        elif array.is_cuda:
            self._event = sys.modules["torch"].cuda.current_stream(array.device).record_event()

    def ready(self) -> bool:
        """Whether the device has computed it."""
        if self._event is not None:
            _allow_cuda_calls_during_capture()
            return bool(self._event.query())
        return is_torch(self._array) or bool(self._array.is_ready())

    def get(self) -> Array:
        if self._host is None:
            fetch([self])
        assert self._host is not None
        return self._host


def copy(value: Any) -> OnDevice | Array:
    """A snapshot of a whole array, taken where it lies."""
    value = unwrap(value)
    if on_device(value):
        return OnDevice(value.clone() if is_torch(value) else value.copy())
    return np.array(to_numpy(value))


def stack(values: Sequence[Any]) -> OnDevice:
    """A snapshot of 0-d arrays of one type and device, in one kernel."""
    return OnDevice(sys.modules["torch"].stack(values) if is_torch(values[0]) else _jax_stack()(values))


@functools.cache
def _jax_stack() -> Any:
    jax = sys.modules["jax"]
    return jax.jit(jax.numpy.stack)


def fetch(arrays: Iterable[OnDevice]) -> None:
    """Bring many snapshots over. Torch tensors take one transfer for each device and type."""
    groups: dict[object, list[OnDevice]] = defaultdict(list)
    for item in arrays:
        if item._host is not None:
            continue
        if is_torch(item._array):
            groups[item._array.device, item._array.dtype].append(item)
        else:
            item._host = to_numpy(item._array)
    for items in groups.values():
        flat, start = to_numpy(_transfer(items)), 0
        for item in items:
            end = start + item._array.numel()
            item._host, start = flat[start:end].reshape(item._array.shape), end


def _transfer(items: list[OnDevice]) -> Any:
    torch = sys.modules["torch"]
    device = items[0]._array.device
    if device.type != "cuda":
        return torch.cat([item._array.reshape(-1) for item in items]).cpu()
    for item in items:
        _poll(item._event)
    with torch.cuda.stream(stream := _side_stream(device)):
        joined = torch.cat([item._array.reshape(-1) for item in items])
        host = torch.empty(joined.shape, dtype=joined.dtype, pin_memory=True)
        host.copy_(joined, non_blocking=True)
        _poll(stream.record_event())
    return host


def _poll(event: Any) -> None:
    while not event.query():  # synchronize() would spin on a core
        time.sleep(0.001)


@functools.cache
def _side_stream(device: Any) -> Any:
    return sys.modules["torch"].cuda.Stream(device)


def _allow_cuda_calls_during_capture() -> None:
    """Let this thread query events while another captures a CUDA graph.

    By default such a call aborts the capture. The driver can exempt a thread, but torch does not expose that.
    """
    if not hasattr(_this_thread, "exempt"):
        _this_thread.exempt = True
        with suppress(OSError):
            driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(2)))  # CU_STREAM_CAPTURE_MODE_RELAXED
