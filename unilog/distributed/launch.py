"""What this process knows of its place in a distributed job."""

from __future__ import annotations

import multiprocessing
import os
import sys
from typing import Any, NamedTuple, Protocol

_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Store(Protocol):
    """The part of torch.distributed's key-value store that the ranks use."""

    def set(self, key: str, value: bytes | str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def add(self, key: str, amount: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def delete_key(self, key: str) -> bool: ...


class Group(NamedTuple):
    rank: int
    size: int
    store: Store


def current_group() -> Group | None:
    """The process group, if there is one with several ranks. Holding its store keeps the store's server alive."""
    dist: Any = sys.modules.get("torch.distributed")
    if not hasattr(dist, "is_initialized") or not dist.is_initialized() or dist.get_world_size() < 2:
        return None
    # Private, but the only way to the Store of a group that someone else has created.
    store = dist.distributed_c10d._get_default_store()  # noqa: SLF001
    return Group(dist.get_rank(), dist.get_world_size(), store)


def _announced() -> tuple[int, int]:
    """Rank and size according to a launcher. Only a process group proves that they are meant."""
    for rank, size in _VARIABLES:
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "").isdecimal():
            return int(os.environ[rank]) or int(os.environ.get("NODE_RANK", "0") != "0"), int(os.environ[size])
    return 0, 1


def own_rank() -> int:
    """According to the process group, or else to a launcher."""
    group = current_group()
    return _announced()[0] if group is None else group.rank


def announced_size() -> int:
    return _announced()[1]


def may_follow() -> bool:
    """Whether this process is, or may turn out to be, a rank other than 0."""
    if (group := current_group()) is not None:
        return group.rank > 0
    rank, size = _announced()
    if size > 1:
        return rank > 0
    return "MASTER_PORT" in os.environ and multiprocessing.parent_process() is not None  # torch.multiprocessing.spawn
