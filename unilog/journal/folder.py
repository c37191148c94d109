"""Paths and locks in a run's folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from unilog.util.paths import inside

if TYPE_CHECKING:
    from filelock import BaseFileLock

JOURNAL = "journal.jsonl"


def journal_path(folder: Path) -> Path:
    return inside(folder, JOURNAL)


def journal_size(folder: Path) -> int:
    return journal_path(folder).stat().st_size


def is_run(folder: Path) -> bool:
    return (folder / JOURNAL).is_file()


def find_runs(root: Path) -> Iterator[Path]:
    """The run folders at or below `root`."""
    for current, folders, files in os.walk(root):
        folders.sort()
        if JOURNAL in files:
            folders.clear()
            yield Path(current)


def try_lock(folder: Path, name: str, wait: float = 0) -> BaseFileLock | None:
    """The lock, held; or None if someone else has it. The system releases it when its process dies."""
    import filelock

    lock = filelock.FileLock(inside(folder, f"{name}.lock"), thread_local=False)
    try:
        lock.acquire(timeout=wait)
    except filelock.Timeout:
        return None
    return lock


def lock_journal(folder: Path) -> BaseFileLock:
    lock = try_lock(folder, "journal", wait=1)  # a reader may be holding it for a moment, to see if the run is alive
    if lock is None:
        raise RuntimeError(
            f"The run in {folder} is already open, in this process or another. Close it first, or use another id."
        )
    return lock
