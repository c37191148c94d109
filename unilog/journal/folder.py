"""Paths and locks in a run's folder."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from unilog.util.addresses import LOCAL_DIR, is_mirrored
from unilog.util.notices import describe
from unilog.util.paths import ATTEMPTS, inside
from unilog.util.paths import JOURNAL as JOURNAL

SUMMARY = "summary.json"
ARTIFACTS = "artifacts"
IMPORT_STAMP = "import.stamp"
CACHE = "cache"
INBOX = "inbox"
LEDGER = "bucket.json"
HEARD = "bucket.beat"
MOMENT = 1.0
"""How long a reader or a guest may be holding a journal's lock, in seconds."""

_OURS = (
    JOURNAL,
    "journal.lock",
    SUMMARY,
    CACHE,
    LEDGER,
    HEARD,
    "bucket.lock",
    "media",
    IMPORT_STAMP,
    ARTIFACTS,
    ATTEMPTS,
    "delivery",
    "csv",
    "tensorboard",
    "rerun",
    "wandb",
)


def journal_path(folder: Path) -> Path:
    return inside(folder, JOURNAL)


def journal_size(folder: Path) -> int:
    return journal_path(folder).stat().st_size


@dataclass(frozen=True)
class Stamp:
    """Tells whether a journal has changed, without opening it."""

    size: int
    modified: int

    @classmethod
    def of(cls, folder: Path) -> Stamp:
        found = journal_path(folder).stat()
        return cls(found.st_size, found.st_mtime_ns)


def is_run(folder: Path) -> bool:
    return (folder / JOURNAL).is_file()


def last_heard(folder: Path) -> float | None:
    """For a run that was fetched from a bucket: when its writer last gave a sign of life. 0 if that is over."""
    try:
        return float(inside(folder, HEARD).read_bytes())
    except (OSError, ValueError):
        return None


def find_runs(root: Path) -> Iterator[Path]:
    """The run folders at or below `root`."""
    for current, folders, files in os.walk(root):
        folders.sort()
        if JOURNAL in files:
            folders.clear()
            yield Path(current)


def try_lock(folder: Path, name: str, wait: float = 0) -> filelock.BaseFileLock | None:
    """The lock, held; or None if someone else has it. The system releases it when its process dies."""
    lock = filelock.FileLock(inside(folder, f"{name}.lock"), thread_local=False)
    try:
        lock.acquire(timeout=wait)
    except filelock.Timeout:
        return None
    return lock


class AlreadyOpenError(RuntimeError):
    """Someone else is writing the run."""


def lock_journal(folder: Path, wait: float = MOMENT) -> filelock.BaseFileLock:
    lock = try_lock(folder, "journal", wait)
    if lock is None:
        raise AlreadyOpenError(
            f"The run in {folder} is already open, in this process or another. Close it first, use another id, "
            "or add values to it with unilog.join."
        )
    return lock


def is_locked(folder: Path, wait: float = MOMENT) -> bool:
    try:
        lock_journal(folder, wait).release()
    except AlreadyOpenError:
        return True
    return False


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        advice = f"Choose another folder with {LOCAL_DIR if is_mirrored(folder) else 'dir='}."
        raise type(error)(f"Cannot write to {folder} ({describe(error)}). {advice}") from None


def remove_run(folder: Path, spared: Collection[str] = ()) -> None:
    """Remove what unilog has put into the folder of a run that was not needed, and the folder if that empties it."""
    for name in set(_OURS).difference(spared):
        path = folder / name
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    remove_if_empty(folder)


def users_files(folder: Path) -> list[Path]:
    """The files and folders in a run's folder that unilog has not put there."""
    ours = {*_OURS, INBOX}
    return sorted(path for path in folder.iterdir() if path.name not in ours and not path.name.startswith("."))


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
