"""The runs at an address, from their summaries alone."""

from __future__ import annotations

import json
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from unilog.journal.bucket.layout import PARTS, WRITERS, Ledger, Notes
from unilog.journal.folder import JOURNAL, SUMMARY, find_runs
from unilog.journal.summary import SILENCE, LastKnown, Summary
from unilog.util import remote
from unilog.util.addresses import shown
from unilog.util.notices import tell

NOTES = "bucket"
"""The key under which a bucket's summary holds the `Notes`."""
_DEPTH = 4  # a bucket may hold millions of other files


@dataclass(frozen=True)
class Listed:
    """A run as its bucket's summary describes it. A live run renews that about once a minute."""

    summary: Summary
    notes: Notes

    @classmethod
    def read(cls, folder: Path) -> Listed | None:
        """None if the summary is missing, damaged or of another release."""
        with suppress(FileNotFoundError, ValueError):
            stored = remote.read(folder / SUMMARY)
            summary = Summary.model_validate_json(stored)
            if summary.start is not None:
                return cls(summary, Notes.model_validate(json.loads(stored).get(NOTES, {})))
        return None

    def standing_alone(self) -> Summary:
        """The summary, with all that readers would otherwise look for in the run's folder."""
        last = LastKnown(self.summary.offset, self.summary.last.values)
        return self.summary.model_copy(update={"last": last, "cursors": self.notes.cursors})

    @property
    def is_alive(self) -> bool:
        pulse = self.notes.pulse
        is_recent = pulse is not None and time.time() - pulse.time < SILENCE and not pulse.is_known_dead()
        return is_recent and not self.summary.ended


def runs_at(root: Path) -> dict[Path, Listed | None]:
    """The runs at or below an address. With None, only the folder can tell: it must be fetched, or is ahead."""
    found: dict[Path, Listed | None] = {}
    level = [root]
    for _ in range(_DEPTH + 1):
        described = dict(zip(level, remote.each(Listed.read, level), strict=True))
        found.update({folder: listed for folder, listed in described.items() if listed is not None})
        others = [folder for folder in level if folder not in found]
        level = []
        for folder, entries in zip(others, remote.each(remote.children, others), strict=True):
            if JOURNAL in entries or {PARTS, WRITERS} <= entries.keys():
                found[folder] = None
            else:
                level += _folders(folder, entries)
    for folder in find_runs(root):
        ledger = Ledger.load(folder)
        listed = found.get(folder)
        if ledger.unsent and (listed is None or listed.notes.writer <= ledger.writer):
            found[folder] = None
    return dict(sorted(found.items()))


def _folders(parent: Path, entries: dict[str, bool]) -> list[Path]:
    folders = []
    for name in (name for name, is_folder in entries.items() if is_folder and name.strip(".")):
        try:
            folders.append(remote.child(parent, name))
        except ValueError:
            tell(logging.WARNING, f"Skipped {shown(parent)}/{name}: its name cannot be part of an address.")
    return folders
