"""Reads the journal from an offset, whole lines only, while it may still be growing."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from unilog.journal.entries import Entry, FormatError, decode
from unilog.journal.folder import journal_path
from unilog.util.notices import Notices

Located = tuple[int, Entry]
_BATCH_BYTES = 2**18


class Reader:
    def __init__(self, folder: Path, offset: int = 0, notices: Notices | None = None) -> None:
        self.offset = offset
        self._path = journal_path(folder)
        self._notices = notices

    def read(self, limit: int | None = None) -> list[Located] | None:
        """The next lines that start before `limit`, each with its offset. None if there are no more for now."""
        with self._path.open("rb") as file:
            file.seek(self.offset)
            lines = file.readlines(_BATCH_BYTES)
        start = offset = self.offset
        found = []
        for line in lines:
            if line[-1] != 10 or (limit is not None and offset >= limit):  # 10 is the newline
                break
            try:
                found.append((offset, decode(line)))
            except FormatError:
                raise
            except ValueError:
                if self._notices:
                    message = f"Skipped a damaged line at byte {offset:,} of {self._path}; the rest is read."
                    self._notices.warn(("damaged", offset), message)
            offset += len(line)
        self.offset = offset
        return found if offset > start else None

    def __iter__(self) -> Iterator[Located]:
        while (found := self.read()) is not None:
            yield from found
