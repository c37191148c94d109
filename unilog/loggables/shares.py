"""A rank's share in a number that several ranks hold: a copy of it, or one term of its sum."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from unilog.loggables import device


class Share(NamedTuple):
    """The number is ``scale * sum(term ** power) ** (1 / power)``, over as many ranks as it has `terms`."""

    first: int  # the lowest rank that holds it, which tells one group's number from another's
    terms: int = 1
    power: float = 1
    scale: float = 1
    is_copy: bool = False  # a lower rank holds the very same

    def whole(self, terms: list[float]) -> float:
        if self.power == 1:
            return self.scale * sum(terms)
        largest = max(map(abs, terms))
        if not 0 < largest < math.inf:
            return sum(terms)
        return float(largest * sum((abs(term) / largest) ** self.power for term in terms) ** (1 / self.power))


@dataclass(frozen=True)
class Shared:
    """What this rank holds of a number, as an array of its own."""

    local: object
    share: Share


def as_shared(value: Any) -> Shared | None:
    """This rank's share of `value`. None if that is its own number, or cannot be put together from the parts."""
    if isinstance(value, Shared):
        return value
    if is_dtensor(value):
        share = _share_of_dtensor(value)
        return None if share is None else Shared(value.detach().to_local(), share)
    if device.is_jax(value) and _is_copy_of_jax_array(value):
        return Shared(value, Share(min(one.process_index for one in value.devices()), is_copy=True))
    return None


def is_dtensor(value: object) -> bool:
    return device.is_torch(value) and hasattr(value, "to_local")


def is_copy(tensor: Any) -> bool:
    """Whether a lower rank holds the same part of a DTensor."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return any(placement.is_replicate() and index > 0 for placement, index in places)


def _share_of_dtensor(tensor: Any) -> Share | None:
    mesh = tensor.device_mesh
    terms = 1
    scale = 1.0
    powers = set()
    for axis, placement in enumerate(tensor.placements):
        if mesh.size(axis) == 1 or placement.is_replicate():
            continue
        if not placement.is_partial() or placement.reduce_op not in ("sum", "avg"):
            return None
        terms *= mesh.size(axis)
        scale /= mesh.size(axis) if placement.reduce_op == "avg" else 1
        powers.add(getattr(placement, "norm_type", 1))  # a norm's terms are the norms of the shards
    power = max(powers, default=1)
    if len(powers) > 1 or not isinstance(power, int | float) or not 0 < power < math.inf:
        return None
    if terms == 1 and not is_copy(tensor):
        return None
    return Share(min(ranks_of(mesh)), terms, power, scale, is_copy(tensor))


def ranks_of(mesh: Any) -> list[int]:
    ranks: list[int] = mesh.mesh.flatten().tolist()
    return ranks


def _is_copy_of_jax_array(value: Any) -> bool:
    if device.is_tracer(value) or value.is_fully_addressable or not value.is_fully_replicated:
        return False
    own = [shard.device.process_index for shard in value.addressable_shards]
    return any(one.process_index < min(own, default=0) for one in value.devices())
