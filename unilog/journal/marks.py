"""Marks under a run's ``cache/``: places in the journal from which a fold can go on, and how its state is stored."""

from __future__ import annotations

import base64
import functools
import hashlib
import itertools
import shutil
import zlib
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

from pydantic import ConfigDict, PlainSerializer, PlainValidator, TypeAdapter

from unilog.journal.folder import CACHE, journal_path
from unilog.journal.rewinds import Rewind
from unilog.util.paths import inside, write_whole

T = TypeVar("T")
FORMAT = 4
"""Of all files in the cache. Raise it when a fold's state changes, or what the fold makes of the same lines."""
SPACING = 2**21  # bytes of the journal: some 5,000 steps of ten series
WORTH_STORING = 2**15
"""Fewer bytes of the journal are read about as fast as a file of the cache."""
_TAIL = 4_096  # bytes; lines hold times, so these tell one journal from any other

if TYPE_CHECKING:
    Integers = array[int]
    Floats = array[float]
else:  # a fold's long lists of numbers, which are stored as their bytes
    _AS_TEXT = PlainSerializer(lambda numbers: base64.b64encode(numbers).decode(), str)
    Integers = Annotated[Any, PlainValidator(lambda text: array("q", base64.b64decode(text))), _AS_TEXT]
    Floats = Annotated[Any, PlainValidator(lambda text: array("d", base64.b64decode(text))), _AS_TEXT]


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
        return cls(offset, tail(folder, offset), reach, len(rewinds), rewinds[-1] if rewinds else None)

    def outlasts(self, rewinds: Sequence[Rewind]) -> bool:
        """Whether the fold is the same under these rewinds."""
        if self.rewinds > len(rewinds) or (self.rewinds and rewinds[self.rewinds - 1] != self.last_rewind):
            return False
        return all(rewind.first_step > self.reach for rewind in rewinds[self.rewinds :])

    def is_in(self, folder: Path) -> bool:
        """Whether the journal still has the lines. A power cut can take its tail, and a user can replace it."""
        return tail(folder, self.offset) == self.tail


def tail(folder: Path, offset: int) -> int:
    """A checksum of the journal's last bytes before `offset`."""
    start = max(offset - _TAIL, 0)
    with journal_path(folder).open("rb", buffering=0) as file:
        file.seek(start)
        return zlib.crc32(file.read(offset - start))


def is_due(marked: int, offset: int, end: int, is_last: bool = False) -> bool:
    """Whether a fold on its way to `end` leaves a mark at `offset`. Far from the end, it would soon be thinned out.

    Where this fold stops, the next will begin, so its last mark pays sooner.
    """
    return offset - marked >= max(min(SPACING, WORTH_STORING) if is_last else SPACING, end - offset)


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
        data = sealed(Mark, mark) + sealed(self._kind, state)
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


def digest(value: object) -> str:
    """A short name for settings."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def cache_folder(folder: Path, name: str) -> Path:
    """One fold's own. Raises OSError if a link leads out of the run's."""
    return inside(inside(folder, CACHE), name)


def make_cache_folder(folder: Path, name: str) -> Path:
    """It never brings back a run that has been deleted. In a shared run's folder, the others can write to it too."""
    path = cache_folder(folder, name)
    for level in (path.parent, path):
        if not level.is_dir():
            level.mkdir(exist_ok=True)
            with suppress(OSError):
                shutil.copymode(folder, level)
    return path


def sealed(kind: type[T], value: T) -> bytes:
    """A dataclass as a line of JSON, after a line with its checksum."""
    data = _adapter(kind).dump_json((value,)) + b"\n"  # type: ignore[arg-type]
    return _seal(data) + data


def unsealed(kind: type[T], stored: bytes) -> T:
    """Raises ValueError if it is damaged, or of another format."""
    data = stored.partition(b"\n")[2]
    if not stored.startswith(_seal(data)):
        raise ValueError("its checksum is wrong")
    value: T = _adapter(kind).validate_json(data)[0]  # type: ignore[arg-type]
    return value


def _seal(data: bytes) -> bytes:
    return b'{"format":%d,"crc32":%d}\n' % (FORMAT, zlib.crc32(data))


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    exact = ConfigDict(ser_json_inf_nan="constants")
    return TypeAdapter(tuple[kind], config=exact)  # a dataclass takes no config of its own here
