"""Several runs' curves as one: their mean, and a band that holds all their values. Pure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_PARTS = 1_000


@dataclass(frozen=True)
class Band:
    """At each of the rising `positions`: the mean, the lowest and the highest value, and how many runs have one."""

    positions: Floats
    mean: Floats
    lowest: Floats
    highest: Floats
    runs: Floats

    @classmethod
    def of_curve(cls, positions: Floats, values: Floats) -> Band:
        """Of one run's finite values."""
        finite = np.isfinite(values)
        kept = values[finite]
        return cls(positions[finite], kept, kept, kept, np.ones(len(kept))).condensed()

    @classmethod
    def across(cls, bands: Iterable[Band]) -> Band:
        """A run counts from its first point to its last, and on a straight line between two of its points."""
        parts = [band for band in bands if len(band.positions)]
        grid = np.unique(np.concatenate([np.empty(0), *(band.positions for band in parts)]))
        total = np.zeros(len(grid))
        runs = np.zeros(len(grid))
        lowest = np.full(len(grid), np.inf)
        highest = np.full(len(grid), -np.inf)
        for band in parts:
            within = (grid >= band.positions[0]) & (grid <= band.positions[-1])
            at = grid[within]
            runs[within] += 1
            total[within] += np.interp(at, band.positions, band.mean)
            lowest[within] = np.minimum(lowest[within], np.interp(at, band.positions, band.lowest))
            highest[within] = np.maximum(highest[within], np.interp(at, band.positions, band.highest))
        return cls(grid, total / runs, lowest, highest, runs).condensed()

    def condensed(self) -> Band:
        """With one point for each position, and no more than a picture can show. No extreme is lost."""
        starts = np.flatnonzero(np.diff(self.positions, prepend=-np.inf) > 0)
        if len(starts) == len(self.positions) <= _PARTS:
            return self
        if len(starts) > _PARTS:  # the first and the last stay by themselves, so that the curve keeps its ends
            inner = np.linspace(1, len(starts) - 1, _PARTS - 1).astype(np.int64)
            starts = starts[np.concatenate([[0], inner])]
        counts = np.diff(starts, append=len(self.positions))
        middles = (self.positions[starts] + self.positions[starts + counts - 1]) / 2
        return Band(
            positions=middles,
            mean=np.add.reduceat(self.mean, starts) / counts,
            lowest=np.minimum.reduceat(self.lowest, starts),
            highest=np.maximum.reduceat(self.highest, starts),
            runs=np.minimum.reduceat(self.runs, starts),
        )
