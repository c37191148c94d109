"""The Table kind."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from unilog.loggables.base import NO_DATA, Later, Value
from unilog.util import limits
from unilog.util.text import as_csv, encodable

Cell = bool | int | float | str | None


class Table(Value):
    """Rows with named columns, from a list of rows, a list of dicts, a dict of columns or a DataFrame."""

    kind: Literal["table"] = "table"
    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]

    def __init__(self, rows: Any = NO_DATA, columns: Sequence[str] | None = None, kind: str = "table") -> None:
        self._begin(lambda: _begin(() if rows is NO_DATA else rows, columns))

    def to_csv(self) -> str:
        return as_csv((self.columns, *self.rows))


def _begin(rows: Any, columns: Any) -> Later:
    if hasattr(rows, "itertuples"):
        limits.check(rows.size, limits.TABLE_CELLS, "cells")
        columns, rows = list(rows.columns) if columns is None else columns, rows.itertuples(index=False)
    elif isinstance(rows, Mapping):
        columns, rows = list(rows), zip(*map(_listed, rows.values()), strict=True)
    rows = _listed(rows)
    if rows and isinstance(rows[0], Mapping):
        columns = columns or list(dict.fromkeys(key for row in rows for key in row))
        rows = [[row.get(column) for column in columns] for row in rows]
    columns = [encodable(str(name)) for name in (range(len(rows[0]) if rows else 0) if columns is None else columns)]
    limits.check(len(rows) * len(columns), limits.TABLE_CELLS, "cells")
    if any(len(row) != len(columns) for row in rows):
        raise ValueError(f"every row of the table needs {len(columns)} cells, one for each column")
    cells = [[_cell(value) for value in row] for row in rows]
    nbytes = sum(len(value) if isinstance(value, str) else 8 for row in cells for value in row)
    limits.check(nbytes, limits.VALUE_BYTES, "bytes")
    return Later(lambda: {"columns": columns, "rows": cells}, nbytes=nbytes)


def _listed(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _cell(value: Any) -> Cell:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return encodable(str(value))
