"""``unilog sync``."""

import os
from pathlib import Path
from typing import Annotated

import typer

from unilog.backends.registry import find
from unilog.backends.settings import cadence
from unilog.cli.arguments import Every, Root, Runs
from unilog.delivery import sync as syncing
from unilog.delivery.helper.messages import OWN_PROCESS_DEFAULTS
from unilog.journal.folder import is_run
from unilog.journal.locate import locate
from unilog.reading.query.selection import folders_of
from unilog.run.sinks.guest import take_in_leftovers


def sync(
    runs: Runs,
    to: Annotated[list[str] | None, typer.Option(help="A backend; may be repeated. Default: the run's own.")] = None,
    every: Every = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep sending while runs are written.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds without progress after which to give up.")] = 30,
    root: Root = None,
) -> None:
    """Send what is unsent, or replay runs into another backend."""
    names = [name for given in to or () for name in given.split(",")]
    for name in names:
        find(name)
    for variable, value in OWN_PROCESS_DEFAULTS.items():
        os.environ.setdefault(variable, value)
    step = cadence(every) if every else None
    if follow:
        roots = [Path(run).absolute() if Path(run).is_dir() else locate(run, root) for run in runs]
        delivered = syncing.follow(roots, names, step, timeout, forever=not all(map(is_run, roots)))
    else:
        folders = folders_of(runs, root)
        for folder in folders:
            take_in_leftovers(folder)
        delivered = syncing.sync(folders, names, step, timeout)
    raise typer.Exit(0 if delivered else 1)
