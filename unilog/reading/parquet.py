"""Writes runs' scalars as one Parquet table, a series at a time, so that memory does not grow with the runs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unilog.reading.contents import Contents
from unilog.reading.history import History
from unilog.reading.runs import labels
from unilog.util.paths import replace
from unilog.util.text import encodable

_ROWS = 2**20  # in a row group


def write_parquet(histories: Sequence[History], path: Path, every: int | str = 1) -> int:
    """Returns the number of rows. The columns are ``run``, ``step``, ``time``, ``name`` and ``value``."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ImportError('Parquet needs pyarrow. Run: pip install "unilog-ml[parquet]"') from None

    text = pa.dictionary(pa.int32(), pa.string())
    schema = pa.schema({"run": text, "step": pa.int64(), "time": pa.float64(), "name": text, "value": pa.float64()})
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    rows = 0
    try:
        with pq.ParquetWriter(
            partial, schema, compression="zstd", store_schema=False, use_dictionary=["run", "name"],
            column_encoding={"step": "DELTA_BINARY_PACKED"},
        ) as writer:  # fmt: skip
            for group in _groups(_batches(histories, every, schema)):
                writer.write_table(table := pa.Table.from_batches(group, schema).unify_dictionaries().combine_chunks())
                rows += len(table)
        replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    return rows


def _batches(histories: Sequence[History], every: int | str, schema: Any) -> Iterator[Any]:
    import pyarrow as pa

    def repeated(text: str, count: int) -> object:
        return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [encodable(text)])

    for history, label in zip(histories, labels(histories), strict=True):
        curves = Contents(history.dir, history.contents.summary).curves(every)  # what it reads is let go with it
        for name in sorted(curves):
            curve = curves[name]
            count = len(curve.steps)
            columns = [repeated(label, count), curve.steps, curve.times, repeated(name, count), curve.values]
            yield pa.record_batch(columns, schema=schema)


def _groups(batches: Iterator[Any]) -> Iterator[list[Any]]:
    group, rows = [], 0
    for batch in batches:
        group.append(batch)
        rows += len(batch)
        if rows >= _ROWS:
            yield group
            group, rows = [], 0
    if group:
        yield group
