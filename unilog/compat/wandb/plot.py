"""``wandb.plot``. Matrices and curves become unilog's kinds. Any other chart is its table, and a picture of that."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from unilog import loggables
from unilog.compat.wandb.media import Chart, Table, stand_in_for
from unilog.loggables import device

__all__ = [
    "bar", "confusion_matrix", "histogram", "line", "line_series", "plot_table", "pr_curve", "roc_curve", "scatter",
]  # fmt: skip
STANDS_IN_FOR = frozenset(__all__)


def confusion_matrix(
    probs: object = None, y_true: object = None, preds: object = None, class_names: object = None, title: str = "",
    split_table: bool = False,
) -> Chart:  # fmt: skip
    """A `unilog.ConfusionMatrix`, from scores or from predicted labels."""
    return Chart({"": loggables.ConfusionMatrix(y_true, preds if probs is None else probs, class_names)})


def pr_curve(y_true: object = None, y_probas: object = None, labels: object = None, *_: object, **__: object) -> Chart:
    """A `unilog.PRCurve`."""
    return Chart({"": _curve(loggables.PRCurve, y_true, y_probas, labels)})


def roc_curve(y_true: object = None, y_probas: object = None, labels: object = None, *_: object, **__: object) -> Chart:
    """A `unilog.ROCCurve`."""
    return Chart({"": _curve(loggables.ROCCurve, y_true, y_probas, labels)})


def _curve(kind: Callable[..., object], truth: Any, scores: object, labels: object) -> object:
    """W&B takes any labels, and gives the columns of scores to them in sorted order."""
    truth = device.to_numpy(truth) if device.is_torch(truth) else np.asarray(truth)
    if truth.dtype.kind in "iub":
        return kind(truth, scores, labels)
    found, numbers = np.unique(truth, return_inverse=True)
    return kind(numbers, scores, list(map(str, found)) if labels is None else labels)


def plot_table(vega_spec_name: str, data_table: Table, *_: object, **__: object) -> Chart:
    """Only the table is kept, since the chart's specification lies on W&B."""
    return Chart({"_table": data_table})


def visualize(id: str, value: Table) -> Chart:
    """As `plot_table`, for the charts that W&B has built in."""
    return Chart({"": value})


def line(table: Table, x: str, y: str, stroke: str | None = None, title: str = "", split_table: bool = False) -> Chart:
    """The column `y` against `x`, in one line for each value of `stroke`."""

    def draw(axes: Any, column: Callable[[str], list[Any]]) -> None:
        strokes = column(stroke) if stroke else [None] * len(column(x))
        for one in dict.fromkeys(strokes):
            points = [point for *point, own in zip(column(x), column(y), strokes, strict=True) if own == one]
            axes.plot(*zip(*points, strict=True), label=None if one is None else _plain(one))
        if stroke:
            axes.legend()

    return _chart(table, draw, title, x, y)


def line_series(
    xs: Iterable[Any], ys: Iterable[Iterable[object]], keys: Iterable[str] | None = None, title: str = "",
    xname: str = "x", split_table: bool = False,
) -> Chart:  # fmt: skip
    """Several lines, which share `xs` or have one list of them each."""
    lines, places = list(ys), list(xs)
    names = [f"line_{number}" for number in range(len(lines))] if keys is None else list(keys)
    each = places if places and np.ndim(places[0]) else [places] * len(lines)
    rows = [
        [x, name, y]
        for name, own, values in zip(names, each, lines, strict=False)
        for x, y in zip(own, values, strict=False)
    ]
    return line(Table(["step", "lineKey", "lineVal"], rows), "step", "lineVal", "lineKey", title)


def scatter(table: Table, x: str, y: str, title: str = "", split_table: bool = False) -> Chart:
    """The column `y` against `x`, as dots."""
    return _chart(table, lambda axes, column: axes.scatter(column(x), column(y), s=12), title, x, y)


def bar(table: Table, label: str, value: str, title: str = "", split_table: bool = False) -> Chart:
    """A bar for each row."""
    return _chart(
        table, lambda axes, column: axes.barh([*map(_plain, column(label))], column(value)), title, value, label
    )


def histogram(table: Table, value: str, title: str = "", split_table: bool = False) -> Chart:
    """The distribution of one column."""
    return _chart(table, lambda axes, column: axes.hist(column(value)), title, value, "count")


def _chart(table: Any, draw: Callable[..., object], title: str, x: str, y: str) -> Chart:
    table = stand_in_for(table)
    if importlib.util.find_spec("matplotlib") is None:
        return Chart({"_table": table})
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    try:
        draw(figure.add_subplot(title=_plain(title), xlabel=_plain(x), ylabel=_plain(y)), table.get_column)
    except (ValueError, TypeError) as error:
        return Chart({"_table": table, "": f"The chart could not be drawn from its table: {error}"})
    return Chart({"_table": table, "": figure})


def _plain(text: Sequence[object]) -> str:
    """matplotlib takes what lies between two dollar signs for a formula."""
    return str(text).replace("$", r"\$")
