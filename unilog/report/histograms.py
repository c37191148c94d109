"""Packs a series of histograms for the page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from unilog.loggables import Histogram
from unilog.reading.thinning import coarse_to_fine
from unilog.report.data import Histograms
from unilog.report.pools import BASE64, Pools
from unilog.report.room import Price

PRICE = Price(series=160, item=130 * BASE64, least=8, most=400)  # for 64 even bins
_COUNT_BYTES = 1.7 * BASE64
_EDGE_BYTES = 7.5 * BASE64
_EVEN = 0.01  # of a bin's width, by which an edge of even bins may have been rounded


@dataclass(frozen=True)
class _Column:
    step: int
    histogram: Histogram
    edges: Sequence[float]


def pack_histograms(
    run: int, logged: Sequence[tuple[int, Histogram]], places: Sequence[float], limit: int, pools: Pools
) -> Histograms:
    """Up to `limit` of them, and fewer if they are large. The widest and the first with a NaN or infinity are kept."""
    histograms = [histogram for _, histogram in logged]
    widest = max(range(len(logged)), key=lambda index: histograms[index].edges[-1] - histograms[index].edges[0])
    first_not_finite = next((index for index, one in enumerate(histograms) if one.nonfinite), widest)
    room = limit * PRICE.item
    chosen: dict[int, _Column] = {}
    for index in dict.fromkeys(chain([len(logged) - 1, widest, first_not_finite], coarse_to_fine(len(logged)))):
        column = _Column(*logged[index], _edges(histograms[index]))
        room -= len(column.edges) * _EDGE_BYTES + len(column.histogram.counts) * _COUNT_BYTES
        if len(chosen) == limit or (room < 0 and len(chosen) >= 3):
            break
        chosen[index] = column
    columns = [chosen[index] for index in sorted(chosen)]
    counts = [
        (one.histogram.nonfinite, len(one.edges), len(one.histogram.counts), *one.histogram.counts) for one in columns
    ]
    return Histograms(
        run=run,
        logged=len(logged),
        count=len(columns),
        x=pools.x.add([*(places[index] for index in sorted(chosen)), *(column.step for column in columns)]),
        y=pools.y.add(np.concatenate([column.edges for column in columns])),
        counts=pools.counts.add(np.concatenate(counts)),
    )


def _edges(histogram: Histogram) -> Sequence[float]:
    """Only the outer two, if the bins are even. None lies beyond the values, so a constant is drawn as a line."""
    edges: Sequence[float] = histogram.edges
    if histogram.min is not None and histogram.max is not None:
        edges = np.clip(edges, histogram.min, histogram.max).tolist()
    with np.errstate(all="ignore"):
        even, width = np.linspace(edges[0], edges[-1], len(edges), retstep=True)
        return (edges[0], edges[-1]) if np.abs(even - edges).max() <= _EVEN * width else edges
