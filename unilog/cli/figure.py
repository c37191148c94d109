"""Draws runs' curves into a file."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unilog.history import History
from unilog.loggables.device import Array
from unilog.util.text import matches, printable

_BUCKETS = 1_000
_MAX_PANELS = 12
_ASIDE = ("perf/", "nonfinite/", "val_batch/", "rank")
_STYLES: dict[str, dict[str, Any]] = {
    "train": {"linewidth": 1, "alpha": 0.45},
    "train_epoch": {"linewidth": 1.6},
    "val": {"linewidth": 1.6, "linestyle": "--", "marker": "o", "markersize": 3.5},
    "test": {"linestyle": "none", "marker": "*", "markersize": 10},
}
_LABELS = {"train_epoch": "train, epoch mean"}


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


def panels(
    histories: Sequence[History], globs: Sequence[str], every: int | str
) -> dict[str, list[tuple[int, str, str]]]:
    """For each metric, the run, phase and series of its curves."""
    found = defaultdict(list)
    for number, history in enumerate(histories):
        for series in history._read(every):
            if (
                any(matches(series, glob) for glob in globs)
                if globs
                else series != "epoch" and not series.startswith(_ASIDE)
            ):
                phase, _, name = series.partition("/")
                phase, name = (phase, name) if phase in _STYLES and name else ("train", series)
                found[name].append((number, phase, series))
    if not found:
        raise ValueError(f"No series matches {', '.join(globs)}." if globs else "There are no curves to draw yet.")
    order = sorted(found, key=lambda name: (name != "loss", all(phase != "val" for _, phase, _ in found[name]), name))
    return {name: found[name] for name in order}


def draw(histories: Sequence[History], output: Path, globs: Sequence[str], every: int | str, log: bool) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
    except ImportError:
        raise ImportError("unilog plot needs matplotlib. Run: pip install matplotlib") from None
    found = panels(histories, globs, every)
    if len(found) > _MAX_PANELS and not globs:
        print(f"Drawing {_MAX_PANELS} of {len(found)} metrics. Choose others with --metric.")
        found = dict(list(found.items())[:_MAX_PANELS])
    columns = 2 if len(found) == 4 else min(len(found), 3)
    rows = math.ceil(len(found) / columns)
    figure = Figure(figsize=(max(4.4 * columns, 7), 3.2 * rows + 0.6), dpi=130, layout="constrained")
    single, phases = len(histories) == 1, set()
    for place, (name, curves) in enumerate(found.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="step", yscale="log" if log else "linear")
        axes.set_title(printable(name)[:60], parse_math=False)
        axes.grid(alpha=0.25)
        for number, phase, series in curves:
            phases.add(phase)
            steps, values = thin(*np.array(histories[number].scalars(series, every)).T)
            style = _STYLES[phase] | ({"marker": "o"} if len(steps) == 1 and phase != "test" else {})
            style |= {"alpha": 1} if all(other[1] == "train" for other in curves) else {}
            axes.plot(steps, values, color=_colour(number, phase, single), **style)
            axes.plot(
                steps[~np.isfinite(values)],
                np.full((~np.isfinite(values)).sum(), 0.98),
                "rx",
                transform=axes.get_xaxis_transform(),
            )
    keys = [
        (_LABELS.get(p, p), Line2D([], [], color=_colour(0, p, True) if single else "gray", **_STYLES[p]))
        for p in _STYLES
        if p in phases
    ]
    if single:
        figure.suptitle(printable(histories[0].name), parse_math=False)
    else:
        keys = [
            (label, Line2D([], [], color=f"C{n}", linewidth=3)) for n, label in enumerate(_labels(histories))
        ] + keys
    legend = figure.legend(
        [line for _, line in keys],
        [label for label, _ in keys],
        loc="outside lower center",
        ncols=min(len(keys), 2 * columns + 1),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(output)


def _colour(number: int, phase: str, single: bool) -> str:
    return {"val": "C1", "test": "C2"}.get(phase, "C0") if single else f"C{number}"


def _labels(histories: Sequence[History]) -> list[str]:
    counts = Counter(history.name for history in histories)
    return [printable(one.name if counts[one.name] == 1 else f"{one.name} ({one.id})")[:60] for one in histories]
