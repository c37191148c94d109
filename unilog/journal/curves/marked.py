"""A reader of records that leaves marks, so that the next one with its settings need not read the journal again."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from unilog.backends import Backend
from unilog.journal.curves.records import ReaderState, RecordReader
from unilog.journal.folder import journal_size
from unilog.journal.marks import Marks, is_due
from unilog.journal.rewinds import Rewind
from unilog.loggables import Record
from unilog.util.notices import Notices


class _LastMark(NamedTuple):
    offset: int
    size: int
    """Of the state that it holds. With `x`, that grows with the run."""


class MarkedReader(RecordReader):
    def __init__(self, folder: Path, settings: Backend, rewinds: Sequence[Rewind], notices: Notices) -> None:
        super().__init__(folder, settings, rewinds, notices)
        self._marks = Marks(folder, _name_for(settings), ReaderState)
        self._last_mark = _LastMark(offset=0, size=0)
        self.is_pure = True
        """Whether its state follows from the lines alone, and not from a `flush` as well."""

    def skip_towards(self, limit: int) -> None:
        """Before the first `read`, go to the last mark up to `limit`. The records of the lines before it never come."""
        if (found := self._marks.last(self._rewinds, limit)) is not None:
            self.restore(found.mark, found.state)
            self._last_mark = _LastMark(self.offset, found.size)

    def read(self, limit: int | None = None) -> list[Record] | None:
        last = self._last_mark
        is_worth_it = self.is_pure and self.offset - last.offset > last.size
        if is_worth_it and is_due(last.offset, self.offset, limit or journal_size(self._folder)):
            size = self._marks.add(self.mark(), self.state())
            self._last_mark = _LastMark(self.offset, size)
        return super().read(limit)

    def flush(self) -> list[Record]:
        self.is_pure &= self.is_settled
        return super().flush()


def _name_for(settings: Backend) -> str:
    """Filters are left out, since they do not reach the throttle's state."""
    return "windows-" + digest((settings.every, settings.span, settings.media_every, settings.x))


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
