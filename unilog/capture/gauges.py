"""Reads the machine. Where MLflow has a name for a value, it is used."""

from __future__ import annotations

import os
import re
import shutil
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from unilog.capture import cgroups
from unilog.capture.gpus import MEGABYTE, Gpus
from unilog.journal.names import PROCESS

_FAMILY_BUDGET = 0.005  # seconds of CPU for each sample
_UNREADABLE = (OSError, ValueError, RuntimeError, psutil.Error)
# Devices whose traffic passes through other devices too: partitions and volumes; bonds, bridges, VLANs and tunnels.
_PARTITION = re.compile(r"(.*\d)p\d+|(.*\D)\d+")
_VOLUME = re.compile(r"(?:dm-|md|loop|bcache|drbd|zd|z?ram|nvme\d+c)\d.*")
_LAYERED = re.compile(r"(?:bond|team|br|virbr|lxcbr|docker|bridge|cni|u?tun|wg)[-\d].*|(?:veth|cali).+|.+\.\d+")
NETWORK = Path("/sys/class/net")

Values = dict[str, float]


class Gauges:
    """Takes readings. The first only sets the counters, and all need one thread, as psutil keeps a thread's own."""

    def __init__(self, folder: Path, gpus: Gpus) -> None:
        self._folder = folder
        self._cpu_limit = cgroups.cpu_limit()
        self._memory_limit = cgroups.memory_limit(below=psutil.virtual_memory().total)
        self._family = _Family()
        self._counters: dict[str, _Counter] = {}
        self._readers: list[Callable[[], Values]] = [
            self._cpu, self._memory, self._process, self._disk_space, self._disk_traffic, self._network,
            lambda: gpus.read(self._family.ids),
        ]  # fmt: skip

    def read(self) -> Values:
        values: Values = {}
        for reader in self._readers:
            with suppress(*_UNREADABLE):  # sandboxes hide one or another
                values |= reader()
        return {name: round(float(value), 3) for name, value in values.items()}

    def _rates(self, totals: Values) -> Values:
        rates = {name: self._counters.setdefault(name, _Counter()).rate(total) for name, total in totals.items()}
        return {name: rate for name, rate in rates.items() if rate is not None}

    def _cpu(self) -> Values:
        name = "cpu_utilization_percentage"
        if (limit := self._cpu_limit) is not None:
            return self._rates({name: 100 * limit.used() / limit.cores})
        allowed = cgroups.allowed_cores()
        loads = psutil.cpu_percent(percpu=True)
        return {name: statistics.fmean([load for core, load in enumerate(loads) if core in allowed] or loads)}

    def _memory(self) -> Values:
        if (limit := self._memory_limit) is not None:
            total = limit.bytes
            used = limit.used()
        else:
            memory = psutil.virtual_memory()
            total = memory.total
            used = total - memory.available
        return {"system_memory_usage_megabytes": used / MEGABYTE, "system_memory_usage_percentage": 100 * used / total}

    def _process(self) -> Values:
        self._family.update()
        cores = self._rates({f"{PROCESS}cpu_cores": time.process_time()})
        return {**cores, f"{PROCESS}memory_megabytes": self._family.memory() / MEGABYTE}

    def _disk_space(self) -> Values:
        disk = shutil.disk_usage(self._folder)
        share = disk.used / ((disk.used + disk.free) or 1)
        return {"disk_usage_percentage": 100 * share, "disk_available_megabytes": disk.free / MEGABYTE}

    def _disk_traffic(self) -> Values:
        disks = psutil.disk_io_counters(perdisk=True) or {}
        whole = [name for name in disks if _disk_of(name) not in disks]
        lowest = [disks[name] for name in [name for name in whole if not _VOLUME.fullmatch(name)] or whole]
        read = sum(disk.read_bytes for disk in lowest)
        return self._traffic(disk_read=read, disk_write=sum(disk.write_bytes for disk in lowest)) if disks else {}

    def _network(self) -> Values:
        cards = {name: one for name, one in psutil.net_io_counters(pernic=True).items() if name not in ("lo", "lo0")}
        lowest = [card for name, card in cards.items() if not _is_layered(name)] or list(cards.values())
        received = sum(card.bytes_recv for card in lowest)
        return self._traffic(network_receive=received, network_transmit=sum(card.bytes_sent for card in lowest))

    def _traffic(self, **totals: int) -> Values:
        return self._rates({f"{name}_megabytes_per_second": total / MEGABYTE for name, total in totals.items()})


def _disk_of(name: str) -> str | None:
    """The disk of which `name` would be a partition: ``sda`` for ``sda1``, and ``nvme0n1`` for ``nvme0n1p1``."""
    return (match[1] or match[2]) if (match := _PARTITION.fullmatch(name)) else None


def _is_layered(card: str) -> bool:
    """Whether a network device lies on top of others. Linux lists those, whatever it is called."""
    return bool(_LAYERED.fullmatch(card)) or any((NETWORK / card).glob("lower_*"))


class _Counter:
    def __init__(self) -> None:
        self._total: float | None = None
        self._time = 0.0

    def rate(self, total: float) -> float | None:
        """How much the total has grown in each second since the last call."""
        now = time.monotonic()
        rate = None if self._total is None or now <= self._time else max(total - self._total, 0) / (now - self._time)
        self._total = total
        self._time = now
        return rate


class _Family:
    """This process and those below it, such as a loader's workers.

    Finding them, and what memory they share, takes longer on a busy host and in a large process. It is then done
    for fewer samples, so that the cost stays the same.
    """

    def __init__(self) -> None:
        self._own = psutil.Process()
        self._children: list[psutil.Process] = []
        self._children_memory = 0
        self._debt = 0.0

    @property
    def ids(self) -> set[int]:
        return {os.getpid(), *(child.pid for child in self._children)}

    def update(self) -> None:
        self._debt = max(self._debt - _FAMILY_BUDGET, 0)
        if self._debt:
            return
        began = time.thread_time()
        self._children = self._own.children(recursive=True)
        self._children_memory = sum(map(_unshared_memory, self._children))
        self._debt = time.thread_time() - began

    def memory(self) -> int:
        """The bytes that they all use. What a forked worker shares with this process counts once."""
        return self._own.memory_info().rss + self._children_memory


def _unshared_memory(process: psutil.Process) -> int:
    with suppress(psutil.Error):  # it may have ended
        with suppress(psutil.AccessDenied):  # as on macOS
            return process.memory_full_info().uss
        return process.memory_info().rss
    return 0
