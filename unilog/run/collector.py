"""The queue behind `log`, and the thread that empties it."""

from __future__ import annotations

import queue
import time
from collections import deque
from contextlib import suppress

from unilog.journal.calls import Item
from unilog.loggables import device
from unilog.run import snapshot
from unilog.run.outlet import Outlet
from unilog.util.notices import Notices
from unilog.util.threads import start_thread

TICK = 0.2
BUDGET = 16 * 2**20  # bytes of queued values, past which `log` waits for the collector
CALL_COST, VALUE_COST = 300, 64
_BATCH = 2_000


def cost(numbers: dict[str, float], held: snapshot.PendingValues | None) -> int:
    """Roughly the memory that a queued call takes. Media count for less, so that a few large ones can wait."""
    others = 0 if held is None else held.nbytes // 16 + 1_000 * (len(held.stacks) + len(held.objects))
    return CALL_COST + VALUE_COST * len(numbers) + others


class Collector:
    def __init__(self, items: deque[Item], outlet: Outlet, notices: Notices, timeout: float) -> None:
        self.rounds = 0  # in which something was done, or other ranks were being waited for
        self._items, self._outlet, self._notices, self._timeout = items, outlet, notices, timeout
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = False
        self._training_since: float | None = None
        self._thread = start_thread("collector", self._run)

    def wake(self) -> None:
        self._wakeups.put(None)

    def drain(self, at_most: float | None = None) -> bool:
        """Wait until all that is queued now is in the journal. False after `timeout` seconds without progress."""
        device.read_unfinished_step()
        done: list[None] = []
        self._items.append(lambda: done.append(None))
        began = moved = time.monotonic()
        rounds = self.rounds
        while not done:
            now = time.monotonic()
            if self.rounds != rounds:
                rounds, moved = self.rounds, now
            if now - moved > max(self._timeout, 5) or (at_most is not None and now - began > at_most):
                return False
            self.wake() if self._thread else self._round()
            time.sleep(0.001 if now - began < 0.05 else 0.02)
        return True

    def stop(self) -> None:
        self._stopping = True
        self.wake()
        if self._thread:
            self._thread.join(1)

    def _run(self) -> None:
        while not self._stopping:
            try:
                more = self._round()
            except Exception as error:
                more = False
                self._notices.problem(type(error).__name__, f"Some values could not be written: {error!r}")
            if not more:
                with suppress(queue.Empty):
                    self._wakeups.get(timeout=TICK)

    def _round(self) -> bool:
        if not self._outlet.settled:
            self._settle()
            return False
        items = self._items
        batch: list[Item] = []
        while items and len(batch) < _BATCH:
            item = items[0]
            if type(item) is tuple and type(item[7]) is snapshot.PendingValues and not _ready(item[7]):
                break  # the device is behind; this thread waits for it no more than the trainer's does
            batch.append(items.popleft())
        try:
            self._outlet.write(snapshot.finish(batch, self._notices))
        except Exception:
            for item in batch:
                if callable(item):  # nobody may be left waiting
                    item()
            raise
        self.rounds += bool(batch) or self._outlet.holds_values
        return len(batch) == _BATCH

    def _settle(self) -> None:
        """A process that trains for `timeout` seconds without meeting a rank 0 is a job of its own."""
        if self._training_since is None and any(type(item) is tuple and item[1] for item in self._items.copy()):
            self._training_since = time.monotonic()
        alone = self._training_since is not None and time.monotonic() - self._training_since > self._timeout
        self._outlet.settle(alone=alone)


def _ready(held: snapshot.PendingValues) -> bool:
    try:
        return all(array.ready() for array in held.on_device())
    except RuntimeError:  # the device has failed, which `finish` will report
        return True
