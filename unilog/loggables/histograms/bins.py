"""What binning an array has found, and the fields of a histogram that follow from it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from unilog.loggables.base import Fields
from unilog.loggables.device import Array


@dataclass(slots=True)
class Bins:
    """Of an array's finite values."""

    edges: Array
    counts: Array
    low: float
    high: float
    centre: float
    total: float
    squares: float
    """The sum of the squared distances from `centre`."""

    def fields(self, size: int, zeros: int) -> Fields:
        """The array has `size` values. `zeros` of them were left out, as by a sparse array."""
        edges = self.edges.tolist()
        counts = self.counts.tolist()
        if zeros:
            counts[self.edges[1:-1].searchsorted(0, "right")] += zeros
        count = sum(counts)
        if not count:
            return {"edges": (0.0, 1.0), "counts": (0,), "nonfinite": size}
        mean = min(max(self.total / count, self.low), self.high)
        off_centre = mean - self.centre
        variance = (self.squares + zeros * self.centre * self.centre) / count - off_centre * off_centre
        if self.low == self.high:
            margin = max(0.5, abs(self.low) * 1e-6)
            edges = [self.low - margin, self.high + margin]
            counts = [count]
            variance = 0.0
        stats = {"min": self.low, "max": self.high, "mean": mean, "std": math.sqrt(max(variance, 0.0))}
        return {"edges": edges, "counts": counts, "nonfinite": size - count, **stats}
