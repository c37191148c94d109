"""The table of runs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from unilog.journal.entries import Mode
from unilog.loggables.hparams import Leaf
from unilog.reading.history import History
from unilog.reading.runs import differing, labels
from unilog.report.data import Column, Reading, RunRow
from unilog.report.story import parent_among, story_of
from unilog.util.text import encodable, shorten

_HPARAMS = 100
_METRICS = 30
_SHARED = 1_000
_TEXT_LENGTH = 300
_LOWER_IS_BETTER = re.compile(r"(?i)loss|err|perplex|(?<![a-z])(r?mse|mae|mape|ppl|[wc]er|fid|nll)(?![a-z])")
_HIGHER_IS_BETTER = re.compile(
    r"(?i)acc|score|reward|return|precision|recall|success|(?<![a-z])(f1|au(ro|pr)?c|m?ap|m?iou|dice|bleu|rouge|r2|psnr|ssim|top)"
)
_EXACT = 2**53  # JavaScript rounds larger whole numbers


@dataclass
class Table:
    runs: list[RunRow]
    columns: list[Column] = field(default_factory=list)
    shared: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def table_of(histories: Sequence[History], metrics: Sequence[str], x: str | None) -> Table:
    """With the last, highest and lowest values of the first of `metrics`."""
    names = list(map(encodable, labels(histories)))
    table = Table([_row(history, histories, names, name, x) for history, name in zip(histories, names, strict=True)])
    table.columns.append(Column("run", "steps", [history.step for history in histories]))
    if any("group" in history.tags for history in histories):
        table.columns.append(Column("run", "group", _cells("group", [history.tags for history in histories])))

    settings = [history.hparams for history in histories]
    differ = differing(settings)
    table.columns += [Column("hparam", name, _cells(name, settings)) for name in differ[:_HPARAMS]]
    same = sorted(settings[0].keys() - set(differ))
    table.shared = {name: shorten(str(settings[0][name]), _TEXT_LENGTH) for name in same[:_SHARED]}

    lasts = [history.contents.summary.last_values(history.dir) for history in histories]
    results = [name for name in metrics if any(name in last for last in lasts)]
    table.columns += [_metric(name, histories, lasts) for name in results[:_METRICS]]

    for names, most, what in (
        (differ, _HPARAMS, "hyperparameters that differ"),
        (same, _SHARED, "hyperparameters that all runs share"),
        (results, _METRICS, "last values"),
    ):
        if len(names) > most:
            table.notes.append(f"The table has {most:,} of the {len(names):,} {what}.")
    return table


def _row(history: History, histories: Sequence[History], names: Sequence[str], label: str, x: str | None) -> RunRow:
    summary = history.contents.summary
    seconds = sum(attempt.end_time - attempt.start_time for attempt in summary.attempts)
    story, parent = story_of(history, histories, names, x), parent_among(history, histories)
    return RunRow(label, encodable(history.id), history.status, summary.created, seconds, story, parent)


def _metric(name: str, histories: Sequence[History], lasts: Sequence[Mapping[str, float]]) -> Column:
    last, highest, lowest = Reading(_cells(name, lasts), []), Reading([], []), Reading([], [])
    for history in histories:
        curve = history.contents.curves().get(name)
        last.steps.append(int(curve.steps[-1]) if curve is not None and len(curve) else None)
        numbers = np.flatnonzero(~np.isnan(curve.values)) if curve is not None else ()
        for reading, pick in ((highest, np.argmax), (lowest, np.argmin)):
            index = numbers[pick(curve.values[numbers])] if curve is not None and len(numbers) else None
            reading.cells.append(None if curve is None or index is None else _cell(float(curve.values[index])))
            reading.steps.append(None if curve is None or index is None else int(curve.steps[index]))
    return Column(
        "metric", name, last.cells, {"last": last, "highest": highest, "lowest": lowest}, _best(name, histories)
    )


def _best(name: str, histories: Sequence[History]) -> Mode | None:
    """What the runs have declared, or else what the name suggests. It decides only which way the table sorts first."""
    for series in (series for history in histories for series in history.contents.summary.series.values()):
        if "best_of" in series and name in (series["name"], series["best_of"]):
            return "min" if series["reduce"] == "min" else "max"
    return "min" if _LOWER_IS_BETTER.search(name) else "max" if _HIGHER_IS_BETTER.search(name) else None


def _cells(name: str, rows: Sequence[Mapping[str, Leaf]]) -> list[Leaf]:
    return [_cell(row[name]) if name in row else None for row in rows]


def _cell(value: Leaf) -> Leaf:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "+∞" if value > 0 else "-∞"
    if isinstance(value, float) or (type(value) is int and abs(value) <= _EXACT):
        return value
    return shorten(str(value), _TEXT_LENGTH)
