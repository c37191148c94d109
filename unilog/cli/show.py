"""``unilog show``."""

import json
import time
from typing import Annotated

import typer

from unilog.cli import facts, tables
from unilog.cli.arguments import Json, Root, Run
from unilog.journal.locate import locate
from unilog.reading.history import History


def show(
    run: Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep it live until the run ends.")] = False,
    as_json: Json = False,
    root: Root = None,
) -> None:
    """Show a run's hyperparameters, curves and backends."""
    folder = locate(run, root)
    with tables.screen(live=follow and not as_json) as draw:
        while True:
            began = time.monotonic()
            details = facts.in_detail(History(folder))
            if as_json:
                print(json.dumps(facts.as_json(details), indent=None if follow else 2), flush=True)
            else:
                draw(details)
            if not follow or details["status"] != "running":
                return
            time.sleep(max(1.0, 4 * (time.monotonic() - began)))  # a login node is shared
