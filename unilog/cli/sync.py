"""``unilog sync``."""

import logging
import re
from pathlib import Path
from typing import Annotated

import typer

from unilog.backends import Backend
from unilog.backends.configured import configured_backends
from unilog.backends.registry import find
from unilog.cli.arguments import Every, Root, Runs
from unilog.delivery import sync as syncing
from unilog.delivery.mirror import fetching, visiting
from unilog.delivery.servers import servers_of
from unilog.journal.folder import is_run
from unilog.journal.locate import locate
from unilog.journal.summary import Summary
from unilog.reading.query.selection import folders_of
from unilog.run.sinks.guest import take_in_leftovers
from unilog.util import config
from unilog.util.addresses import is_address, is_mirrored, path_of, shown
from unilog.util.cadences import cadence
from unilog.util.notices import show, tell


def sync(
    runs: Runs,
    to: Annotated[list[str] | None, typer.Option(help="A backend; may be repeated. Default: the run's own.")] = None,
    every: Every = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep sending while runs are written.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds without progress after which to give up.")] = 30,
    trust: Annotated[list[str] | None, typer.Option(help="A server that may get your credentials.")] = None,
    root: Root = None,
) -> None:
    """Send what is unsent, or replay runs into another backend."""
    names = [name for given in to or () for name in given.split(",")]
    for name in names:
        find(name)
    step = cadence(every) if every else None
    _refuse_received_settings(runs)
    teams = _teams_backends(runs)
    trust = [*(trust or ()), *(server for backend in teams for server in servers_of(backend))]
    request = syncing.Request(timeout, names, every=step, trusted=trust, usual=teams)
    delivered = True
    if follow:
        roots = [path_of(run) if is_address(run) or Path(run).is_dir() else locate(run, root) for run in runs]
        with fetching([one for one in roots if is_mirrored(one)]):
            delivered = syncing.follow(roots, request, forever=not all(map(is_run, roots)))
    for folder in filter(is_mirrored, roots) if follow else folders_of(runs, root):
        try:
            delivered &= _sync(folder, request)
        except (OSError, ValueError) as error:  # one run that cannot be read does not keep the others back
            tell(logging.ERROR, f"{shown(folder)}: {error}")
            delivered = False
    raise typer.Exit(0 if delivered else 1)


def _sync(folder: Path, request: syncing.Request) -> bool:
    """Whether the trackers have all of the run, and its bucket too."""
    with visiting(folder, request.timeout) as visit:
        if is_run(folder):
            Summary.load(folder)  # raises if the run cannot be read
        if not visit.is_elsewhere:
            take_in_leftovers(folder)
        delivered = is_run(folder) and syncing.send(folder, request)
    if is_mirrored(folder) and visit.is_stored and not visit.is_elsewhere:
        show(f"{shown(folder)} is up to date.")
    return delivered and visit.is_stored


def _teams_backends(runs: list[str]) -> list[Backend]:
    """Those of the config file, unless that may have come with the runs."""
    path = config.load().path
    if path is None or any(path.resolve().is_relative_to(Path(run).resolve()) for run in runs):
        return []
    return configured_backends()


def _refuse_received_settings(runs: list[str]) -> None:
    """W&B's SDK takes its server from a file in the working folder, which must not have come with the runs."""
    here = Path.cwd()
    if is_run(here) or any(here.is_relative_to(Path(run).resolve()) for run in runs):
        for settings in (here / "wandb/settings", here / ".wandb/settings"):
            if settings.is_file() and re.search(rb"(?i)url|prox|host", settings.read_bytes()):
                raise ValueError(f"{settings} names a server, and lies among the runs. Sync them from another folder.")
