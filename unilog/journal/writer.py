"""Appends to the journal. Outlasts a full disk, and keeps the summary beside it current."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.journal import media
from unilog.journal.entries import encode
from unilog.journal.folder import journal_path, lock_journal
from unilog.journal.summary import HEARTBEAT, Summary
from unilog.loggables import Value
from unilog.util.notices import Notices

_MAX_KEPT = 100_000  # lines other than values that wait for room on the disk


class Writer:
    def __init__(self, folder: Path, notices: Notices) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.lost = 0
        self._notices = notices
        self._lock = lock_journal(folder)
        try:
            self._file = journal_path(folder).open("ab", buffering=0)
            self.summary = Summary.load(folder)
            self._file.truncate(self.summary.offset)  # drops a line torn by a crash; no reader has taken it
        except BaseException:
            self._lock.release()
            raise
        self._kept: list[Any] = []
        self._unreported = 0
        self._failing = False
        self._saved = -HEARTBEAT

    def store(self, value: Value) -> dict[str, Any] | None:
        try:
            return media.store(self.folder, value)
        except OSError as error:
            self._fail(error, 1)
            return None

    def append(self, entries: list[Any]) -> None:
        entries, self._kept = self._kept + entries, []
        if entries:
            self._write(entries)
        if time.monotonic() - self._saved >= HEARTBEAT:
            self.save_summary()

    def _write(self, entries: list[Any]) -> None:
        lines = list(map(encode, entries))
        data, written = memoryview(b"".join(lines)), 0
        try:
            if self._failing:
                self._file.truncate(self.summary.offset)
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            whole = bytes(data[:written]).count(b"\n")
            self.summary.apply(entries[:whole], lines[:whole])
            values = [entry for entry in entries[whole:] if entry["t"] in ("scalars", "media")]
            self._kept = [entry for entry in entries[whole:] if entry["t"] not in ("scalars", "media")][:_MAX_KEPT]
            self._fail(error, sum(len(entry["values"]) if "values" in entry else 1 for entry in values))
            return
        self.summary.apply(entries, lines)
        if self._failing and any(entry["t"] == "scalars" for entry in entries):
            self._recover()
        if any(entry["t"] == "rewind" for entry in entries):
            self.summary = Summary.scan(self.folder, self.summary.rewinds)
            self.save_summary()

    def _fail(self, error: OSError, count: int) -> None:
        if not self._failing:
            message = f"Cannot write to {self.folder}: {error}. Training goes on; values are lost until there is room."
            self._notices.problem("disk", message)
        self._failing = True
        self.lost += count
        self._unreported += count

    def _recover(self) -> None:
        count, self._unreported, self._failing = self._unreported, 0, False
        self._notices.warn("recovered", f"The journal can be written again. {count:,} values were lost.")
        here = {"step": self.summary.step, "epoch": self.summary.epoch, "time": time.time()}
        self._write([{"t": "lost", **here, "count": count}])

    def save_summary(self) -> None:
        self._saved = time.monotonic()
        with suppress(OSError):  # it is only a cache
            self.summary.save(self.folder)

    def close(self) -> None:
        self.save_summary()
        self._file.close()
        self._lock.release()
        if self.lost:
            self._notices.emit(logging.WARNING, f"{self.lost:,} values in all could not be written to {self.folder}.")
