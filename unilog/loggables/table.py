"""The Table kind."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from unilog.loggables import device
from unilog.loggables.base import NO_DATA, Fields, Later, Value
from unilog.util import limits
from unilog.util.text import as_csv, encodable

Cell = bool | int | float | str | None


class Table(Value):
    """A table, as in ``run.log({"guesses": Table({"truth": [1, 2], "guess": [1, 7]})})``.

    Args:
        rows: A list of rows or of dicts, a dict of columns, a matrix or a DataFrame.
        columns: The columns' names, where `rows` has none.
    """

    kind: Literal["table"] = "table"
    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]

    def __init__(self, rows: object = NO_DATA, columns: Sequence[str] | None = None, kind: str = "table") -> None:
        self._begin(lambda: _begin(() if rows is NO_DATA else rows, columns))

    def to_csv(self) -> str:
        """The table as CSV in which no spreadsheet takes a cell for a formula."""
        return as_csv((self.columns, *self.rows))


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
        columns = list(source.columns) if columns is None else columns
        source = source.itertuples(index=False)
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
    nbytes = sum(len(value) if isinstance(value, str) else 8 for row in cells for value in row)
    limits.check(nbytes, limits.VALUE_BYTES, "bytes")
    fields: Fields = {"columns": [encodable(str(name)) for name in columns], "rows": cells}
    return Later(lambda: fields, nbytes=nbytes)


def _listed(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _cell(value: object) -> Cell:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return encodable(str(value))
