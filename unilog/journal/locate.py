"""Finds a run from what a user calls it."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unilog.journal.bucket.fetch import fetch_or_tell
from unilog.journal.bucket.listing import Listed, runs_at
from unilog.journal.folder import find_runs, is_run
from unilog.journal.reader import first_start
from unilog.journal.summary import Summary
from unilog.util import config
from unilog.util.addresses import is_address, is_mirrored, path_of, shown
from unilog.util.notices import tell
from unilog.util.processes import launch_folder
from unilog.util.text import nearest


def root_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """The folder that holds the projects. For an address, that is its stand-in on this machine."""
    return path_of(given or config.load().setting("dir") or launch_folder() / "runs")


def runs_in(root: Path) -> dict[Path, Listed | None]:
    """The run folders at or below `root`. Those in a bucket are not fetched, but have their summaries with them."""
    if not is_mirrored(root):
        return dict.fromkeys(find_runs(root))
    return {folder: listed for folder, listed in runs_at(root).items() if listed is not None or _is_fetched(folder)}


def _is_fetched(folder: Path) -> bool:
    try:
        return fetch_or_tell(folder)
    except ValueError as error:  # one damaged run does not hide the others
        tell(logging.WARNING, f"Skipped {shown(folder)}: {error}")
        return False


def locate(run: str | os.PathLike[str], root: str | os.PathLike[str] | None = None, exact: bool = False) -> Path:
    """The folder of the one run that is in the folder `run`, or has that id or name under `root`.

    If there is none, a name in another letter case will do, unless it must be `exact`. A run in a bucket is fetched.
    """
    path = path_of(run)
    root = root_folder(root)
    if fetch_or_tell(path) if is_address(run) else is_run(path):
        return path
    found = list(runs_in(path) if is_address(run) else find_runs(path))
    if is_address(run) and not found:
        raise FileNotFoundError(f"There is no run at {shown(path)}.")
    named = {} if found else dict(_named(root))
    found = found or [folder for folder, names in named.items() if str(run) in names]
    if not found and not exact:
        found = [folder for folder, names in named.items() if str(run).lower() in map(str.lower, names)]
    if len(found) > 1:
        raise ValueError(f"{run} names {len(found)} runs. Give the folder of one, such as {shown(found[-1])}")
    if not found:
        near = nearest(str(run), {name for names in named.values() for name in names}, 3)
        hint = f" Near names: {', '.join(near)}." if near else ""
        raise FileNotFoundError(
            f"There is no run in the folder {run}, and none with that id or name under {shown(root)}.{hint}"
        )
    if not fetch_or_tell(found[0]):
        raise FileNotFoundError(f"{shown(found[0])} has a summary, but no journal.")
    return found[0]


def _named(root: Path) -> Iterator[tuple[Path, list[str]]]:
    for folder, listed in runs_in(root).items():
        names = [folder.name, f"{folder.parent.name}/{folder.name}"]
        with suppress(OSError, ValueError):
            summary = Summary.load(folder) if listed is None else listed.summary
            if summary.ended and listed is None:
                summary.refresh(folder)
            if start := summary.start:
                names += [start["id"], start["name"], f"{start['project']}/{start['name']}"]
        yield folder, names


def ids_named(project: Path, name: str) -> list[str]:
    """The ids of a project's runs that were started under `name`. It reads one line of each."""
    ids = []
    for folder in find_runs(project):
        with suppress(OSError, ValueError):
            start = first_start(folder)
            if start is not None and start["name"] == name:
                ids.append(start["id"])
    return ids
