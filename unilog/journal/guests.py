"""How guests get their values into a journal that has one writer.

Each appends its calls to its own file, ``inbox/<writer>.jsonl``. Whoever holds the journal's lock copies them in. The
journal's lines say how far each file has been copied, so nothing comes twice.
"""

from __future__ import annotations

import functools
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from unilog.journal.calls import Scope
from unilog.journal.entries import encode
from unilog.journal.folder import INBOX
from unilog.util.paths import inside

_SHARED = "shared-"
_BATCH_BYTES = 2**20


@dataclass
class GuestCall:
    """One line of a guest's file. With no `step`, it lands on the run's latest."""

    time: float
    scope: Scope
    step: int | None = None
    weight: float = 1.0
    pass_number: int = 0
    numbers: dict[str, float] = field(default_factory=dict)
    media: dict[str, dict[str, object]] = field(default_factory=dict)
    """By key, as the journal stores them."""
    done: bool = False
    """All that this guest has added so far is complete."""
    tags: dict[str, str] = field(default_factory=dict)
    """For the run. A line with tags holds nothing else."""
    grew: bool = False
    """As on the journal's line of a matrix or a curve."""
    sharer: str | None = None
    """Which sharer it is from. All sharers' values on one step merge, and one of theirs with no values says goodbye."""

    @classmethod
    def farewell(cls, time: float) -> GuestCall:
        return cls(time, Scope(None, "point"))


@dataclass(frozen=True)
class Arrival:
    writer: str
    offset: int
    """Of the end of its line."""
    call: GuestCall


@functools.cache
def _adapter() -> TypeAdapter[GuestCall]:
    return TypeAdapter(GuestCall)


def file_of(folder: Path, writer: str) -> Path:
    return inside(folder, f"{INBOX}/{writer}.jsonl")


def sharing_mark(folder: Path, token: str) -> Path:
    """The file that is there while the run takes its sharers' values."""
    return inside(folder, f"{INBOX}/{token}.open")


class GuestFile:
    """A guest's own file. It is created with the first call. If it `shares`, the run removes it."""

    def __init__(self, folder: Path, shares: bool = False) -> None:
        self.writer = _SHARED * shares + secrets.token_hex(6)
        self.size = 0
        self._path = file_of(folder, self.writer)

    @staticmethod
    def encoded(calls: Sequence[GuestCall]) -> bytes:
        return b"".join(map(encode, calls))

    def append(self, calls: Sequence[GuestCall]) -> None:
        self.append_encoded(self.encoded(calls))

    def append_encoded(self, lines: bytes) -> None:
        if lines:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                file.truncate(self.size)  # a full disk may have torn the last line
                written = file.write(lines)
            self.size += written

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def waiting(folder: Path, copied: Mapping[str, int]) -> list[Path]:
    """The guests' files that hold more than has been copied."""
    if not os.access(f"{folder}/{INBOX}", os.F_OK):  # the collector asks in each round, and most runs have no guest
        return []
    try:
        with os.scandir(inside(folder, INBOX)) as entries:
            files = [Path(entry.path) for entry in entries if entry.is_file(follow_symlinks=False)]
    except OSError:
        return []
    found = []
    for path in sorted(files):
        with suppress(OSError):  # its guest has just removed it
            if path.suffix == ".jsonl" and path.stat().st_size > copied.get(path.stem, 0):
                found.append(path)
    return found


def remove_shared(folder: Path, copied: Mapping[str, int]) -> None:
    """Once the run has ended: remove the sharers' files of which the journal has all."""
    for writer, offset in copied.items():
        with suppress(OSError):
            if writer.startswith(_SHARED) and file_of(folder, writer).stat().st_size <= offset:
                file_of(folder, writer).unlink()


def arrivals(folder: Path, copied: Mapping[str, int]) -> Iterator[Arrival]:
    """The next whole lines of each guest, past the offsets in `copied`."""
    for path in waiting(folder, copied):
        offset = copied.get(path.stem, 0)
        lines = []
        with suppress(OSError), path.open("rb") as file:
            file.seek(offset)
            lines = file.readlines(_BATCH_BYTES)
        for line in lines:
            if not line.endswith(b"\n"):
                break
            offset += len(line)
            try:
                call = _adapter().validate_json(line)
            except ValueError:  # a damaged line is passed over
                call = GuestCall(0.0, Scope(None, "point"))
            yield Arrival(path.stem, offset, call)
