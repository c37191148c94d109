"""The bounded queue between the threads that log and the collector."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from unilog.journal.calls import Barrier, Call, Item, PendingValues

BUDGET = 16 * 2**20
"""Bytes of queued values, past which `log` waits for the collector."""
MEDIA_DISCOUNT = 16
"""Media count for this much less than their size, so that a few large ones can wait."""
CALL_COST = 300
VALUE_COST = 64
_OBJECT_COST = 1_000


def cost(numbers: dict[str, float], pending: PendingValues | None) -> int:
    """Roughly the memory that a queued call takes."""
    total = CALL_COST + VALUE_COST * len(numbers)
    if pending is not None:
        total += pending.nbytes // MEDIA_DISCOUNT + _OBJECT_COST * (len(pending.stacks) + len(pending.objects))
    return total


class Inbox:
    """Any thread puts; one at a time takes.

    Callers spend `credit` for what they put. Only when it runs out is the queue measured, which keeps `log` cheap.
    """

    def __init__(self) -> None:
        self.credit = BUDGET
        self.dropped = 0
        """Values that were refused because the queue did not empty."""
        self._items: deque[Item] = deque()
        self.put: Callable[[Item], None] = self._items.append

    def __len__(self) -> int:
        return len(self._items)

    def calls(self) -> list[Call]:
        return [item for item in self._items.copy() if isinstance(item, Call)]

    def renew_credit(self) -> bool:
        """False if the queue is half full or more."""
        queued = sum(cost(call.numbers, call.pending) for call in self.calls())
        if queued < BUDGET // 2:
            self.credit = BUDGET - queued
        return queued < BUDGET // 2

    def take(self, most: int, is_ready: Callable[[PendingValues], bool]) -> list[Item]:
        """The oldest items, up to the first whose values a device has still to compute."""
        items = self._items
        taken: list[Item] = []
        with suppress(IndexError):
            while len(taken) < most:
                item = items[0]
                if type(item) is Call and item.pending is not None and not is_ready(item.pending):
                    break
                taken.append(items.popleft())
        return taken

    def put_back(self, items: Iterable[Item]) -> None:
        """Ahead of all that is queued."""
        self._items.extendleft(reversed(list(items)))

    def shift(self, steps: int, epochs: int) -> None:
        """Move what is queued along the axis."""
        for item in self._items.copy():
            shift(item, steps, epochs)


def shift(item: Item, steps: int, epochs: int) -> None:
    """A step that the caller has named stays as it is."""
    if isinstance(item, Barrier):
        return
    item.epoch += epochs
    if isinstance(item, Call):
        item.at += steps
    if not (isinstance(item, Call) and item.scope.explicit):
        item.step += steps
