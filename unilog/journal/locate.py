"""Finds a run from what a user calls it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unilog.journal.folder import find_runs, is_run
from unilog.journal.reader import first_start
from unilog.journal.summary import Summary
from unilog.util.text import nearest


def launch_folder() -> Path:
    """Where the program was started. Hydra and Ray Tune enter a folder of its own for each job of a sweep."""
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra is not None and hydra.initialized():
        return Path(hydra.get().runtime.cwd)
    return Path(os.environ.get("TUNE_ORIG_WORKING_DIR") or Path.cwd())


def root_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """The folder that holds the projects."""
    return Path(given or os.environ.get("UNILOG_DIR") or launch_folder() / "runs").expanduser().absolute()


def locate(run: str | os.PathLike[str], root: str | os.PathLike[str] | None = None, exact: bool = False) -> Path:
    """The folder of the one run that is in the folder `run`, or has that id or name under `root`.

    If there is none, a name in another letter case will do, unless it must be `exact`.
    """
    path = Path(run).expanduser()
    root = root_folder(root)
    if is_run(path):
        return path.absolute()
    found = list(find_runs(path))
    named = {} if found else dict(_named(root))
    found = found or [folder for folder, names in named.items() if str(run) in names]
    if not found and not exact:
        found = [folder for folder, names in named.items() if str(run).lower() in map(str.lower, names)]
    if len(found) > 1:
        raise ValueError(f"{run} names {len(found)} runs. Give the folder of one, such as {found[-1]}")
    if not found:
        near = nearest(str(run), {name for names in named.values() for name in names}, 3)
        hint = f" Near names: {', '.join(near)}." if near else ""
        raise FileNotFoundError(
            f"There is no run in the folder {run}, and none with that id or name under {root}.{hint}"
        )
    return found[0].absolute()


def _named(root: Path) -> Iterator[tuple[Path, list[str]]]:
    for folder in find_runs(root):
        names = [folder.name, f"{folder.parent.name}/{folder.name}"]
        with suppress(OSError, ValueError):
            summary = Summary.load(folder)
            if summary.ended:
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
