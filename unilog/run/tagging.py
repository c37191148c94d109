"""Gives a run tags from outside, whether or not a process is writing it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path

from unilog.journal.calls import Scope
from unilog.journal.guests import GuestCall, GuestFile
from unilog.journal.summary import Summary
from unilog.loggables.hparams import flatten
from unilog.run.sinks.guest import take_in_leftovers

_POLL = 0.05


def add_tags(folder: Path, tags: Mapping[str, str], timeout: float) -> bool:
    """Whether they reached the journal in time. If not, they wait in its inbox for whoever next holds it."""
    masked = {name: str(value) for name, value in flatten(tags).items()}
    file = GuestFile(folder)
    file.append([GuestCall(time.time(), Scope(None, "point"), tags=masked)])
    deadline = time.monotonic() + timeout
    summary = Summary.load(folder)
    while True:
        if not summary.is_alive(folder):
            take_in_leftovers(folder)
        summary = Summary.load(folder)
        if summary.guests.get(file.writer, 0) >= file.size:
            file.remove()
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL)
