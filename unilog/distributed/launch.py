"""What this process knows of its place in a distributed job."""

from __future__ import annotations

import multiprocessing
import os
import sys
from typing import Any, NamedTuple

from unilog.distributed.stores import JaxStore, Store

_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Group(NamedTuple):
    rank: int
    size: int
    store: Store


def current_group() -> Group | None:
    """The process group, if there is one with several ranks. Holding its store keeps the store's server alive."""
    return _torch_group() or _jax_group()


def current_rank() -> int:
    group = current_group()
    return 0 if group is None else group.rank


def _torch_group() -> Group | None:
    dist: Any = sys.modules.get("torch.distributed")
    if not hasattr(dist, "is_initialized") or not dist.is_initialized() or dist.get_world_size() < 2:
        return None
    # Private, but the only way to the Store of a group that someone else has created.
    store = dist.distributed_c10d._get_default_store()  # noqa: SLF001
    return Group(dist.get_rank(), dist.get_world_size(), store)


def _jax_group() -> Group | None:
    # Private, but `jax.process_index` would start the devices, and nothing public gives the store.
    state: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if getattr(state, "client", None) is None or state.num_processes < 2:
        return None
    return Group(state.process_id, state.num_processes, JaxStore(state))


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
