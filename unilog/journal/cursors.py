"""How far one destination has got, in ``delivery/<key>.json``."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from unilog.journal.curves.records import RECORDS_PER_LINE
from unilog.loggables import Record
from unilog.util.paths import inside, write_whole
from unilog.util.text import folder_name


class Uploads(BaseModel):
    """What is left for `upload`: the files of the records from `position` to before `due`."""

    position: int = 0
    parts: int = 0  # of the records at `position`, how many it has had
    due: int = 0
    retiring: bool = False  # after those, runs that this one has replaced are to be cleared up

    @property
    def has_files(self) -> bool:
        return self.position < self.due

    @property
    def pending(self) -> bool:
        return self.has_files or self.retiring

    def reach(self, position: int) -> None:
        if position > self.position:
            self.parts = 0
            self.position = position


class Replacing(BaseModel):
    """A replacement that has begun: the tracker's new run has yet to get the journal up to the offset `until`."""

    old: str
    until: int
    after: int | None  # these two say what was taken back from the `old` run
    series: dict[str, int]
    rewinds: int  # these two are the cursor's own before it began
    attempts: int


class Cursor(BaseModel):
    """A place in the journal. Windows that were open there are rebuilt by reading it again, from a mark."""

    format: Literal[1] = 1
    offset: int = 0
    tail: int | None = None  # a checksum of the journal's last bytes before `offset`
    rewinds: int = 0  # how many the backend has been brought in line with
    attempts: int = 0  # likewise
    closed: str | None = None  # the status that it was closed with, at `offset`
    flushed: bool = False  # partial windows were sent at `offset`
    partial: dict[str, int] = Field(default_factory=dict)  # their series and steps
    wrong: dict[str, int] | None = None  # the backend has values that the journal does not give, such as these
    beyond: Cursor | None = None  # where it stood, while the journal is too short for that and may yet be updated
    ahead: bool = False  # the backend holds lines that the journal has lost
    skipped: int = 0  # bytes of such lines, by which records' positions stay ahead of the journal's offsets
    edition: str | None = None  # which `SentMarks` are those of what the backend holds
    uploads: Uploads = Field(default_factory=Uploads)
    set_aside: int = 0
    missing: dict[int, list[str]] = Field(default_factory=dict)  # of those, the ones without a file, by position
    held: dict[str, tuple[int, float]] = Field(default_factory=dict)  # each series' furthest step there, and its time
    is_in_doubt: bool = False  # another folder has replaced the tracker's run, so that may differ from this journal
    replacing: Replacing | None = None
    link: str | None = None
    tracker_id: str | None = None
    opened: float = 0.0  # when the backend last was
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

    @property
    def current_id(self) -> str | None:
        """The tracker's id for the run. Before 0.3, only the backends' own states held it."""
        return self.tracker_id or self.state.get("run_id") or self.state.get("id")

    def is_complete(self, size: int, status: str | None) -> bool:
        """Whether the backend has just the `size` bytes of the journal, and was closed with `status`."""
        is_busy = self.uploads.pending or self.replacing is not None
        return self.offset == size and status is not None and self.closed == status and not is_busy

    def note_link(self, link: str | None, tracker_id: str | None) -> None:
        self.link = link
        self.tracker_id = tracker_id
        self.opened = time.time()

    def start_again(self, replacing: Replacing) -> None:
        """Go back to the journal's start, for a new run on the tracker."""
        for name, value in Cursor(replacing=replacing):
            if name != "state":  # the backend holds that very dict
                setattr(self, name, value)

    def wait_at(self, size: int) -> None:
        """Move back to the end of a journal that is too short, until `stop_waiting`. It may be a part of a copy."""
        beyond = self.model_copy(deep=True, update={"state": {}, "held": {}})
        self.pull_back(size)
        self.beyond = beyond

    def stop_waiting(self) -> None:
        if (beyond := self.beyond) is not None:
            for name in ("offset", "tail", "rewinds", "attempts", "flushed", "partial", "ahead", "skipped", "uploads"):
                setattr(self, name, getattr(beyond, name))
            self.beyond = None

    def pull_back(self, size: int) -> None:
        """Move back to `size`: a power cut took the journal's tail, after the backend was sent it."""
        self.skipped += self.offset - size
        self.offset = size
        self.tail = None
        self.attempts = 0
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
        write_whole(inside(folder, file_of(key)), self.model_dump_json().encode())


def file_of(key: str, suffix: str = ".json") -> str:
    return f"delivery/{folder_name(key)}{suffix}"
