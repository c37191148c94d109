"""Places in the journal from which a fold over its lines can go on, so that it need not begin at the first."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from unilog.journal.cached import cache_folder, make_cache_folder, sealed, unsealed
from unilog.journal.folder import journal_path
from unilog.journal.rewinds import Rewind
from unilog.util.paths import inside, write_whole

T = TypeVar("T")
SPACING = 2**21  # bytes of the journal: some 5,000 steps of ten series
_TAIL = 4_096  # bytes; lines hold times, so these tell one journal from any other


@dataclass(frozen=True)
class Mark:
    """What a fold over the lines before `offset` depends on."""

    offset: int
    tail: int
    """A checksum of the journal's last bytes before `offset`."""
    reach: int
    """A further rewind changes nothing of the fold if it begins beyond this step."""
    rewinds: int
    """How many of the journal's rewinds the fold has obeyed."""
    last_rewind: Rewind | None

    @classmethod
    def at(cls, folder: Path, offset: int, reach: int, rewinds: Sequence[Rewind]) -> Mark:
        return cls(offset, _tail(folder, offset), reach, len(rewinds), rewinds[-1] if rewinds else None)

    def outlasts(self, rewinds: Sequence[Rewind]) -> bool:
        """Whether the fold is the same under these rewinds."""
        if self.rewinds > len(rewinds) or (self.rewinds and rewinds[self.rewinds - 1] != self.last_rewind):
            return False
        return all(rewind.first_step > self.reach for rewind in rewinds[self.rewinds :])

    def is_in(self, folder: Path) -> bool:
        """Whether the journal still has the lines. A power cut can take its tail, and a user can replace it."""
        return _tail(folder, self.offset) == self.tail


def _tail(folder: Path, offset: int) -> int:
    start = max(offset - _TAIL, 0)
    with journal_path(folder).open("rb", buffering=0) as file:
        file.seek(start)
        return zlib.crc32(file.read(offset - start))


def is_due(marked: int, offset: int, end: int) -> bool:
    """Whether a fold on its way to `end` leaves a mark at `offset`. Far from the end, it would soon be thinned out."""
    return offset - marked >= max(SPACING, end - offset)


def _thinned(offsets: Sequence[int]) -> list[int]:
    """The marks to keep. One goes if the gap that it leaves is within that gap's distance from the last.

    So there are few, and going back to one costs about as much as what lies behind it.
    """
    kept: list[int] = []
    for offset, following in itertools.pairwise(offsets):
        if following - (kept[-1] if kept else 0) > offsets[-1] - following:
            kept.append(offset)
    return [*kept, *offsets[-1:]]


@dataclass(frozen=True)
class Marked(Generic[T]):
    mark: Mark
    state: T
    size: int
    """In bytes, as it is stored."""


class Marks(Generic[T]):
    """A fold's states at a few marks, each in a file of its own. Trouble with the files only means fewer marks."""

    def __init__(self, folder: Path, name: str, kind: type[T]) -> None:
        self._folder = folder
        self._name = name
        self._kind = kind

    def last(self, rewinds: Sequence[Rewind], limit: int) -> Marked[T] | None:
        """The last one up to the offset `limit` from which the fold can go on."""
        for offset in reversed(self._offsets()):
            if offset <= limit and (found := self._load(offset, rewinds)) is not None:
                return found
        return None

    def add(self, mark: Mark, state: T) -> int:
        """Returns its size."""
        data = sealed(mark) + sealed(state)
        with suppress(OSError):
            make_cache_folder(self._folder, self._name)
            write_whole(self._path(mark.offset), data)
            offsets = self._offsets()
            for offset in set(offsets).difference(_thinned(offsets)):
                self._path(offset).unlink(missing_ok=True)
        return len(data)

    def _load(self, offset: int, rewinds: Sequence[Rewind]) -> Marked[T] | None:
        try:
            with self._path(offset).open("rb") as file:
                mark = unsealed(Mark, file.readline() + file.readline())
                if mark.offset == offset and mark.is_in(self._folder) and mark.outlasts(rewinds):
                    stored = file.read()
                    return Marked(mark, unsealed(self._kind, stored), len(stored))
            if mark.rewinds <= len(rewinds):  # else it serves those who know of more
                self._path(offset).unlink()
        except (OSError, ValueError):
            pass
        return None

    def _offsets(self) -> list[int]:
        try:
            paths = list(cache_folder(self._folder, self._name).glob("*.jsonl"))
        except OSError:
            return []
        return sorted(int(path.stem) for path in paths if path.stem.isdecimal())

    def _path(self, offset: int) -> Path:
        return inside(cache_folder(self._folder, self._name), f"{offset}.jsonl")
