"""Draws a row for each run in the terminal, for `ls`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.filesize import decimal
from rich.segment import Segment, Segments
from rich.style import Style

from unilog.cli import terminal
from unilog.loggables.hparams import Leaf
from unilog.reading.query.columns import (
    AGE,
    CREATED,
    DURATION,
    GROUP,
    NAME,
    SIZE,
    STATUS,
    STEP,
    UNSENT,
    Column,
    Row,
    project_of,
)
from unilog.reading.query.conditions import Query
from unilog.reading.runs import differing, labels

_PARENT = Column("tags", "parent")
_RESULTS = ("val/", "test/", "train/")
_MAX_METRICS = 3
_MAX_BESTS = 2
_MAX_HPARAMS = 4
_GAP = 2  # between two columns
_OWN_HEADERS = {NAME: "run", STEP: "steps", AGE: "age"}


@dataclass(frozen=True)
class _Cells:
    header: str
    cells: list[str]
    styles: list[str] | None = None

    @property
    def width(self) -> int:
        return _GAP + max(map(cell_len, (self.header, *self.cells)))


def print_runs(query: Query, chosen: Sequence[Column]) -> None:
    """Print the `chosen` columns, or else those that the query names and as many others as there is room for."""
    console = terminal.console()
    if chosen:
        _print_grid(console, [_cells(query, column) for column in dict.fromkeys([NAME, *chosen])])
        return
    rows = query.rows
    relations = [column for column in (GROUP, _PARENT) if any(row.get(column) for row in rows)]
    always = list(dict.fromkeys([NAME, STATUS, STEP, AGE, *relations, *query.named]))
    settings = [Column("hparams", name) for name in differing([row.history.hparams for row in rows])]
    optional = [Column("metrics", name) for name in _main_metrics(rows)] + settings[:_MAX_HPARAMS]
    first = [_cells(query, column) for column in always]
    last = [_cells(query, UNSENT)] if UNSENT not in always and any(row.unsent for row in rows) else []
    room = console.width + _GAP - sum(cells.width for cells in (*first, *last))
    fitting = list(_fitting((_cells(query, column) for column in optional if column not in always), room))
    _print_grid(console, [*first, *fitting, *last])
    shown = {cells.header for cells in (*first, *fitting)}
    if hidden := [column.key for column in settings if _header(query, column) not in shown]:
        console.print(terminal.text(f"Also differing: {', '.join(hidden)}"), style="dim")


def _main_metrics(rows: Sequence[Row]) -> list[str]:
    counts = Counter(name for row in rows for name in row.metrics if name.startswith(_RESULTS) or "/" not in name)

    def rank(name: str) -> tuple[int, ...]:
        bare = name.split("/", 1)[-1].lower()
        usual = any(word in bare for word in ("loss", "acc", "f1", "auc", "map", "error", "reward"))
        return (
            bare != "loss" or name.startswith("test/"),
            not usual,
            not name.startswith("val/"),
            -counts[name],
            len(name),
        )

    bests = {name.removeprefix("best/") for row in rows for name in row.metrics if name.startswith("best/")}
    shown = [f"best/{name}" for name in sorted(sorted(bests), key=rank)[:_MAX_BESTS]]
    return shown + sorted(sorted(counts.keys() - {"epoch", "train/lr"}, key=rank)[:_MAX_METRICS])


def _header(query: Query, column: Column) -> str:
    if column in _OWN_HEADERS:
        return _OWN_HEADERS[column]
    header = query.catalogue.header(column)
    return terminal.plain(str(column) if header in _OWN_HEADERS.values() else header)


def _cells(query: Query, column: Column) -> _Cells:
    header = _header(query, column)
    rows = query.rows
    if column == NAME:
        return _Cells(header, _names(rows))
    if column == _PARENT:
        return _Cells(header, _parents(query))
    if column == UNSENT:
        return _Cells(
            header, [terminal.plain(",".join(row.unsent)) for row in rows], [terminal.colour_of("unsent")] * len(rows)
        )
    if column == SIZE:
        return _Cells(header, [decimal(row.size) for row in rows])
    if column == STATUS:
        statuses = [row.history.status for row in rows]
        return _Cells(header, statuses, list(map(terminal.colour_of, statuses)))
    digits = _digits([row.get(column) for row in rows] if column in query.named or column.kind == "hparams" else ())
    return _Cells(header, [_cell(column, row.get(column), digits) if row.has(column) else "" for row in rows])


def _names(rows: Sequence[Row]) -> list[str]:
    histories = [row.history for row in rows]
    projects = list(map(project_of, histories))
    names = [f"{project}/{history.name}" for project, history in zip(projects, histories, strict=True)]
    return [terminal.plain(name, 80) for name in labels(histories, names if len(set(projects)) > 1 else None)]


def _parents(query: Query) -> list[str]:
    names = {row.history.id: row.history.name for row in query.catalogue.rows}
    parents = [row.history.contents.summary.label.parent for row in query.rows]
    return [terminal.plain(one and f"{names.get(one.id, one.id)}@{one.step}", 40) for one in parents]


def _digits(values: Sequence[Leaf]) -> int:
    """Four, or up to eight where neighbours in a ranking would look the same."""
    floats = {value for value in values if isinstance(value, float) and value == value}
    return next((digits for digits in range(4, 8) if len({f"{one:.{digits}g}" for one in floats}) == len(floats)), 8)


def _cell(column: Column, value: Leaf, digits: int) -> str:
    if isinstance(value, float) and column in (AGE, DURATION):
        return terminal.span(value)
    if isinstance(value, float) and column == CREATED:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(value))
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    if column == STEP:
        return f"{value:,}"
    if column.kind == "tags" and not value:
        return "yes"
    return terminal.plain(str(value), 2_000 if column.kind == "fields" else 40)


def _fitting(columns: Iterable[_Cells], room: int) -> Iterator[_Cells]:
    for column in columns:
        if column.width <= room:
            room -= column.width
            yield column


def _print_grid(console: Console, columns: Sequence[_Cells]) -> None:
    """A rich table takes seconds to lay out a thousand rows, and these need no wrapping."""
    lines: list[list[Segment]] = [[] for _ in range(len(columns[0].cells) + 1)]
    for column in columns:
        width = 0 if column is columns[-1] else column.width
        styles = ["bold", *(column.styles or [""] * len(column.cells))]
        for line, cell, style in zip(lines, [column.header, *column.cells], styles, strict=True):
            line.append(Segment(cell + " " * (width - cell_len(cell)), Style.parse(style) if style else None))
    console.print(Segments(segment for line in lines for segment in (*line, Segment.line())), crop=False)
