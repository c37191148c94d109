"""Imports one run: finds its folder, and adds what that lacks."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from unilog.delivery.cursor import pull_back
from unilog.importers.items import Config, Ending, Item, Launch, Medium, Numbers, Remarks, SourceRun, TakeBack, digest
from unilog.importers.ledger import Ledger
from unilog.importers.lines import Lines
from unilog.journal.entries import FORMAT, Start, Status
from unilog.journal.folder import IMPORT_STAMP, is_run, journal_size, remove_if_empty, remove_run
from unilog.journal.identity import Identity
from unilog.journal.lines import count_values
from unilog.journal.reader import Reader
from unilog.journal.rewinds import Rewinds
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.loggables.hparams import Leaf, flatten
from unilog.util import limits
from unilog.util.notices import Notices
from unilog.util.paths import inside, write_whole
from unilog.util.processes import launch_folder
from unilog.util.text import encodable, shorten

_REPORT_EVERY = 2_000  # items


@dataclass
class Outcome:
    """What one import did to one run."""

    folder: Path
    is_new: bool = False
    changed: bool = False
    added: int = 0
    taken_back: int = 0
    remarks: Remarks = field(default_factory=Remarks)


def import_run(source: SourceRun, root: Path, project: str | None, advance: Callable[[int], None]) -> Outcome:
    """Add to the run's folder what it lacks of `source`. `advance` is told now and then how many items were read."""
    remarks = Remarks()
    identity = _identify(source, root, project, remarks)
    outcome = Outcome(identity.folder(root), remarks=remarks)
    if _is_current(outcome.folder, source):
        return outcome
    writer = Writer(outcome.folder, Notices())
    try:
        with closing(writer):
            _add_news(source, identity, writer, outcome, advance)
    finally:
        if writer.summary.start is None:
            remove_run(outcome.folder)
            remove_if_empty(outcome.folder.parent)
    return outcome


def _add_news(
    source: SourceRun, identity: Identity, writer: Writer, outcome: Outcome, advance: Callable[[int], None]
) -> None:
    summary = writer.summary
    folder = writer.folder
    if _was_trained_here(summary):
        outcome.remarks.faults.append(f"{folder} has been trained further, so nothing is added. Use another --project.")
        return
    size = summary.offset
    outcome.is_new = summary.start is None
    pull_back(folder, size)
    ledger = Ledger(folder)
    lines = Lines(writer, _start_line(source, identity), outcome.remarks)
    hparams: dict[str, Leaf] = {}
    ending = None
    for count, found in enumerate(_items(source, outcome.remarks, outcome.is_new)):
        if count % _REPORT_EVERY == 0:
            advance(count)
        item = ledger.news(found)
        if isinstance(item, Numbers):
            lines.add_numbers(item)
        elif isinstance(item, Medium):
            lines.add_medium(item)
        elif isinstance(item, TakeBack):
            lines.add_take_back(item)
        elif isinstance(item, Config):
            hparams |= _flat(item, outcome.remarks)
        elif isinstance(item, Ending):
            ending = item
        elif isinstance(item, Launch):
            lines.add_launch(item, _status(ending))
        if isinstance(found, Launch):
            ending = None
    lines.finish(hparams, _status(ending), ending.time if ending else 0.0)
    outcome.added = lines.added
    outcome.changed = summary.offset != size
    outcome.taken_back = _count_taken_back(folder, summary, size)
    if source.stamp and summary.start is not None and not outcome.remarks.faults:
        with suppress(OSError):  # it only saves time
            write_whole(inside(folder, IMPORT_STAMP), _stamp(folder, source))


def _was_trained_here(summary: Summary) -> bool:
    """Whether unilog has trained the run further. An imported attempt has no host."""
    return any(attempt.host and attempt.first_step is not None for attempt in summary.attempts)


def _items(source: SourceRun, remarks: Remarks, with_first_launch: bool) -> Iterator[Item]:
    """The source's items. A run that exists has its first launch, whatever time the source now gives that."""
    items = source.read(remarks)
    first = next(items, None)
    if first is not None and (with_first_launch or not isinstance(first, Launch)):
        yield first
    yield from items


def _status(ending: Ending | None) -> Status:
    return "finished" if ending is None else ending.status


def _flat(config: Config, remarks: Remarks) -> dict[str, Leaf]:
    try:
        return flatten(config.values)
    except ValueError as error:
        remarks.leave_out("sets of hyperparameters", f"Hyperparameters were left out: {error}.")
        return {}


def _identify(source: SourceRun, root: Path, project: str | None, remarks: Remarks) -> Identity:
    """The run that earlier imports made of `source`, or else a new one."""
    project = encodable(project or source.project or launch_folder().name or "default")
    name = shorten(encodable(source.name), limits.NAME_LENGTH)
    if source.id is not None:
        return Identity(encodable(source.id), project, name)
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", name)[-40:].strip("-") or source.kind
    mark = digest(source.kind, source.address)[:8]
    earlier = {folder.name: folder for folder in Identity("", project, "").folder(root).parent.glob(f"*-{mark}*")}
    first = min(earlier, key=len, default=f"{readable}-{mark}")  # its name depends on the folder that was given
    ids = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
    taken = list(itertools.takewhile(lambda id: id in earlier and is_run(earlier[id]), ids))
    for id in reversed(taken):
        if _is_current(earlier[id], source) or not _is_another(earlier[id], source):
            return Identity(id, project, name)
    if not taken:
        return Identity(first, project, name)
    remarks.notes.append(f"It has been rewritten since it became {taken[-1]}, so it is a new run beside that one.")
    return Identity(f"{first}-{len(taken) + 1}", project, f"{name} ({len(taken) + 1})")


def _is_another(folder: Path, source: SourceRun) -> bool:
    """Whether the source has both lost and gained points. One that has only grown, or was cut, is the same run."""
    ledger = Ledger(folder)
    gained = sum(isinstance(ledger.news(item), Numbers) for item in _items(source, Remarks(), with_first_launch=False))
    return gained > 0 and ledger.has_more()


def _stamp(folder: Path, source: SourceRun) -> bytes:
    """What says that the run has all of the source. It holds only while the journal keeps its length."""
    return digest(source.stamp, journal_size(folder)).encode()


def _is_current(folder: Path, source: SourceRun) -> bool:
    try:
        return source.stamp is not None and inside(folder, IMPORT_STAMP).read_bytes() == _stamp(folder, source)
    except OSError:
        return False


def _start_line(source: SourceRun, identity: Identity) -> Start:
    tags = {**source.tags, "imported_from": source.address}
    return {
        "t": "start",
        "format": FORMAT,
        "id": identity.id,
        "project": identity.project,
        "name": identity.name,
        "tags": {name: str(value) for name, value in flatten(tags).items()},
        "origin": {},
        "step": 0,
        "epoch": 0,
        "time": 0.0,
        "host": "",
        "backends": [],
        "imported": source.kind,
    }


def _count_taken_back(folder: Path, summary: Summary, since: int) -> int:
    """The values that the lines from the offset `since` on have taken back."""
    earlier = [rewind for rewind in summary.rewinds if rewind.offset < since]
    if len(earlier) == len(summary.rewinds):
        return 0
    count = 0
    before, after = Rewinds(earlier), Rewinds(summary.rewinds)
    for offset, entry in Reader(folder).up_to(summary.rewinds[-1].offset):
        for sign, rewinds in ((1, before), (-1, after)):
            if (left := rewinds.surviving(offset, entry)) is not None:
                count += sign * count_values(left)
    return count
