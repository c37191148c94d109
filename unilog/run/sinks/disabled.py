"""The sink of a run for which logging is turned off."""

from __future__ import annotations

from pathlib import Path

from unilog.journal.folder import is_run
from unilog.journal.summary import Summary
from unilog.run.resume import Opening
from unilog.run.sinks.plain import PlainSink


class DisabledSink(PlainSink):
    """Drops every value. All that comes before a sink works as ever, so a program sees the same steps and epochs."""

    def __init__(self, opening: Opening, root: Path) -> None:
        past = opening.copies or opening.folder(root)
        self.identity = opening.identity
        self.summary = Summary.load(past) if is_run(past) else Summary()
        self.found = self.summary.progress()
