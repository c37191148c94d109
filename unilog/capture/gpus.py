"""NVIDIA's GPUs, through nvidia-ml-py. Without that package or a driver there are none, and nothing is said."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from unilog.util.threads import no_fork

MEGABYTE = 1e6


@dataclass(frozen=True)
class _Device:
    """A card, or one of the MIG instances into which a card is divided."""

    index: int
    """Of the card, as in nvidia-smi."""
    uuid: str
    card_uuid: str
    handle: object
    instance: int | None = None

    @property
    def label(self) -> str:
        return f"gpu_{self.index}" + ("" if self.instance is None else f"_mig_{self.instance}")

    def answers_to(self, prefix: str) -> bool:
        return self.uuid.startswith(prefix) or self.card_uuid.startswith(prefix)


class Gpus:
    """Describes and samples the job's GPUs. Each query may fail alone, since not every model answers all of them."""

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
        """The GPUs that this process may use. Where that cannot be told, all of them, marked as not `certain`."""
        nvml = self._nvml
        visible = self._visible()
        described = []
        for device in self._devices if visible is None else visible:
            facts: dict[str, object] = {"index": device.index, "name": self._name(device)}
            facts |= {"certain": False} if visible is None else {}
            with suppress(nvml.NVMLError):
                facts["driver"] = os.fsdecode(nvml.nvmlSystemGetDriverVersion())
                facts["memory"] = nvml.nvmlDeviceGetMemoryInfo(device.handle).total
            described.append(facts)
        return described

    def _name(self, device: _Device) -> str | None:
        with suppress(self._nvml.NVMLError):
            return os.fsdecode(self._nvml.nvmlDeviceGetName(device.handle))  # some bindings give bytes
        return None

    def read(self, processes: Collection[int]) -> dict[str, float]:
        """The values of those that the `processes` use. Where nothing tells which, of all that they may use."""
        nvml = self._nvml
        values: dict[str, float] = {}
        devices = self._used_by_torch() or self._used_by(processes) or self._visible()
        for device in self._devices if devices is None else devices:
            name = device.label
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
        """The GPUs on which torch holds memory. In a container, NVML knows processes by other ids than their own."""
        cuda = torch_cuda() if self._devices else None
        return self._of_torch(cuda, filter(cuda.memory_reserved, range(cuda.device_count()))) if cuda else []

    def _of_torch(self, cuda: Any, numbers: Iterable[int]) -> list[_Device]:
        uuids = [str(cuda.get_device_properties(number).uuid) for number in numbers]
        return [device for uuid in uuids for device in self._devices if device.uuid.endswith(uuid)]

    def _used_by(self, processes: Collection[int]) -> list[_Device]:
        used = []
        for device in self._devices:
            with suppress(self._nvml.NVMLError):
                if any(one.pid in processes for one in self._nvml.nvmlDeviceGetComputeRunningProcesses(device.handle)):
                    used.append(device)
        return used

    def _visible(self) -> list[_Device] | None:
        """The GPUs that CUDA_VISIBLE_DEVICES allows, which NVML ignores. None if only CUDA could tell them.

        CUDA reads the variable up to its first entry that names no device. It numbers the fastest card first unless it
        is told otherwise, and NVML goes by the bus, so their numbers agree only for cards of one model.
        """
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None or not self._devices:
            return self._devices
        visible = []
        is_numbered = False
        for entry in map(str.strip, listed.split(",")):
            by_uuid = entry.startswith(("GPU-", "MIG-"))
            found = [one for one in self._devices if (one.answers_to(entry) if by_uuid else entry == str(one.index))]
            if len({one.index for one in found}) != 1:
                break
            visible.append(found[0])  # of a divided card, CUDA takes the first instance
            is_numbered |= not by_uuid
        is_by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len(visible) == len(self._devices)
        if not is_numbered or is_by_bus or len(set(map(self._name, self._devices))) == 1:
            return visible
        cuda = torch_cuda()
        return (cuda and self._of_torch(cuda, range(cuda.device_count()))) or None


def torch_cuda() -> Any:
    """The module `torch.cuda`, if CUDA has been started, and else None. Starting it would break forked workers."""
    cuda: Any = sys.modules.get("torch.cuda")
    return cuda if hasattr(cuda, "is_initialized") and cuda.is_initialized() else None


def _devices_of(nvml: Any) -> list[_Device]:
    count = 0
    with suppress(nvml.NVMLError):
        count = nvml.nvmlDeviceGetCount()
    devices = []
    for index in range(count):
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = os.fsdecode(nvml.nvmlDeviceGetUUID(handle))
            card = _Device(index, uuid, uuid, handle)
            devices += _instances_of(nvml, card) or [card]
    return devices


def _instances_of(nvml: Any, card: _Device) -> list[_Device]:
    """Under MIG, only an instance's own handle tells its memory, and nothing tells its utilisation."""
    instances = []
    with suppress(nvml.NVMLError, AttributeError):  # the card or the bindings know no MIG
        for number in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card.handle)):
            with suppress(nvml.NVMLError):  # no instance has this number
                handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card.handle, number)
                uuid = os.fsdecode(nvml.nvmlDeviceGetUUID(handle))
                instances.append(_Device(card.index, uuid, card.uuid, handle, number))
    return instances
