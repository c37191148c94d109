"""Puts another rank's calls on rank 0's axis, also if only rank 0 has loaded a checkpoint. Pure."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from unilog.distributed.messages import END, START, Position, Report
from unilog.journal.calls import Call

DOUBT = 5.0
"""Seconds for which a call waits while it is open on which side of a checkpoint it belongs."""


@dataclass
class Jump:
    """Rank 0 has left the step `origin`, and goes on from `target`. That ends a leg."""

    origin: int
    target: int
    written: bool = False
    leaves_run: bool = False


@dataclass
class Course:
    """The way that rank 0 has taken from the step `start`."""

    start: int
    position: Position = START
    jumps: list[Jump] = field(default_factory=list)

    def first_step(self, leg: int) -> int:
        return self.jumps[leg - 1].target if leg else self.start

    def jump(self, target: int) -> Jump:
        """Two jumps with nothing logged between them are one."""
        if self.jumps and self.position.step < 0:
            self.jumps[-1].target = target
        else:
            self.jumps.append(Jump(max(int(self.position.step), self.first_step(len(self.jumps))), target))
        self.position = Position(len(self.jumps), -1, 0)
        return self.jumps[-1]

    def outlives(self, position: Position) -> bool:
        """Whether a value at `position` would still be in the run, had it come before the jumps that are written."""
        later = (jump for jump in self.jumps[int(position.leg) :] if jump.written)
        return all(position.step <= jump.target and not jump.leaves_run for jump in later)


class _Entry(NamedTuple):
    position: Position  # as the rank itself counts
    call: Call | None  # None if it only says how far the rank has got
    arrived: float


@dataclass(frozen=True)
class _Alignment:
    """How the rank's own count relates to rank 0's."""

    leg: int = 0
    own_leg: float = 0
    carried_from: Position | None = None
    """Where it stood when it was taken across a jump that it has not made itself."""
    shift: int = 0


class Head(NamedTuple):
    """A rank's next call, and where it belongs."""

    position: Position
    arrived: float
    alignment: _Alignment


class Track:
    """One rank's calls wait here, and are only placed when their turn comes, since rank 0 may jump meanwhile.

    A rank that makes no jump of its own is taken to keep step with rank 0: what it logs beyond the step that rank 0
    has left belongs as far beyond the step that rank 0 went to. A step that its caller has named stays as it is.
    """

    def __init__(self, course: Course) -> None:
        self._course = course
        self._entries: deque[_Entry] = deque()
        self._targets: list[int] = []
        self._alignment = _Alignment()
        self._position = START  # on rank 0's axis
        self._own_position = START
        self._furthest = course.start  # on this leg, as are the next two
        self._has_calls = False
        self._has_trained = False

    @property
    def position(self) -> Position:
        """How far it has got without its waiting calls. At a jump's origin it is as good as across."""
        position = self._position
        furthest = self._furthest
        for leg in range(self._alignment.leg, len(self._course.jumps)):
            jump = self._course.jumps[leg]
            if position == END or not jump.written or furthest < jump.origin:
                break
            position = Position(leg + 1, jump.target, 0)
            furthest = jump.target
        return position

    def add(self, report: Report, now: float) -> None:
        self._targets += report.targets
        entries = self._entries
        if entries and entries[-1].call is None and entries[-1].position.step < 0:
            entries.pop()
        entries.extend(_Entry(sent.position, sent.call(), now) for sent in report.calls)
        if report.position != (entries[-1].position if entries else self._own_position):
            entries.append(_Entry(report.position, None, now))

    def head(self, now: float) -> Head | None:
        """None if no call is waiting, or if its place is still in doubt."""
        while self._entries:
            entry = self._entries[0]
            head = self._place(entry, now)
            if head is None or entry.call is not None:
                return head
            self._move(head)
        return None

    def take(self, head: Head) -> Call:
        call = self._move(head).call
        assert call is not None
        self._has_calls = True
        self._has_trained |= call.samples is not None
        if head.alignment.carried_from is not None:
            call.at += head.alignment.shift
            call.step += 0 if call.scope.explicit else head.alignment.shift
            call.epoch = 0  # only rank 0 knows
        return call

    def _move(self, head: Head) -> _Entry:
        entry = self._entries.popleft()
        if (head.alignment.leg, head.alignment.own_leg) != (self._alignment.leg, self._alignment.own_leg):
            self._furthest = self._course.first_step(head.alignment.leg)
            self._has_calls = False
            self._has_trained = False
        if head.position != END:
            self._furthest = max(self._furthest, int(head.position.step))
        self._alignment = head.alignment
        self._position = head.position
        self._own_position = entry.position
        return entry

    def _place(self, entry: _Entry, now: float) -> Head | None:
        if entry.position == END:
            return Head(END, entry.arrived, self._alignment)
        may_wait = now - entry.arrived < DOUBT and self._course.position != END
        alignment: _Alignment | None = self._alignment
        if entry.position.leg != self._alignment.own_leg:
            alignment = self._after_own_jump(entry, may_wait)
        elif self._alignment.leg < len(self._course.jumps):
            alignment = self._across_jumps(entry, may_wait)
        elif may_wait and self._goes_back(entry) and self._course.position <= self._position:
            return None  # rank 0 may be about to load the checkpoint that explains it
        if alignment is None:
            return None
        _, step, mark = entry.position
        if (base := alignment.carried_from) is None:
            return Head(Position(alignment.leg, step, mark), entry.arrived, alignment)
        named = _named_step(entry)
        if named is not None and (alignment.leg != self._alignment.leg or named > self._furthest):
            alignment = replace(alignment, shift=named - int(step))
        position = Position(alignment.leg, step + alignment.shift, mark - base.mark if step == base.step else mark)
        return Head(position, entry.arrived, alignment)

    def _after_own_jump(self, entry: _Entry, may_wait: bool) -> _Alignment | None:
        """It is rank 0's next jump to the same step. If rank 0 makes none, the rank stays with it all the same."""
        own_leg = entry.position.leg
        target = self._targets[int(own_leg) - 1]
        leg = self._alignment.leg
        jumps = self._course.jumps
        for index in range(leg, len(jumps)):
            if jumps[index].target == target:
                return _Alignment(index + 1, own_leg)
        if leg and jumps[leg - 1].target == target and not self._has_trained:
            return _Alignment(leg, own_leg)
        if may_wait or (entry.call is None and len(self._entries) == 1):
            return None
        return _Alignment(len(jumps), own_leg)

    def _across_jumps(self, entry: _Entry, may_wait: bool) -> _Alignment | None:
        """Takes it across rank 0's next jump if it is past the origin, and has not made that jump itself."""
        alignment = self._alignment
        jumps = self._course.jumps
        jump = jumps[alignment.leg]
        if len(self._targets) - alignment.own_leg >= len(jumps) - alignment.leg or entry.position.step < 0:
            return alignment
        named = _named_step(entry)
        step = entry.position.step + alignment.shift if named is None else named
        crosses = step > jump.origin or (self._furthest >= jump.origin and self._goes_back(entry))
        if step == jump.origin and jump.written and (entry.call is None or entry.call.samples is None):
            if may_wait and self._has_calls and self._entries[-1].position[:2] == entry.position[:2]:
                return None  # it may be slow, and about to load the checkpoint as well
            crosses = True
        if not crosses:
            return alignment
        shift = alignment.shift + jump.target - jump.origin
        return _Alignment(alignment.leg + 1, alignment.own_leg, self._own_position, shift)

    def _goes_back(self, entry: _Entry) -> bool:
        """Whether it trains a step that lies behind it. Several calls may make up the latest one."""
        named = _named_step(entry)
        return named is not None and 0 < named <= self._furthest - self._has_trained


def _named_step(entry: _Entry) -> int | None:
    call = entry.call
    return call.step if call is not None and call.samples is not None and call.scope.explicit else None
