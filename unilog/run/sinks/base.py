"""What a process's values end up in, and what each is opened with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from unilog.backends import Backend
from unilog.journal.calls import Item
from unilog.journal.identity import Identity, Parent, Progress
from unilog.journal.summary import Summary


@dataclass(frozen=True)
class Opening:
    """Which run to open, and how."""

    identity: Identity
    parent: Parent | None = None
    copies: Path | None = None
    """For a fork: its parent's folder."""
    adopted: bool = False
    """It goes on from a checkpoint whose folder is gone."""
    borrowed: bool = False
    """Only a checkpoint has named this run, and it has not been trained here yet."""
    joins: Path | None = None
    """For a guest: the run's folder."""

    def folder(self, root: Path) -> Path:
        return self.joins or self.identity.folder(root)

    def is_served_by(self, open_now: Opening) -> bool:
        """Whether the sink that is open can stay."""
        same_run = self.identity.id == open_now.identity.id and self.joins == open_now.joins
        return same_run and self.copies is None and not self.adopted


class Sink(Protocol):
    """`JournalSink`, which writes a run, or `GuestSink`, which adds to one."""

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

    def deliver(self, at_most: float | None, patient: bool) -> None:
        """Wait until the backends have all that is written; unless `patient`, not for one known to be down."""

    def close(self, at_most: float | None, discard: bool = False) -> None:
        """With `discard`, the run turns out not to be needed, and is removed."""
