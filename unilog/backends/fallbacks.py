"""Plainer forms of the kinds that a tracker has no type for. Each backend's choice of kind ends in `as_text`."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable

from unilog.loggables import (
    Artifact,
    Blob,
    Counted,
    Dataset,
    File,
    HParams,
    Html,
    Image,
    MediaCell,
    Model,
    Overlay,
    Table,
    Text,
    Value,
)
from unilog.loggables.artifact import location, pointer

Kinds = Collection[type[Value]]

_CELLS_APART = 50  # media of one table, each of which becomes a series


def plainer(name: str, value: Value, kinds: Kinds) -> dict[str, Value]:
    """The series that stand for `value` on a backend that takes only `kinds`. Where none can, it stays as it is."""
    if isinstance(value, Image) and Overlay not in kinds and Image in kinds:
        caption = {f"{name}/caption": Text(value.caption)} if value.caption and Text in kinds else {}
        return {name: value.drawn(), **caption}
    if isinstance(value, Table) and MediaCell not in kinds and value.media():
        return _taken_apart(name, value, kinds)
    forms: dict[str, Value] = {}
    if type(value) in kinds:
        pass
    elif isinstance(value, Counted):
        forms = {name: value.drawn(), f"{name}/table": value.table()}
    elif isinstance(value, Html) and File in kinds:
        forms = {name: File(value.data, "page.html")}
    elif isinstance(value, Model) and Artifact in kinds:
        forms = {name: Artifact(value.path, name=value.name, size=value.size)}
    elif isinstance(value, Html | Model | Dataset):
        forms = {name: Text(as_text(value)) if Text in kinds else Table([[as_text(value)]], [value.kind])}
    return {name: form for name, form in forms.items() if type(form) in kinds} or {name: value}


def _taken_apart(name: str, table: Table, kinds: Kinds) -> dict[str, Value]:
    """Each of the first media becomes a series, whose name its cell holds. The others' cells say where they lie."""
    rows = [list(row) for row in table.rows]
    apart: dict[str, Value] = {}
    for number, ((y, x), cell) in enumerate(table.media().items()):
        if number < _CELLS_APART and type(cell) in kinds:
            column = table.columns[x] if table.columns.count(table.columns[x]) == 1 else x
            rows[y][x] = series = f"{name}/{column}/{y}"
            apart |= plainer(series, cell, kinds)
        else:
            rows[y][x] = as_text(cell)
    return {name: Table(rows, table.columns), **apart}


def as_text(value: Value) -> str:
    """Any value as text: a table as Markdown, a file as the place where it lies, and the rest as JSON."""
    if isinstance(value, Text):
        return value.text
    if isinstance(value, Table):
        return _as_markdown(value)
    if isinstance(value, Dataset):
        return f"{value.name}{f', version {value.version},' if value.version else ''} lies at {value.source}"
    if isinstance(value, Artifact):
        return pointer(value.name, location(value), value.replaceable)
    if isinstance(value, Blob):
        return pointer(value.name if isinstance(value, File) else type(value).__name__, value.path, replaceable=False)
    return json.dumps(value.values if isinstance(value, HParams) else value.model_dump(), indent=2, ensure_ascii=False)


def distinct(columns: Iterable[str]) -> list[str]:
    """For a tracker whose tables cannot have a name twice."""
    names: dict[str, None] = {}
    for name in columns:
        while name in names:
            name += "_"
        names[name] = None
    return list(names)


def as_code(text: str) -> str:
    """Markdown that shows `text` as it is."""
    if not re.search(r"[^\w .,:;?'\"()/%]|\b_|^\d+\.|  ", text):
        return text
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _as_markdown(table: Table) -> str:
    def row(cells: Iterable[object]) -> str:
        texts = (" ".join(str("" if cell is None else cell).split()) for cell in cells)
        return "| " + " | ".join(re.sub(r"[<>&|*`\[\]\\]", lambda m: f"&#{ord(m[0])};", t) for t in texts) + " |"

    return "\n".join([row(table.columns), "|" + " --- |" * len(table.columns), *map(row, table.rows)])
