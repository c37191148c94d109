"""Joins the ranks' calls into one stream, in step order. Pure: the time is passed in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from unilog.journal.accumulator import Accumulator
from unilog.journal.calls import Call, Item, Scope

Position = tuple[float, int]
"""A rank's step, and how many epoch ends and flushes it has passed on that step."""

GRACE = 5.0  # for a rank that may never come; one that has logged gets the run's whole timeout
_LEVEL_AGAIN = 0.5  # for a rank that has let rank 0 flush alone before
_START: Position = (-1, 0)
_END: Position = (math.inf, 0)


def advance(position: Position, item: Item) -> Position:
    if isinstance(item, tuple):
        return position if item[1] == position[0] else (item[1], 0)
    if not isinstance(item, dict) or item["t"] not in ("epoch", "flush", "seek", "end"):
        return position
    if item["t"] == "end":
        return _END
    return (item["step"], position[1] + 1 if item["step"] == position[0] else 1)


@dataclass
class _Rank:
    position: Position = _START
    heard: float = 0.0
    joined: bool = False
    has_logged: bool = False
    skips_flushes: bool = False
    absent: bool = False  # it missed a deadline, and is not waited for until it has caught up


@dataclass
class _Bucket:
    """All that the ranks logged at one position."""

    since: float
    before: list[Item] = field(default_factory=list)  # rank 0's event that leads here
    after: list[Item] = field(default_factory=list)  # what only rank 0 gives
    tallies: dict[tuple[Scope, int], tuple[int, float, Accumulator]] = field(default_factory=dict)
    samples: float | None = None
    tick: tuple[int, float] | None = None  # rank 0's epoch and time


class _Reducers(dict[str, str]):
    def __init__(self, find: Callable[[str], str]) -> None:
        self._find = find

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else self.setdefault(key, self._find(key))


class Merger:
    def __init__(
        self, size: int, timeout: float, per_rank: bool, reducer_of: Callable[[Scope, str], str],
        report: Callable[[int, str], None],
    ) -> None:  # fmt: skip
        self.ranks = [_Rank(joined=rank == 0) for rank in range(size)]
        self._timeout, self._per_rank, self._reducer_of, self._report = timeout, per_rank, reducer_of, report
        self._reducers: dict[Scope, _Reducers] = {}
        self._buckets: dict[Position, _Bucket] = {}
        self._released = _START
        self._tick: tuple[int, float] | None = None
        self._status = "finished"
        self._last_step = 0

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def resize(self, size: int) -> None:
        """The process group has come up: expect all of its ranks afresh."""
        self.ranks[1:] = [_Rank() for _ in range(size - 1)]

    def add_own(self, items: Iterable[Item], now: float) -> None:
        own = self.ranks[0]
        for item in items:
            position = advance(own.position, item)
            if isinstance(item, dict) and item["t"] == "seek":
                self._go_back(position)
            if isinstance(item, tuple):
                self.add(0, position, item, now)
            else:
                bucket = self._bucket(position, now)
                (bucket.after if position == own.position else bucket.before).append(item)
            own.position = position
        own.absent = own.absent and own.position < self._released

    def _go_back(self, position: Position) -> None:
        self._released = min(self._released, position)
        for rank in self.ranks:
            rank.position = rank.position if rank.position == _END else min(rank.position, position)

    def add(self, rank: int, position: Position, call: Call, now: float) -> None:
        step, at, epoch, time, scope, weight, numbers, objects, samples = call
        bucket = self._bucket(position, now)
        self.ranks[rank].has_logged = True
        if numbers:
            self._tally(bucket, scope, step, epoch, time).add(numbers, weight)
            if self._per_rank and not scope.shared and scope.role != "epoch":
                self._tally(bucket, scope._replace(rank=rank), step, epoch, time).add(numbers, weight)
        if objects:
            bucket.after.append((step, at, epoch, time, scope, weight, {}, objects, None))
        if samples is not None:
            bucket.samples = (bucket.samples or 0) + samples
            bucket.tick = (epoch, time) if rank == 0 else bucket.tick

    def heard(self, rank: int, position: Position | None, status: str | None, now: float) -> None:
        """`position` is None once the rank has closed its run."""
        state = self.ranks[rank]
        state.position, state.heard, state.joined = position or _END, now, True
        state.absent = state.absent and state.position < self._released
        if status not in (None, "finished"):
            self._status = str(status)

    def _bucket(self, position: Position, now: float) -> _Bucket:
        return self._buckets.get(position) or self._buckets.setdefault(position, _Bucket(now))

    def _tally(self, bucket: _Bucket, scope: Scope, step: int, epoch: int, time: float) -> Accumulator:
        found = bucket.tallies.get((scope, step))
        if found is None:
            if scope not in self._reducers:
                self._reducers[scope] = _Reducers(lambda key: self._reducer_of(scope, key))
            found = bucket.tallies[scope, step] = (epoch, time, Accumulator(self._reducers[scope]))
        return found[2]

    def release(self, now: float, wait: bool = True) -> Iterator[Item]:
        """What every rank has got to, or has been waited for long enough."""
        everyone = min((rank.position for rank in self.ranks if not rank.absent), default=_END)
        for position in sorted(self._buckets):
            bucket = self._buckets[position]
            if wait and (position > everyone or position == _END) and self._awaits_someone(position, bucket, now):
                return
            del self._buckets[position]
            self._released = max(self._released, position)
            self._last_step = self._last_step if position == _END else int(position[0])
            yield from self._unpack(position, bucket)

    def _awaits_someone(self, position: Position, bucket: _Bucket, now: float) -> bool:
        events = [item for item in bucket.before if isinstance(item, dict)]
        failing = any(event.get("status", "finished") != "finished" for event in events)
        closing, waiting = position == _END, False
        reached = self._released[0] if closing else position[0]
        for number, rank in enumerate(self.ranks):
            if rank.position >= position or (rank.absent and not closing):
                continue
            # A rank on the same step lacks only a flush or close, which scripts often leave to rank 0.
            level = rank.position[0] >= reached and (closing or any(event["t"] != "epoch" for event in events))
            patience = GRACE if failing or not rank.joined else 2 * GRACE if level or not rank.has_logged else math.inf
            flushing = level and not closing
            if flushing:
                patience = _LEVEL_AGAIN if rank.skips_flushes else GRACE
            since = rank.heard if rank.absent else max(bucket.since, rank.heard) if closing or level else bucket.since
            if now - since < min(patience, self._timeout):
                waiting = True
            elif flushing:
                rank.skips_flushes = True
            elif not rank.absent:
                rank.absent = True
                if rank.has_logged and not failing:
                    self._report(number, f"has not got past step {rank.position[0]:.0f} in {now - since:.0f} s")
        return waiting

    def _unpack(self, position: Position, bucket: _Bucket) -> Iterator[Item]:
        for item in bucket.before:
            if position == _END and isinstance(item, dict):  # other ranks may have gone further, or failed
                status = self._status if item["status"] == "finished" else item["status"]
                item = {**item, "status": status, "step": max(item["step"], self._last_step)}
            yield item
        for (scope, step), (epoch, time, tally) in bucket.tallies.items():
            for numbers, weight in tally.parts():
                yield (
                    step,
                    int(position[0]),
                    max(epoch, bucket.tick[0] if bucket.tick else 0),
                    time,
                    scope,
                    weight,
                    numbers,
                    None,
                    None,
                )
        self._tick = bucket.tick or self._tick
        if bucket.samples is not None and self._tick is not None:
            at = int(position[0])
            yield (at, at, *self._tick, Scope("train", "train"), 1.0, {}, None, bucket.samples)
        yield from bucket.after
