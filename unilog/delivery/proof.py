"""Holds a cursor against the journal beside it, which a copy, an update or a power cut may have changed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from unilog.backends import Backend
from unilog.backends.base import cadences_of
from unilog.journal import lines
from unilog.journal.cursors import Cursor
from unilog.journal.curves.records import RECORDS_PER_LINE, RecordReader
from unilog.journal.marks import tail
from unilog.journal.reader import Reader
from unilog.journal.summary import Summary
from unilog.loggables import Record
from unilog.loggables.base import settle
from unilog.loggables.record import Values, split
from unilog.util.notices import Notices


def holds(cursor: Cursor, folder: Path) -> bool:
    """Whether the journal has the lines that the cursor has passed."""
    return cursor.tail in (None, tail(folder, cursor.offset))


def align(cursor: Cursor, folder: Path, size: int) -> None:
    """Set the cursor to where the backend and a journal of `size` bytes agree, and note what else the backend has."""
    cursor.stop_waiting()
    if cursor.offset > size:
        cursor.wait_at(size)
    elif not holds(cursor, folder):
        cursor.pull_back(0)
        cursor.wrong = {}
    elif cursor.flushed and cursor.partial and _went_on(folder, cursor.offset, size):
        cursor.flushed = False
        cursor.wrong = cursor.partial
        cursor.partial = {}


def _went_on(folder: Path, offset: int, size: int) -> bool:
    """Whether the attempt that seemed to have died at `offset` wrote more, which may join its open windows."""
    for _, line in Reader(folder, offset).up_to(size):
        if line["t"] not in ("series", "hparams") and lines.is_runs_own(line):
            return line["t"] not in ("start", "end")
    return False


def arrived(cursor: Cursor, folder: Path, backend: Backend) -> Iterator[Record]:
    """The values whose files were missing when their turn came, and can be read now."""
    if not cursor.missing:
        return
    reader = RecordReader(folder, cadences_of(backend), Summary.load(folder).rewinds, Notices())
    reader.skip_towards(min(cursor.missing) // RECORDS_PER_LINE)
    limit = min(max(cursor.missing) // RECORDS_PER_LINE + 1, cursor.offset)
    for records in reader.batches(limit, cursor.flushed and limit == cursor.offset):
        for record in records:
            for name in cursor.missing.get(record.position, ()):
                try:
                    settle(value := split(record)[1][name])
                except (KeyError, OSError, ValueError):
                    continue
                yield Record(
                    record.step, record.epoch, record.time, Values({}, {name: value}), record.position, record.x
                )
