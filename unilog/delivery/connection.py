"""One connection to a backend: open it, read the journal from the cursor, throttle, write, save the cursor, close."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from unilog.backends import (
    Backend,
    Discardable,
    Monitored,
    Replaceable,
    Resend,
    Rewritable,
    RunInfo,
    StartOver,
    Updatable,
    Uploading,
)
from unilog.backends.base import cadences_of
from unilog.delivery import proof
from unilog.delivery.cursor import CursorFile
from unilog.delivery.replacement import Replacer, retire
from unilog.delivery.retries import Retrier
from unilog.delivery.sender import Sender
from unilog.delivery.sent_marks import SentMarks
from unilog.delivery.uploads import Uploader
from unilog.journal.cursors import Replacing
from unilog.journal.curves.records import RecordReader
from unilog.journal.rewinds import Rewind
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
        self._sender = Sender(backend, retrier, cursor_file.note_missing)
        self._traits = self._backend.traits
        self._retrier = retrier
        self._health = retrier.health
        self._info = info
        self._cursor_file = cursor_file
        self._cursor = cursor_file.cursor
        self._sent_marks = SentMarks(info.dir, str(cursor_file.key), backend, self._cursor)
        self._uploader: Uploader | None = None
        self._replacer = Replacer(backend, info, retrier, cursor_file) if isinstance(backend, Replaceable) else None
        self._summary = Summary()  # as it was when `info` was last filled in

    def open(self) -> None:
        if not self._traits.live_only:
            self._describe()
            proof.align(self._cursor, self._info.dir, self._summary.offset)
        self._info.state = self._cursor.state
        self._health.set_aside = self._cursor.set_aside
        with self._retrier.calling():
            self._backend.open(self._info)
        if not self._health.repeating and not self._traits.confirms_at_close:  # there a poll or `close` shows it
            self._retrier.succeeded()
        self._cursor.closed = None
        if self._replacer:
            self._replacer.take_stock(self._summary)
        self._cursor.note_link(self._info.link, self._info.tracker_id)
        self._health.link = self._info.link
        self._save()

    def deliver(self, current_order: Callable[[], FinishOrder | None]) -> None:
        """Follow the journal until there is an order, and carry that out."""
        try:
            self._follow(current_order)
        finally:
            self._stop_uploads()

    def _start_uploads(self) -> None:
        if self._uploader:
            self._uploader.wake()
        elif isinstance(self._backend, Uploading):
            self._uploader = Uploader(self._backend, self._backend.upload, self._retrier, self._cursor_file)
        elif self._cursor.uploads.retiring:
            retire(self._backend, self._retrier, self._cursor_file)

    def _stop_uploads(self) -> None:
        if self._uploader:
            self._uploader.stop()
            self._uploader = None

    def _follow(self, current_order: Callable[[], FinishOrder | None]) -> None:
        self._send_what_has_arrived()
        reader = self._catch_up()
        while True:
            order = current_order()
            restated = reader.restated
            records = reader.read(order.limit if order else None)
            if records is not None:
                self._info.total_steps = reader.total_steps
                if reader.offset > self._summary.offset and (reader.restated != restated or self._expects_news()):
                    self._update()
                if self._replacer and self._replacer.has_news(self._summary):
                    reader = self._catch_up()
                    continue
                self._send(records, reader.offset, flushed=False)
                self._sent_marks.note(reader, order.limit if order else self._summary.offset)
                reader = self._catch_up() if reader.outdated else reader
            elif order is not None:
                self._end(reader, order)
                return
            else:
                self._poll()
                self._retrier.urgency.idle(_LIVE_POLL if self._traits.live_only else _POLL)

    def _expects_news(self) -> bool:
        return self._info.status != "running" or bool(self._replacer and self._replacer.is_waiting(self._summary))

    def _describe(self) -> None:
        self._summary = Summary.load(self._info.dir)
        fill_in(self._info, self._summary)

    def _update(self) -> None:
        if self._traits.live_only:
            return
        info = self._info
        backend = self._backend
        before = (info.tags, info.status, info.adopted)
        self._describe()
        if isinstance(backend, Updatable) and (info.tags, info.status, info.adopted) != before:
            self._retrier.retry(lambda: backend.update(info), proves_health=False)

    def _send_what_has_arrived(self) -> None:
        """Values whose files have reached the folder since their turn."""
        cursor = self._cursor
        backend = self._backend
        upload = backend.upload if isinstance(backend, Uploading) else None
        for record in proof.arrived(cursor, self._info.dir, backend):
            if isinstance(backend, Rewritable):
                cursor.wrong = {}
                return
            (name,) = record.values
            Sender(backend, self._retrier, self._cursor_file.note_missing, upload).send(cursor.for_backend([record]))
            cursor.missing[record.position] = [other for other in cursor.missing[record.position] if other != name]
            self._health.set_aside -= 1

    def _catch_up(self) -> RecordReader:
        """A reader at the cursor, its open windows restored, and the backend in line with every rewind so far."""
        cursor = self._cursor
        summary = self._replace_run(self._replacer) if self._replacer else Summary.load(self._info.dir)
        self._start_uploads()
        rewinds = summary.rewinds
        reader = self._reader(rewinds)
        cursor.ahead |= cursor.wrong is not None
        outdated = cursor.ahead or (cursor.offset and cursor.rewinds < len(rewinds))
        if outdated and isinstance(self._backend, Rewritable) and not self._sent_marks.go_back(rewinds):
            self._sent_marks.begin_edition()
            cursor.beyond = None
            cursor.missing = {}
            self._health.set_aside = 0
            self._backend.replace(map(self._sender.usable, self._delivered(reader)))
        else:
            self._skip_delivered(reader)
        cursor.rewinds = len(rewinds)
        cursor.ahead = False
        cursor.wrong = None
        self._advance(reader.offset, cursor.flushed)
        return reader

    def _reader(self, rewinds: Sequence[Rewind]) -> RecordReader:
        return RecordReader(self._info.dir, cadences_of(self._backend), rewinds, self._retrier.notices)

    def _delivered(self, reader: RecordReader) -> Iterator[list[Record]]:
        for records in reader.batches(self._cursor.offset, self._cursor.flushed):
            self._retrier.sleep(0)
            self._health.progressed()
            yield records

    def _skip_delivered(self, reader: RecordReader) -> None:
        reader.skip_towards(self._cursor.offset)
        deque(self._delivered(reader), maxlen=0)

    def _replace_run(self, replacer: Replacer) -> Summary:
        """Replace the tracker's run until it holds nothing that was taken back. Returns what it is in line with."""
        while True:
            if self._cursor.replacing is not None:
                self._fill_successor(replacer, self._cursor.replacing)
            summary = Summary.load(self._info.dir)
            if (replacing := replacer.judge(summary)) is not None:
                self._stop_uploads()
            if replacing is None or not replacer.begin(replacing, summary):
                replacer.settle(summary)
                return summary

    def _fill_successor(self, replacer: Replacer, replacing: Replacing) -> None:
        """Send the new run the journal as it stood when the replacement began, and let it take over."""
        summary = Summary.load(self._info.dir)
        if summary.offset > replacing.until and any(one.offset >= replacing.until for one in summary.rewinds):
            summary = Summary.scan(self._info.dir, replacing.until)
        if not self._cursor.offset:
            replacer.copy_beginning(replacing, summary)
        self._start_uploads()
        reader = self._reader(summary.rewinds)
        self._skip_delivered(reader)
        while (records := reader.read(replacing.until)) is not None:
            self._send(records, reader.offset, flushed=False)
        replacer.hand_over(replacing, summary)

    def _send(self, records: Sequence[Record], offset: int, flushed: bool) -> None:
        if self._replacer:
            self._replacer.expect(records)
        if self._uploader:
            self._uploader.expect(records, offset, flushed)
        self._sender.send(self._cursor.for_backend(records))
        self._advance(offset, flushed)

    def _advance(self, offset: int, flushed: bool) -> None:
        if offset > self._cursor.offset:
            self._cursor.beyond = None
            self._cursor.partial = {}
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
            self._flush(reader)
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

    def _flush(self, reader: RecordReader) -> None:
        """Send the windows that a dead run has left open, unless the backend has them from a longer journal."""
        if self._cursor.beyond is None:
            records = reader.flush()
            for record in records:
                for name in record.values:
                    self._cursor.partial.setdefault(name, record.step if record.x is None else record.x.step)
            self._send(records, reader.offset, flushed=True)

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
