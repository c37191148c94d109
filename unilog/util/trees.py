"""Copies files and folders of any size, and never follows a link out of a folder."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

_SCRATCH = ".scratch-"
_LOCK = "in-use.lock"
_FICLONE = 0x40049409


class Scratch:
    """A folder within `parent` that goes when it is removed or garbage, or at a `sweep` after its process has died."""

    def __init__(self, parent: Path) -> None:
        import filelock

        self.path = parent / f"{_SCRATCH}{os.urandom(8).hex()}"
        lock = filelock.FileLock(self.path / _LOCK, thread_local=False)
        self.remove = weakref.finalize(self, _remove_scratch, self.path, lock, os.getpid())
        self.remove.atexit = False  # a run is closed at exit, and may need it until then
        self.path.mkdir(parents=True)
        lock.acquire()


def _remove_scratch(path: Path, lock: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker collects garbage too
        lock.release()
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.parent.rmdir()  # only if it was made for this


def sweep(parent: Path) -> None:
    """Remove the scratch folders of processes that have died."""
    import filelock

    for path in parent.glob(f"{_SCRATCH}*"):
        if not path.is_symlink() and not (path / _LOCK).is_symlink():
            with suppress(OSError):  # filelock's Timeout is one
                with filelock.FileLock(path / _LOCK, timeout=0):
                    pass
                shutil.rmtree(path)


@dataclass
class Copied:
    size: int = 0
    left_out: Path | None = None
    """The first of the links that lead out or in a circle, and of what is neither file nor folder."""


def copy(source: Path, target: Path, skips: Callable[[Path], bool]) -> Copied:
    """Make a copy that no later change of `source` reaches. Links within a folder become what they lead to.

    `skips` is asked of each folder below `source`, by its real path.
    """
    root = source.resolve()
    copied = Copied()

    def visit(path: Path, into: Path, parents: tuple[Path, ...]) -> None:
        real = Path(os.path.realpath(path))
        if (parents and real.is_dir() and skips(real)) or path.name.startswith(_SCRATCH):
            return
        if not real.is_relative_to(root) or real in parents or not (real.is_file() or real.is_dir()):
            copied.left_out = copied.left_out or path
        elif real.is_file():
            copied.size += _copy_file(real, into)
        else:
            into.mkdir()
            for child in _children(real):
                visit(child, into / child.name, (*parents, real))

    visit(root, target, ())
    return copied


def _copy_file(source: Path, target: Path) -> int:
    if not _clone(source, target):
        if source.stat().st_size > shutil.disk_usage(target.parent).free:  # trying would starve the trainer's writes
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        shutil.copyfile(source, target)
    shutil.copymode(source, target)
    return target.stat().st_size


def _clone(source: Path, target: Path) -> bool:
    """Make a reflink, which shares the blocks until one side changes. False where the file system cannot."""
    if sys.platform == "linux":
        import fcntl

        with source.open("rb") as reader, target.open("wb") as writer, suppress(OSError):
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
            return True
    return False


def share(source: Path, target: Path) -> None:
    """A second name for what never changes: hard links, or else copies. Either outlasts the removal of `source`."""
    _refuse_link(source)
    if source.is_dir():
        target.mkdir()
        for child in _children(source):
            share(child, target / child.name)
        return
    try:
        os.link(source, target)
    except OSError:
        _copy_file(source, target)


def check_plain(path: Path) -> int:
    """Raise unless `path` is a file, or a folder of nothing but files and folders. Returns their bytes."""
    _refuse_link(path)
    if path.is_dir():
        return sum(map(check_plain, _children(path)))
    if not path.is_file():
        raise OSError(f"the file {path} is missing")
    return path.stat().st_size


def _refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise OSError(f"{path} is a link, so it is not followed")


def _children(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for entry in entries:
            yield Path(entry.path)
