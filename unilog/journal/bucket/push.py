"""Sends a local folder's news to its bucket. Each method is one round of work, and may be repeated after an error."""

from __future__ import annotations

import json
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.journal.bucket import inbox
from unilog.journal.bucket.layout import (
    CURSOR,
    KINDS,
    PARTS,
    WRITERS,
    Calls,
    Claim,
    Ledger,
    Link,
    Notes,
    Part,
    Pulse,
    attempt_of,
    claim_path,
    files_named,
    last_writer,
    writer_after,
)
from unilog.journal.bucket.listing import NOTES
from unilog.journal.folder import ARTIFACTS, HEARD, SUMMARY, journal_path, journal_size
from unilog.loggables.artifact import REPLACED
from unilog.util import remote
from unilog.util.paths import ATTEMPTS, inside

_PART_BYTES = 2**23
_GATHERED = 64  # each so manieth part holds those before it as well, so that a long run is fetched in few requests
_SUMMARY_EVERY = 40.0


class OvertakenError(Exception):
    """Another attempt has claimed the run."""


class Pusher:
    """Its rounds for the journal and for each of the `KINDS` of files can run on a thread each."""

    def __init__(self, folder: Path, is_attempt: bool) -> None:
        """Unless it `is_attempt`, it only finishes what others have begun."""
        self._folder = folder
        self._is_attempt = is_attempt
        self._ledger = Ledger.load(folder)
        self._lock = threading.Lock()  # over the ledger
        self._has_claimed = False
        self._claiming: list[Link] | None = None  # a claim whose answer never came
        self._number = 0
        self._gathered_from = self._ledger.size
        self._cursors: dict[str, str] | None = None
        self._summarised = -math.inf
        self._uploaded: set[Path] = set()
        self._sent: dict[Path, object] = {}  # files that change, and how they were then
        self._replaced = dict.fromkeys(() if self._ledger.unsent else self._markers(), math.inf)
        if is_attempt:
            self._update(unsent=True, size=min(self._ledger.size, journal_size(folder)))
            inside(folder, HEARD).unlink(missing_ok=True)

    def _update(self, **changes: object) -> None:
        with self._lock:
            self._ledger = self._ledger.model_copy(update=changes)
            self._ledger.save(self._folder)

    @property
    def has_begun(self) -> bool:
        """Whether the bucket may have anything of this writer's."""
        return self._has_claimed or self._claiming is not None

    def mark_complete(self) -> None:
        self._update(unsent=False)

    # The journal

    def push_journal(self, progress: remote.Progress, with_summary: bool, is_last: bool) -> None:
        """The cursors and the summary are read first, so that they speak of no line that the bucket lacks."""
        folder = self._folder
        summary = self._summary()
        pulse = Pulse.of_this_process(time.time()) if self._is_attempt and not is_last else None
        cursors = read_cursors(folder)
        size = journal_size(folder)
        if not self._has_claimed:
            self._claim()
        notes = Notes(writer=self._ledger.writer, cursors=cursors, pulse=pulse)
        has_pushed = self._push_parts(size, notes, progress, always=is_last or cursors != self._cursors)
        self._cursors = cursors

        names = list(remote.children(folder / WRITERS))
        if last_writer(names) != self._ledger.writer:
            self._has_claimed = False
            self._cursors = None
            return self.push_journal(progress, with_summary=True, is_last=is_last)
        if summary and (with_summary or not has_pushed or time.monotonic() - self._summarised > _SUMMARY_EVERY):
            remote.write(folder / SUMMARY, json.dumps({**summary, NOTES: notes.model_dump()}).encode())
            self._summarised = time.monotonic()
            self._push_changed(sorted(folder.glob(f"{ATTEMPTS}/*/[!.]*")))
        if self._is_attempt:
            self._serve_guests(Calls.among(names), summary.get("guests", {}))
        return self._remove_replaced()

    def _summary(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads(inside(self._folder, SUMMARY).read_bytes()))
        return {}

    def _claim(self) -> None:
        """Lines that were trained here win over those of a guest or a tag, which wait in the bucket anyway."""
        ledger = self._ledger
        last = last_writer(list(remote.children(self._folder / WRITERS)))
        if self._claiming is None or self._claiming[-1].writer != last:
            if not last and ledger.lineage:  # the run has been deleted there
                self._sent.clear()
                self._uploaded.clear()
                self._update(lineage=[], size=0, files={})
            elif last != ledger.writer and not (ledger.unsent and attempt_of(last) == attempt_of(ledger.writer)):
                raise OvertakenError
            link = Link(writer_after(last, self._is_attempt and not self._number), self._ledger.size)
            self._claiming = [*self._ledger.lineage, link]
            claim = Claim(lineage=self._claiming).model_dump_json().encode()
            remote.write(claim_path(self._folder, link.writer), claim)
        self._update(lineage=self._claiming)
        self._gathered_from = self._ledger.size
        self._has_claimed = True
        self._claiming = None

    def _push_parts(self, size: int, notes: Notes, progress: remote.Progress, always: bool) -> bool:
        has_pushed = False
        with journal_path(self._folder).open("rb") as journal:
            while True:
                start = self._ledger.size
                journal.seek(start)
                lines = _whole_lines(journal.read(min(max(size - start, 0), _PART_BYTES)), journal.readline)
                if not lines and (has_pushed or not always):
                    return has_pushed
                end = start + len(lines)
                self._number += 1  # also after an error, since that part may have arrived
                if self._number % _GATHERED == 0:
                    if end - self._gathered_from <= _PART_BYTES:
                        start = journal.seek(self._gathered_from)
                        lines = journal.read(end - start)
                    self._gathered_from = end
                part = Part(notes.writer, self._number, start, end)
                path = part.path(self._folder)
                remote.write(path, part.pack(notes, lines))
                self._update(size=end, last_part=f"{path.parent.name}/{path.name}")
                progress.note()
                has_pushed = True

    def _serve_guests(self, waiting: list[Calls], copied: dict[str, int]) -> None:
        done = [calls for calls in waiting if calls.end <= copied.get(calls.guest, 0)]
        inbox.receive(self._folder, [calls for calls in waiting if calls not in done], math.inf)
        remote.each(remote.delete, [calls.path(self._folder) for calls in done])

    # Files

    def push_files(self, kind: str, progress: remote.Progress) -> None:
        """Send the files that the journal has named since the last round."""
        with journal_path(self._folder).open("rb") as journal:
            offset = journal.seek(self._ledger.files.get(kind, 0))
            size = os.fstat(journal.fileno()).st_size
            while offset < size and (lines := _whole_lines(journal.read(_PART_BYTES), journal.readline)):
                remote.upload(files_named(self._folder, lines, kind), self._uploaded, progress)
                offset = journal.seek(offset + len(lines))
                with self._lock:
                    self._ledger.files[kind] = offset

    def _push_changed(self, paths: list[Path]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                stamp = (path.stat().st_size, path.stat().st_mtime_ns)
                if self._sent.get(path) != stamp and not path.is_symlink():
                    remote.write(path, path.read_bytes())
                    self._sent[path] = stamp

    def _markers(self) -> list[Path]:
        return sorted(inside(self._folder, ARTIFACTS).glob(f"?*{REPLACED}"))

    def _remove_replaced(self) -> None:
        """A checkpoint leaves the bucket only once the one that replaces it is there, with its line."""
        markers = self._markers()
        size = journal_size(self._folder)
        for marker in markers:
            if self._replaced.setdefault(marker, size) <= min(self._ledger.size, self._ledger.files.get(ARTIFACTS, 0)):
                home = marker.with_suffix("")
                remote.write(marker, b"")
                remote.each(remote.delete, [remote.child(home, name) for name in remote.sizes(home)])
                self._replaced[marker] = math.inf


def _whole_lines(data: bytes, rest_of_line: Callable[[], bytes]) -> bytes:
    if data and b"\n" not in data:  # one very long line
        data += rest_of_line()
    return data[: data.rfind(b"\n") + 1]


def read_cursors(folder: Path) -> dict[str, str]:
    paths = sorted(inside(folder, "delivery").glob("*.json"))
    return {path.name: path.read_text("utf-8", "replace") for path in paths if CURSOR.fullmatch(path.name)}


def has_news(folder: Path) -> bool:
    """Whether a folder that nobody is writing has anything for its bucket, as far as its journal goes."""
    ledger = Ledger.load(folder)
    return ledger.unsent or journal_size(folder) > ledger.size


def remove(folder: Path, spares_others: bool = False) -> None:
    """Delete all at a run's address. Its claims go last, so that a removal which fails halfway can be repeated."""
    ours = (SUMMARY, PARTS, WRITERS, ATTEMPTS, *KINDS)
    names = [name for name in remote.sizes(folder) if not spares_others or name.partition("/")[0] in ours]
    for is_claim in (False, True):
        chosen = [name for name in names if name.startswith(f"{WRITERS}/") == is_claim]
        remote.each(remote.delete, [remote.child(folder, name) for name in chosen])
