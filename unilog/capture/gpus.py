"""NVIDIA's GPUs, through nvidia-ml-py. Without that package or a driver there are none, and nothing is said."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from unilog.util.threads import no_fork

MEGABYTE = 1e6


@dataclass(frozen=True)
class _Device:
    index: int
    """As in nvidia-smi."""
    uuid: str
    handle: object


class Gpus:
    """Each query may fail alone, since not every model answers all of them."""

    def __init__(self, nvml: Any, devices: list[_Device]) -> None:
        self._nvml = nvml
        self._devices = devices

    @classmethod
    @contextmanager
    def opened(cls) -> Iterator[Gpus]:
        try:
            with no_fork():
                nvml = importlib.import_module("pynvml")
            nvml.nvmlInit()
        except Exception:
            yield cls(None, [])
            return
        try:
            yield cls(nvml, _devices_of(nvml))
        finally:
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()

    def describe(self) -> list[dict[str, object]]:
        """Those that this process may use."""
        nvml = self._nvml
        described = []
        for device in self._visible():
            facts: dict[str, object] = {"index": device.index}
            with suppress(nvml.NVMLError):
                facts["name"] = nvml.nvmlDeviceGetName(device.handle)
                facts["driver"] = nvml.nvmlSystemGetDriverVersion()
                facts["memory"] = nvml.nvmlDeviceGetMemoryInfo(device.handle).total
            described.append(facts)
        return described

    def read(self, processes: Collection[int]) -> dict[str, float]:
        """The values of those that the `processes` use. Where nothing tells which, of all that they may use."""
        nvml = self._nvml
        values: dict[str, float] = {}
        for device in self._used_by_torch() or self._used_by(processes) or self._visible():
            name = f"gpu_{device.index}"
            with suppress(nvml.NVMLError):
                values[f"{name}_utilization_percentage"] = nvml.nvmlDeviceGetUtilizationRates(device.handle).gpu
            with suppress(nvml.NVMLError):
                memory = nvml.nvmlDeviceGetMemoryInfo(device.handle)
                values[f"{name}_memory_usage_megabytes"] = memory.used / MEGABYTE
                values[f"{name}_memory_usage_percentage"] = 100 * memory.used / memory.total
            with suppress(nvml.NVMLError):
                values[f"{name}_power_usage_watts"] = nvml.nvmlDeviceGetPowerUsage(device.handle) / 1000
        return values

    def _used_by_torch(self) -> list[_Device]:
        """In a container, NVML knows processes by other ids than their own."""
        cuda: Any = sys.modules.get("torch.cuda")
        if not self._devices or not hasattr(cuda, "is_initialized") or not cuda.is_initialized():
            return []
        used = [number for number in range(cuda.device_count()) if cuda.memory_reserved(number)]
        uuids = {f"GPU-{cuda.get_device_properties(number).uuid}" for number in used}
        return [device for device in self._devices if device.uuid in uuids]

    def _used_by(self, processes: Collection[int]) -> list[_Device]:
        used = []
        for device in self._devices:
            with suppress(self._nvml.NVMLError):
                if any(one.pid in processes for one in self._nvml.nvmlDeviceGetComputeRunningProcesses(device.handle)):
                    used.append(device)
        return used

    def _visible(self) -> list[_Device]:
        """NVML ignores the variable. CUDA reads it up to its first entry that names no device."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return self._devices
        visible = []
        for entry in map(str.strip, listed.split(",")):
            by_uuid = entry.startswith("GPU-")
            found = [
                one for one in self._devices if (one.uuid.startswith(entry) if by_uuid else entry == str(one.index))
            ]
            if len(found) != 1:
                break
            visible += found
        return visible


def _devices_of(nvml: Any) -> list[_Device]:
    count = 0
    with suppress(nvml.NVMLError):
        count = nvml.nvmlDeviceGetCount()
    devices = []
    for index in range(count):
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            devices.append(_Device(index, nvml.nvmlDeviceGetUUID(handle), handle))
    return devices
