"""One destination's delivery: claims it, and connects to its backend until all has arrived."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from unilog.backends import (
    Rewritable,
    RunInfo,
    StartOver,
    Supervised,
)
from unilog.delivery import proof
from unilog.delivery.connection import DISCARD, Connection, FinishOrder
from unilog.delivery.cursor import CursorFile, claim
from unilog.delivery.destinations import Destination
from unilog.delivery.health import Health
from unilog.delivery.retries import Retrier, Stopped, Urgency
from unilog.journal.cursors import Cursor
from unilog.util.notices import Notices

_OPEN_DELAY = 1.0  # a checkpoint loaded right after `start` replaces the run before any tracker has seen it
_CLAIM_PATIENCE = 20.0  # for another process that holds the destination and gets nowhere


class Delivery:
    """Serves one destination. `run` is its thread's work; the other methods are for whoever waits."""

    def __init__(
        self, destination: Destination, info: RunInfo, notices: Notices, begin_at: int, caught_up: Callable[[], None]
    ) -> None:
        self.destination = destination
        self.health = Health()
        self._order: FinishOrder | None = None
        self.retrier = Retrier(destination.label, info.dir, self.health, Urgency(caught_up), notices)
        self._info = info
        self._traits = destination.backend.traits
        self._cursor_file = CursorFile(info.dir, None, Cursor(offset=begin_at))
        self._vain_connections = 0
        self._gauged = 0  # the backend's own count of progress

    def wake(self) -> None:
        """Someone is waiting: look at the journal now, and keep retries short."""
        self.retrier.urgency.hurry(self._info.timeout)

    def finish(self, order: FinishOrder) -> None:
        self._order = order
        self.wake()

    def stop(self) -> None:
        self.retrier.urgency.stop()
        if isinstance(self.destination.backend, Supervised):
            self.destination.backend.abandon()

    def check_for_stall(self) -> None:
        backend = self.destination.backend
        if isinstance(backend, Supervised) and (gauged := backend.progress()) != self._gauged:
            self._gauged = gauged
            self.retrier.advanced()
        self.retrier.check_for_stall()

    def run(self) -> None:
        with suppress(Stopped):
            if self._traits.remote:
                self.retrier.urgency.idle(_OPEN_DELAY)
            if self._order is None or self._order.status != DISCARD:
                self._persist()
            self.health.done = True
            self.retrier.urgency.caught_up()

    def _persist(self) -> None:
        """Try until all has arrived. Between tries the lock is free, so another machine may take over."""
        for failures in itertools.count():
            try:
                with ExitStack() as stack:
                    self._claim(stack)
                    if not self._is_delivered():
                        self._connect_or_start_over()
                return
            except Exception as error:
                self.retrier.failed(error, failures)

    def _claim(self, stack: ExitStack) -> None:
        folder = self._info.dir
        key = self.destination.key
        if self._traits.live_only:
            self._cursor_file = CursorFile(folder, None, self._cursor_file.saved)
            return
        theirs = None
        moved = time.monotonic()
        while (lock := claim(folder, key, wait=0.2)) is None:
            self.retrier.sleep(0)
            if (cursor := Cursor.load(folder, key)) != theirs:  # what the other process sends counts for us too
                theirs = cursor
                moved = time.monotonic()
                self.health.progressed()
            if self.retrier.urgency.gives_up or time.monotonic() - moved > _CLAIM_PATIENCE:
                raise BlockingIOError("another process is delivering this run to it")
        stack.callback(lock.release)
        self._cursor_file = CursorFile(folder, key, Cursor.load(folder, key))

    def _is_delivered(self) -> bool:
        """Whether another process has done all that was ordered."""
        cursor = self._cursor_file.cursor
        if self._order is None or not is_up_to_date(self.destination, self._info, cursor, self._order):
            return False
        self.health.offset = cursor.offset
        self.health.link = cursor.link
        self.retrier.succeeded()
        return True

    def _connect_or_start_over(self) -> None:
        try:
            self._connect()
        except StartOver:
            key = None if self._traits.live_only else self.destination.key
            self._cursor_file = CursorFile(self._info.dir, key, Cursor())
            self._connect()

    def _connect(self) -> None:
        connection = Connection(self.destination.backend, self._info, self.retrier, self._cursor_file)
        connection.open()
        reached = self._cursor_file.saved.offset
        try:
            connection.deliver(lambda: self._order)
        except Exception:  # a backend that fails only at `close` must not keep exit waiting by its resends
            in_vain = self._order is not None and self._cursor_file.saved.offset == reached
            self._vain_connections = self._vain_connections + 1 if in_vain else 0
            self.health.repeating = self._vain_connections > 1
            raise


def is_up_to_date(destination: Destination, info: RunInfo, cursor: Cursor, order: FinishOrder) -> bool:
    """Whether there is nothing to do for `order`."""
    backend = destination.backend
    if not cursor.is_complete(order.limit, order.status) or not proof.holds(cursor, info.dir):
        return False
    if next(proof.arrived(cursor, info.dir, backend), None) is not None:
        return False
    return not isinstance(backend, Rewritable) or backend.still_has(replace(info, state=cursor.state))
