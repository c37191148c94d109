"""How far one destination has got, in ``delivery/<key>.json``."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from unilog.journal.folder import try_lock
from unilog.util.paths import inside, write_whole
from unilog.util.text import folder_name

if TYPE_CHECKING:
    from filelock import BaseFileLock


class Cursor(BaseModel):
    """Only an offset: windows that were open there are rebuilt by reading the journal again."""

    model_config = ConfigDict(defer_build=True)

    format: Literal[1] = 1
    offset: int = 0
    rewinds: int = 0  # how many the backend has been brought in line with
    closed: str | None = None  # the status that it was closed with, at `offset`
    flushed: bool = False  # partial windows were sent at `offset`
    ahead: bool = False  # the backend holds lines that the journal has lost
    skipped: int = 0  # bytes of such lines, by which records' positions stay ahead of the journal's offsets
    set_aside: int = 0
    link: str | None = None
    state: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path, key: str) -> Cursor:
        try:
            return cls.model_validate_json(inside(folder, file_of(key)).read_bytes())
        except (FileNotFoundError, ValueError):  # a power cut can leave it empty
            return cls()

    @classmethod
    def load_all(cls, folder: Path) -> dict[str, Cursor]:
        return {
            path.stem: cls.load(folder, path.stem) for path in sorted(inside(folder, "delivery").glob("[!.]*.json"))
        }

    def is_complete(self, size: int, status: str) -> bool:
        return self.offset >= size and self.closed == status

    def pull_back(self, size: int) -> None:
        """A power cut took the journal's tail, after the backend was sent it."""
        self.skipped += self.offset - size
        self.offset = size
        self.ahead = True
        self.closed = None
        self.flushed = False

    def save(self, folder: Path, key: str) -> None:
        write_whole(inside(folder, file_of(key)), self.model_dump_json().encode())


def file_of(key: str, suffix: str = ".json") -> str:
    return f"delivery/{folder_name(key)}{suffix}"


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
            if cursor.offset > size:
                cursor.pull_back(size)
                cursor.save(folder, key)
