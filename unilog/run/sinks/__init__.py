"""Sinks: where a process's values end up. That is the run's own journal, a guest's file, or nowhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from unilog.backends import Backend
from unilog.journal.calls import Item
from unilog.journal.identity import Identity, Progress
from unilog.journal.summary import Summary


class Sink(Protocol):
    """`JournalSink` writes a run, `GuestSink` adds to one, and `DisabledSink` keeps nothing."""

    identity: Identity
    found: Progress
    """How far the run had got when this was opened."""

    @property
    def summary(self) -> Summary: ...

    @property
    def is_new(self) -> bool:
        """Whether opening this created the run."""

    @property
    def backlog(self) -> int:
        """Bytes of media that are waiting to be encoded."""

    def write(self, items: Sequence[Item]) -> bool:
        """Called in each of the collector's rounds. Returns whether it got on with something from an earlier one."""

    def subscribe(self, listener: Backend) -> None: ...

    def back_up(self) -> None:
        """Wait until the run's bucket, if it has one, has all that is written."""

    def deliver(self, at_most: float | None, patient: bool) -> None:
        """Wait until the backends have all that is written; unless `patient`, not for one known to be down."""

    def close(self, at_most: float | None, discard: bool = False) -> None:
        """With `discard`, the run turns out not to be needed, and is removed."""
