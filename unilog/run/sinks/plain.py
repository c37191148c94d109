"""What the sinks that hold no journal have in common."""

from __future__ import annotations

from collections.abc import Sequence

from unilog.backends import Backend
from unilog.journal.calls import Barrier, Item


class PlainSink:
    """It holds nothing back and has no backends, so nobody ever waits for it."""

    is_new = False
    backlog = 0

    def write(self, items: Sequence[Item]) -> bool:
        for item in items:
            if isinstance(item, Barrier):
                item.reached()
        return False

    def subscribe(self, listener: Backend) -> None:
        pass

    def back_up(self) -> None:
        pass

    def deliver(self, at_most: float | None, patient: bool) -> None:
        pass

    def close(self, at_most: float | None, discard: bool = False) -> None:
        pass
