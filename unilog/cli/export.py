"""``unilog export``."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from unilog.cli.arguments import Every, Root, Run
from unilog.journal.locate import locate
from unilog.reading.history import History
from unilog.reading.tables import wide
from unilog.util.cadences import cadence
from unilog.util.text import as_csv, for_stdout

_ROWS_AT_ONCE = 1_000


def export(
    run: Run,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: standard output.")] = None,
    every: Every = None,
    root: Root = None,
) -> None:
    """Write a run's scalars as a CSV with a row for each step and a column for each series."""
    table = wide(History(locate(run, root)).contents.curves(cadence(every or 1)))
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
