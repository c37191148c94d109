"""Lets ``unilog run``, which knows a command's true exit code, put right the status of the runs that it has left.

Each run has a note in the launcher's folder from when it opens. The note goes if the program closes the run, and
stays if only the end of the process does.
"""

from __future__ import annotations

import hashlib
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from unilog.util.processes import LAUNCHER


@dataclass(frozen=True)
class Left:
    """A run that was open until its process ended."""

    folder: Path
    process: int
    opened: float


def is_launched() -> bool:
    """Whether this process is a part of a command that ``unilog run`` has started."""
    return bool(os.environ.get(LAUNCHER))


def _note(folder: Path) -> Path:
    return Path(os.environ[LAUNCHER], f"{os.getpid()}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}")


def note_open(folder: Path) -> None:
    if is_launched():
        with suppress(OSError):  # the launcher is on another machine, or has gone
            _note(folder).write_bytes(os.fsencode(folder.absolute()))


def note_closing(folder: Path) -> None:
    if is_launched() and threading.main_thread().is_alive():
        with suppress(OSError):
            _note(folder).unlink()


def left_in(notes: Path) -> list[Left]:
    """In the order in which they were opened."""
    found = [
        Left(Path(os.fsdecode(note.read_bytes())), int(note.name.partition("-")[0]), note.stat().st_mtime)
        for note in notes.iterdir()
    ]
    return sorted(found, key=lambda left: left.opened)
