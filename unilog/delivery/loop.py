"""The one delivery loop: read the journal from a cursor, throttle, write, save the cursor."""

from __future__ import annotations

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from unilog.backends import (
    Discardable,
    Monitored,
    Resend,
    Rewritable,
    RunInfo,
    StartOver,
    Supervised,
    Updatable,
    Uploading,
)
from unilog.backends.base import traits_of
from unilog.delivery.cursor import Bookmark, Cursor, claim
from unilog.delivery.destinations import Destination
from unilog.delivery.health import Health
from unilog.delivery.lanes import Lane, Pace, Stopped
from unilog.delivery.records import RecordReader
from unilog.delivery.sender import Sender
from unilog.delivery.uploads import Uploader
from unilog.journal.summary import Summary
from unilog.loggables import Record
from unilog.util.notices import Notices

_POLL = 1.0  # each round costs the trainer some milliseconds of the GIL, however little there is to send
_LIVE_POLL = 0.25
_OPEN_DELAY = 1.0  # a checkpoint loaded right after `start` replaces the run before any tracker has seen it
_CLAIM_PATIENCE = 20.0  # for another process that holds the destination and gets nowhere
DISCARD = "discard"


@dataclass(frozen=True)
class FinishOrder:
    """Deliver the journal up to `limit`, then close with `status`. With None, leave the tracker's run open."""

    limit: int
    status: str | None


class Delivery:
    """Serves one destination. `run` is its thread's work; the other methods are for whoever waits."""

    def __init__(self, destination: Destination, info: RunInfo, notices: Notices, begin_at: int = 0) -> None:
        self.destination = destination
        self.health = Health()
        self.order: FinishOrder | None = None
        self.lane = Lane(destination.label, info.dir, self.health, Pace(), notices)
        self.sender = Sender(destination.backend, self.lane)
        self._info = info
        self._traits = traits_of(destination.backend)
        self._bookmark = Bookmark(info.dir, None, Cursor(offset=begin_at))
        self._vain_visits = 0
        self._gauged = 0  # the backend's own count of progress

    def wake(self) -> None:
        """Someone is waiting: look at the journal now, and keep retries short."""
        self.lane.pace.hurry(self._info.timeout)

    def finish(self, order: FinishOrder) -> None:
        self.order = order
        self.wake()

    def stop(self) -> None:
        self.lane.pace.stop()
        if isinstance(self.destination.backend, Supervised):
            self.destination.backend.abandon()

    def check_for_stall(self) -> None:
        backend = self.destination.backend
        if isinstance(backend, Supervised) and (gauged := backend.progress()) != self._gauged:
            self._gauged = gauged
            self.lane.advanced()
        self.lane.check_for_stall()

    def run(self) -> None:
        with suppress(Stopped):
            if self._traits.remote:
                self.lane.pace.idle(_OPEN_DELAY)
            if self.order is None or self.order.status != DISCARD:
                self._persist()
            self.health.done = True

    def _persist(self) -> None:
        """Between visits the lock is free, so a machine that can reach the tracker may take over."""
        for failures in itertools.count():
            try:
                with ExitStack() as stack:
                    self._claim(stack)
                    if not self._is_delivered():
                        self._visit_or_start_over()
                return
            except Exception as error:
                self.lane.failed(error, failures)

    def _claim(self, stack: ExitStack) -> None:
        folder = self._info.dir
        key = self.destination.key
        if self._traits.live_only:
            self._bookmark = Bookmark(folder, None, self._bookmark.saved)
            return
        theirs = None
        moved = time.monotonic()
        while (lock := claim(folder, key, wait=0.2)) is None:
            self.lane.sleep(0)
            if (cursor := Cursor.load(folder, key)) != theirs:  # what the other process sends counts for us too
                theirs = cursor
                moved = time.monotonic()
                self.health.progressed()
            if self.lane.pace.gives_up or time.monotonic() - moved > _CLAIM_PATIENCE:
                raise BlockingIOError("another process is delivering this run to it")
        stack.callback(lock.release)
        self._bookmark = Bookmark(folder, key, Cursor.load(folder, key))

    def _is_delivered(self) -> bool:
        """Whether another process has done all that was ordered."""
        cursor = self._bookmark.cursor
        if self.order is None or not is_up_to_date(self.destination, self._info, cursor, self.order):
            return False
        self.health.offset = cursor.offset
        self.health.link = cursor.link
        self.lane.succeeded()
        return True

    def _visit_or_start_over(self) -> None:
        try:
            self._visit()
        except StartOver:
            key = None if self._traits.live_only else self.destination.key
            self._bookmark = Bookmark(self._info.dir, key, Cursor())
            self._visit()

    def _visit(self) -> None:
        visit = _Visit(self, self._info, self._bookmark)
        visit.open()
        reached = self._bookmark.saved.offset
        try:
            visit.deliver()
        except Exception:  # a backend that fails only at `close` must not keep exit waiting by its resends
            in_vain = self.order is not None and self._bookmark.saved.offset == reached
            self._vain_visits = self._vain_visits + 1 if in_vain else 0
            self.health.repeating = self._vain_visits > 1
            raise


class _Visit:
    """From one `open` of the backend to its `close`."""

    def __init__(self, delivery: Delivery, info: RunInfo, bookmark: Bookmark) -> None:
        self._delivery = delivery
        self._backend = delivery.destination.backend
        self._traits = traits_of(self._backend)
        self._lane = delivery.lane
        self._health = delivery.health
        self._info = info
        self._bookmark = bookmark
        self._cursor = bookmark.cursor
        self._uploader: Uploader | None = None
        self._described = 0  # the journal's size when `info` was last filled in

    def open(self) -> None:
        if not self._traits.live_only:
            self._describe()
            if self._cursor.offset > self._described:
                self._cursor.pull_back(self._described)
        self._info.state = self._cursor.state
        self._health.set_aside = self._cursor.set_aside
        with self._lane.calling():
            self._backend.open(self._info)
        if not self._health.repeating:
            self._lane.succeeded()
        self._cursor.closed = None
        self._cursor.link = self._info.link
        self._health.link = self._info.link
        self._save()

    def deliver(self) -> None:
        if isinstance(self._backend, Uploading):
            self._uploader = Uploader(self._backend, self._backend.upload, self._lane, self._bookmark)
        try:
            self._follow()
        finally:
            if self._uploader:
                self._uploader.stop()

    def _follow(self) -> None:
        reader = self._catch_up()
        while True:
            order = self._delivery.order
            restated = reader.restated
            records = reader.read(order.limit if order else None)
            if records is not None:
                self._info.total_steps = reader.total_steps
                if reader.offset > self._described and (reader.restated != restated or self._info.status != "running"):
                    self._update()
                self._send(records, reader.offset, flushed=False)
                reader = self._catch_up() if reader.outdated else reader
            elif order is not None:
                self._end(reader, order)
                return
            else:
                self._poll()
                self._lane.pace.idle(_LIVE_POLL if self._traits.live_only else _POLL)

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
            self._lane.retry(lambda: backend.update(info), proves_health=False)

    def _catch_up(self) -> RecordReader:
        """A reader at the cursor, its open windows restored, and the backend in line with every rewind so far."""
        cursor = self._cursor
        rewinds = Summary.load(self._info.dir).rewinds
        reader = RecordReader(self._info.dir, self._backend, rewinds, self._lane.notices)

        def delivered() -> Iterator[list[Record]]:
            for records in reader.batches(cursor.offset, cursor.flushed):
                self._lane.sleep(0)
                self._health.progressed()
                yield records

        batches = delivered()
        outdated = cursor.ahead or (cursor.offset and cursor.rewinds < len(rewinds))
        if outdated and isinstance(self._backend, Rewritable):
            self._backend.replace(map(self._delivery.sender.usable, batches))
        deque(batches, maxlen=0)
        cursor.rewinds = len(rewinds)
        cursor.ahead = False
        self._advance(reader.offset, cursor.flushed)
        return reader

    def _send(self, records: Sequence[Record], offset: int, flushed: bool) -> None:
        if self._uploader:
            self._uploader.expect(records, offset, flushed)
        self._delivery.sender.send(self._cursor.for_backend(records))
        self._advance(offset, flushed)

    def _advance(self, offset: int, flushed: bool) -> None:
        self._cursor.offset = offset
        self._cursor.flushed = flushed
        if not self._traits.confirms_at_close:
            if offset > self._bookmark.saved.offset:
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
            self._lane.failed(error, 2)
        else:
            self._lane.succeeded()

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
            message = f"{self._lane.label} lacks {self._health.set_aside:,} values of this run, which were set aside."
            self._lane.notices.emit(logging.WARNING, message)

    def _close(self, status: str) -> None:
        self._info.status = status
        if self._traits.confirms_at_close:
            with self._lane.calling():
                self._backend.close(status)  # if this fails, all since the saved cursor is in doubt
            self._lane.succeeded()
        else:
            self._lane.retry(lambda: self._backend.close(status))

    def _discard(self) -> None:
        with self._lane.calling():
            if isinstance(self._backend, Discardable):
                self._backend.discard()
            else:
                self._backend.close("finished")

    def _save(self) -> None:
        self._cursor.set_aside = self._health.set_aside
        self._bookmark.save()


def fill_in(info: RunInfo, summary: Summary) -> None:
    """Bring `info` up to date with what the journal says of the run."""
    info.tags = dict(summary.tags)
    info.start_time = summary.created
    info.status = summary.status(info.dir)
    info.end_time = summary.end_time
    info.adopted = summary.adopted


def is_up_to_date(destination: Destination, info: RunInfo, cursor: Cursor, order: FinishOrder) -> bool:
    """Whether there is nothing to do for `order`."""
    backend = destination.backend
    if not cursor.is_complete(order.limit, order.status):
        return False
    return not isinstance(backend, Rewritable) or backend.still_has(replace(info, state=cursor.state))
