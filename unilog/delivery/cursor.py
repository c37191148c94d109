"""A delivery's cursor as it moves, and the right to move it."""

from __future__ import annotations

import copy
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from unilog.journal.cursors import Cursor, file_of
from unilog.journal.curves.records import RECORDS_PER_LINE
from unilog.journal.folder import try_lock
from unilog.journal.marks import tail
from unilog.loggables import Record
from unilog.util.paths import inside

if TYPE_CHECKING:
    from filelock import BaseFileLock


class CursorFile:
    """A delivery's `cursor` as it moves, and as much of it as the tracker is known to have."""

    def __init__(self, folder: Path, key: str | None, saved: Cursor) -> None:
        """With no `key`, nothing is written to the disk."""
        self.cursor = saved.model_copy(deep=True)
        self.saved = saved
        self.lock = threading.RLock()  # uploads have a thread of their own
        self._folder = folder
        self.key = key

    def save(self) -> None:
        with self.lock:
            if self.key is not None:
                with suppress(OSError):  # reading the journal reports that
                    self.cursor.tail = tail(self._folder, self.cursor.offset)
            self.saved = self.cursor.model_copy(deep=True)
            self._write()

    def save_only(self, *fields: str) -> None:
        """Leaves the rest as it was saved: the backend may be in the middle of a write, or yet to confirm it."""
        with self.lock:
            for name in fields:
                setattr(self.saved, name, copy.copy(getattr(self.cursor, name)))
            self._write()

    def note_missing(self, record: Record, name: str) -> None:
        """The file of a value cannot be read. In a copy of the folder it may yet arrive."""
        with self.lock:
            position = record.position - self.cursor.skipped * RECORDS_PER_LINE
            self.cursor.missing[position] = sorted({name, *self.cursor.missing.get(position, ())})

    def _write(self) -> None:
        if self.key is not None:
            with suppress(OSError):  # with a full disk, the worst case is that something is sent again
                self.saved.save(self._folder, self.key)


def claim(folder: Path, key: str, wait: float) -> BaseFileLock | None:
    """The right to deliver to one destination, or None while another process has it."""
    inside(folder, "delivery").mkdir(exist_ok=True)
    return try_lock(folder, file_of(key, ""), wait)


def is_claimed(folder: Path, key: str) -> bool:
    if lock := claim(folder, key, wait=0):
        lock.release()
    return lock is None


def pull_back(folder: Path, size: int) -> None:
    """Bring every cursor within a journal of `size` bytes. Call it with the journal locked, before appending."""
    with suppress(OSError):  # delivery reports a folder that it cannot use
        for key, cursor in Cursor.load_all(folder).items():
            if cursor.offset > size or cursor.beyond is not None:
                cursor.stop_waiting()
                if cursor.offset > size:
                    cursor.pull_back(size)
                cursor.save(folder, key)
