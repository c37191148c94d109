"""Deletes a run's folder at the user's wish, and nothing outside it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from unilog.journal.bucket import push
from unilog.journal.bucket.fetch import fetch, is_written_elsewhere
from unilog.journal.bucket.layout import WRITERS
from unilog.journal.folder import ARTIFACTS, JOURNAL, AlreadyOpenError, find_runs, lock_journal
from unilog.journal.summary import Summary
from unilog.util import remote
from unilog.util.addresses import is_mirrored, shown

_LOCK = "journal.lock"


def check_removable(folder: Path) -> None:
    """Raise ValueError unless `folder` is the very folder of one run, which no process is writing."""
    if is_mirrored(folder):
        _check_bucket(folder)
    if folder.is_symlink():
        raise ValueError(f"{folder} is a link. To remove the run, give its folder: {folder.resolve()}")
    if folder.resolve().name not in os.listdir(folder.resolve().parent):  # macOS finds it in any letter case
        raise ValueError(f"The folder {folder} is spelled in another letter case. Give its exact name.")
    summary = Summary.load(folder)
    if summary.start is None:
        raise ValueError(f"The {JOURNAL} in {folder} is not that of a run, so the folder is left alone.")
    if summary.is_alive(folder):
        raise ValueError(_in_use(folder))
    inner = [path for path in folder.iterdir() if path.name != ARTIFACTS and not path.is_symlink()]
    if other := next((run for path in inner for run in find_runs(path)), None):
        raise ValueError(f"{folder} holds another run, in {other}. Remove or move that first.")


def _check_bucket(folder: Path) -> None:
    if not fetch(folder):
        raise ValueError(f"There is no run at {shown(folder)}.")
    if is_written_elsewhere(folder):
        raise ValueError(_in_use(folder))
    inner = (name for name in remote.sizes(folder) if not name.startswith(f"{ARTIFACTS}/"))
    if other := next((name for name in inner if f"/{WRITERS}/" in name or name.endswith(f"/{JOURNAL}")), None):
        raise ValueError(f"{shown(folder)} holds another run, with {other}. Remove that first.")


def _in_use(folder: Path) -> str:
    return f"The run in {shown(folder)} is still being written. Stop its process first."


def size_of(folder: Path) -> int:
    """The bytes of its files. Links are not followed. Of a run in a bucket, it is the bytes there."""
    if is_mirrored(folder):
        return sum(remote.sizes(folder).values())
    return sum(os.lstat(Path(current, name)).st_size for current, _, files in os.walk(folder) for name in files)


def remove(folder: Path) -> None:
    """The journal goes last, so a removal that fails halfway can be repeated. A link goes, and its target stays."""
    check_removable(folder)
    folder = folder.resolve()
    try:
        lock = lock_journal(folder)
    except AlreadyOpenError:
        raise ValueError(_in_use(folder)) from None
    try:
        if is_mirrored(folder):
            push.remove(folder)
        for path in sorted(folder.iterdir(), key=lambda path: path.name == JOURNAL):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != _LOCK:
                path.unlink()
    finally:
        lock.release()
    (folder / _LOCK).unlink(missing_ok=True)
    folder.rmdir()
