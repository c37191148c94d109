"""The table of runs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unilog.loggables.hparams import Leaf
from unilog.reading.history import History
from unilog.reading.runs import differing, labels
from unilog.report.data import Column, RunRow
from unilog.util.text import encodable, shorten

_HPARAMS = 100
_METRICS = 30
_SHARED = 1_000
_TEXT_LENGTH = 300
_EXACT = 2**53  # JavaScript rounds larger whole numbers


@dataclass
class Table:
    runs: list[RunRow]
    columns: list[Column] = field(default_factory=list)
    shared: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def table_of(histories: Sequence[History], metrics: Sequence[str]) -> Table:
    """With the last values of the first of `metrics`."""
    table = Table([_row(history, label) for history, label in zip(histories, labels(histories), strict=True)])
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
    table.columns += [Column("metric", name, _cells(name, lasts)) for name in results[:_METRICS]]

    for names, most, what in (
        (differ, _HPARAMS, "hyperparameters that differ"),
        (same, _SHARED, "hyperparameters that all runs share"),
        (results, _METRICS, "last values"),
    ):
        if len(names) > most:
            table.notes.append(f"The table has {most:,} of the {len(names):,} {what}.")
    return table


def _row(history: History, label: str) -> RunRow:
    summary = history.contents.summary
    seconds = sum(attempt.end_time - attempt.start_time for attempt in summary.attempts)
    return RunRow(encodable(label), encodable(history.id), history.status, summary.created, seconds)


def _cells(name: str, rows: Sequence[Mapping[str, Leaf]]) -> list[Leaf]:
    return [_cell(row[name]) if name in row else None for row in rows]


def _cell(value: Leaf) -> Leaf:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "+∞" if value > 0 else "-∞"
    if isinstance(value, float) or (type(value) is int and abs(value) <= _EXACT):
        return value
    return shorten(str(value), _TEXT_LENGTH)
