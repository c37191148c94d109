"""The Histogram kind."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from unilog.loggables.base import NO_DATA, Value, unfinished
from unilog.loggables.histograms import binning


class Histogram(Value):
    """The distribution of an array's finite values, as in ``run.log({"logits": Histogram(logits)})``.

    `counts` equal ``numpy.histogram(values, bins=edges)``. NaN and infinities are counted in `nonfinite`.

    Args:
        values: Any array or tensor. It is binned on its own device.
        bins: The number of bins, at most 512.
    """

    kind: Literal["histogram"] = "histogram"
    edges: tuple[float, ...]
    counts: tuple[int, ...]
    nonfinite: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None

    def __init__(self, values: object = NO_DATA, *, bins: int = 64, **fields: object) -> None:
        if values is NO_DATA:
            super().__init__(**fields)
        else:
            self._begin(lambda: binning.begin(values, bins), fields)

    @model_validator(mode="after")
    def _one_more_edge_than_counts(self) -> Histogram:
        if len(self.edges) != len(self.counts) + 1 or not 1 <= len(self.counts) <= binning.MAX_BINS:
            raise ValueError(f"a histogram has 1 to {binning.MAX_BINS} counts, and one more edge")
        return self

    def quantile(self, q: float) -> float | None:
        """The value below which the share `q` lies, exact to within one bin. None if nothing was binned."""
        below = np.cumsum([0, *self.counts])
        if not below[-1]:
            return None
        estimate = float(np.interp(q * below[-1], below, self.edges))
        return estimate if self.min is None or self.max is None else min(max(estimate, self.min), self.max)


def histograms_of(named: Iterable[tuple[str, object]], bins: int = 64) -> dict[str, Histogram]:
    """A `Histogram` of each array, by its name. For many small arrays this takes far less time."""
    return {name: unfinished(Histogram, later) for name, later in binning.begin_each(named, bins).items()}


def counted(edges: Any, counts: Any, most: int = binning.MAX_BINS, **stats: Any) -> Histogram:
    """A histogram of bins that are counted already. Where there are too many, neighbours are joined."""
    if len(edges) != len(counts) + 1:
        raise ValueError(f"{len(counts)} counts do not fit {len(edges) - 1} bins")
    firsts = np.arange(0, len(counts), math.ceil(len(counts) / most))
    joined = np.add.reduceat(np.asarray(counts, float), firsts)
    kept = np.asarray(edges, float)[[*firsts, -1]]
    return Histogram(edges=kept.tolist(), counts=np.rint(joined).astype(int).tolist(), **stats)
