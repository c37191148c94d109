"""Feeds a fold the journal's lines that stand, and leaves marks from which the next replay can go on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from unilog.journal import lines
from unilog.journal.blocks import Block
from unilog.journal.entries import Entry
from unilog.journal.folder import journal_size
from unilog.journal.lines import AXIS, Moment
from unilog.journal.marks import Mark, Marks, is_due
from unilog.journal.packing import Located
from unilog.journal.reader import Reader
from unilog.journal.rewinds import Rewind, Rewinds
from unilog.util.notices import Notices

_TRIES = 3  # a block's first lines may still belong to a step or window that was open before it


class Fold(Protocol):
    """A dataclass of plain data that takes a journal's lines one by one."""

    def feed(self, line: Entry) -> None: ...

    def feed_block(self, block: Block) -> bool:
        """Take steps that the next line completes, as `feed` would. False if it has not, and wants them one by one."""

    def compact(self) -> None:
        """Become small, in order to be stored."""

    def pass_over(self, line: Entry, step: int) -> None:
        """Take a line of the run's `step` that a rewind took back."""


F = TypeVar("F", bound=Fold)


@dataclass
class Replayed(Generic[F]):
    """All that a replay keeps from one line to the next."""

    fold: F
    step: int = 0
    """Of the last numbers on the axis."""
    reach: int = -1
    """The furthest step of a line that a further rewind could change."""
    furthest: int = -1
    """The furthest step of a line that a rewind has taken back."""
    is_settled: bool = False
    """Whether the last line was an ``end``, so that no step or window is open."""


class Replay(Generic[F]):
    """Starts at the journal's beginning or at a mark, and leaves out what `rewinds` took back.

    It stops at a rewind that is not among those, and is then `outdated`: a new replay must take over.
    `marks` names the fold's own folder in the cache. Without that, it leaves none.
    """

    def __init__(
        self, folder: Path, fold: F, rewinds: Sequence[Rewind], notices: Notices | None = None, marks: str | None = None
    ) -> None:
        self.state = Replayed(fold)
        self.outdated = False
        self.is_pure = True
        """Whether its state follows from the lines alone, and not from `end` as well."""
        self._folder = folder
        self.rewinds = Rewinds(rewinds)
        self._reader = Reader(folder, notices=notices)
        kind: type[Replayed[F]] = Replayed[type(fold)]  # type: ignore[assignment,misc]
        self._marks = Marks(folder, marks, kind) if marks else None
        self._marked = 0  # the last mark's offset
        self._mark_size = 0
        self._is_at_last_rewind = False

    @property
    def offset(self) -> int:
        return self._reader.offset

    @property
    def damaged(self) -> list[int]:
        """The offsets of the lines that it has skipped."""
        return self._reader.damaged

    def mark(self) -> Mark:
        """What `state` depends on."""
        furthest = max(self.state.reach, self.state.furthest)
        rewinds = self.rewinds.all
        obeyed = max((count for count, one in enumerate(rewinds, 1) if one.first_step <= furthest), default=0)
        return Mark.at(self._folder, self.offset, self.state.reach, rewinds[:obeyed])

    def compact_state(self) -> Replayed[F]:
        self.state.fold.compact()
        return self.state

    def restore(self, mark: Mark, state: Replayed[F]) -> None:
        """Before the first line, go on from a mark that holds."""
        self._reader.offset = self._marked = mark.offset
        self.state = state

    def skip_towards(self, limit: int) -> None:
        """Before the first line, go to the last mark up to the offset `limit`."""
        if self._marks is not None and (found := self._marks.last(self.rewinds.all, limit)) is not None:
            self.restore(found.mark, found.state)
            self._mark_size = found.size

    def advance(self, limit: int | None = None, after_each: Callable[[int, Entry], None] | None = None) -> bool:
        """Read and feed the next lines that start before `limit`. False if there are no more for now."""
        last_rewind = self.rewinds.last_offset
        meets_it = self.offset <= last_rewind and (limit is None or last_rewind < limit)
        found = None if self.outdated else self._reader.read(last_rewind + 1 if meets_it else limit)
        if found is not None:
            self.take(found, self.offset, after_each)
            self._is_at_last_rewind = meets_it and self.offset > last_rewind
            self.leave_mark(limit or journal_size(self._folder))
        return found is not None

    def take(self, found: Sequence[Located], end: int, after_each: Callable[[int, Entry], None] | None = None) -> None:
        """Feed the next lines, which end at the offset `end`."""
        state = self.state
        self._is_at_last_rewind = False
        for offset, line in self._lines_left(found):
            if line["t"] == "scalars":
                if lines.stream_of(line) == AXIS:
                    state.step = line["step"]
            elif offset > self.rewinds.last_offset and Rewind.of(offset, line) is not None:
                self.outdated = True
                end = offset
                break
            self._feed(offset, line)
            if after_each is not None:
                after_each(offset, line)
        self._reader.offset = end

    def _lines_left(self, found: Sequence[Located]) -> Iterator[tuple[int, Entry]]:
        """The lines to feed one by one. On the way, the fold gets as much of each block as it takes whole."""
        for offset, line in found:
            if not isinstance(line, Block):
                yield offset, line
                continue
            last = len(line) - 1
            stands = not any(self.rewinds.touching(offset, line.steps[last]))
            for row in range(last):
                if stands and row < _TRIES and self.state.fold.feed_block(line.part(row, last)):
                    break
                yield line.offsets[row], line.line(row)
            yield line.offsets[last], line.line(last)

    def end(self) -> None:
        """Feed what an ``end`` line at this offset would. For a run that died, or is still going."""
        self.is_pure &= self.state.is_settled
        self._feed(self.offset, lines.end(Moment(self.state.step, 0, 0.0)))

    def is_mark_due(self, marked: int, end: int, is_last: bool = False) -> bool:
        """Whether this is the place for the mark after the one at `marked`, on the way to the offset `end`.

        The next rewind seldom goes further back than the last, so the next replay is likely to begin there.
        """
        return self.is_pure and is_due(marked, self.offset, end, is_last or self._is_at_last_rewind)

    def leave_mark(self, end: int, is_last: bool = False) -> None:
        """Leave one if it is due, on the way to the offset `end`. The next replay will begin at the last."""
        is_time = self.is_mark_due(self._marked, end, is_last or self.state.is_settled)
        if self._marks is not None and is_time and self.offset - self._marked > self._mark_size // 2:
            self._mark_size = self._marks.add(self.mark(), self.compact_state())
            self._marked = self.offset

    def _feed(self, offset: int, line: Entry) -> None:
        state = self.state
        step = lines.judged_step(line)
        left = line if offset > self.rewinds.last_offset else self._standing(offset, line)
        if left is not line:
            state.furthest = max(state.furthest, step)
        if left is not None:
            state.reach = max(state.reach, step if left is line else lines.judged_step(left))
            state.is_settled = left["t"] == "end"
            state.fold.feed(left)
        elif not lines.is_beside(line) and (line["t"] != "media" or step > state.step):
            state.fold.pass_over(line, step)  # other media were taken back by name, from a step that stands

    def _standing(self, offset: int, line: Entry) -> Entry | None:
        if line["t"] != "start":
            return self.rewinds.surviving(offset, line)
        is_taken = any(rewind.takes_step(line["step"]) for rewind in self.rewinds.touching(offset, line["step"]))
        return None if is_taken else line  # then it must not cut the windows of steps that stand
