"""One connection to a backend: open it, read the journal from the cursor, throttle, write, save the cursor, close."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from unilog.backends import (
    Backend,
    Discardable,
    Monitored,
    Resend,
    Rewritable,
    RunInfo,
    StartOver,
    Updatable,
    Uploading,
)
from unilog.backends.base import cadences_of
from unilog.delivery.cursor import CursorFile
from unilog.delivery.retries import Retrier
from unilog.delivery.sender import Sender
from unilog.delivery.sent_marks import SentMarks
from unilog.delivery.uploads import Uploader
from unilog.journal.curves.records import RecordReader
from unilog.journal.summary import Summary
from unilog.loggables import Record

_POLL = 1.0  # each round costs the trainer some milliseconds of the GIL, however little there is to send
_LIVE_POLL = 0.25
DISCARD = "discard"


@dataclass(frozen=True)
class FinishOrder:
    """Deliver the journal up to `limit`, then close with `status`. With None, leave the tracker's run open."""

    limit: int
    status: str | None


class Connection:
    """Feeds a backend from the journal, from one `open` to its `close`."""

    def __init__(self, backend: Backend, info: RunInfo, retrier: Retrier, cursor_file: CursorFile) -> None:
        self._backend = backend
        self._sender = Sender(backend, retrier)
        self._traits = self._backend.traits
        self._retrier = retrier
        self._health = retrier.health
        self._info = info
        self._cursor_file = cursor_file
        self._cursor = cursor_file.cursor
        self._sent_marks = SentMarks(info.dir, str(cursor_file.key), backend, self._cursor)
        self._uploader: Uploader | None = None
        self._described = 0  # the journal's size when `info` was last filled in

    def open(self) -> None:
        if not self._traits.live_only:
            self._describe()
            if self._cursor.offset > self._described:
                self._cursor.pull_back(self._described)
        self._info.state = self._cursor.state
        self._health.set_aside = self._cursor.set_aside
        with self._retrier.calling():
            self._backend.open(self._info)
        if not self._health.repeating and not self._traits.confirms_at_close:  # there a poll or `close` shows it
            self._retrier.succeeded()
        self._cursor.closed = None
        self._cursor.link = self._info.link
        self._cursor.tracker_id = self._info.tracker_id
        self._cursor.opened = time.time()
        self._health.link = self._info.link
        self._save()

    def deliver(self, current_order: Callable[[], FinishOrder | None]) -> None:
        """Follow the journal until there is an order, and carry that out."""
        if isinstance(self._backend, Uploading):
            self._uploader = Uploader(self._backend, self._backend.upload, self._retrier, self._cursor_file)
        try:
            self._follow(current_order)
        finally:
            if self._uploader:
                self._uploader.stop()

    def _follow(self, current_order: Callable[[], FinishOrder | None]) -> None:
        reader = self._catch_up()
        while True:
            order = current_order()
            restated = reader.restated
            records = reader.read(order.limit if order else None)
            if records is not None:
                self._info.total_steps = reader.total_steps
                if reader.offset > self._described and (reader.restated != restated or self._info.status != "running"):
                    self._update()
                self._send(records, reader.offset, flushed=False)
                self._sent_marks.note(reader, order.limit if order else self._described)
                reader = self._catch_up() if reader.outdated else reader
            elif order is not None:
                self._end(reader, order)
                return
            else:
                self._poll()
                self._retrier.urgency.idle(_LIVE_POLL if self._traits.live_only else _POLL)

    def _describe(self) -> None:
        summary = Summary.load(self._info.dir)
        fill_in(self._info, summary)
        self._described = summary.offset

    def _update(self) -> None:
        if self._traits.live_only:
            return
        info = self._info
        backend = self._backend
        before = (info.tags, info.status, info.adopted)
        self._describe()
        if isinstance(backend, Updatable) and (info.tags, info.status, info.adopted) != before:
            self._retrier.retry(lambda: backend.update(info), proves_health=False)

    def _catch_up(self) -> RecordReader:
        """A reader at the cursor, its open windows restored, and the backend in line with every rewind so far."""
        cursor = self._cursor
        rewinds = Summary.load(self._info.dir).rewinds
        reader = RecordReader(self._info.dir, cadences_of(self._backend), rewinds, self._retrier.notices)

        def delivered() -> Iterator[list[Record]]:
            for records in reader.batches(cursor.offset, cursor.flushed):
                self._retrier.sleep(0)
                self._health.progressed()
                yield records

        batches = delivered()
        outdated = cursor.ahead or (cursor.offset and cursor.rewinds < len(rewinds))
        if outdated and isinstance(self._backend, Rewritable) and not self._sent_marks.go_back(rewinds):
            self._sent_marks.begin_edition()
            self._backend.replace(map(self._sender.usable, batches))
        else:
            reader.skip_towards(cursor.offset)
        deque(batches, maxlen=0)
        cursor.rewinds = len(rewinds)
        cursor.ahead = False
        self._advance(reader.offset, cursor.flushed)
        return reader

    def _send(self, records: Sequence[Record], offset: int, flushed: bool) -> None:
        if self._uploader:
            self._uploader.expect(records, offset, flushed)
        self._sender.send(self._cursor.for_backend(records))
        self._advance(offset, flushed)

    def _advance(self, offset: int, flushed: bool) -> None:
        self._cursor.offset = offset
        self._cursor.flushed = flushed
        if not self._traits.confirms_at_close:
            if offset > self._cursor_file.saved.offset:
                self._health.repeating = False
            self._save()
        self._health.offset = offset
        self._health.progressed()

    def _poll(self) -> None:
        try:
            if isinstance(self._backend, Monitored):
                self._backend.poll()
        except (StartOver, Resend):
            raise
        except Exception as error:
            self._retrier.failed(error, 2)
        else:
            self._retrier.succeeded()

    def _end(self, reader: RecordReader, order: FinishOrder) -> None:
        if order.status == DISCARD:
            self._discard()
            return
        if order.status is not None:
            self._send(reader.flush(), reader.offset, flushed=True)
            self._update()
            self._close(order.status)
            self._cursor.closed = order.status
        elif self._traits.confirms_at_close:
            self._close("finished")
        self._save()
        if self._uploader:
            self._uploader.finish()
            self._save()
        if self._health.set_aside > 1:
            message = (
                f"{self._retrier.label} lacks {self._health.set_aside:,} values of this run, which were set aside."
            )
            self._retrier.notices.emit(logging.WARNING, message)

    def _close(self, status: str) -> None:
        self._info.status = status
        if self._traits.confirms_at_close:
            with self._retrier.calling():
                self._backend.close(status)  # if this fails, all since the saved cursor is in doubt
            self._retrier.succeeded()
        else:
            self._retrier.retry(lambda: self._backend.close(status))

    def _discard(self) -> None:
        with self._retrier.calling():
            if isinstance(self._backend, Discardable):
                self._backend.discard()
            else:
                self._backend.close("finished")

    def _save(self) -> None:
        self._cursor.set_aside = self._health.set_aside
        self._cursor_file.save()


def fill_in(info: RunInfo, summary: Summary) -> None:
    """Bring `info` up to date with what the journal says of the run."""
    info.tags = dict(summary.tags)
    info.start_time = summary.created
    info.status = summary.status(info.dir)
    info.end_time = summary.end_time
    info.adopted = summary.adopted
