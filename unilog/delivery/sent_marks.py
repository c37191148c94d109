"""A backend's own state at a few marks, so that after a rewind it is sent only what follows one of them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unilog.backends import Backend, Truncatable
from unilog.journal.cursors import Cursor
from unilog.journal.curves.records import RecordReader
from unilog.journal.marks import Marks, digest
from unilog.journal.rewinds import Rewind


@dataclass
class _Sent:
    edition: str
    state: dict[str, Any]


class SentMarks:
    """The marks of one cursor.

    They count only within an edition: while the backend holds what one set of settings gave from the first line.
    """

    def __init__(self, folder: Path, key: str, backend: Backend, cursor: Cursor) -> None:
        self._marks = Marks(folder, f"sent-{digest(key)}", _Sent)
        self._backend = backend
        self._cursor = cursor
        self._settings = digest(backend.model_dump(warnings=False)) if isinstance(backend, Truncatable) else None
        self._marked = cursor.offset
        if not cursor.offset:
            self.begin_edition()
        elif (cursor.edition or "").partition("-")[0] != self._settings:
            cursor.edition = None

    def begin_edition(self) -> None:
        self._cursor.edition = self._settings and f"{self._settings}-{os.urandom(8).hex()}"
        self._marked = 0

    def note(self, reader: RecordReader, end: int) -> None:
        """The backend has all that `reader` has given, on its way to the offset `end`."""
        edition = self._cursor.edition
        if edition is not None and reader.is_mark_due(self._marked, end):
            self._marks.add(reader.mark(), _Sent(edition, self._cursor.state))
            self._marked = reader.offset

    def go_back(self, rewinds: Sequence[Rewind]) -> bool:
        """Set the backend and the cursor back to before all that the rewinds take. False if there is no such mark."""
        cursor = self._cursor
        if not isinstance(self._backend, Truncatable) or cursor.edition is None or cursor.ahead:
            return False
        found = self._marks.last(rewinds, cursor.offset)
        if found is None or found.state.edition != cursor.edition:
            return False
        self._backend.truncate(found.state.state)
        cursor.offset = found.mark.offset
        cursor.flushed = False
        self._marked = cursor.offset
        return True
