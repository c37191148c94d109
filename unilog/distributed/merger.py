"""Joins the ranks' calls into one stream, in step order. Pure: the time is passed in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from unilog.distributed.messages import END, START, Position, advance
from unilog.journal.accumulator import Accumulator
from unilog.journal.calls import TRAIN, Call, End, EpochEnd, Event, Flush, Item, PassEnd, Scope, Seek
from unilog.journal.entries import Status

GRACE = 5.0  # for a rank that may never come; one that has logged gets the run's whole timeout
_LEVEL_AGAIN = 0.5  # for a rank that has let rank 0 flush alone before

ReducerOf = Callable[[Scope, str], str]


@dataclass
class _Rank:
    position: Position = START
    heard: float = 0.0
    joined: bool = False
    has_logged: bool = False
    skips_flushes: bool = False
    absent: bool = False  # it missed a deadline, and is not waited for until it has caught up


class _Merged(NamedTuple):
    first: Call
    values: Accumulator


@dataclass
class _Bucket:
    """All that the ranks logged at one position."""

    since: float
    before: list[Event] = field(default_factory=list)  # rank 0's events that lead here
    after: list[Item] = field(default_factory=list)  # what only rank 0 gives
    merged: dict[tuple[Scope, int, int], _Merged] = field(default_factory=dict)  # by scope, step and pass
    samples: float | None = None
    own_step: Call | None = None  # the call with which rank 0 completed a step


class _Reducers(dict[str, str]):
    """Looks each key's reducer up once."""

    def __init__(self, scope: Scope, reducer_of: ReducerOf) -> None:
        self._scope = scope
        self._reducer_of = reducer_of

    def get(self, key: str, default: object = None) -> str:
        return self[key] if key in self else self.setdefault(key, self._reducer_of(self._scope, key))


class Merger:
    """Holds each position back until every rank has reached it, or has been waited for long enough."""

    def __init__(
        self, size: int, timeout: float, per_rank: bool, reducer_of: ReducerOf, report: Callable[[int, str], None]
    ) -> None:
        self._ranks = [_Rank(joined=rank == 0) for rank in range(size)]
        self._timeout = timeout
        self._per_rank = per_rank
        self._reducer_of = reducer_of
        self._report = report
        self._reducers: dict[Scope, _Reducers] = {}
        self._buckets: dict[Position, _Bucket] = {}
        self._released = START
        self._own_step: Call | None = None
        self._pass_end: PassEnd | None = None  # waits for the next position, since ranks may still be in that pass
        self._status: Status = "finished"
        self._last_step = 0

    def __bool__(self) -> bool:
        return bool(self._buckets)

    @property
    def size(self) -> int:
        return len(self._ranks)

    def resize(self, size: int) -> None:
        """The process group has come up: expect all of its ranks afresh."""
        self._ranks[1:] = [_Rank() for _ in range(size - 1)]

    def add_own(self, items: Iterable[Item], now: float) -> None:
        own = self._ranks[0]
        for item in items:
            position = advance(own.position, item)
            if isinstance(item, Seek):
                self._go_back(position)
            if isinstance(item, Call):
                self.add(0, position, item, now)
            elif isinstance(item, Event) and position != own.position:
                self._bucket(position, now).before.append(item)
            else:
                self._bucket(position, now).after.append(item)
            own.position = position
        own.absent = own.absent and own.position < self._released

    def _go_back(self, position: Position) -> None:
        self._released = min(self._released, position)
        for rank in self._ranks:
            if rank.position != END:
                rank.position = min(rank.position, position)

    def add(self, rank: int, position: Position, call: Call, now: float) -> None:
        bucket = self._bucket(position, now)
        self._ranks[rank].has_logged = True
        if call.numbers:
            self._merge(bucket, call.scope, call)
            if self._per_rank and not call.scope.shared and call.scope.role != "epoch":
                self._merge(bucket, call.scope._replace(rank=rank), call)
        if call.pending is not None and call.pending.objects:
            bucket.after.append(replace(call, numbers={}, samples=None))
        if call.samples is not None:
            bucket.samples = (bucket.samples or 0) + call.samples
            if rank == 0:
                bucket.own_step = call

    def heard(self, rank: int, position: Position, status: Status | None, now: float) -> None:
        state = self._ranks[rank]
        state.position = position
        state.heard = now
        state.joined = True
        state.absent = state.absent and position < self._released
        if status is not None and status != "finished":
            self._status = status

    def _bucket(self, position: Position, now: float) -> _Bucket:
        return self._buckets.get(position) or self._buckets.setdefault(position, _Bucket(now))

    def _merge(self, bucket: _Bucket, scope: Scope, call: Call) -> None:
        key = (scope, call.step, call.pass_number)
        if key not in bucket.merged:
            if scope not in self._reducers:
                self._reducers[scope] = _Reducers(scope, self._reducer_of)
            bucket.merged[key] = _Merged(call, Accumulator(self._reducers[scope]))
        bucket.merged[key].values.add(call.numbers, call.weight)

    def release(self, now: float, wait: bool = True) -> Iterator[Item]:
        """What every rank has got to, or has been waited for long enough."""
        everyone = min((rank.position for rank in self._ranks if not rank.absent), default=END)
        for position in sorted(self._buckets):
            bucket = self._buckets[position]
            if wait and (position > everyone or position == END) and self._awaits_someone(position, bucket, now):
                return
            del self._buckets[position]
            if self._pass_end is not None and position > self._released:
                yield self._pass_end
                self._pass_end = None
            self._released = max(self._released, position)
            if position != END:
                self._last_step = int(position.step)
            yield from self._unpack(bucket)

    def _awaits_someone(self, position: Position, bucket: _Bucket, now: float) -> bool:
        failing = any(isinstance(one, Flush | End) and one.status not in (None, "finished") for one in bucket.before)
        closing = position == END
        optional = closing or any(not isinstance(event, EpochEnd) for event in bucket.before)
        reached = self._released.step if closing else position.step
        waiting = False
        for number, rank in enumerate(self._ranks):
            if rank.position >= position or (rank.absent and not closing):
                continue
            # A rank on the same step lacks only a flush or close, which scripts often leave to rank 0.
            level = optional and rank.position.step >= reached
            flushing = level and not closing
            since = bucket.since
            if rank.absent:
                since = rank.heard
            elif closing or level:
                since = max(since, rank.heard)
            if now - since < min(_patience(rank, failing, level, flushing), self._timeout):
                waiting = True
            elif flushing:
                rank.skips_flushes = True
            elif not rank.absent:
                rank.absent = True
                if rank.has_logged and not failing:
                    self._report(number, f"has not got past step {rank.position.step:.0f} in {now - since:.0f} s")
        return waiting

    def _unpack(self, bucket: _Bucket) -> Iterator[Item]:
        for event in bucket.before:
            if isinstance(event, End):  # other ranks may have gone further, or failed
                status = self._status if event.status == "finished" else event.status
                event = replace(event, status=status, step=max(event.step, self._last_step))
            yield event
        own_epoch = 0 if bucket.own_step is None else bucket.own_step.epoch
        for (scope, step, pass_number), (first, values) in bucket.merged.items():
            epoch = max(first.epoch, own_epoch)
            for numbers, weight in values.parts():
                yield Call(step, first.at, epoch, first.time, scope, weight, numbers, pass_number=pass_number)
        self._own_step = bucket.own_step or self._own_step
        if bucket.samples is not None and (own := self._own_step) is not None:
            step = self._last_step
            scope = TRAIN._replace(explicit=own.scope.explicit)
            yield Call(step, step, own.epoch, own.time, scope, 1.0, {}, samples=bucket.samples)
        for item in bucket.after:
            if isinstance(item, PassEnd):
                self._pass_end = item
            else:
                yield item


def _patience(rank: _Rank, failing: bool, level: bool, flushing: bool) -> float:
    if flushing:
        return _LEVEL_AGAIN if rank.skips_flushes else GRACE
    if failing or not rank.joined:
        return GRACE
    return 2 * GRACE if level or not rank.has_logged else math.inf
