"""The sink of a run for which logging is turned off."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from unilog.backends import Backend
from unilog.journal.calls import Barrier, Item
from unilog.journal.folder import is_run
from unilog.journal.summary import Summary
from unilog.run.resume import Opening


class DisabledSink:
    """Drops every value. All that comes before a sink works as ever, so a program sees the same steps and epochs."""

    is_new = False
    backlog = 0

    def __init__(self, opening: Opening, root: Path) -> None:
        past = opening.copies or opening.folder(root)
        self.identity = opening.identity
        self.summary = Summary.load(past) if is_run(past) else Summary()
        self.found = self.summary.progress()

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
