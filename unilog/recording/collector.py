"""The thread that empties the inbox into a route."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from unilog.journal.calls import Barrier, Call, Derive, Item, Note
from unilog.loggables import device
from unilog.recording import snapshot
from unilog.recording.inbox import Inbox
from unilog.recording.stacked import Unroller
from unilog.util.notices import Notices, describe
from unilog.util.threads import start_thread

_TICK = 0.2
_BATCH = 2_000
_LEAST_PATIENCE = 5.0  # a short `timeout` is meant for trackers, not for the disk


class Route(Protocol):
    """Where a collector's items go."""

    @property
    def settled(self) -> bool:
        """Whether it can take items yet."""

    def search(self, has_trained: bool) -> None:
        """Called in place of `write` until it is settled."""

    def write(self, items: list[Item]) -> bool:
        """Called in every round. Returns whether it is getting on with items from an earlier one."""


class Collector:
    """In rounds, takes the inbox's items, brings their numbers to the host, and writes them to its route."""

    def __init__(
        self, inbox: Inbox, route: Route, notices: Notices, timeout: float, notes: Callable[[], list[Note]] = list
    ) -> None:
        """`notes` gives what goes ahead of the inbox's items in each round."""
        self.progress = 0
        """Rises with each round in which something was done, or other ranks were being waited for."""
        self._inbox = inbox
        self._route = route
        self._notes = notes
        self._notices = notices
        self._unroller = Unroller(notices)
        self._deriver = Deriver(notices)
        self._patience = max(timeout, _LEAST_PATIENCE)
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
        self._stopping = False
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Start the thread. Where none can be started, whoever waits in `drain` does the rounds."""
        self._thread = start_thread("collector", self._run)
        if self._thread is None and threading.main_thread().is_alive():  # at exit, the run is about to be closed anyway
            self._notices.problem(
                "threads",
                "No thread can be started, so values reach the disk only at flush() and close(), and trackers only "
                "by `unilog sync`. Raise the limit on processes, as with `ulimit -u`.",
            )

    def drain(self, at_most: float | None = None, media: bool = True, durable: bool = False) -> bool:
        """Wait until all that is queued now is in the journal. False after a timeout without progress."""
        if threading.current_thread() is self._thread:
            return False
        device.read_unfinished_step()
        reached: list[bool] = []
        self._inbox.put(Barrier(lambda: reached.append(True), media, durable))
        began = time.monotonic()
        moved = began
        progress = self.progress
        while not reached:
            now = time.monotonic()
            if self.progress != progress:
                progress = self.progress
                moved = now
            if self._stopping or now - moved > self._patience or (at_most is not None and now - began > at_most):
                return False
            if self._thread is None:
                self._try_round()
            else:
                self._wakeups.put(None)
            time.sleep(0.001 if now - began < 0.05 else 0.02)
        return True

    def stop(self, wait: float = 1) -> None:
        self._stopping = True
        self._wakeups.put(None)
        if self._thread is not None and threading.current_thread() is not self._thread:
            self._thread.join(wait)

    def _run(self) -> None:
        while not self._stopping:
            if not self._try_round():
                with suppress(queue.Empty):
                    self._wakeups.get(timeout=_TICK)

    def _try_round(self) -> bool:
        """Returns whether more is waiting."""
        batch: list[Item] = []
        rest: list[Item] = []
        try:
            if not self._route.settled:
                self._route.search(has_trained=any(call.at for call in self._inbox.calls()))
                return False
            batch = self._inbox.take(_BATCH, self._unroller.is_ready)  # it never waits for a device
            snapshot.fetch(batch, self._notices)
            batch, rest = self._unroller.unroll(batch)
            self._inbox.put_back(rest)
            batch = self._deriver.derive(batch)
            if self._route.write([*self._notes(), *batch]) or batch:
                self.progress += 1
        except Exception as error:
            self._inbox.dropped += sum(item.size for item in batch if isinstance(item, Call))
            self._notices.problem(
                ("collector", type(error).__name__), f"Some values could not be written: {describe(error)}"
            )
            for item in batch:
                if isinstance(item, Barrier):  # nobody may be left waiting
                    item.reached()
        return len(batch) >= _BATCH or bool(rest)


class Deriver:
    """Puts the calls that a `Derive` gives in the place of the one that held it.

    Such a loop runs ahead of its device. So a step counts as no earlier than the last time at which the device was
    seen to be behind. Otherwise the speed would be that of queueing the steps.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._samples = 0.0  # of the step in progress
        self._busy_until = 0.0

    def derive(self, items: list[Item]) -> list[Item]:
        """The items, with derived calls in place. All their numbers must be on the host."""
        done: list[Item] = []
        for item in items:
            if type(item) is not Call:
                done.append(item)
                continue
            if item.pending is not None and item.pending.derive is not None:
                self._busy_until = max(self._busy_until, item.pending.busy_until)
                done += self._calls_of(item, item.pending.derive)
                continue
            if item.time < self._busy_until:
                item.time = self._busy_until
            if self._samples and item.samples is not None:
                item.samples += self._samples
                self._samples = 0.0
            done.append(item)
        return done

    def _calls_of(self, call: Call, derive: Derive) -> list[Call]:
        try:
            derived = derive(call.numbers)
        except Exception as error:
            self._notices.failed("Working out a step's values", error)
            return []
        self._samples += derived.samples
        time = max(call.time, self._busy_until)
        return [
            replace(call, time=time, numbers=group.numbers, scope=group.scope, weight=group.weight, pending=None)
            for group in derived.groups
            if group.numbers
        ]
