"""How a run lies in a bucket, and what its local folder remembers of that.

A bucket has no appends and no locks. So whoever adds to a run first stores a claim, which says whose parts make up
the journal so far, and then parts under its own name. The claim that sorts last holds. A writer that has been
overtaken can go on storing parts, but no claim leads to them.
"""

from __future__ import annotations

import gzip
import os
import re
import secrets
import socket
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
from pydantic import BaseModel, Field

from unilog.journal.folder import ARTIFACTS, LEDGER
from unilog.util.paths import inside, write_whole

PARTS = "parts"
WRITERS = "writers"
"""Holds the claims and the guests' calls, so that one listing tells a writer of both."""
PERIOD = 9.0
"""Seconds between a live run's uploads."""
CURSOR = re.compile(r"[^./\\][^/\\]*\.json")
KINDS = ("media", ARTIFACTS)

_NAMED = {
    "media": re.compile(rb'"media/([0-9a-f]{32}(?:\.[a-z0-9]+)?)"'),
    ARTIFACTS: re.compile(rb'"token":"([0-9a-f]+)"'),
}
_WRITER = r"\d{6}-[0-9a-f]{8}-\d{6}-[0-9a-f]{8}"
_PART = re.compile(rf"({_WRITER})-(\d+)-(\d+)-(\d+)\.gz")
_CLAIM = re.compile(rf"({_WRITER})\.json")
_CALLS = re.compile(r"guest-([0-9a-f]+)-(\d+)-(\d+)\.jsonl")


def files_named(folder: Path, lines: bytes, kind: str) -> list[Path]:
    """The files of one of the `KINDS` that lines of a journal or of a guest name, as far as they are on this disk."""
    names = dict.fromkeys(name.decode() for name in _NAMED[kind].findall(lines))
    paths = [inside(folder, f"{kind}/{name}") for name in names]
    found = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path])]
    return [file for file in found if file.is_file() and not file.is_symlink()]


def writer_after(last: str, is_attempt: bool) -> str:
    """A name that sorts after `last`. One that only finishes or tags a run stays within the attempt that it found.

    So it can never overtake a job that is starting.
    """
    token = secrets.token_hex(4)
    if is_attempt or not last:
        return f"{int(last[:6] or 0) + 1:06d}-{token}-000000-{token}"
    return f"{attempt_of(last)}-{int(last[16:22]) + 1:06d}-{token}"


def attempt_of(writer: str) -> str:
    return writer[:15]


def last_writer(names: list[str]) -> str:
    """The one whose claim holds, among the `names` in `WRITERS`. Empty if there is none."""
    return max((found[1] for name in names if (found := _CLAIM.fullmatch(name))), default="")


def claim_path(folder: Path, writer: str) -> Path:
    return folder / WRITERS / f"{writer}.json"


class Link(NamedTuple):
    """The journal is this writer's from the offset `start` to the next link's."""

    writer: str
    start: int


class Claim(BaseModel):
    format: Literal[1] = 1
    lineage: list[Link] = Field(min_length=1)


class Pulse(BaseModel):
    """A sign that a process is still writing the run."""

    time: float
    host: str
    pid: int
    started: float

    @classmethod
    def of_this_process(cls, time: float) -> Pulse:
        return cls(time=time, host=socket.gethostname(), pid=os.getpid(), started=psutil.Process().create_time())

    def is_known_dead(self) -> bool:
        if self.host != socket.gethostname():
            return False
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.started) > 2 or process.status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)


class Notes(BaseModel):
    """What travels with each part, and with the summary."""

    writer: str = ""
    cursors: dict[str, str] = Field(default_factory=dict)
    """The files in ``delivery/``."""
    pulse: Pulse | None = None
    """None in a writer's last upload."""


@dataclass(frozen=True)
class Part:
    """The journal's bytes from `start` to `end`, after a line of `Notes`. Parts of one writer may overlap."""

    writer: str
    number: int
    start: int
    end: int

    @classmethod
    def named(cls, name: str) -> Part | None:
        found = _PART.fullmatch(name)
        return cls(found[1], int(found[2]), int(found[3]), int(found[4])) if found else None

    def path(self, folder: Path) -> Path:
        return folder / PARTS / f"{self.writer}-{self.number:08d}-{self.start}-{self.end}.gz"

    def pack(self, notes: Notes, lines: bytes) -> bytes:
        return gzip.compress(notes.model_dump_json().encode() + b"\n" + lines, compresslevel=3, mtime=0)

    def unpack(self, stored: bytes) -> tuple[Notes, bytes]:
        """Raises ValueError if it is damaged."""
        try:
            data = zlib.decompressobj(wbits=31)
            notes, _, lines = data.decompress(stored, self.end - self.start + 2**26).partition(b"\n")
        except zlib.error as error:
            raise ValueError(str(error)) from None
        if not data.eof or len(lines) != self.end - self.start:
            raise ValueError("it is not whole")
        return Notes.model_validate_json(notes), lines


@dataclass(frozen=True, order=True)
class Calls:
    """The bytes from `start` to `end` of a guest's file, which wait for whoever writes the journal."""

    guest: str
    start: int
    end: int

    @classmethod
    def among(cls, names: list[str]) -> list[Calls]:
        return sorted(cls(one[1], int(one[2]), int(one[3])) for name in names if (one := _CALLS.fullmatch(name)))

    def path(self, folder: Path) -> Path:
        return folder / WRITERS / f"guest-{self.guest}-{self.start}-{self.end}.jsonl"


class Ledger(BaseModel):
    """What a local folder has in common with its bucket."""

    lineage: list[Link] = Field(default_factory=list)
    size: int = 0
    """How much of the journal both have."""
    hole: int | None = None
    """Where the first part lies that could not be fetched."""
    last_part: str = ""
    """The one that has the same cursors."""
    files: dict[str, int] = Field(default_factory=dict)
    """For media and for artifacts: the offset up to which the bucket has the files that the journal names."""
    unsent: bool = False
    """An attempt has written here, and the bucket may lack some of that."""
    silent_since: float = 0.0
    """The time of a pulse that has turned out to be the last."""

    @property
    def writer(self) -> str:
        return self.lineage[-1].writer if self.lineage else ""

    @classmethod
    def load(cls, folder: Path) -> Ledger:
        try:
            return cls.model_validate_json(inside(folder, LEDGER).read_bytes())
        except (FileNotFoundError, ValueError):
            return cls(unsent=True)

    def save(self, folder: Path) -> None:
        write_whole(inside(folder, LEDGER), self.model_dump_json().encode())
