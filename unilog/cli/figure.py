"""Draws runs' curves into a file."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unilog.journal.names import BEST, EPOCH, is_bookkeeping
from unilog.loggables.device import Array
from unilog.reading import thinning
from unilog.reading.bands import Band, Floats
from unilog.reading.history import History
from unilog.reading.names import choose_series
from unilog.util.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_POINTS = 2_000
_MAX_PANELS = 12
_MAX_CHOSEN_PANELS = 60
_MAX_OVERLAID = 4  # with more runs, or with bands, each phase gets a panel of its own
_MAX_IN_LEGEND = 100
_MAX_MARKED = 40  # points of a curve
_LABEL_LENGTH = 60
_STYLES: dict[str, dict[str, object]] = {
    "train": {"linewidth": 1, "alpha": 0.45},
    "train_epoch": {"linewidth": 1.6},
    "val": {"linewidth": 1.6, "linestyle": "--", "marker": "o", "markersize": 3.5},
    "test": {"linestyle": "none", "marker": "*", "markersize": 10},
}
_APART: dict[str, object] = {"linewidth": 1.2}
_UNITS = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}
_LABELS = {"train_epoch": "train, epoch mean"}


class Curve(NamedTuple):
    """One run's line in a panel. `run` is the run's place among those drawn."""

    run: int
    phase: str
    series: str


@dataclass(frozen=True)
class Entry:
    """What has one colour and one label: a run, or a group of runs. They are given by their places."""

    label: str
    runs: list[int]


@dataclass(frozen=True)
class View:
    every: int | str = 1
    x: str | None = None
    log: bool = False


def thin(steps: Array, values: Array) -> tuple[Array, Array]:
    """No more points than a picture can show, and no spike lost."""
    kept = thinning.thin(values, _MAX_POINTS)
    return steps[kept], values[kept]


def panels(histories: Sequence[History], globs: Sequence[str], every: int | str) -> dict[str, list[Curve]]:
    """The curves of each metric: the loss first, then those that were validated."""
    names = [list(history.contents.curves(every)) for history in histories]
    known = set().union(*names)
    wanted = set(choose_series(globs, known, histories)) if globs else set(filter(_is_usual, known))
    found = defaultdict(list)
    for number, own in enumerate(names):
        for series in filter(wanted.__contains__, own):
            phase, _, name = series.partition("/")
            if phase in _STYLES and name:
                found[name].append(Curve(number, phase, series))
            else:
                found[series].append(Curve(number, "train", series))
    if not found:
        raise ValueError("There are no curves to draw yet.")
    order = sorted(found, key=lambda name: (name != "loss", all(one.phase != "val" for one in found[name]), name))
    return {name: found[name] for name in order}


def _is_usual(series: str) -> bool:
    return series != EPOCH and not series.startswith(BEST) and not is_bookkeeping(series)


def _by_series(metrics: dict[str, list[Curve]], chosen: bool) -> dict[str, list[Curve]]:
    """A panel for each phase. The means of epochs repeat the training curve, so they have one only if `chosen`."""
    found = defaultdict(list)
    for curves in metrics.values():
        trained = any(curve.phase == "train" for curve in curves)
        for curve in sorted(curves, key=lambda curve: list(_STYLES).index(curve.phase)):
            if chosen or not (trained and curve.phase == "train_epoch"):
                found[curve.series].append(curve)
    return dict(found)


class Plot:
    """A figure with a panel for each metric, or with many runs or a group one for each series."""

    def __init__(self, histories: Sequence[History], entries: Sequence[Entry], view: View) -> None:
        self._histories = histories
        self._entries = entries
        self._view = view
        self._overlaid = len(histories) == len(entries) <= _MAX_OVERLAID
        self._palette = _palette(len(entries))

    def draw(self, globs: Sequence[str]) -> Figure:
        from matplotlib.figure import Figure
        from matplotlib.ticker import FuncFormatter

        found = self._panels(globs)
        columns = 2 if len(found) == 4 else min(len(found), 3)
        rows = math.ceil(len(found) / columns)
        size = (max(4.4 * columns, 7 if self._overlaid else 9), (3.2 if rows > 1 or self._overlaid else 4.4) * rows)
        figure = Figure(figsize=size, dpi=130, layout="constrained")
        x = self._view.x or "step"
        for place, (name, curves) in enumerate(found.items(), 1):
            axes = figure.add_subplot(rows, columns, place, yscale="log" if self._view.log else "linear")
            axes.set_title(_label(name), parse_math=False)
            axes.set_xlabel("seconds" if x.lower() == "time" else _label(x), parse_math=False)
            axes.xaxis.set_major_formatter(FuncFormatter(_tick))
            axes.grid(alpha=0.25)
            self._draw_panel(axes, curves)
        if len(self._entries) == 1:
            figure.suptitle(_label(self._entries[0].label), parse_math=False)
        self._draw_legend(figure, {curve.phase for curves in found.values() for curve in curves})
        return figure

    def _panels(self, globs: Sequence[str]) -> dict[str, list[Curve]]:
        found = panels(self._histories, globs, self._view.every)
        if self._view.x and not globs and len(found) > 1:
            found.pop(self._view.x.removeprefix("train/"), None)  # against itself it is a straight line
        if not self._overlaid:
            found = _by_series(found, chosen=bool(globs))
        most = _MAX_CHOSEN_PANELS if globs else _MAX_PANELS
        if len(found) > most:
            print(f"Drawing {most} of {len(found):,} metrics. Choose others with --metric.")
        return dict(list(found.items())[:most])

    def _draw_panel(self, axes: Axes, curves: Sequence[Curve]) -> None:
        alone = all(curve.phase == "train" for curve in curves)
        for number, entry in enumerate(self._entries):
            by_series = defaultdict(list)
            for curve in curves:
                if curve.run in entry.runs:
                    by_series[curve.series].append(curve)
            for members in by_series.values():
                phase = members[0].phase
                style = dict(_STYLES[phase] if self._overlaid or phase == "test" else _APART)
                style["color"] = self._colour(number, phase)
                if alone:
                    style["alpha"] = 1
                if len(entry.runs) == 1:
                    self._draw_run(axes, members[0], style)
                else:
                    self._draw_group(axes, members, style)

    def _points(self, curve: Curve) -> tuple[Floats, Floats]:
        contents = self._histories[curve.run].contents
        values = contents.curves(self._view.every)[curve.series].values
        return contents.positions(curve.series, self._view.x, self._view.every), values

    def _draw_run(self, axes: Axes, curve: Curve, style: dict[str, object]) -> None:
        positions, values = thin(*self._points(curve))
        axes.plot(positions, values, **_fitted(style, len(values)))
        self._mark_not_finite(axes, positions, values, style["color"])
        self._mark_incidents(axes, curve, style["color"])

    def _draw_group(self, axes: Axes, curves: Sequence[Curve], style: dict[str, object]) -> None:
        """Where some of the runs have no values, the mean is of the others, and is dotted."""
        bands = []
        for curve in curves:
            positions, values = self._points(curve)
            bands.append(Band.of_curve(positions, values))
            self._mark_not_finite(axes, *thin(positions, values), style["color"])
            self._mark_incidents(axes, curve, style["color"])
        band = Band.across(bands)
        whole = band.runs == len(curves)
        colour = style["color"]
        style = _fitted(style, int(whole.sum()))
        if style.get("linestyle") == "none" or len(band.positions) == 1:
            axes.vlines(band.positions, band.lowest, band.highest, color=colour, alpha=0.4)
            axes.plot(band.positions, band.mean, **style)
            return
        axes.fill_between(band.positions, band.lowest, band.highest, color=colour, alpha=0.16, linewidth=0)
        axes.plot(band.positions, np.where(whole, band.mean, np.nan), **style)
        if not whole.all():
            beside_gap = np.convolve(~whole, np.ones(3))[1:-1] > 0
            axes.plot(band.positions, np.where(beside_gap, band.mean, np.nan), ":", color=colour, linewidth=1.2)

    def _mark_not_finite(self, axes: Axes, positions: Floats, values: Floats, colour: object) -> None:
        """Mark the values that are not finite, with crosses along the top."""
        if len(marked := positions[~np.isfinite(values)]):
            colour = "red" if len(self._entries) == 1 else colour
            axes.plot(marked, np.full(len(marked), 0.98), "x", color=colour, transform=axes.get_xaxis_transform())

    def _mark_incidents(self, axes: Axes, curve: Curve, colour: object) -> None:
        """Draw a dashed line at each incident of the curve."""
        history = self._histories[curve.run]
        if not (marked := [incident.step for incident in history.incidents if incident.series == curve.series]):
            return
        steps = history.contents.curves(self._view.every)[curve.series].steps
        colour = "red" if len(self._entries) == 1 else colour
        for position in np.interp(marked, steps, self._points(curve)[0]):
            axes.axvline(position, color=colour, linestyle="--", linewidth=0.8, gid="incident")

    def _colour(self, entry: int, phase: str) -> object:
        return {"val": "C1", "test": "C2"}.get(phase, "C0") if len(self._histories) == 1 else self._palette[entry]

    def _draw_legend(self, figure: Figure, phases: set[str]) -> None:
        """Below the panels, in as many columns as fit. The figure grows by its height."""
        from matplotlib.lines import Line2D

        single = len(self._entries) == 1
        labels = [] if single else [_label(entry.label) for entry in self._entries[:_MAX_IN_LEGEND]]
        lines = [Line2D([], [], color=colour, linewidth=3) for colour in self._palette[: len(labels)]]
        if len(self._entries) > _MAX_IN_LEGEND:
            labels.append(f"and {len(self._entries) - _MAX_IN_LEGEND:,} more")
            lines.append(Line2D([], [], linestyle="none"))
        for phase, style in _STYLES.items():
            if phase in phases and self._overlaid:
                labels.append(_LABELS.get(phase, phase))
                lines.append(Line2D([], [], color=self._colour(0, phase) if single else "gray", **style))
        if not labels:
            return
        font = 10 if len(labels) <= 12 else 8
        even = {math.ceil(len(labels) / rows) for rows in range(1, len(labels) + 1)}
        for columns in sorted((columns for columns in even if columns <= 10), reverse=True):
            legend = figure.legend(
                lines, [" "] * len(labels), loc="outside lower center", ncols=columns, frameon=False, fontsize=font
            )
            for text, label in zip(legend.get_texts(), labels, strict=True):  # given at once, "_a" would be left out
                text.set(text=label, parse_math=False)
            extent = legend.get_window_extent()
            if extent.width <= 0.98 * figure.bbox.width or columns == 1:
                break
            legend.remove()
        figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi + 0.3)


def _fitted(style: dict[str, object], points: int) -> dict[str, object]:
    """One point needs a marker to be seen, and many would hide their line."""
    if points == 1:
        return {"marker": "o", "markersize": 4, **style}
    return {**style, "marker": ""} if points > _MAX_MARKED and style.get("linestyle") != "none" else style


def _tick(position: float, _: object) -> str:
    """Steps and tokens run to many digits."""
    unit = next((unit for unit, size in _UNITS.items() if abs(position) >= size), "")
    return f"{position / _UNITS.get(unit, 1):.10g}{unit}"


def _palette(count: int) -> list[object]:
    """No colour comes twice. Past twenty they run from blue to red, so the order of the runs can be seen."""
    from matplotlib import colormaps
    from matplotlib.colors import LinearSegmentedColormap

    if count <= 20:
        paired = colormaps["tab20"].colors
        return [*paired[::2], *paired[1::2]][:count]
    rainbow = LinearSegmentedColormap.from_list("runs", colormaps["turbo"].colors, N=count)
    return [rainbow(number) for number in range(count)]


def _label(text: str) -> str:
    """Cut in the middle, since names of a sweep often differ only at their end."""
    text = printable(text)
    half = _LABEL_LENGTH // 2
    return text if len(text) <= _LABEL_LENGTH else f"{text[:half]}…{text[1 - half :]}"
