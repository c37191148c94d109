"""The L2 norm of all gradients, of which each rank may hold only a part."""

from __future__ import annotations

import sys
from typing import Any

from unilog.loggables.shares import Share, Shared, is_copy, is_dtensor, ranks_of


class GlobalNorm:
    """Covers rank 0's model: its plain parameters, and every shard of its DTensors, each counted once."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._norms: dict[str, Any] = {}
        self._holders = {0}
        self._meshes: dict[object, list[int]] = {}

    def add(self, name: str, gradient: Any, local: Any) -> None:
        """`local` is the part of `gradient` that lies here, unscaled."""
        torch = sys.modules["torch"]
        stored = local.coalesce().values() if local.is_sparse else local
        counted = stored if self._counts_here(gradient) else stored.new_zeros(1)
        self._norms[name] = torch.linalg.vector_norm(counted, dtype=torch.promote_types(stored.dtype, torch.float32))

    def _counts_here(self, gradient: Any) -> bool:
        if not is_dtensor(gradient):
            return self._rank == 0
        mesh = gradient.device_mesh
        if mesh not in self._meshes:
            self._meshes[mesh] = ranks_of(mesh)
        if 0 not in self._meshes[mesh]:  # a replica of the model, as under DDP around tensor parallelism
            return False
        self._holders.update(self._meshes[mesh])
        return not is_copy(gradient)

    def result(self) -> object:
        """The norm, or this rank's term of it, or None."""
        if not self._norms or self._rank not in self._holders:
            return None
        torch = sys.modules["torch"]
        first = next(iter(self._norms.values()))
        norm = torch.linalg.vector_norm(torch.stack([one.to(first) for one in self._norms.values()]))
        return norm if len(self._holders) == 1 else Shared(norm, Share(0, len(self._holders), power=2))
