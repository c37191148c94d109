"""Draws runs' curves into a file."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unilog.loggables.device import Array
from unilog.reading.history import History
from unilog.util.text import matches, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BUCKETS = 1_000
_MAX_PANELS = 12
_ASIDE = ("perf/", "system/", "nonfinite/", "val_batch/", "rank")
_STYLES: dict[str, dict[str, object]] = {
    "train": {"linewidth": 1, "alpha": 0.45},
    "train_epoch": {"linewidth": 1.6},
    "val": {"linewidth": 1.6, "linestyle": "--", "marker": "o", "markersize": 3.5},
    "test": {"linestyle": "none", "marker": "*", "markersize": 10},
}
_LABELS = {"train_epoch": "train, epoch mean"}


class Curve(NamedTuple):
    """One line in a panel. `run` is the run's place among those drawn."""

    run: int
    phase: str
    series: str


def thin(steps: Array, values: Array) -> tuple[Array, Array]:
    """Keeps each bucket's lowest and highest point, so that no spike is lost."""
    if len(values) <= 2 * _BUCKETS:
        return steps, values
    kept = {0, len(values) - 1}
    for bucket in np.array_split(np.arange(len(values)), _BUCKETS):
        finite = np.isfinite(values[bucket])
        kept.update(bucket[~finite][:1])
        if finite.any():
            kept.update(bucket[finite][[values[bucket][finite].argmin(), values[bucket][finite].argmax()]])
    order = sorted(kept)
    return steps[order], values[order]


def panels(histories: Sequence[History], globs: Sequence[str], every: int | str) -> dict[str, list[Curve]]:
    """The curves of each metric: the loss first, then those that were validated."""
    found = defaultdict(list)
    for number, history in enumerate(histories):
        for series in history.contents.curves(every):
            if _is_wanted(series, globs):
                phase, _, name = series.partition("/")
                if phase in _STYLES and name:
                    found[name].append(Curve(number, phase, series))
                else:
                    found[series].append(Curve(number, "train", series))
    if not found:
        raise ValueError(f"No series matches {', '.join(globs)}." if globs else "There are no curves to draw yet.")
    order = sorted(found, key=lambda name: (name != "loss", all(one.phase != "val" for one in found[name]), name))
    return {name: found[name] for name in order}


def _is_wanted(series: str, globs: Sequence[str]) -> bool:
    if globs:
        return any(matches(series, glob) for glob in globs)
    return series != "epoch" and not series.startswith(_ASIDE)


def draw(histories: Sequence[History], output: Path, globs: Sequence[str], every: int | str, log: bool) -> None:
    """Write a figure with a panel for each metric."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("unilog plot needs matplotlib. Run: pip install matplotlib") from None
    found = panels(histories, globs, every)
    if len(found) > _MAX_PANELS and not globs:
        print(f"Drawing {_MAX_PANELS} of {len(found)} metrics. Choose others with --metric.")
        found = dict(list(found.items())[:_MAX_PANELS])
    columns = 2 if len(found) == 4 else min(len(found), 3)
    rows = math.ceil(len(found) / columns)
    figure = Figure(figsize=(max(4.4 * columns, 7), 3.2 * rows + 0.6), dpi=130, layout="constrained")
    for place, (name, curves) in enumerate(found.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="step", yscale="log" if log else "linear")
        axes.set_title(printable(name)[:60], parse_math=False)
        _draw_panel(axes, curves, histories, every)
    if len(histories) == 1:
        figure.suptitle(printable(histories[0].name), parse_math=False)
    phases = {curve.phase for curves in found.values() for curve in curves}
    _draw_legend(figure, histories, phases, per_row=2 * columns + 1)
    figure.savefig(output)


def _draw_panel(axes: Axes, curves: Sequence[Curve], histories: Sequence[History], every: int | str) -> None:
    axes.grid(alpha=0.25)
    for curve in curves:
        steps, values = thin(*np.array(histories[curve.run].scalars(curve.series, every)).T)
        style = dict(_STYLES[curve.phase])
        if len(steps) == 1 and curve.phase != "test":
            style["marker"] = "o"
        if all(other.phase == "train" for other in curves):
            style["alpha"] = 1
        axes.plot(steps, values, color=_colour(curve.run, curve.phase, len(histories) == 1), **style)
        not_finite = steps[~np.isfinite(values)]
        axes.plot(not_finite, np.full(len(not_finite), 0.98), "rx", transform=axes.get_xaxis_transform())


def _draw_legend(figure: Figure, histories: Sequence[History], phases: set[str], per_row: int) -> None:
    from matplotlib.lines import Line2D

    single = len(histories) == 1
    labels = [] if single else _labels(histories)
    lines = [Line2D([], [], color=f"C{number}", linewidth=3) for number in range(len(labels))]
    for phase, style in _STYLES.items():
        if phase in phases:
            labels.append(_LABELS.get(phase, phase))
            lines.append(Line2D([], [], color=_colour(0, phase, single) if single else "gray", **style))
    legend = figure.legend(lines, labels, loc="outside lower center", ncols=min(len(lines), per_row), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _colour(number: int, phase: str, single: bool) -> str:
    return {"val": "C1", "test": "C2"}.get(phase, "C0") if single else f"C{number}"


def _labels(histories: Sequence[History]) -> list[str]:
    counts = Counter(history.name for history in histories)
    return [printable(one.name if counts[one.name] == 1 else f"{one.name} ({one.id})")[:60] for one in histories]
