"""The Table kind."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from unilog.loggables import device
from unilog.loggables.base import NO_DATA, REMARK, Blob, Fields, Later, Value, pending, remark_on, settle
from unilog.loggables.media import Audio, Image, Video, is_picture
from unilog.util import limits
from unilog.util.text import as_csv, encodable

Cell = bool | int | float | str | None | Image | Audio | Video


class MediaCell(Value):
    """A backend that names this among its `kinds` shows the pictures, sounds and videos in a table's cells itself."""


class Table(Value):
    """A table, as in ``run.log({"guesses": Table({"truth": [1, 2], "guess": [1, 7]})})``.

    Args:
        rows: A list of rows or of dicts, a dict of columns, a dict of labelled rows, a matrix or a DataFrame,
            whose labelled index becomes the first column. A cell may hold an `Image`, `Audio` or `Video`.
        columns: The columns' names, where `rows` has none.
    """

    kind: Literal["table"] = "table"
    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]

    def __init__(self, rows: object = NO_DATA, columns: Sequence[str] | None = None, kind: str | None = None) -> None:
        if kind is not None:
            Value.__init__(self, kind=kind, columns=columns, rows=rows)
        else:
            self._begin(lambda: _begin(() if rows is NO_DATA else rows, columns))

    def media(self) -> dict[tuple[int, int], Image | Audio | Video]:
        """The cells that hold media, by row and column."""
        rows = enumerate(self.rows)
        return {
            (y, x): cell for y, row in rows for x, cell in enumerate(row) if isinstance(cell, Image | Audio | Video)
        }

    def to_csv(self, describe: Callable[[Blob], str] = lambda cell: cell.path) -> str:
        """The table as CSV in which no spreadsheet takes a cell for a formula. `describe` gives the text for media."""
        rows = ([describe(cell) if isinstance(cell, Blob) else cell for cell in row] for row in self.rows)
        return as_csv((self.columns, *rows))


def _begin(source: Any, columns: Iterable[object] | None) -> Later:
    if hasattr(source, "shape"):
        limits.check(math.prod(source.shape), limits.TABLE_CELLS, "cells")
    names = None if columns is None else list(columns)
    if device.is_torch(source) or device.is_jax(source):
        copied = device.copy(source)
        if isinstance(copied, device.OnDevice):
            return Later(lambda: _snapshot(copied.get(), names).finish(), copied, source.nbytes)
        return _snapshot(copied, names)
    return _snapshot(source, names)


def _snapshot(source: Any, columns: list[object] | None) -> Later:
    if hasattr(source, "itertuples"):
        columns, source = _of_frame(source, columns)
    elif isinstance(source, Mapping) and any(isinstance(row, Mapping) for row in source.values()):
        source = [{"": label, **(row if isinstance(row, Mapping) else {label: row})} for label, row in source.items()]
    elif isinstance(source, Mapping):
        columns = list(source)
        source = zip(*map(_listed, source.values()), strict=True)
    rows = _listed(source)
    if rows and isinstance(rows[0], Mapping):
        columns = columns or list(dict.fromkeys(key for row in rows for key in row))
        rows = [[row.get(column) for column in columns] for row in rows]
    if columns is None:
        columns = list(range(len(rows[0]) if rows else 0))
    limits.check(len(rows) * len(columns), limits.TABLE_CELLS, "cells")
    if any(len(row) != len(columns) for row in rows):
        raise ValueError(f"every row of the table needs {len(columns)} cells, one for each column")
    cells = [[_cell(value) for value in row] for row in rows]
    media = [value for row in cells for value in row if isinstance(value, Blob)]
    limits.check(len(media), limits.TABLE_MEDIA, "pictures, sounds and videos")
    unfinished = [later for later in map(pending, media) if later is not None]
    nbytes = sum(len(value) if isinstance(value, str) else 8 for row in cells for value in row)
    nbytes += sum(later.nbytes for later in unfinished)
    limits.check(nbytes, limits.VALUE_BYTES, "bytes")
    fields: Fields = {"columns": [encodable(str(name)) for name in columns], "rows": cells}
    if not media:
        return Later(lambda: fields, nbytes=nbytes)
    waits_for = next((later.waits_for for later in reversed(unfinished) if later.waits_for is not None), None)
    return Later(lambda: {**fields, REMARK: _settle_media(cells)}, waits_for, nbytes, encodes=True)


def _of_frame(frame: Any, columns: list[object] | None) -> tuple[list[object], Iterable[Sequence[object]]]:
    """A DataFrame's columns and rows. An index counts if it has a name, or labels other than row numbers."""
    index = frame.index
    if columns is None:
        columns = [
            "/".join(filter(None, map(str, name))) if isinstance(name, tuple) else name for name in frame.columns
        ]
    rows = frame.itertuples(index=False)
    if not len(index) or (index.names == [None] and index.dtype.kind in "iu"):
        return columns, rows
    if len(columns) == frame.shape[1]:
        columns = [*("" if name is None else name for name in index.names), *columns]
    return columns, ((*(label if index.nlevels > 1 else [label]), *row) for label, row in zip(index, rows, strict=True))


def _settle_media(cells: list[list[Cell]]) -> str:
    """Encode the cells' media, and empty those that are bad. Returns the first thing that was wrong."""
    remarks = []
    for number, row in enumerate(cells):
        for place, cell in enumerate(row):
            if isinstance(cell, Blob):
                try:
                    settle(cell)
                    remark = remark_on(cell)
                except (ValueError, OSError) as error:
                    row[place] = None
                    remark = f"a cell is left empty: {error}"
                remarks += [f"in row {number}, {remark}"] * bool(remark)
    return remarks[0] if remarks else ""


def _listed(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _cell(value: object) -> Cell:
    if value is None or type(value) is int or isinstance(value, Image | Audio | Video):
        return value
    if isinstance(value, Value):
        raise ValueError(f"a cell holds a number, a text, an Image, Audio or Video, and no {type(value).__name__}")
    if not isinstance(value, str | float) and is_picture(value):
        return Image(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return encodable(str(value))
