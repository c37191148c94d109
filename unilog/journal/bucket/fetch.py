"""Brings a run's local folder up to date with its bucket. Media and artifacts come later, when they are used."""

from __future__ import annotations

import itertools
import logging
import math
import os
import re
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from unilog.journal.bucket import inbox
from unilog.journal.bucket.layout import (
    CURSOR,
    KINDS,
    PARTS,
    PERIOD,
    WRITERS,
    Calls,
    Claim,
    Ledger,
    Link,
    Notes,
    Part,
    attempt_of,
    claim_path,
    last_writer,
)
from unilog.journal.bucket.listing import Listed
from unilog.journal.folder import (
    ARTIFACTS,
    HEARD,
    JOURNAL,
    MOMENT,
    SUMMARY,
    is_locked,
    is_run,
    journal_path,
    journal_size,
    last_heard,
    remove_run,
    try_lock,
)
from unilog.journal.summary import Summary
from unilog.loggables.artifact import REPLACED
from unilog.util import remote
from unilog.util.addresses import is_mirrored, local_root, shown
from unilog.util.notices import tell
from unilog.util.paths import inside, write_whole

_BATCH = 64  # parts in memory at once
_SLACK = 4.0  # seconds, by which a live run's upload may be late
_LEAST_PATIENCE = 5.0  # a short `timeout` is meant for a run's end, not for its beginning


def fetch(folder: Path, timeout: float = remote.PATIENCE) -> bool:
    """Returns whether there is such a run. Raises `remote.UnreachableError`, and then leaves the folder as it was."""
    if not is_mirrored(folder):
        return is_run(folder)
    timeout = max(timeout, _LEAST_PATIENCE)
    if is_run(folder) and is_locked(folder, wait=0.1):  # it is being written here
        return True
    names = list(remote.patiently(lambda: remote.children(folder / WRITERS), timeout))
    writer = last_writer(names)
    if is_run(folder) and _is_ahead(folder, writer):
        inbox.receive(folder, Calls.among(names), timeout)
    elif writer:
        _Fetch(folder, timeout).run(writer)
        inbox.receive(folder, Calls.among(names), timeout)
    else:
        _fetch_plain(folder, timeout)
    return is_run(folder)


def fetch_or_tell(folder: Path, timeout: float = remote.PATIENCE, insists: bool = False) -> bool:
    """`fetch`, where an earlier copy is better than none. If it `insists`, it tries for `timeout` seconds."""
    deadline = time.monotonic() + timeout * insists
    while True:
        try:
            return fetch(folder, timeout)
        except remote.UnreachableError as error:
            if time.monotonic() < deadline and not isinstance(error, remote.RefusedError):
                time.sleep(0.5)
            elif is_run(folder):
                tell(logging.WARNING, f"{error} This machine's copy of {shown(folder)} is used, and may be outdated.")
                return True
            else:
                raise


def is_written_elsewhere(folder: Path, timeout: float = remote.PATIENCE, waits: bool = True) -> bool:
    """Whether a fetched run is live on another machine. To tell that from a recent kill, it `waits` for one upload."""
    heard = last_heard(folder)
    if not heard or Summary.load(folder).ended:
        return False
    deadline = time.monotonic() + min(heard - time.time(), 0) + PERIOD + _SLACK
    if not waits and time.monotonic() < deadline:
        return True
    while time.monotonic() < deadline:
        time.sleep(min(1.0, max(deadline - time.monotonic(), 0)))
        if fetch(folder, timeout) and last_heard(folder) != heard:
            return bool(last_heard(folder)) and not Summary.load(folder).ended
    Ledger.load(folder).model_copy(update={"silent_since": heard}).save(folder)
    _note_heard(folder, 0.0)
    return False


def _is_ahead(folder: Path, writer: str) -> bool:
    """Whether the folder has lines that the bucket is yet to get. If those can no longer go there, it is set aside."""
    ledger = Ledger.load(folder)
    if not ledger.unsent:
        if ledger.lineage and not writer:  # the run has been deleted there
            remove_run(folder)
        return False
    if not writer and ledger.lineage:
        Ledger(unsent=True).save(folder)
    if not writer or attempt_of(writer) == attempt_of(ledger.writer):
        return True
    if not ledger.lineage or journal_size(folder) > ledger.size:
        aside = local_root().with_name("unilog-overtaken") / f"{folder.name}-{os.urandom(4).hex()}"
        aside.parent.mkdir(exist_ok=True)
        shutil.copytree(folder, aside, symlinks=True, copy_function=_link_unless_journal)
        tell(
            logging.WARNING,
            f"Another attempt has gone on with {shown(folder)}. What this machine had logged meanwhile is in {aside}.",
        )
    ledger.model_copy(update={"unsent": False, "last_part": ""}).save(folder)
    return False


def _link_unless_journal(source: str, target: str) -> None:
    (shutil.copy2 if os.path.basename(source) == JOURNAL else os.link)(source, target)


def _fetch_plain(folder: Path, timeout: float) -> None:
    """An ordinary run's folder that someone has copied into the bucket. Adding to it stores it as parts."""
    entries = remote.patiently(lambda: remote.children(folder), timeout)
    # Some stores keep a folder whose files have been deleted.
    if (
        PARTS in entries
        and JOURNAL not in entries
        and remote.patiently(lambda: remote.children(folder / PARTS), timeout)
    ):
        raise ValueError(f"{shown(folder / WRITERS)} is missing, so the run's parts cannot be put together.")
    if JOURNAL not in entries:
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        remote.download(folder / JOURNAL, Path(scratch, JOURNAL))
        os.replace(Path(scratch, JOURNAL), journal_path(folder))
    if "delivery" in entries:
        remote.fetch_if_missing(folder / "delivery")
    _note_replaced(folder, remote.patiently(lambda: remote.children(folder / ARTIFACTS), timeout))
    size = journal_size(folder)
    Ledger(files=dict.fromkeys(KINDS, size)).save(folder)


class _Fetch:
    """Downloads what is new while the folder is free, and changes that only once it has everything."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder = folder
        self._timeout = timeout
        self._notes: dict[Part, Notes] = {}
        self._hole: int | None = None

    def run(self, writer: str) -> None:
        folder = self._folder
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            turn = try_lock(folder, "bucket", wait=-1)
            assert turn is not None
            stack.callback(turn.release)
            before = Ledger.load(folder)
            lineage = before.lineage if before.writer == writer else self._lineage(writer)
            names, artifacts, listed = self._look()
            parts = self._parts_by_link(lineage, names)
            newest = max(
                (part for some in parts for part in some), key=lambda one: (one.writer, one.number), default=None
            )
            end = max((part.end for part in parts[-1]), default=lineage[-1].start)
            common = min(_common(before, lineage), end, journal_size(folder) if is_run(folder) else 0)
            new = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            for link, some, until in zip(lineage, parts, [*(one.start for one in lineage[1:]), end], strict=True):
                self._download(some, max(common, link.start), until, new)
            notes = self._notes_of(newest) if newest else Notes()
            if listed is not None and listed.notes.writer == writer and listed.summary.offset > end:
                self._tell_of_hole(end, listed.summary.offset, f"the part after {self._name(newest)} is missing")

            if not end or (lock := try_lock(folder, "journal", MOMENT)) is None:
                return
            stack.callback(lock.release)
            if Ledger.load(folder) != before:  # an attempt has come and gone here meanwhile
                return
            if common < end or (is_run(folder) and journal_size(folder) > end and lineage != before.lineage):
                self._store(new, common, before, listed if _describes(listed, lineage, end) else None)
            if (last_part := self._name(newest)) != before.last_part:
                _store_cursors(folder, notes)
            _note_replaced(folder, artifacts)
            pulses = [one.pulse for one in (notes, listed.notes if listed else notes) if one.writer == writer]
            pulse = None if None in pulses else max(filter(None, pulses), key=lambda one: one.time, default=None)
            is_live = pulse is not None and pulse.time != before.silent_since and not pulse.is_known_dead()
            _note_heard(folder, pulse.time if pulse is not None and is_live else 0.0)
            Ledger(
                lineage=lineage, size=end, hole=self._hole, last_part=last_part, files=dict.fromkeys(KINDS, end),
                silent_since=before.silent_since,
            ).save(folder)  # fmt: skip

    def _lineage(self, writer: str) -> list[Link]:
        path = claim_path(self._folder, writer)
        try:
            return Claim.model_validate_json(remote.patiently(lambda: remote.read(path), self._timeout)).lineage
        except ValueError:
            raise ValueError(f"{shown(path)} is damaged, or from a newer unilog.") from None

    def _look(self) -> tuple[dict[str, bool], dict[str, bool], Listed | None]:
        """The summary comes first, so that it never covers more than the parts that are listed."""
        listed = remote.patiently(lambda: Listed.read(self._folder), self._timeout)
        parts, artifacts = remote.each(
            remote.children, [self._folder / PARTS, self._folder / ARTIFACTS], 4 * self._timeout
        )
        return parts, artifacts, listed

    @staticmethod
    def _parts_by_link(lineage: list[Link], names: dict[str, bool]) -> list[list[Part]]:
        """Each link's parts by their start, without those that its writer stored after it was overtaken."""
        ends = dict(
            zip((link.writer for link in lineage), [*(link.start for link in lineage[1:]), math.inf], strict=True)
        )
        found: dict[str, list[Part]] = {writer: [] for writer in ends}
        for part in sorted(filter(None, map(Part.named, names)), key=lambda part: part.start):
            if part.writer in ends and (part.start < ends[part.writer] or part.end == ends[part.writer]):
                found[part.writer].append(part)
        return [found[link.writer] for link in lineage]

    def _download(self, parts: list[Part], position: int, end: int, into: IO[bytes]) -> None:
        """The journal from `position` to `end`. What no part holds becomes a blank line, so that offsets stay true."""
        damaged: list[Part] = []
        while position < end:
            usable = [part for part in parts if part not in damaged and part.end > position]
            plan = _covering(usable, position, end)[:_BATCH]
            for part, lines in zip(plan, remote.each(self._read, plan, self._timeout), strict=True):
                if lines is None:
                    damaged.append(part)
                    break
                position += into.write(lines[position - part.start : end - part.start])
            if not plan:
                until = min([end, *(part.start for part in usable)])
                bad = next((part for part in reversed(damaged) if part.start <= position < part.end), None)
                earlier = max((part for part in parts if part.end <= position), key=lambda one: one.end, default=None)
                missing = f"the part after {self._name(earlier)} is missing" if earlier else "a first part is missing"
                self._tell_of_hole(position, until, f"{self._name(bad)} is damaged" if bad else missing)
                self._hole = position if self._hole is None else self._hole
                position += into.write(b"\n".rjust(until - position))

    def _read(self, part: Part) -> bytes | None:
        try:
            self._notes[part], lines = part.unpack(remote.read(part.path(self._folder)))
        except (FileNotFoundError, ValueError):
            return None
        return lines

    def _notes_of(self, part: Part) -> Notes:
        if part not in self._notes:
            remote.patiently(lambda: self._read(part), self._timeout)
        return self._notes.get(part, Notes())

    def _name(self, part: Part | None) -> str:
        return "" if part is None else f"{PARTS}/{part.path(self._folder).name}"

    def _tell_of_hole(self, start: int, end: int, why: str) -> None:
        message = f"{shown(self._folder)} lacks the bytes {start:,} to {end:,} of its journal: {why}. The rest is read."
        tell(logging.WARNING, message)

    def _store(self, new: IO[bytes], common: int, before: Ledger, listed: Listed | None) -> None:
        folder = self._folder
        is_cut = is_run(folder) and journal_size(folder) > common
        before.model_copy(update={"size": common, "unsent": False}).save(folder)  # in case this process dies
        if is_cut or not common:
            inside(folder, SUMMARY).unlink(missing_ok=True)
        new.seek(0)
        with journal_path(folder).open("ab") as journal:
            journal.truncate(common)
            shutil.copyfileobj(new, journal)
        if listed is not None and self._hole is None and listed.summary.offset > common:
            write_whole(inside(folder, SUMMARY), listed.summary.model_dump_json().encode())


def _common(ledger: Ledger, lineage: list[Link]) -> int:
    """How much of the local journal is also that of `lineage`."""
    pairs = zip(ledger.lineage, lineage, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    partings = [links[shared].start for links in (ledger.lineage, lineage) if len(links) > shared]
    return min(ledger.size, ledger.size if ledger.hole is None else ledger.hole, *partings)


def _covering(parts: list[Part], position: int, end: int) -> list[Part]:
    """The fewest of `parts`, which are sorted by their start, that lead on from `position` without a gap."""
    plan: list[Part] = []
    best = None
    for part in parts:
        if part.start > position and best is not None:
            plan.append(best)
            position, best = best.end, None
        if part.start > position or position >= end:
            return plan
        if part.end > (position if best is None else best.end):
            best = part
    return plan if best is None else [*plan, best]


def _describes(listed: Listed | None, lineage: list[Link], end: int) -> bool:
    return listed is not None and listed.notes.writer == lineage[-1].writer and listed.summary.offset <= end


def _store_cursors(folder: Path, notes: Notes) -> None:
    for name, text in notes.cursors.items():
        if CURSOR.fullmatch(name):
            inside(folder, "delivery").mkdir(exist_ok=True)
            if lock := try_lock(folder, f"delivery/{name.removesuffix('.json')}"):  # else it is being delivered here
                write_whole(inside(folder, f"delivery/{name}"), text.encode())
                lock.release()


def _note_replaced(folder: Path, artifacts: dict[str, bool]) -> None:
    for name in artifacts:
        if re.fullmatch(rf"[0-9a-f]+{re.escape(REPLACED)}", name):
            inside(folder, ARTIFACTS).mkdir(exist_ok=True)
            inside(folder, f"{ARTIFACTS}/{name}").touch()
            shutil.rmtree(inside(folder, f"{ARTIFACTS}/{name.removesuffix(REPLACED)}"), ignore_errors=True)


def _note_heard(folder: Path, when: float) -> None:
    write_whole(inside(folder, HEARD), repr(when).encode())
