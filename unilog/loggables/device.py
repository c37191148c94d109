"""Brings arrays from an accelerator to the host, without making the training thread wait where the device allows.

CUDA and JAX arrays are read by the collector. Other torch devices are not safe to use from a second thread (MPS
aborts the process), so the thread that logs reads them: XLA when its step ends, and the rest at once.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
HOST_DEVICES = frozenset({"cpu"})  # torch devices that can be read at once
# Devices that trace a step before they run it, and the module with their `add_step_closure`.
_TRACING_DEVICES = {"xla": "torch_xla.core.xla_model", "lazy": "torch._lazy.closure"}
_until_step_end: set[OnDevice] = set()
_POLL_SECONDS = 0.001  # synchronize() would spin on a core
_NON_BLOCKING = 1  # a stream that does not wait for the default one. Both numbers are the same in CUDA and HIP
_RELAXED_CAPTURE = 2
_this_thread = threading.local()


def is_torch(value: object) -> bool:
    """Whether it is a torch tensor. Imports nothing."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax(value: object) -> bool:
    """Whether it is a JAX array. Imports nothing."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_tracer(value: object) -> bool:
    """Whether a JAX array only stands for one, inside a function that is being traced."""
    return isinstance(value, sys.modules["jax"].core.Tracer)


def on_device(value: Any) -> bool:
    """Whether reading it could mean a wait."""
    return value.device.type not in HOST_DEVICES if is_torch(value) else is_jax(value)


def unwrap(value: Any, whole: bool = False) -> Any:
    """The plain, graph-free array inside a variable or tensor.

    Of a sharded array it is the part that this process holds, or with `whole` a ValueError.
    Nothing here starts a collective, since the other ranks may not be logging.
    """
    if type(value).__module__.startswith("keras") and hasattr(value, "value"):
        value = value.value
    if is_torch(value):
        value = value.detach()
        if hasattr(value, "to_local"):
            value = _local_tensor(value, whole)
        if value.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing():
            raise ValueError("it was logged while a CUDA graph was being captured; log it after the replay")
    elif is_jax(value):
        if is_tracer(value):
            raise ValueError("it is a JAX tracer; return it from the jitted function and log it there")
        if not value.is_fully_addressable:
            value = _local_part(value, whole)
    return value


def _local_tensor(tensor: Any, whole: bool) -> Any:
    for axis, placement in enumerate(tensor.placements):
        if tensor.device_mesh.size(axis) == 1 or placement.is_replicate():
            continue
        if placement.is_partial():
            raise ValueError("it is a Partial DTensor, one term of a sum over ranks; log its full_tensor()")
        if whole:
            raise ValueError("it is a DTensor that is sharded over ranks; log its full_tensor()")
    return tensor.to_local()


def _local_part(array: Any, whole: bool) -> Any:
    """This process's share of a JAX array, on one device, so that working on it needs no other process."""
    if whole and not array.is_fully_replicated:
        raise ValueError("it is sharded over several processes; log what multihost_utils.process_allgather gives")
    jax = sys.modules["jax"]
    parts = list({str(shard.index): shard.data for shard in array.addressable_shards}.values())  # replicas count once
    if len(parts) == 1:
        return parts[0]
    return jax.numpy.concatenate([jax.device_put(part, parts[0].device).ravel() for part in parts])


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

    __slots__ = ("_event", "_host", "array")

    def __init__(self, array: Any) -> None:
        self.array = array
        """None once it has been read, or has failed to be."""
        self._host: Array | Exception | None = None
        self._event = None
        if not is_torch(array):
            array.copy_to_host_async()
        elif array.is_cuda:
            self._event = sys.modules["torch"].cuda.current_stream(array.device).record_event()
        elif not array.is_cpu:
            self._read_on_this_thread(array.device.type)

    def _read_on_this_thread(self, kind: str) -> None:
        if kind in _TRACING_DEVICES:  # reading now would run half a step, and compile it apart
            _until_step_end.add(self)
            importlib.import_module(_TRACING_DEVICES[kind]).add_step_closure(self.read)
        else:
            self.read()

    def ready(self) -> bool:
        """Whether the collector can have it without waiting."""
        array = self.array
        if array is None:
            return True
        if self._event is not None:
            _allow_cuda_calls_during_capture()
            with sys.modules["torch"].cuda.device(array.device):  # a thread's own device is GPU 0 at first
                return bool(self._event.query())
        return array.device.type not in _TRACING_DEVICES if is_torch(array) else bool(array.is_ready())

    def read(self) -> None:
        """Bring it over by itself, on this thread. An error is kept for `get`."""
        array = self.array
        if array is not None:
            try:
                self.arrive(to_numpy(array))
            except Exception as error:
                self.arrive(error.with_traceback(None))

    def arrive(self, host: Array | Exception) -> None:
        """Keep the outcome of a transfer, and let go of the device's memory."""
        self._host = host
        self.array = None
        _until_step_end.discard(self)

    def get(self) -> Array:
        """The array on the host. Waits for the device if need be."""
        fetch([self])
        if isinstance(self._host, Exception):
            raise self._host
        assert self._host is not None
        return self._host


def read_unfinished_step() -> None:
    """Read what waits for the end of an XLA step. Call this before waiting for the collector, which cannot."""
    for item in list(_until_step_end):
        item.read()


def copy(value: object) -> OnDevice | Array:
    """A snapshot of a whole array, taken where it lies."""
    array = unwrap(value, whole=True)
    if on_device(array):
        return OnDevice(array.clone() if is_torch(array) else array.copy())
    return np.array(to_numpy(array))


def on_host(copied: OnDevice | Array) -> Array:
    """What `copy` has taken. Waits for the device if need be."""
    return copied.get() if isinstance(copied, OnDevice) else copied


def joined(value: Any) -> Any:
    """A list of tensors as one tensor, without leaving their device. Any other value is unchanged."""
    if isinstance(value, list | tuple) and value and is_torch(value[0]):
        return sys.modules["torch"].stack([unwrap(item, whole=True) for item in value])
    return value


def stack(values: Sequence[Any]) -> OnDevice:
    """A snapshot of 0-d arrays of one type and device, in one kernel."""
    return OnDevice(sys.modules["torch"].stack(values) if is_torch(values[0]) else _jax_stack()(values))


@functools.cache
def _jax_stack() -> Any:
    jax = sys.modules["jax"]
    return jax.jit(jax.numpy.stack)


def fetch(arrays: Iterable[OnDevice]) -> None:
    """Bring many snapshots over. Torch tensors take one transfer for each device and type."""
    groups: dict[object, dict[OnDevice, Any]] = defaultdict(dict)
    for item in arrays:
        array = item.array
        if is_torch(array) and array.device.type not in _TRACING_DEVICES:
            while not item.ready():
                time.sleep(_POLL_SECONDS)
            groups[array.device, array.dtype][item] = array
        else:
            item.read()
    for group in groups.values():
        flat = to_numpy(_transfer(list(group.values())))
        start = 0
        for item, tensor in group.items():
            end = start + tensor.numel()
            item.arrive(flat[start:end].reshape(tensor.shape))
            start = end


def _transfer(tensors: list[Any]) -> Any:
    """Tensors that the device has computed, end to end on the host."""
    torch = sys.modules["torch"]
    device = tensors[0].device
    if device.type != "cuda":
        return torch.cat([tensor.reshape(-1) for tensor in tensors])
    # The device comes first: leaving a stream returns to that of the thread's device, which would open GPU 0.
    with torch.cuda.device(device), torch.cuda.stream(stream := _side_stream(device)):
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
        host = torch.empty(joined.shape, dtype=joined.dtype, device="cpu", pin_memory=True)
        host.copy_(joined, non_blocking=True)
        copied = stream.record_event()
        while not copied.query():
            time.sleep(_POLL_SECONDS)
    return host


@functools.cache
def _side_stream(device: Any) -> Any:
    """A stream that nothing else uses, on the current `device`. Torch deals its own out in turn, from a pool of 32."""
    cuda = sys.modules["torch"].cuda
    handle = ctypes.c_void_p()
    made = _call_driver("cuStreamCreate", "hipStreamCreateWithFlags", ctypes.byref(handle), _NON_BLOCKING)
    return cuda.ExternalStream(handle.value, device) if made else cuda.Stream(device)


def _allow_cuda_calls_during_capture() -> None:
    """Let this thread query events while another captures a CUDA graph. By default such a call aborts the capture."""
    if not hasattr(_this_thread, "exempt"):
        _this_thread.exempt = True
        mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
        _call_driver("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode", mode)


def _call_driver(nvidia: str, amd: str, *arguments: object) -> bool:
    """Call a function that torch does not expose, by its maker's name for it. Returns whether it succeeded."""
    torch = sys.modules["torch"]
    with suppress(OSError, AttributeError):
        if torch.version.hip:  # its devices are called cuda too. This library leads to the runtime that torch uses
            function = getattr(ctypes.CDLL(str(Path(torch.__path__[0], "lib", "libtorch_hip.so"))), amd)
        else:
            function = getattr(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), nvidia)
        return bool(function(*arguments) == 0)
    return False
