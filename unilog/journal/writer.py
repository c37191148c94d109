"""Appends to the journal. Outlasts a full disk, and keeps the summary beside it current."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from unilog.journal.entries import Entry, encode
from unilog.journal.folder import MOMENT, journal_path, journal_size, lock_journal
from unilog.journal.marks import is_due
from unilog.journal.summary import HEARTBEAT, Summary
from unilog.util.notices import Notices, describe

_MAX_KEPT = 100_000  # lines other than values that wait for room on the disk
_MARK_SHARE = 10  # times its size lie between two marks, however many series there are


class Writer:
    """Holds the journal's lock. Raises AlreadyOpenError if that is not free within `wait` seconds."""

    def __init__(self, folder: Path, notices: Notices, wait: float = MOMENT) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._notices = notices
        with ExitStack() as stack:
            stack.callback(lock_journal(folder, wait).release)
            self._file = stack.enter_context(journal_path(folder).open("ab", buffering=0))
            self.summary = Summary.load(folder)
            if journal_size(folder) > self.summary.offset:
                self._file.truncate(self.summary.offset)  # drops a line torn by a crash; no reader has taken it
            self._held = stack.pop_all()
        self._kept: list[Entry] = []
        self._lost = 0
        self._unrecorded = 0  # of the lost values, those that no line counts yet
        self._failing = False
        self._saved = -HEARTBEAT
        self._marked = self.summary.offset
        self._mark_size = 0

    def append(self, entries: Sequence[Entry]) -> None:
        entries = [*self._kept, *entries]
        self._kept = []
        if entries:
            self._encode_and_write(entries)
        if self._unrecorded and not self._failing:
            count = self._unrecorded
            self._unrecorded = 0
            summary = self.summary
            self.append(
                [{"t": "lost", "step": summary.step, "epoch": summary.epoch, "time": time.time(), "count": count}]
            )
        if time.monotonic() - self._saved >= HEARTBEAT:
            self.save_summary()
        self._leave_mark()

    def _leave_mark(self) -> None:
        offset = self.summary.offset
        if is_due(self._marked, offset, offset) and offset - self._marked > _MARK_SHARE * self._mark_size:
            self._marked = offset
            with suppress(OSError):
                self._mark_size = self.summary.leave_mark(self.folder)

    def append_or_raise(self, entries: Sequence[Entry]) -> None:
        """For a caller that can stop, and so need lose nothing. The next writer drops a line that was torn."""
        lines = list(map(encode, entries))
        data = memoryview(b"".join(lines))
        while data:
            data = data[self._file.write(data) :]
        self.summary.apply(entries, lines)

    def _encode_and_write(self, entries: Sequence[Entry]) -> None:
        try:
            lines = list(map(encode, entries))
        except ValueError as error:  # one line is at fault, and must not take the others along
            if len(entries) == 1:
                self.lose(_count(entries[0]), f"A line could not be written to the journal: {describe(error)}")
            else:
                for entry in entries:
                    self._encode_and_write([entry])
            return
        self.write(entries, lines)

    def write(self, entries: Sequence[Entry | None], lines: Sequence[bytes]) -> None:
        """Append encoded lines. An entry may be None for a line of scalars that the summary can do without."""
        data = memoryview(b"".join(lines))
        written = 0
        try:
            if self._failing:
                self._file.truncate(self.summary.offset)
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            whole = bytes(data[:written]).count(b"\n")
            self.summary.apply(entries[:whole], lines[:whole])
            self._kept += [entry for entry in entries[whole:] if entry is not None and not _holds_values(entry)]
            del self._kept[_MAX_KEPT:]
            self.fail(error, sum(map(_count, entries[whole:])))
            return
        self.summary.apply(entries, lines)
        if self._failing and any(entry is None or entry["t"] == "scalars" for entry in entries):
            self._failing = False
            self._notices.warn("recovered", f"The journal can be written again. {self._unrecorded:,} values were lost.")

    def fail(self, error: OSError, count: int) -> None:
        """The disk has not taken `count` values."""
        self._failing = True
        self.lose(
            count, f"Cannot write to {self.folder}: {error}. Training goes on; values are lost until there is room."
        )

    def lose(self, count: int, message: str) -> None:
        self._notices.problem(("lost", message[:20]), message)
        self._lost += count
        self._unrecorded += count

    def make_durable(self) -> None:
        """Return once the storage device has the journal."""
        with suppress(OSError):  # not every file system can, and a failing one has been reported
            os.fsync(self._file.fileno())

    def save_summary(self) -> None:
        self._saved = time.monotonic()
        with suppress(OSError):  # it is only a cache
            if os.fstat(self._file.fileno()).st_nlink == 0:
                message = f"The run's journal in {self.folder} has been deleted, so nothing more of the run is stored."
                self._notices.problem("deleted", message)
            self.summary.save(self.folder)

    def cut_back(self, earlier: Summary) -> None:
        """Remove the lines that came after `earlier` was taken. No backend may have read them."""
        self._file.truncate(earlier.offset)
        self.summary = earlier

    def close(self) -> None:
        if self._file.closed:
            return
        self.save_summary()
        self._held.close()
        if self._lost:
            self._notices.emit(logging.WARNING, f"{self._lost:,} values in all could not be written to {self.folder}.")


def _holds_values(entry: Entry) -> bool:
    return entry["t"] in ("scalars", "media")


def _count(entry: Entry | None) -> int:
    if entry is not None and entry["t"] == "scalars":
        return len(entry["values"])
    return int(entry is None or entry["t"] == "media")
