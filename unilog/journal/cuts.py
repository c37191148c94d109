"""Where a run has gone back or jumped ahead, in terms that also apply to points which only a tracker has."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unilog.journal import lines
from unilog.journal.attempts import AttemptSoFar
from unilog.journal.reader import Reader
from unilog.journal.rewinds import Rewind
from unilog.journal.summary import Summary

_ROUNDING = 1e-3  # seconds, by which a tracker may round a time


@dataclass(frozen=True)
class Cut:
    """A rewind, for the points that were logged between two times."""

    rewind: Rewind
    since: float
    until: float

    def spans(self, time: float) -> bool:
        return self.since < time < self.until

    def takes(self, name: str, step: int, time: float) -> bool:
        return self.spans(time) and self.rewind.takes(name, step)


@dataclass(frozen=True)
class Gap:
    """Between two times, the run was trained beyond a step in some other folder."""

    after: int
    since: float
    until: float

    def holds(self, step: int, time: float) -> bool:
        return step > self.after and self.since < time < self.until


def rewind_cuts(folder: Path, summary: Summary, first: int) -> Iterator[Cut]:
    """Those of the journal's rewinds, from the one with the index `first` on."""
    for rewind in summary.rewinds[first:]:
        for _, line in Reader(folder, rewind.offset).up_to(rewind.offset + 1):
            assert line["t"] != "series"
            yield Cut(rewind, -math.inf, line["time"] + _ROUNDING)


def attempt_cuts(folder: Path, summary: Summary, first: int) -> Iterator[Cut]:
    """An attempt that trains on from a step also abandons what lay beyond that in a folder, or a tail, that is lost."""
    since = -math.inf if summary.adopted else None
    for index, attempt in enumerate(summary.attempts):
        if attempt.first_step is not None and since is not None and index >= first:
            yield Cut(_going_on(folder, attempt)[1], since, attempt.start_time)
        if attempt.first_step is not None or since is None:
            since = attempt.end_time + _ROUNDING


def gaps(folder: Path, summary: Summary) -> list[Gap]:
    """The parts of the run that the journal lacks."""
    found = [Gap(-1, -math.inf, summary.created)] if summary.adopted else []
    since = summary.created
    for index, attempt in enumerate(summary.attempts):
        if index:
            reached, going_on = _going_on(folder, attempt)
            if going_on.step > reached:
                found.append(Gap(reached, since, attempt.start_time))
        if attempt.first_step is not None:
            since = attempt.end_time + _ROUNDING
    return found


def _going_on(folder: Path, attempt: AttemptSoFar) -> tuple[int, Rewind]:
    """The step that an attempt found, and the one from which it trained, with the series that it logged on that."""
    found = step = 0
    names: set[str] = set()
    for offset, line in Reader(folder, attempt.offset).up_to():
        if line["t"] == "start":
            if offset > attempt.offset:
                break
            found = step = line["step"]
        elif line["t"] != "series" and lines.moves_run(line):
            step = line["step"]
        elif line["t"] == "scalars" and lines.is_runs_own(line):
            if lines.run_step(line) > step:
                break
            names.update(name for name in line["values"] if line["step"] == step and not name.startswith("test/"))
    return found, Rewind(attempt.offset, step, attempt.offset, sorted(names))
