"""``unilog export``."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from unilog.cli.arguments import Every, Root, Runs, Where, prepare_output
from unilog.reading.history import History
from unilog.reading.parquet import write_parquet
from unilog.reading.query.conditions import Query
from unilog.reading.query.selection import histories_of
from unilog.reading.tables import wide
from unilog.util.cadences import cadence
from unilog.util.text import as_csv, for_stdout

_ROWS_AT_ONCE = 1_000
_OUTPUT = "A .parquet or a .csv file. Default: CSV on standard output."


def export(
    runs: Runs,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT)] = None,
    where: Where = None,
    every: Every = None,
    root: Root = None,
) -> None:
    """Write runs' scalars as one Parquet table, or one run's as a CSV with a column for each series."""
    histories = [row.history for row in Query.of(histories_of(runs, root), where or ()).rows]
    if not histories:
        raise ValueError("No run matches.")
    if output is not None and output.suffix.lower() in (".parquet", ".pq"):
        prepare_output(output := output.expanduser())
        rows = write_parquet(histories, output, cadence(every or 1))
        print(
            for_stdout(f"Wrote {output}, with {rows:,} values of {len(histories):,} run{'s' * (len(histories) > 1)}.")
        )
    elif len(histories) > 1:
        raise ValueError(
            f"A CSV holds one run, and these are {len(histories):,}. For all of them, give -o runs.parquet"
        )
    else:
        _write_csv(histories[0], output, cadence(every or 1))


def _write_csv(history: History, output: Path | None, every: int | str) -> None:
    table = wide(history.contents.curves(every))
    columns = ["step", *table.names]
    if output is None and sys.stdout.isatty():
        print(as_csv([map(for_stdout, columns), *table.rows()]), end="")
        return
    encoding = "utf-8" if "".join(columns).isascii() else "utf-8-sig"  # Excel needs the mark to read UTF-8
    with open(output or sys.stdout.fileno(), "w", encoding=encoding, newline="", closefd=bool(output)) as file:
        file.write(as_csv([columns]))
        rows = table.rows()
        while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            file.write(as_csv(batch))
