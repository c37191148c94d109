"""Finds the runs that a user names: by folder, id or name, or as all those in a folder."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from unilog.journal.folder import find_runs, is_run
from unilog.journal.locate import locate
from unilog.reading.history import History
from unilog.util.notices import tell


def folders_of(references: Iterable[str], root: Path | None) -> list[Path]:
    """Each run once, in the order given. Ids and names are looked up under `root`."""
    found = (list(find_runs(_path(reference))) or [locate(reference, root)] for reference in references)
    return list(dict.fromkeys(folder for folders in found for folder in folders))


def histories_of(references: Iterable[str], root: Path | None, exact: bool = False) -> list[History]:
    """The runs of `folders_of`, with those of one folder oldest first. `exact` is as in `locate`."""
    found: dict[Path, History] = {}
    for reference in references:
        path = _path(reference)
        within = histories_in(path) if os.path.isdir(path) and not is_run(path) else []
        for history in within or [History(locate(reference, root, exact))]:
            found.setdefault(history.dir, history)
    return list(found.values())


def histories_in(root: Path) -> list[History]:
    """The runs at or below `root`, oldest first. One that cannot be read is left out, with a warning."""
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    found = []
    for folder in find_runs(root):
        try:
            found.append(History(folder))
        except (OSError, ValueError) as error:
            tell(logging.WARNING, f"Skipped {folder}: {error}")
    return sorted(found, key=lambda history: history.contents.summary.created)


def _path(reference: str) -> Path:
    return Path(reference).expanduser().absolute()
