"""``unilog ls``."""

import csv
import json
from typing import Annotated

import typer

from unilog.cli import facts, listing
from unilog.cli.arguments import Json, Where
from unilog.journal.locate import root_folder
from unilog.reading.query.conditions import Query
from unilog.reading.query.selection import histories_in
from unilog.util.addresses import shown
from unilog.util.text import for_stdout

_SORT = "A name to sort by, or --sort=-NAME for descending; several may be joined by commas."
_COLUMNS = "Names or globs to show, joined by commas, in place of the usual columns."


def ls(
    folder: Annotated[str | None, typer.Argument(help="Default: UNILOG_DIR, or runs.", show_default=False)] = None,
    where: Where = None,
    sort: Annotated[list[str] | None, typer.Option("--sort", "-s", help=_SORT)] = None,
    columns: Annotated[list[str] | None, typer.Option("--columns", "-c", help=_COLUMNS)] = None,
    as_json: Json = False,
) -> None:
    """List the runs in a folder, oldest first. Names are those of hyperparameters, series, tags and fields."""
    root = root_folder(folder)
    if as_json:
        print(json.dumps(facts.as_json(facts.of_all(root, where or (), _names(sort))), indent=2))
        return
    query = Query.of(histories_in(root), where or (), _names(sort))
    if not query.catalogue.rows:
        print(for_stdout(f"There are no runs in {shown(root)}."))
    elif not query.rows:
        print(for_stdout(f"None of the {len(query.catalogue.rows):,} runs in {shown(root)} matches."))
    else:
        listing.print_runs(query, query.catalogue.select(_names(columns)))


def _names(given: list[str] | None) -> list[str]:
    """The names in lists that are joined by commas. One that holds a comma is put in quotes."""
    return [name.strip() for row in csv.reader(given or (), skipinitialspace=True) for name in row if name.strip()]
