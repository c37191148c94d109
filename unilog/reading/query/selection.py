"""Finds the runs that a user names: by folder, id or name, or as all those in a folder."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from unilog.journal.bucket.fetch import fetch_or_tell
from unilog.journal.folder import find_runs, is_run
from unilog.journal.locate import locate, runs_in
from unilog.reading.history import History
from unilog.util.addresses import Location, is_address, is_mirrored, path_of, shown
from unilog.util.notices import tell


def folders_of(references: Iterable[str], root: Location | None) -> list[Path]:
    """Each run once, in the order given. Ids and names are looked up under `root`."""
    found = (_folders_in(reference) or [locate(reference, root)] for reference in references)
    return list(dict.fromkeys(folder for folders in found for folder in folders))


def histories_of(references: Iterable[str], root: Location | None, exact: bool = False) -> list[History]:
    """The runs of `folders_of`, with those of one folder oldest first. `exact` is as in `locate`."""
    found: dict[Path, History] = {}
    for reference in references:
        path = path_of(reference)
        is_many = not fetch_or_tell(path) if is_address(reference) else os.path.isdir(path) and not is_run(path)
        within = histories_in(path) if is_many else []
        for history in within or [History(locate(reference, root, exact))]:
            found.setdefault(history.dir, history)
    return list(found.values())


def histories_in(root: Path) -> list[History]:
    """The runs at or below `root`, oldest first. One that cannot be read is left out, with a warning."""
    if not is_mirrored(root) and not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    found = []
    for folder, listed in runs_in(root).items():
        try:
            found.append(History(folder, listed=listed))
        except (OSError, ValueError) as error:
            tell(logging.WARNING, f"Skipped {shown(folder)}: {error}")
    return sorted(found, key=lambda history: history.contents.summary.created)


def _folders_in(reference: str) -> list[Path]:
    path = path_of(reference)
    return list(runs_in(path) if is_address(reference) else find_runs(path))
