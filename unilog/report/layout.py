"""Where each series goes on the page. The order is also that in which series get room in the file."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from unilog.report.data import Kind, Panel, Section

_PHASES = ("train", "train_epoch", "val", "test")
_ASIDE = {
    "Best so far": re.compile(r"best/"),
    "Other curves": re.compile(r"epoch$|nonfinite/|val_batch/|rank\d+/"),
    "System and speed": re.compile(r"system/|perf/"),
}
_MEDIA: dict[Kind, str] = {
    "result": "Matrices and curves",
    "picture": "Pictures",
    "table": "Tables",
    "histogram": "Histograms",
    "text": "Text",
}
_FAMILY = 10  # metrics with one prefix, from which on they get a section


@dataclass(frozen=True)
class Place:
    panel: Panel
    phase: str
    rank: int


class Layout:
    """Empty panels in their sections, for all runs' series of each kind."""

    def __init__(self, series: Mapping[Kind, Collection[str]]) -> None:
        self.sections: list[Section] = []
        self.places: dict[tuple[Kind, str], Place] = {}
        curves = sorted(series.get("curve", ()), key=_natural)
        main, families = _metrics(name for name in curves if not is_aside(name))
        self._add("curve", "Curves", main, folded=False)
        for kind, title in _MEDIA.items():
            self._add(kind, title, _each_alone(sorted(series.get(kind, ()), key=_natural)), folded=False)
        for prefix, family in families.items():
            self._add("curve", f"{prefix}/", family, folded=True)
        for title, pattern in _ASIDE.items():
            self._add("curve", title, _each_alone(filter(pattern.match, curves)), folded=True)

    def in_order(self, kind: Kind, series: Iterable[str]) -> list[str]:
        """Those of `series` that have a place."""
        placed = [name for name in series if (kind, name) in self.places]
        return sorted(placed, key=lambda name: self.places[kind, name].rank)

    def _add(self, kind: Kind, title: str, panels: Mapping[str, list[str]], folded: bool) -> None:
        section = Section(title, folded and bool(self.sections), [Panel(kind, name) for name in panels])
        for panel in section.panels:
            for series in panels[panel.title]:
                self.places[kind, series] = Place(panel, split_phase(series)[0], len(self.places))
        if panels:
            self.sections.append(section)


def is_aside(series: str) -> bool:
    """Whether it is a curve that unilog adds, and no result of the training."""
    return any(pattern.match(series) for pattern in _ASIDE.values())


def split_phase(series: str) -> tuple[str, str]:
    """The phase, which is empty if there is none, and the metric."""
    phase, _, metric = series.partition("/")
    return (phase, metric) if phase in _PHASES and metric else ("", series)


def _metrics(curves: Iterable[str]) -> tuple[dict[str, list[str]], dict[str, dict[str, list[str]]]]:
    """The series of each metric: the loss, the validated ones, the rest. Large families are apart, by prefix."""
    metrics = defaultdict(list)
    for series in curves:
        metrics[split_phase(series)[1]].append(series)
    order = sorted(
        metrics, key=lambda name: (name.lower() != "loss", f"val/{name}" not in metrics[name], _natural(name))
    )
    prefixed: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for name in order:
        if "/" in name:
            prefixed[name.partition("/")[0]][name] = metrics[name]
    families = {prefix: family for prefix, family in prefixed.items() if len(family) >= _FAMILY}
    main = {name: metrics[name] for name in order if name not in families.get(name.partition("/")[0], ())}
    return main, families


def _each_alone(series: Iterable[str]) -> dict[str, list[str]]:
    return {name: [name] for name in series}


def _natural(name: str) -> tuple[str, str]:
    """Sorts ``layer2`` before ``layer10``."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name.lower()), name
