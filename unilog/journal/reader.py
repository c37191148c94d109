"""Reads the journal from an offset, whole lines only, while it may still be growing."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from unilog.journal.entries import Entry, FormatError, Start, decode
from unilog.journal.folder import journal_path
from unilog.util.notices import Notices

Located = tuple[int, Entry]
_BATCH_BYTES = 2**18


class Reader:
    def __init__(self, folder: Path, offset: int = 0, notices: Notices | None = None) -> None:
        self.offset = offset
        self.damaged: list[int] = []
        """The offsets of the lines that it has skipped."""
        self._path = journal_path(folder)
        self._notices = notices

    def read(self, limit: int | None = None) -> list[Located] | None:
        """The next lines that start before `limit`, each with its offset. None if there are no more for now."""
        with self._path.open("rb") as file:
            file.seek(self.offset)
            lines = file.readlines(_BATCH_BYTES)
        start = self.offset
        offset = start
        found = []
        for line in lines:
            if line[-1] != 10 or (limit is not None and offset >= limit):  # 10 is the newline
                break
            try:
                found.append((offset, decode(line)))
            except FormatError:
                raise
            except ValueError:
                self.damaged.append(offset)
                if self._notices:
                    tell_of_damage(self._path, offset, self._notices)
            offset += len(line)
        self.offset = offset
        return found if offset > start else None

    def up_to(self, limit: int | None = None) -> Iterator[Located]:
        """All further lines that start before `limit`."""
        while (found := self.read(limit)) is not None:
            yield from found

    def __iter__(self) -> Iterator[Located]:
        return self.up_to()


def tell_of_damage(journal: Path, offset: int, notices: Notices) -> None:
    notices.warn(("damaged", offset), f"Skipped a damaged line at byte {offset:,} of {journal}; the rest is read.")


def first_start(folder: Path) -> Start | None:
    """The journal's first line, read without any other. Raises FormatError if its format is too new."""
    with journal_path(folder).open("rb") as file:
        line = file.readline()
    try:
        entry = decode(line)
    except FormatError:
        raise
    except ValueError:
        return None
    return entry if entry["t"] == "start" else None


def is_imported(folder: Path) -> bool:
    """Whether the run began as another tracker's."""
    return "imported" in (first_start(folder) or ())
