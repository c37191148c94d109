"""Reads the journal from an offset, whole lines only, while it may still be growing."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from pathlib import Path

from unilog.journal import packing
from unilog.journal.blocks import Names
from unilog.journal.entries import Entry, FormatError, Start, Stored, decode
from unilog.journal.folder import journal_path
from unilog.journal.packing import Located, Unpacking
from unilog.util.notices import Notices

_BATCH_BYTES = 2**18
_MOST_REMEMBERED = 1_000


class Reader:
    def __init__(self, folder: Path, offset: int = 0, notices: Notices | None = None) -> None:
        self.offset = offset
        self.damaged: list[int] = []
        """The offsets of the lines that it has skipped."""
        self._path = journal_path(folder)
        self._notices = notices
        self._names: dict[int, Names] = {}  # by the offset of their line

    def read(self, limit: int | None = None) -> list[Located] | None:
        """The next lines that start before `limit`, many of them as blocks. None if there are no more for now."""
        return self.decoded(chunk) if (chunk := self.read_raw(limit)) else None

    def read_raw(self, limit: int | None = None) -> list[tuple[int, bytes]]:
        """The next lines that start before `limit` as they are stored, each after its offset."""
        with self._path.open("rb", buffering=_BATCH_BYTES) as file:
            file.seek(self.offset)
            lines = file.readlines(_BATCH_BYTES)
        if lines and not lines[-1].endswith(b"\n"):
            lines.pop()
        offsets = list(itertools.accumulate(map(len, lines), initial=self.offset))
        count = len(lines) if limit is None else min(bisect_left(offsets, limit), len(lines))
        self.offset = offsets[count]
        return list(zip(offsets[:count], lines, strict=False))

    def decoded(self, chunk: Iterable[tuple[int, bytes]]) -> list[Located]:
        found: list[Unpacking] = []
        for offset, line in chunk:
            try:
                entry = decode(line)
                if entry["t"] == "packed":
                    names = self.names_at(entry["names"], before=offset)
                    packing.check(entry, names)
                    found.append((offset, entry, names))
                elif entry["t"] != "names":
                    found.append((offset, entry, packing.names_of(entry)))
            except FormatError:
                raise
            except ValueError:
                self.damaged.append(offset)
                if self._notices:
                    tell_of_damage(self._path, offset, self._notices)
        return packing.unpack(found)

    def names_at(self, offset: int, before: int) -> Names:
        """What the line of names at `offset` lists, for the line at `before`. Raises ValueError if it is damaged."""
        if (names := self._names.get(offset)) is None:
            if not 0 <= offset < before:
                raise ValueError("its names do not come before it")
            line = self.line_at(offset)
            if line["t"] != "names" or not line["names"]:
                raise ValueError("its names are not where it says")
            if len(self._names) >= _MOST_REMEMBERED:
                self._names.clear()
            names = self._names[offset] = line["names"]
        return names

    def line_at(self, offset: int) -> Stored:
        """Raises ValueError if it is damaged."""
        with self._path.open("rb") as file:
            file.seek(offset)
            return decode(file.readline())

    def up_to(self, limit: int | None = None) -> Iterator[tuple[int, Entry]]:
        """All further lines that start before `limit`, one by one."""
        while (found := self.read(limit)) is not None:
            yield from packing.each_line(found)

    def __iter__(self) -> Iterator[tuple[int, Entry]]:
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
