"""A run's records for one backend's settings, in batches. Live delivery, `sync` and `read` all go through it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unilog.backends import Backend
from unilog.journal import media
from unilog.journal.curves.axes import Axis
from unilog.journal.curves.outbox import LoadMedia
from unilog.journal.curves.throttle import Throttle, ThrottleState
from unilog.journal.entries import CAPTURED, Entry
from unilog.journal.marks import Mark
from unilog.journal.reader import Reader
from unilog.journal.rewinds import Rewind, applying_to, judged_step, surviving
from unilog.loggables import Record
from unilog.util.notices import Notices

_TELLING_STEPS = 3  # after this many steps of an attempt, its first training step is in the journal


@dataclass
class ReaderState:
    throttle: ThrottleState
    step: int
    steps_to_tell: int
    reach: int
    furthest: int
    is_settled: bool


class RecordReader:
    """Starts at the journal's beginning, or where another has left off, leaving out what `rewinds` took back.

    It stops at a rewind that is not among `rewinds`, and is then `outdated`: a new reader must take over.
    """

    def __init__(
        self,
        folder: Path,
        settings: Backend,
        rewinds: Sequence[Rewind],
        notices: Notices,
        load: LoadMedia | None = None,
    ) -> None:
        self.outdated = False
        self.restated = 0
        """Rises with each line that may have changed the run's tags or status."""
        self.is_settled = False
        """Whether the last line was an ``end``, so that no step or window is open."""
        self._folder = folder
        self._rewinds = list(rewinds)
        self._reader = Reader(folder, notices=notices)
        self._throttle = Throttle(settings, load or functools.partial(media.load, folder))
        self._notices = notices
        self._step = 0
        self._steps_to_tell = 0
        self._reach = -1  # the furthest step of a line that a further rewind could change
        self._furthest = -1  # of a line that a rewind has taken back

    def state(self) -> ReaderState:
        return ReaderState(
            self._throttle.state(), self._step, self._steps_to_tell, self._reach, self._furthest, self.is_settled
        )

    def mark(self) -> Mark:
        """What `state` depends on."""
        furthest = max(self._reach, self._furthest)
        touching = [number for number, one in enumerate(self._rewinds, 1) if one.first_step <= furthest]
        return Mark.at(self._folder, self.offset, self._reach, self._rewinds[: max(touching, default=0)])

    def restore(self, mark: Mark, state: ReaderState) -> None:
        """Before the first `read`, go on from a mark that holds."""
        self._reader.offset = mark.offset
        self._throttle.restore(state.throttle)
        self._step = state.step
        self._steps_to_tell = state.steps_to_tell
        self._reach = state.reach
        self._furthest = state.furthest
        self.is_settled = state.is_settled

    @property
    def damaged(self) -> list[int]:
        """The offsets of the lines that it has skipped."""
        return self._reader.damaged

    @property
    def offset(self) -> int:
        return self._reader.offset

    @property
    def total_steps(self) -> int | None:
        return self._throttle.total_steps

    @property
    def axis(self) -> Axis | None:
        """What the settings' `x` names, as far as the journal has been read."""
        return self._throttle.x

    def read(self, limit: int | None = None) -> list[Record] | None:
        """The records of the next lines. None when there are no more lines for now."""
        found = None if self.outdated else self._reader.read(limit)
        if found is None:
            return None
        records: list[Record] = []
        known_until = self._rewinds[-1].offset if self._rewinds else -1
        for offset, entry in found:
            if entry["t"] == "scalars":
                if "at" not in entry:
                    if self._steps_to_tell and entry["step"] != self._step:
                        self._steps_to_tell -= 1
                        self.restated += 1
                    self._step = entry["step"]
            elif offset > known_until and Rewind.of(offset, entry) is not None:
                self.outdated = True
                self._reader.offset = offset
                break
            elif entry["t"] in ("start", "seek", "rewind", "end"):
                self._steps_to_tell = _TELLING_STEPS
                self.restated += 1
            elif "tags" in entry:
                self.restated += 1
            if offset > known_until:
                self._feed(offset, entry, records)
            else:
                self._feed_surviving(offset, entry, records)
        self._check_axis()
        return records

    def _feed(self, offset: int, entry: Entry, records: list[Record]) -> None:
        if (step := judged_step(entry)) > self._reach:
            self._reach = step
        self.is_settled = entry["t"] == "end"
        self._throttle.feed(offset, entry, records)

    def _check_axis(self) -> None:
        if self.axis is not None and self.axis.problem is not None:
            self._notices.warn(("x", self.axis.name), self.axis.problem)

    def _feed_surviving(self, offset: int, entry: Entry, records: list[Record]) -> None:
        left = surviving(self._rewinds, offset, entry)
        if entry["t"] == "start" and any(one.takes_step(entry["step"]) for one in applying_to(self._rewinds, offset)):
            left = None  # it must not cut the windows of steps that stand
        if left is not None:
            self._feed(offset, left, records)
            return
        self._furthest = max(self._furthest, judged_step(entry))
        if entry["t"] != "series" and entry.get("writer") != CAPTURED:
            step = entry.get("at", entry["step"])
            assert isinstance(step, int)
            if entry["t"] != "media" or step > self._step:  # else it was taken back by name, from a step that stands
                self._throttle.pass_over(offset, step, records)

    def flush(self) -> list[Record]:
        """What an ``end`` line at this offset would give. For a run that died, or is still going."""
        records: list[Record] = []
        self._feed_surviving(self.offset, {"t": "end", "step": self._step, "epoch": 0, "time": 0.0}, records)
        self._check_axis()
        return records

    def batches(self, limit: int, flush: bool) -> Iterator[list[Record]]:
        while (records := self.read(limit)) is not None:
            yield records
        if flush:
            yield self.flush()
