"""An incident: a value far outside its recent range, or the first that is not finite, and what is known of it."""

from __future__ import annotations

import json
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from typing_extensions import TypedDict

from unilog.util.text import shorten

_ROWS = 10  # of ranks and of layers, in a table
_CELL_LENGTH = 500


class Evidence(TypedDict):
    """What one rank has kept of one step, as plain data."""

    step: int
    remembered: dict[str, Any]
    norms: dict[str, float]  # of each layer's gradient
    usual: dict[str, float]  # their medians in the steps before
    is_sharded: bool
    nonfinite_output: str | None


@dataclass(frozen=True)
class Incident:
    """A step on which `series` had a `value` far from the `usual` one, or one that is not finite."""

    step: int
    series: str
    value: float
    usual: float
    ranks: dict[int, float] = field(default_factory=dict)
    """Each rank's own value."""
    layers: dict[str, float] = field(default_factory=dict)
    """Each layer's gradient norm, unscaled and before clipping. The most unusual comes first."""
    first_nonfinite: str | None = None
    """The first layer whose output was not finite, or else the first in the backward pass whose gradient was not."""
    remembered: dict[int, dict[str, Any]] = field(default_factory=dict)
    """What each rank gave `Run.remember`, and what its framework told of the batch."""
    rank: int | None = None
    """The one of several ranks whose own value stands out, if one does."""
    norms: Literal["own", "reduced", "sharded"] = "own"
    """Whether `layers` are one rank's own, of gradients that the ranks have averaged, or put together from shards."""
    usual_layers: dict[str, float] = field(default_factory=dict)
    """The medians of `layers` in the steps before."""
    before: list[tuple[int, float, float | None]] = field(default_factory=list)
    """The steps that were kept before this one, each with its value and the norm of all its gradients."""
    checkpoint: int | None = None
    """The step of the last checkpoint before it."""

    def with_odd_rank(self) -> Incident:
        """With `rank` set, if one's value lies over twice as far from the usual one as those of half of the ranks."""
        if len(self.ranks) < 2:
            return self
        usual = self.usual if math.isfinite(self.usual) else 0
        distances = {rank: abs(one - usual) if math.isfinite(one) else math.inf for rank, one in self.ranks.items()}
        furthest = max(distances, key=distances.__getitem__)
        stands_out = distances[furthest] > 2 * statistics.median_low(distances.values())
        return replace(self, rank=furthest) if stands_out else self

    def headline(self) -> str:
        """One sentence on what happened, and where."""
        where = "" if self.rank is None else f" on rank {self.rank}"
        usual = f", where {self.usual:.4g} is usual" if math.isfinite(self.usual) else ""
        layer = "" if self.first_nonfinite is None else f", first in the layer {self.first_nonfinite!r}"
        if math.isfinite(self.value):
            return f"{self.series} jumped to {self.value:.4g} at step {self.step:,}{where}{usual}."
        return f"{self.series} became {self.value} at step {self.step:,}{where}{layer}."

    def rows(self) -> list[tuple[str, str, str]]:
        """For a table on a tracker: what, its value, and its usual value."""
        ranks = sorted(self.ranks, key=lambda rank: rank != self.rank)[:_ROWS]
        rows = [(self.series, f"{self.value:.6g}", f"{self.usual:.6g}")]
        rows += [(f"rank {rank}", f"{self.ranks[rank]:.6g}", "") for rank in ranks if len(ranks) > 1]
        if self.first_nonfinite is not None:
            rows.append(("first layer that is not finite", self.first_nonfinite, ""))
        for layer, norm in list(self.layers.items())[:_ROWS]:
            rows.append((f"gradient of {layer}", f"{norm:.6g}", f"{self.usual_layers.get(layer, math.nan):.6g}"))
        for rank in ranks:
            for key, value in self.remembered.get(rank, {}).items():
                rows.append((f"{key} on rank {rank}", shorten(json.dumps(value, ensure_ascii=False), _CELL_LENGTH), ""))
        return rows
