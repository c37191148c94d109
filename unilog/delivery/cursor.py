"""How far one destination has got, in ``delivery/<key>.json``."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from unilog.journal.curves.records import RECORDS_PER_LINE
from unilog.journal.folder import try_lock
from unilog.loggables import Record
from unilog.util.paths import inside, write_whole
from unilog.util.text import folder_name

if TYPE_CHECKING:
    from filelock import BaseFileLock


class Uploads(BaseModel):
    """What is left for `upload`: the files of the records from `position` to before `due`."""

    position: int = 0
    parts: int = 0  # of the records at `position`, how many it has had
    due: int = 0

    @property
    def pending(self) -> bool:
        return self.position < self.due

    def reach(self, position: int) -> None:
        if position > self.position:
            self.parts = 0
            self.position = position


class Cursor(BaseModel):
    """A place in the journal. Windows that were open there are rebuilt by reading it again, from a mark."""

    format: Literal[1] = 1
    offset: int = 0
    rewinds: int = 0  # how many the backend has been brought in line with
    closed: str | None = None  # the status that it was closed with, at `offset`
    flushed: bool = False  # partial windows were sent at `offset`
    ahead: bool = False  # the backend holds lines that the journal has lost
    skipped: int = 0  # bytes of such lines, by which records' positions stay ahead of the journal's offsets
    edition: str | None = None  # which `SentMarks` are those of what the backend holds
    uploads: Uploads = Field(default_factory=Uploads)
    set_aside: int = 0
    link: str | None = None
    state: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path, key: str) -> Cursor:
        try:
            return cls.model_validate_json(inside(folder, _file_of(key)).read_bytes())
        except (FileNotFoundError, ValueError):  # a power cut can leave it empty
            return cls()

    @classmethod
    def load_all(cls, folder: Path) -> dict[str, Cursor]:
        return {
            path.stem: cls.load(folder, path.stem) for path in sorted(inside(folder, "delivery").glob("[!.]*.json"))
        }

    def is_complete(self, size: int, status: str | None) -> bool:
        """Whether the backend has just the `size` bytes of the journal, and was closed with `status`."""
        return self.offset == size and status is not None and self.closed == status and not self.uploads.pending

    def pull_back(self, size: int) -> None:
        """Move back to `size`: a power cut took the journal's tail, after the backend was sent it."""
        self.skipped += self.offset - size
        self.offset = size
        self.ahead = True
        self.closed = None
        self.flushed = False
        self.rewinds = 0
        end = size * RECORDS_PER_LINE
        if self.uploads.position >= end:
            self.uploads = Uploads()
        self.uploads.due = min(self.uploads.due, end)

    def for_backend(self, records: Sequence[Record]) -> Sequence[Record]:
        """The records, with positions above all that the backend was sent from a lost tail."""
        if not self.skipped:
            return records
        return [replace(record, position=record.position + self.skipped * RECORDS_PER_LINE) for record in records]

    def save(self, folder: Path, key: str) -> None:
        write_whole(inside(folder, _file_of(key)), self.model_dump_json().encode())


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
            self.saved = self.cursor.model_copy(deep=True)
            self._write()

    def save_uploads(self) -> None:
        """Leaves the rest as it was saved, since the backend's state may be in the middle of a write."""
        with self.lock:
            self.saved.uploads = self.cursor.uploads.model_copy()
            self._write()

    def _write(self) -> None:
        if self.key is not None:
            with suppress(OSError):  # with a full disk, the worst case is that something is sent again
                self.saved.save(self._folder, self.key)


def _file_of(key: str, suffix: str = ".json") -> str:
    return f"delivery/{folder_name(key)}{suffix}"


def claim(folder: Path, key: str, wait: float) -> BaseFileLock | None:
    """The right to deliver to one destination, or None while another process has it."""
    inside(folder, "delivery").mkdir(exist_ok=True)
    return try_lock(folder, _file_of(key, ""), wait)


def is_claimed(folder: Path, key: str) -> bool:
    if lock := claim(folder, key, wait=0):
        lock.release()
    return lock is None


def pull_back(folder: Path, size: int) -> None:
    """Bring every cursor within a journal of `size` bytes. Call it with the journal locked, before appending."""
    with suppress(OSError):  # delivery reports a folder that it cannot use
        for key, cursor in Cursor.load_all(folder).items():
            if cursor.offset > size:
                cursor.pull_back(size)
                cursor.save(folder, key)
