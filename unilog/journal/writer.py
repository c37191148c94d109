"""Appends to the journal. Outlasts a full disk, and keeps the summary beside it current."""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from unilog.journal import lines, packing
from unilog.journal.curves.last_values import LastValues, replay_last_values
from unilog.journal.curves.replay import Replay
from unilog.journal.entries import Carried, Entry, is_total
from unilog.journal.folder import MOMENT, journal_path, journal_size, lock_journal
from unilog.journal.lines import Moment
from unilog.journal.packing import Packer, Unpacking
from unilog.journal.summary import HEARTBEAT, LastKnown, Summary
from unilog.util.notices import Notices, describe

_MAX_KEPT = 100_000  # lines other than values that wait for room on the disk
_CATCH_UP = 2**22  # bytes that are replayed at once after a rewind or fork; more would hold up the run's lines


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
        self.packer = self._new_packer()

    def append(self, entries: Sequence[Entry]) -> None:
        entries = [*self._kept, *entries]
        self._kept = []
        rewinds = len(self.summary.rewinds)
        if entries:
            self._encode_and_write(entries)
        if self._unrecorded and not self._failing:
            count = self._unrecorded
            self._unrecorded = 0
            self.append([lines.lost(self.now(), count)])
        if time.monotonic() - self._saved >= HEARTBEAT:
            self.save_summary()
        elif len(self.summary.rewinds) != rewinds:  # every delivery is about to load it
            with suppress(OSError):
                self.summary.save(self.folder)

    def now(self) -> Moment:
        """Where the run stands."""
        return Moment(self.summary.step, self.summary.epoch, time.time())

    def append_or_raise(self, entries: Sequence[Entry]) -> None:
        """For a caller that can stop, and so need lose nothing. The next writer drops a line that was torn."""
        encoded = list(self.packer.pack(entries, self.summary.offset))
        data = memoryview(b"".join([line for _, line in encoded]))
        while data:
            data = data[self._file.write(data) :]
        self._take_in(encoded)

    def _encode_and_write(self, entries: Sequence[Entry]) -> None:
        try:
            encoded = list(self.packer.pack(entries, self.summary.offset))
        except ValueError as error:  # one line is at fault, and must not take the others along
            self.packer = self._new_packer()
            if len(entries) == 1:
                message = f"A line could not be written to the journal: {describe(error)}"
                self.lose(lines.count_values(entries[0]), message)
            else:
                for entry in entries:
                    self._encode_and_write([entry])
            return
        self.write(encoded)

    def _new_packer(self) -> Packer:
        return Packer(self.summary.start["format"] if self.summary.start else 1)

    def write(self, encoded: Sequence[tuple[Unpacking | None, bytes]], is_whole: bool = True) -> None:
        """Append lines as `Packer.pack` gives them. Unless `is_whole`, None also stands for some lines of numbers."""
        data = memoryview(b"".join([line for _, line in encoded]))
        written = 0
        try:
            if self._failing:
                self._file.truncate(self.summary.offset)
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            whole = bytes(data[:written]).count(b"\n")
            self._take_in(encoded[:whole], is_whole)
            self.packer = self._new_packer()
            rest = [line for _, line in packing.each_line(packing.unpack([one for one, _ in encoded[whole:] if one]))]
            self._kept += [line for line in rest if line["t"] not in ("scalars", "media")]
            del self._kept[_MAX_KEPT:]
            self.fail(error, sum(map(lines.count_values, rest)) if is_whole else len(encoded) - whole)
            return
        self._take_in(encoded, is_whole)
        if self._failing and any(one is None or one[2] for one, _ in encoded):
            self._failing = False
            self._notices.warn("recovered", f"The journal can be written again. {self._unrecorded:,} values were lost.")

    def _take_in(self, encoded: Sequence[tuple[Unpacking | None, bytes]], is_whole: bool = True) -> None:
        start = self.summary.offset
        end = start + sum([len(line) for _, line in encoded])
        located = packing.unpack([one for one, _ in encoded if one])
        self.summary.apply(located, end)
        last = self._last
        if last is not None and last.offset == start and is_whole and not last.outdated:
            last.take(located, end)
            with suppress(OSError):
                last.leave_mark(end)

    def _replayed(self, at_most: float) -> LastValues | None:
        """The fold over all lines, unless more than `at_most` bytes would have to be read for it."""
        end = self.summary.offset
        if self._last is None or len(self._last.rewinds.all) != len(self.summary.rewinds):
            self._last = replay_last_values(self.folder, self.summary.rewinds, end)
        enough = self._last.offset + at_most
        while self._last.offset < min(end, enough) and self._last.advance(end):
            pass
        return self._last.state.fold if self._last.offset == end else None

    def carried(self) -> Carried | None:
        """The totals and best values so far, for a checkpoint. None if the run has none."""
        series = [one for one in self.summary.series.values() if "best_of" in one or is_total(one)]
        fold = self._replayed(math.inf) if series else None
        return None if fold is None else fold.ended().carried(series, self.summary.series)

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
            if (fold := self._replayed(_CATCH_UP)) and self.summary.last.offset != self.summary.offset:
                self.summary.last = LastKnown(self.summary.offset, fold.ended().values)
            self.summary.save(self.folder)

    def cut_back(self, earlier: Summary) -> None:
        """Remove the lines that came after `earlier` was taken. No backend may have read them."""
        self._file.truncate(earlier.offset)
        self.summary = earlier
        self._last = None
        self.packer = self._new_packer()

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
