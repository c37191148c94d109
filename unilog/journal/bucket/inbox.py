"""Guests' calls on their way through a bucket, to the machine that writes the journal."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from unilog.journal.bucket.layout import KINDS, WRITERS, Calls, files_named
from unilog.journal.guests import file_of
from unilog.util import remote


def send(folder: Path, guest: str, start: int, end: int, progress: remote.Progress) -> None:
    """The calls from `start` to `end` of a guest's file, after the files that they name."""
    with file_of(folder, guest).open("rb") as file:
        file.seek(start)
        lines = file.read(end - start)
    remote.upload([path for kind in KINDS for path in files_named(folder, lines, kind)], set(), progress)
    remote.write(Calls(guest, start, end).path(folder), lines)


def collect(folder: Path, timeout: float) -> None:
    receive(folder, Calls.among(list(remote.patiently(lambda: remote.children(folder / WRITERS), timeout))), timeout)


def receive(folder: Path, waiting: list[Calls], timeout: float) -> None:
    """Put the calls where a guest on this machine would have."""

    def is_new(calls: Calls) -> bool:
        path = file_of(folder, calls.guest)
        return not path.exists() or path.stat().st_size < calls.end

    def read(calls: Calls) -> bytes:
        with suppress(FileNotFoundError):  # the journal has them by now
            return remote.read(calls.path(folder))
        return b""

    new = list(filter(is_new, waiting))
    for calls, data in zip(new, remote.each(read, new, timeout), strict=True):
        path = file_of(folder, calls.guest)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            if (gap := calls.start - file.tell()) > 0:  # in place of calls that have reached the journal elsewhere
                file.write(b"\n".rjust(gap))
            file.write(data[file.tell() - calls.start :])
