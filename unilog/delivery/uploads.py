"""Sends files on a thread of their own, so that scalars never wait behind them."""

from __future__ import annotations

import itertools
import queue
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from unilog.backends import Backend
from unilog.backends.base import cadences_of
from unilog.delivery.cursor import CursorFile
from unilog.delivery.replacement import retire
from unilog.delivery.retries import Retrier, Stopped, UploadRetrier
from unilog.delivery.sender import Sender
from unilog.journal.curves.records import RECORDS_PER_LINE, RecordReader
from unilog.journal.summary import Summary
from unilog.loggables import Histogram, Record
from unilog.loggables.record import Values, split
from unilog.util.threads import start_thread


class Uploader:
    """Follows the writes through the journal with a reader of its own, so a backlog takes no memory.

    It reads only as far as the writes have met files.
    """

    def __init__(
        self, backend: Backend, upload: Callable[[Sequence[Record]], None], writes: Retrier, cursor_file: CursorFile
    ) -> None:
        self._backend = backend
        self._retrier = UploadRetrier.beside(writes)
        self._sender = Sender(backend, self._retrier, cursor_file.note_missing, upload)
        self._cursor_file = cursor_file
        self._marks = cursor_file.cursor.uploads
        self._limit = cursor_file.cursor.offset
        self._flushed = cursor_file.cursor.flushed
        self._reader: RecordReader | None = None
        self._rewinds = 0  # that the reader knows of
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._retrier.health.uploading = self._marks.pending
        self._thread = start_thread("uploads", self._run)

    def expect(self, records: Sequence[Record], limit: int, flushed: bool) -> None:
        """Take note of the files in `records`, which the journal gives up to `limit`."""
        positions = [record.position for record in records if split(record)[1]]
        if not positions:
            return
        with self._cursor_file.lock:
            if not self._marks.has_files:
                self._marks.reach(positions[0])
            self._marks.due = max(self._marks.due, positions[-1] + 1)
            self._limit = limit
            self._flushed = flushed
            self._retrier.health.uploading = self._marks.pending
        self._wakeups.put(None)

    def wake(self) -> None:
        """Something other than files has become due."""
        with self._cursor_file.lock:
            self._retrier.health.uploading = self._marks.pending
        self._wakeups.put(None)

    def finish(self) -> None:
        """Return once all is uploaded, or cannot be."""
        if self._thread is None:  # Python starts none at exit
            self._catch_up()
        while self._retrier.health.uploading and not self._retrier.trouble.lasting:
            self._retrier.sleep(0.01)

    def stop(self) -> None:
        with self._cursor_file.lock:
            self._retrier.ended = True
        self._wakeups.put(None)

    def _run(self) -> None:
        with suppress(Stopped):
            while not self._retrier.ended:
                self._catch_up()
                self._retrier.urgency.caught_up()
                self._wakeups.get()

    def _catch_up(self) -> None:
        for failures in itertools.count():
            try:
                while self._marks.pending:
                    if self._marks.has_files:
                        self._upload_what_is_due()
                    else:
                        self._retire()
                return
            except Exception as error:
                self._reader = None
                self._retrier.failed(error, failures)

    def _retire(self) -> None:
        retire(self._backend, self._retrier, self._cursor_file)
        self._mark(self._marks.position, self._marks.parts)

    def _upload_what_is_due(self) -> None:
        retrier = self._retrier
        with self._cursor_file.lock:
            due = self._marks.due
            limit = self._limit
            flushed = self._flushed
        if self._reader is None or self._is_outdated(self._reader):
            rewinds = Summary.load(retrier.folder).rewinds
            self._rewinds = len(rewinds)
            self._reader = RecordReader(retrier.folder, cadences_of(self._backend), rewinds, retrier.notices)
            self._reader.skip_towards(min(self._marks.position // RECORDS_PER_LINE, limit))
        for records in self._reader.batches(limit, flushed):
            retrier.sleep(0)
            retrier.health.progressed()
            for position, together in itertools.groupby(records, lambda record: record.position):
                if self._is_outdated(self._reader):
                    return
                if position >= self._marks.position:
                    self._upload(position, deque(part for record in together for part in _take_parts(record)))
        if not self._reader.outdated:
            self._mark(due, 0)

    def _is_outdated(self, reader: RecordReader) -> bool:
        """Whether there was a rewind that it does not know of. What that took back need not be sent."""
        return reader.outdated or self._cursor_file.cursor.rewinds > self._rewinds

    def _upload(self, position: int, parts: deque[Record]) -> None:
        """Records share a position when very many fall due with one line."""
        done = self._marks.parts if position == self._marks.position else 0
        for number in range(1, len(parts) + 1):
            part = parts.popleft()  # so that each file leaves memory once it is sent
            if number > done:
                self._sender.send(self._cursor_file.cursor.for_backend([part]))
                self._mark(position, number)

    def _mark(self, position: int, parts: int) -> None:
        with self._cursor_file.lock:
            self._retrier.sleep(0)  # once stopped, the cursor may be another process's
            self._marks.reach(position)
            if position == self._marks.position:
                self._marks.parts = parts
            self._cursor_file.save_only("uploads", "missing")
            self._retrier.health.uploading = self._marks.pending


def _take_parts(record: Record) -> list[Record]:
    """Moves a step's histograms into one record, and each other value that is no scalar into one of its own."""
    objects = split(record)[1]
    if not objects:
        return []
    histograms = {name: value for name, value in objects.items() if isinstance(value, Histogram)}
    groups = [histograms, *({name: value} for name, value in objects.items() if name not in histograms)]
    objects.clear()
    return [replace(record, values=Values({}, group)) for group in groups if group]
