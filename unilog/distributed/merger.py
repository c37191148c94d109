"""Joins the ranks' calls into one stream, in step order. Pure: the time is passed in."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from unilog.distributed.media import Owners
from unilog.distributed.messages import END, START, Position, Report, advance
from unilog.distributed.pool import Pool
from unilog.distributed.track import Course, Head, Jump, Track
from unilog.journal.calls import (
    TRAIN,
    Barrier,
    Call,
    End,
    EpochEnd,
    Event,
    Flush,
    Item,
    PassEnd,
    PendingValues,
    Seek,
    counted_of,
)
from unilog.journal.entries import Status
from unilog.loggables import Counted

GRACE = 5.0  # for a rank that may never come; one that has logged gets the run's whole timeout
CHECKPOINT_WAIT = 3.0  # for any rank, while rank 0's trainer stands still
_LEVEL_AGAIN = 0.5  # for a rank that has let rank 0 flush alone before


@dataclass
class _Rank:
    track: Track | None  # rank 0 has none
    heard: float = 0.0
    joined: bool = False
    has_logged: bool = False
    skips_flushes: bool = False
    absent: bool = False  # it missed a deadline, and is not waited for until it has caught up
    answered: int = 0


@dataclass
class _Stop:
    """What rank 0 has at one position."""

    position: Position
    since: float
    before: list[Event] = field(default_factory=list)  # the events that lead here
    calls: list[Call] = field(default_factory=list)
    after: list[Item] = field(default_factory=list)  # what only rank 0 gives
    checkpoint: int = 0  # the number of the last one that was saved here
    jump: Jump | None = None


@dataclass
class _Written:
    """Where the merged stream stands."""

    position: Position = START
    step: int = 0
    epoch: int = 0
    own_step: Call | None = None  # the call with which rank 0 last completed a step
    pass_end: PassEnd | None = None  # waits for the next position, since ranks may still be in that pass


class Merger:
    """Holds each position back until every rank has reached it, or has been waited for long enough."""

    def __init__(
        self, size: int, start: int, timeout: float, pool: Pool, warn: Callable[[Hashable, str], None],
        per_rank: bool = False,
    ) -> None:  # fmt: skip
        self.owners = Owners(per_rank, warn)
        self.checkpoints = 0
        """How many rank 0 has saved. For each, the ranks are asked to send what they have."""
        self._course = Course(start)
        self._ranks = [_Rank(None, joined=True)]
        self._timeout = timeout
        self._pool = pool
        self._warn = warn
        self._stops: deque[_Stop] = deque()
        self._deadlines: dict[int, float] = {}  # of the checkpoints that are not covered yet
        self._written = _Written()
        self._status: Status = "finished"
        self.resize(size)

    def __bool__(self) -> bool:
        """Whether anything of rank 0's is being held back."""
        return bool(self._stops)

    @property
    def size(self) -> int:
        return len(self._ranks)

    @property
    def is_awaited(self) -> bool:
        """Whether rank 0's trainer is waiting for a checkpoint to be covered."""
        return bool(self._deadlines)

    def resize(self, size: int) -> None:
        """The process group has come up: expect all of its ranks afresh."""
        self._ranks[1:] = [_Rank(Track(self._course)) for _ in range(size - 1)]

    # What comes in

    def add_own(self, items: Iterable[Item], now: float) -> None:
        course = self._course
        for item in items:
            if isinstance(item, Seek):
                stop = self._stop(now)
                stop.after.append(item)
                stop.jump = course.jump(item.step)
                continue
            earlier = course.position
            course.position = advance(earlier, item)
            stop = self._stop(now)
            if isinstance(item, Call):
                self._ranks[0].has_logged = True
                stop.calls.append(item)
                if item.pending is not None and item.pending.objects:
                    others = {key: one for key, one in item.pending.objects.items() if not isinstance(one, Counted)}
                    stop.after.append(replace(item, numbers={}, samples=None, pending=PendingValues(others)))
            elif isinstance(item, Event) and course.position != earlier:
                stop.before.append(item)
            else:
                stop.after.append(item)
            if isinstance(item, Barrier) and item.durable:
                self.checkpoints += 1
                stop.checkpoint = self.checkpoints
                self._deadlines[self.checkpoints] = now + CHECKPOINT_WAIT
        self._ranks[0].absent &= course.position < self._written.position

    def _stop(self, now: float) -> _Stop:
        if not self._stops or self._stops[-1].position != self._course.position:
            self._stops.append(_Stop(self._course.position, now))
        return self._stops[-1]

    def leave_run(self, step: int) -> None:
        """From now on the stream goes to another run, which stands at `step`."""
        jump = self._course.jump(step)
        jump.leaves_run = True
        jump.written = True
        self._written.pass_end = None

    def add_report(self, rank: int, report: Report, now: float) -> None:
        state = self._ranks[rank]
        assert state.track is not None
        state.track.add(report, now)
        state.heard = now
        state.joined = True
        state.has_logged |= bool(report.calls)
        state.answered = max(state.answered, report.answered)
        if report.status is not None and report.status != "finished":
            self._status = report.status

    # What goes out

    def release(self, now: float, wait: bool = True) -> Iterator[Item]:
        """What every rank has got to, or has been waited for long enough."""
        heads = [None if rank.track is None else rank.track.head(now) for rank in self._ranks]
        while (stop := self._next_stop(heads)) is not None:
            if self._awaits_someone(stop, heads, now) and wait:
                break
            if self._stops and stop is self._stops[0]:
                self._stops.popleft()
            yield from self._write(stop, heads, now)
            if stop.jump is not None:
                stop.jump.written = True
                heads = [None if rank.track is None else rank.track.head(now) for rank in self._ranks]
        awaited = [number for number, rank in enumerate(self._ranks) if not rank.absent]
        yield from self._pool.take_elsewhere(awaited, before=now - self._timeout)

    def _next_stop(self, heads: list[Head | None]) -> _Stop | None:
        first = min((head for head in heads if head is not None), key=lambda head: head[:2], default=None)
        if self._stops and (first is None or self._stops[0].position <= first.position):
            return self._stops[0]
        return None if first is None else _Stop(first.position, first.arrived)

    def _awaits_someone(self, stop: _Stop, heads: list[Head | None], now: float) -> bool:
        """Ranks that have been waited for long enough are marked as absent."""
        deadline = next(iter(self._deadlines.values()), math.inf)
        waiting = False
        for number, (rank, head) in enumerate(zip(self._ranks, heads, strict=True)):
            if head is not None:
                position = head.position
            else:
                position = self._course.position if rank.track is None else rank.track.position
            rank.absent &= position < self._written.position or position.step < 0
            if position < stop.position and stop.position.step >= 0:
                waiting |= self._waits_for(number, position, stop, now, hurried=now >= deadline)
            if rank.answered < stop.checkpoint and number and rank.has_logged and not rank.absent:
                waiting |= position[:2] <= stop.position[:2] and now < deadline
        return waiting

    def _waits_for(self, number: int, position: Position, stop: _Stop, now: float, hurried: bool) -> bool:
        rank = self._ranks[number]
        closing = stop.position == END
        if rank.absent and not closing:
            return False
        failing = any(isinstance(one, Flush | End) and one.status not in (None, "finished") for one in stop.before)
        # A rank on the same step lacks only a flush or close, which scripts often leave to rank 0.
        optional = not any(isinstance(event, EpochEnd) for event in stop.before)
        level = optional and position[:2] >= (self._written.position if closing else stop.position)[:2]
        flushing = level and not closing
        since = stop.since
        if rank.absent:
            since = rank.heard
        elif closing or level:
            since = max(since, rank.heard)
        if not hurried and now - since < min(_patience(rank, failing, level, flushing), self._timeout):
            return True
        if flushing:
            rank.skips_flushes = True
        elif not rank.absent:
            rank.absent = True
            if rank.has_logged and not failing:
                self._warn(
                    ("rank", number),
                    f"Rank {number} has not got past step {max(position.step, 0):.0f} in {now - since:.0f} s. "
                    "The curves go on without it; what it sends later becomes extra points.",
                )
        return False

    def _write(self, stop: _Stop, heads: list[Head | None], now: float) -> Iterator[Item]:
        written = self._written
        if stop.position > written.position:
            yield from self._leave(new_step=stop.position[:2] != written.position[:2])
            written.position = stop.position
            if 0 <= stop.position.step < math.inf:
                written.step = int(stop.position.step)
        for event in stop.before:
            written.epoch = event.epoch + isinstance(event, EpochEnd)
            yield self._ending(event) if isinstance(event, End) else event
        yield from self._merged(stop, heads, now)
        if stop.checkpoint or stop.jump is not None:
            yield from self._pool.take_elsewhere((), now)
            self._deadlines = {number: at for number, at in self._deadlines.items() if number > stop.checkpoint}
        for item in stop.after:
            if isinstance(item, PassEnd):
                written.pass_end = item
                continue
            if isinstance(item, Seek):
                yield from self._leave(new_step=True)
                written.step = item.step
                written.epoch = item.epoch
            yield item

    def _leave(self, new_step: bool) -> Iterator[Item]:
        yield from self._pool.take_elsewhere((), before=math.inf)
        if self._written.pass_end is not None:
            yield self._written.pass_end
            self._written.pass_end = None
        for name in self._pool.end_step() if new_step else ():
            self._warn(
                ("terms", name),
                f"Skipped {name!r} at step {self._written.step:,}: it is spread over several ranks, and not all of "
                "them have logged their part in time. Log it on every rank.",
            )

    def _ending(self, end: End) -> End:
        """Other ranks may have gone further, or failed."""
        status = self._status if end.status == "finished" else end.status
        return replace(end, status=status, step=max(end.step, self._written.step))

    def _merged(self, stop: _Stop, heads: list[Head | None], now: float) -> Iterator[Call]:
        written = self._written
        completing = []
        media: list[Call] = []
        for number, call in self._calls_at(stop, heads, now):
            if call.numbers or counted_of(call):
                self._pool.add(number, call, now)
            if call.pending is not None:
                media += self.owners.kept(number, call)
            if call.samples is not None:
                completing.append(call.samples)
            if number == 0:
                written.epoch = call.epoch
                written.own_step = written.own_step if call.samples is None else call
        is_late = stop.position < written.position
        yield from self._pool.take_here(0 if is_late else written.epoch)
        yield from media
        if completing and not is_late and (own := written.own_step) is not None:
            scope = TRAIN._replace(explicit=own.scope.explicit)
            yield Call(written.step, written.step, own.epoch, own.time, scope, 1.0, {}, samples=sum(completing))

    def _calls_at(self, stop: _Stop, heads: list[Head | None], now: float) -> Iterator[tuple[int, Call]]:
        """Takes them from the ranks' tracks, and moves `heads` on."""
        for call in stop.calls:
            yield 0, call
        counts = stop.position == END or self._course.outlives(stop.position)
        for number, rank in enumerate(self._ranks):
            while rank.track is not None and (head := heads[number]) is not None and head.position == stop.position:
                call = rank.track.take(head)
                heads[number] = rank.track.head(now)
                if counts:
                    yield number, call


def _patience(rank: _Rank, failing: bool, level: bool, flushing: bool) -> float:
    if flushing:
        return _LEVEL_AGAIN if rank.skips_flushes else GRACE
    if failing or not rank.joined:
        return GRACE
    may_be_silent = not rank.has_logged and rank.track is not None  # rank 0 may yet be loading a checkpoint
    return 2 * GRACE if level or may_be_silent else math.inf
