"""``unilog ls``."""

import json
from pathlib import Path
from typing import Annotated

import typer

from unilog.cli import facts, tables
from unilog.cli.arguments import Json
from unilog.journal.locate import root_folder


def ls(
    folder: Annotated[Path | None, typer.Argument(help="Default: UNILOG_DIR, or runs.", show_default=False)] = None,
    as_json: Json = False,
) -> None:
    """List the runs in a folder."""
    if not (root := root_folder(folder)).is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    runs = facts.of_all(root)
    print(json.dumps(facts.as_json(runs), indent=2)) if as_json else tables.print_runs(runs, root)
