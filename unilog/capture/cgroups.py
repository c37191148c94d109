"""A container's limits on CPU and memory, and its use of them, from Linux's control groups of version 1 or 2."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
_UNLIMITED = 2**60  # version 1 has a huge number for it


@dataclass(frozen=True)
class MemoryLimit:
    bytes: int
    folder: Path
    version: int

    def used(self) -> int:
        """In bytes, without the cached files that the system would give up first."""
        if self.version == 2:
            return _number(self.folder / "memory.current") - _stat(self.folder / "memory.stat", "inactive_file")
        cached = _stat(self.folder / "memory.stat", "total_inactive_file")
        return _number(self.folder / "memory.usage_in_bytes") - cached


@dataclass(frozen=True)
class CpuLimit:
    cores: float
    folder: Path
    version: int

    def used(self) -> float:
        """Seconds of CPU time so far."""
        if self.version == 2:
            return _stat(self.folder / "cpu.stat", "usage_usec") / 1e6
        return _number(ROOT / "cpuacct" / self.folder.relative_to(ROOT / "cpu") / "cpuacct.usage") / 1e9


def memory_limit(below: float = _UNLIMITED) -> MemoryLimit | None:
    limits = []
    for folder, version in _groups("memory"):
        with suppress(OSError, ValueError):  # a group without a limit says "max", or has no such file
            size = _number(folder / ("memory.max" if version == 2 else "memory.limit_in_bytes"))
            limits.append(MemoryLimit(size, folder, version))
    return min((limit for limit in limits if 0 < limit.bytes < below), key=lambda limit: limit.bytes, default=None)


def cpu_limit() -> CpuLimit | None:
    """The quota of CPU time, if that is less than the cores that the process may run on."""
    limits = []
    for folder, version in _groups("cpu"):
        with suppress(OSError, ValueError):
            if version == 2:
                quota, period = map(int, (folder / "cpu.max").read_text().split())
            else:
                quota = _number(folder / "cpu.cfs_quota_us")
                period = _number(folder / "cpu.cfs_period_us")
            limits.append(CpuLimit(quota / period, folder, version))
    cores = len(allowed_cores())
    return min((limit for limit in limits if 0 < limit.cores < cores), key=lambda limit: limit.cores, default=None)


def allowed_cores() -> set[int]:
    """Schedulers and containers often confine a job to some."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(os.getpid())
    return set(range(os.cpu_count() or 1))


def _groups(controller: str) -> Iterator[tuple[Path, int]]:
    """The folders of this process's group and of those above it, each with its version. Any may set the limit."""
    lines = []
    with suppress(OSError):
        lines = MEMBERSHIP.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for one in (group, *group.parents):
                yield (ROOT / controller / one, 1) if controllers else (ROOT / one, 2)


def _number(path: Path) -> int:
    return int(path.read_text())


def _stat(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
