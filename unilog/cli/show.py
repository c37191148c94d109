"""``unilog show``."""

import json
import time
from typing import Annotated

import typer

from unilog.cli import facts, tables
from unilog.cli.arguments import Json, Metrics, Root, Run
from unilog.journal.bucket.fetch import fetch_or_tell
from unilog.journal.bucket.layout import PERIOD
from unilog.journal.locate import locate
from unilog.reading.history import History
from unilog.reading.names import choose_series
from unilog.util.addresses import is_mirrored


def show(
    run: Run,
    metric: Metrics = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep it live until the run ends.")] = False,
    as_json: Json = False,
    root: Root = None,
) -> None:
    """Show a run's hyperparameters, curves and backends, or with --metric only some series."""
    folder = locate(run, root)
    with tables.screen(live=follow and not as_json, values_only=bool(metric)) as draw:
        while True:
            began = time.monotonic()
            history = History(folder)
            details = facts.in_detail(history, _chosen(history, metric, follow) if metric else None)
            if as_json:
                print(json.dumps(facts.as_json(details), indent=None if follow else 2), flush=True)
            else:
                draw(details)
            if not follow or details["status"] != "running":
                return
            time.sleep(max(1.0, 4 * (time.monotonic() - began)))  # a login node is shared
            if is_mirrored(folder):
                time.sleep(PERIOD / 2)
                fetch_or_tell(folder)


def _chosen(history: History, patterns: list[str], follow: bool) -> list[str]:
    chosen = []
    for pattern in patterns:
        try:
            chosen += choose_series([pattern], history.names, [history])
        except ValueError:
            if not (follow and history.status == "running"):  # else its first value may yet come
                raise
    return chosen
