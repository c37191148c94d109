"""Appends to the journal. Outlasts a full disk, and keeps the summary beside it current."""

from __future__ import annotations

import itertools
import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from unilog.journal import lines
from unilog.journal.curves.last_values import LastValues, replay_last_values
from unilog.journal.curves.replay import Replay
from unilog.journal.entries import Entry, encode
from unilog.journal.folder import MOMENT, journal_path, journal_size, lock_journal
from unilog.journal.lines import Moment
from unilog.journal.summary import HEARTBEAT, LastKnown, Summary
from unilog.util.notices import Notices, describe

_MAX_KEPT = 100_000  # lines other than values that wait for room on the disk
_CATCH_UP = 2**23  # bytes that are replayed at once after a rewind or fork; more would hold up the run's lines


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
        self._last: Replay[LastValues] | None = None

    def append(self, entries: Sequence[Entry]) -> None:
        entries = [*self._kept, *entries]
        self._kept = []
        if entries:
            self._encode_and_write(entries)
        if self._unrecorded and not self._failing:
            count = self._unrecorded
            self._unrecorded = 0
            self.append([lines.lost(self.now(), count)])
        if time.monotonic() - self._saved >= HEARTBEAT:
            self.save_summary()

    def now(self) -> Moment:
        """Where the run stands."""
        return Moment(self.summary.step, self.summary.epoch, time.time())

    def append_or_raise(self, entries: Sequence[Entry]) -> None:
        """For a caller that can stop, and so need lose nothing. The next writer drops a line that was torn."""
        encoded = list(map(encode, entries))
        data = memoryview(b"".join(encoded))
        while data:
            data = data[self._file.write(data) :]
        self._take_in(entries, encoded)

    def _encode_and_write(self, entries: Sequence[Entry]) -> None:
        try:
            encoded = list(map(encode, entries))
        except ValueError as error:  # one line is at fault, and must not take the others along
            if len(entries) == 1:
                message = f"A line could not be written to the journal: {describe(error)}"
                self.lose(lines.count_values(entries[0]), message)
            else:
                for entry in entries:
                    self._encode_and_write([entry])
            return
        self.write(entries, encoded)

    def write(self, entries: Sequence[Entry | None], encoded: Sequence[bytes]) -> None:
        """Append encoded lines. An entry may be None for a line of scalars that the summary can do without."""
        data = memoryview(b"".join(encoded))
        written = 0
        try:
            if self._failing:
                self._file.truncate(self.summary.offset)
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            whole = bytes(data[:written]).count(b"\n")
            self._take_in(entries[:whole], encoded[:whole])
            rest = entries[whole:]
            self._kept += [entry for entry in rest if entry is not None and entry["t"] not in ("scalars", "media")]
            del self._kept[_MAX_KEPT:]
            self.fail(error, sum(1 if entry is None else lines.count_values(entry) for entry in rest))
            return
        self._take_in(entries, encoded)
        if self._failing and any(entry is None or entry["t"] == "scalars" for entry in entries):
            self._failing = False
            self._notices.warn("recovered", f"The journal can be written again. {self._unrecorded:,} values were lost.")

    def _take_in(self, entries: Sequence[Entry | None], encoded: Sequence[bytes]) -> None:
        offsets = list(itertools.accumulate(map(len, encoded), initial=self.summary.offset))
        located = [(offset, entry) for offset, entry in zip(offsets, entries, strict=False) if entry is not None]
        self.summary.apply(located, offsets[-1])
        last = self._last
        if last is not None and last.offset == offsets[0] and len(located) == len(entries) and not last.outdated:
            last.take(located, offsets[-1])
            with suppress(OSError):
                last.leave_mark(offsets[-1])

    def _note_last_values(self) -> None:
        """Put them into the summary, so that a table of runs need open no journal."""
        end = self.summary.offset
        if self._last is None or len(self._last.rewinds.all) != len(self.summary.rewinds):
            self._last = replay_last_values(self.folder, self.summary.rewinds, end)
        enough = self._last.offset + _CATCH_UP
        while self._last.offset < min(end, enough) and self._last.advance(end):
            pass
        if self._last.offset == end != self.summary.last.offset:
            self.summary.last = LastKnown(end, self._last.state.fold.result())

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
            self._note_last_values()
            self.summary.save(self.folder)

    def cut_back(self, earlier: Summary) -> None:
        """Remove the lines that came after `earlier` was taken. No backend may have read them."""
        self._file.truncate(earlier.offset)
        self.summary = earlier
        self._last = None

    def close(self) -> None:
        if self._file.closed:
            return
        self.save_summary()
        if self._last is not None:
            with suppress(OSError):
                self._last.leave_mark(self._last.offset, is_last=True)
        self._held.close()
        if self._lost:
            self._notices.emit(logging.WARNING, f"{self._lost:,} values in all could not be written to {self.folder}.")
