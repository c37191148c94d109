"""Finds the last values that a rewind or a fork has left unknown, by folding the lines that stand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unilog.journal.curves.latest import Latest
from unilog.journal.entries import CAPTURED
from unilog.journal.marks import Mark, Marks, is_due
from unilog.journal.reader import Reader
from unilog.journal.rewinds import Rewind, surviving


@dataclass
class Recalled:
    """The last values of the lines before `offset`."""

    offset: int
    values: dict[str, float]


class Recall:
    def __init__(self, folder: Path, rewinds: Sequence[Rewind]) -> None:
        self._folder = folder
        self._rewinds = rewinds
        self._marks = Marks(folder, "latest", Latest)

    def leave_mark(self, offset: int, reach: int, latest: Latest) -> int:
        """`reach` is the furthest step of the lines before `offset`. Returns the mark's size."""
        if latest.unknown:
            return 0
        return self._marks.add(Mark.at(self._folder, offset, reach, self._rewinds), latest)

    def distance(self, limit: int) -> int:
        """How many bytes `up_to` would read."""
        found = self._marks.last(self._rewinds, limit)
        return limit - (found.mark.offset if found else 0)

    def up_to(self, limit: int) -> Recalled:
        found = self._marks.last(self._rewinds, limit)
        latest = found.state if found else Latest()
        marked = found.mark.offset if found else 0
        reach = found.mark.reach if found else -1
        for offset, entry in Reader(self._folder, marked).up_to(limit):
            if is_due(marked, offset, limit):
                self.leave_mark(offset, reach, latest)
                marked = offset
            left = surviving(self._rewinds, offset, entry)
            if entry["t"] == "series":
                latest.declare(entry)
            elif left is not None and left["t"] == "scalars" and left.get("writer") != CAPTURED:
                latest.add_scalars(left)
                reach = max(reach, left.get("at", left["step"]))
            else:
                latest.add_event(entry)
        return Recalled(limit, dict(latest.result() or {}))
