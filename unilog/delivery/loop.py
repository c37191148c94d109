"""The one delivery loop: read the journal from a cursor, throttle, write, save the cursor."""

from __future__ import annotations

import copy
import itertools
import logging
import queue
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from unilog.backends import Discardable, Monitored, Resend, Rewritable, RunInfo, StartOver, Supervised
from unilog.backends.base import traits_of
from unilog.delivery.cursor import Cursor, claim
from unilog.delivery.destinations import Destination
from unilog.delivery.health import Health
from unilog.delivery.records import RecordReader
from unilog.delivery.sender import Sender, Stopped
from unilog.journal.folder import journal_size
from unilog.journal.summary import Summary
from unilog.loggables import Record
from unilog.util.notices import Notices

_POLL = 1.0  # each round costs the trainer some milliseconds of the GIL, however little there is to send
_LIVE_POLL = 0.25
_OPEN_DELAY = 1.0  # a checkpoint loaded right after `start` replaces the run before any tracker has seen it
DISCARD = "discard"


@dataclass(frozen=True)
class FinishOrder:
    """Deliver the journal up to `limit`, then close with `status`. With None, leave the tracker's run open."""

    limit: int
    status: str | None


class Delivery:
    def __init__(self, destination: Destination, info: RunInfo, notices: Notices, begin_at: int = 0) -> None:
        self.destination = destination
        backend, key = destination.backend, destination.key
        self._traits = traits_of(backend)
        self.health = Health(destination.label, notices)
        self._backend, self._key, self._info, self._notices = backend, key, info, notices
        if isinstance(backend, Supervised):
            self.health.gauge = backend.progress
        self._sender = Sender(backend, self.health, notices)
        self._cursor = Cursor(offset=begin_at)
        self._saved = self._cursor  # lags behind for a backend that confirms only at close
        self._order: FinishOrder | None = None
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler

    def wake(self) -> None:
        """Someone is waiting: look at the journal now, and keep retries short."""
        self._sender.hurry_until = time.monotonic() + self._info.timeout
        self._wakeups.put(None)

    def finish(self, order: FinishOrder) -> None:
        self._order = order
        self.wake()

    def stop(self) -> None:
        self._sender.stop.set()
        self._wakeups.put(None)
        if isinstance(self._backend, Supervised):
            self._backend.abandon()

    def run(self) -> None:
        with suppress(Stopped):
            if self._traits.remote:
                self._idle(_OPEN_DELAY)
            if self._order is None or self._order.status != DISCARD:
                self._persist()
            self.health.done = True

    def _persist(self) -> None:
        """Between attempts the lock is free, so a machine that can reach the tracker may take over."""
        for failures in itertools.count():
            try:
                with ExitStack() as stack:
                    self._claim(stack)
                    try:
                        return self._deliver()
                    except StartOver:
                        self._saved = Cursor()
                        return self._deliver()
            except Exception as error:
                self._sender.failed(error, failures)
        return None

    def _claim(self, stack: ExitStack) -> None:
        if self._traits.live_only:
            return
        lock = claim(self._info.dir, self._key, wait=5)
        if lock is None:
            raise BlockingIOError("another process is delivering this run to it")
        stack.callback(lock.release)
        self._saved = Cursor.load(self._info.dir, self._key)

    def _deliver(self) -> None:
        cursor = self._cursor = self._saved.model_copy(deep=True)
        if cursor.offset > journal_size(self._info.dir):  # a power cut took the journal's tail
            cursor.pull_back(journal_size(self._info.dir))
        self._info.state, self._sender.set_aside = cursor.state, cursor.set_aside
        with self._sender.calling():
            self._backend.open(self._info)
        self.health.succeeded()
        cursor.closed, cursor.link = None, self._info.link
        self.health.link = self._info.link
        self._save()
        feed = self._catch_up()
        while True:
            order = self._order
            records = feed.read(order.limit if order else None)
            if records is not None:
                self._info.total_steps = feed.total_steps
                self._sender.send(records)
                self._advance(feed.offset, flushed=False)
                feed = self._catch_up() if feed.outdated else feed
            elif order is not None:
                return self._end(feed, order)
            else:
                self._poll()
                self._idle(_LIVE_POLL if self._traits.live_only else _POLL)

    def _catch_up(self) -> RecordReader:
        """A feed at the cursor, its open windows restored, and the backend in line with every rewind so far."""
        cursor, cuts = self._cursor, Summary.load(self._info.dir).rewinds
        feed = RecordReader(self._info.dir, self._backend, cuts, self._notices)

        def delivered() -> Iterator[list[Record]]:
            for records in feed.batches(cursor.offset, cursor.flushed):
                self.health.progress += 1
                yield records

        batches = delivered()
        outdated = cursor.ahead or (cursor.offset and cursor.rewinds < len(cuts))
        if outdated and isinstance(self._backend, Rewritable):
            self._backend.replace(map(self._sender.usable, batches))
        deque(batches, maxlen=0)
        cursor.rewinds = len(cuts)
        cursor.ahead = False
        self._advance(feed.offset, cursor.flushed)
        return feed

    def _advance(self, offset: int, flushed: bool) -> None:
        self._cursor.offset, self._cursor.flushed = offset, flushed
        if not self._traits.confirms_at_close:
            self._save()
        self.health.offset = offset
        self.health.progress += 1

    def _poll(self) -> None:
        try:
            if isinstance(self._backend, Monitored):
                self._backend.poll()
        except Resend:
            raise
        except Exception as error:
            self._sender.failed(error, 2)
        else:
            self.health.succeeded()

    def _idle(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)
        if self._sender.stop.is_set():
            raise Stopped

    def _end(self, feed: RecordReader, order: FinishOrder) -> None:
        status = order.status
        if status == DISCARD:
            self._backend.discard() if isinstance(self._backend, Discardable) else self._backend.close("finished")
        elif status is not None:
            self._sender.send(feed.flush())
            self._advance(feed.offset, flushed=True)
            if self._traits.confirms_at_close:
                with self._sender.calling():
                    self._backend.close(status)  # if this fails, all since the saved cursor is in doubt
            else:
                self._sender.retry(lambda: self._backend.close(status))
            self._cursor.closed = status
            self._save()
            self.health.succeeded()
        elif self._traits.confirms_at_close:
            self._backend.close("finished")
            self._save()
        if self._sender.set_aside > 1:
            message = f"{self.health.label} has refused {self._sender.set_aside:,} values of this run."
            self._notices.emit(logging.WARNING, message)

    def _save(self) -> None:
        self._cursor.set_aside = self._sender.set_aside
        self._saved = self._cursor.model_copy(update={"state": copy.deepcopy(self._cursor.state)})
        if not self._traits.live_only:
            with suppress(OSError):  # with a full disk, the worst case is that something is sent again
                self._saved.save(self._info.dir, self._key)
