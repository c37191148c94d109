"""Packs a curve for the page."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from unilog.reading.contents import Curve
from unilog.reading.thinning import Floats, means, thin
from unilog.report.data import Line, NotFinite, Points
from unilog.report.pools import BASE64, Pools
from unilog.report.room import Price

# Deflated, a value takes up to 7.5 bytes and a step about 2. On another axis a position takes as much as a value.
ON_STEPS = Price(series=170, item=9.5 * BASE64, least=60, most=12_000)
ON_OTHER_AXIS = replace(ON_STEPS, item=17 * BASE64)
_POINTS_TO_A_MEAN = 5


def pack_line(run: int, phase: str, positions: Floats, curve: Curve, limit: int, pools: Pools) -> Line:
    """At most `limit` points and means together."""
    values = curve.values
    steps = None if np.array_equal(positions, curve.steps) else curve.steps
    not_finite = tuple(_not_finite(positions, values))
    if len(values) <= limit:
        return Line(run, phase, len(values), _pack(positions, values, pools, steps), None, not_finite)
    stretches = limit // (_POINTS_TO_A_MEAN + 1)
    kept = thin(values, limit - stretches)
    points = _pack(positions[kept], values[kept], pools, None if steps is None else steps[kept])
    return Line(run, phase, len(values), points, _pack(*means(positions, values, stretches), pools), not_finite)


def _pack(positions: Floats, values: Floats, pools: Pools, steps: ArrayLike | None = None) -> Points:
    return Points(
        pools.x.add(positions), pools.y.add(values), len(values), None if steps is None else pools.x.add(steps)
    )


def _not_finite(positions: Floats, values: Floats) -> Iterator[NotFinite]:
    if len(found := positions[np.isnan(values)]):
        yield NotFinite("NaN", len(found), float(found[0]))
    if len(found := positions[values == np.inf]):
        yield NotFinite("+∞", len(found), float(found[0]))
    if len(found := positions[values == -np.inf]):
        yield NotFinite("-∞", len(found), float(found[0]))
