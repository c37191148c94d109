"""MLflow has no histograms, so each becomes some curves. Its web app draws a chart for every one of them."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator

from unilog.loggables import Histogram
from unilog.util.notices import tell
from unilog.util.text import lowered

MANY = 100
"""Histograms in a run, beyond which each new one gets a single curve."""

_QUANTILES = {"p05": 0.05, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p95": 0.95}
_USUAL = (*_QUANTILES, "min", "max")
_FEWER = ("std",)


def _listed(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


Label = Annotated[Literal["p05", "p25", "p50", "p75", "p95", "min", "max", "mean", "std"], BeforeValidator(lowered)]
Labels = Annotated[tuple[Label, ...] | None, BeforeValidator(_listed)]


class Curves:
    """Which curves each histogram of a run gets. One that has begun keeps its curves, also in a continued run."""

    def __init__(self, asked: Sequence[str] | None, stored: Collection[str]) -> None:
        """`stored` holds the keys of the metrics that the run has already."""
        self._asked = asked
        self._labels: dict[str, Sequence[str]] = {}
        self._told = False
        for labels in (_FEWER, _USUAL):
            ending = f"/{labels[0]}"
            self._labels |= {key.removesuffix(ending): labels for key in stored if key.endswith(ending)}

    def meet(self, keys: Iterable[str]) -> None:
        """Take the keys of one step's histograms. Those that are new together are treated alike."""
        new = [key for key in keys if key not in self._labels]
        count = len(self._labels) + len(new)
        self._labels |= dict.fromkeys(new, _FEWER if count > MANY else _USUAL)
        if new and count > MANY and self._asked is None and not self._told:
            self._told = True
            message = (
                f"The run has {count:,} histograms. Beyond {MANY}, MLflow gets only the curve 'std' of each, and the "
                "bins as artifacts. MLflow(histogram_curves=[...]) chooses others."
            )
            tell(logging.INFO, message)

    def of(self, key: str, histogram: Histogram) -> dict[str, float]:
        """By their own keys. `key` must have been met."""
        labels = self._labels[key] if self._asked is None else self._asked
        if labels is _FEWER and histogram.std is None:  # it was given as counts
            labels = ("p50",)
        values = {label: _value(histogram, label) for label in labels} | {"nonfinite": histogram.nonfinite or None}
        return {f"{key}/{label}": value for label, value in values.items() if value is not None}


def _value(histogram: Histogram, label: str) -> float | None:
    value: float | None = histogram.quantile(_QUANTILES[label]) if label in _QUANTILES else getattr(histogram, label)
    return value
