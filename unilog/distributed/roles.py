"""Rank 0 leads: it reads the others' reports and writes the run. Every other rank follows."""

from __future__ import annotations

import time
from collections import deque

from unilog.distributed.channel import Channel, connect, period
from unilog.distributed.launch import Group, Store
from unilog.distributed.merger import Merger, ReducerOf
from unilog.distributed.messages import START, Hello, Report, SentCall, Wish, advance
from unilog.journal.calls import Barrier, Call, End, Event, Flush, Item
from unilog.journal.entries import Status
from unilog.util.notices import Notices, describe

_VALUES_PER_REPORT = 20_000
_BACKLOG = 200_000  # calls that a rank keeps while rank 0 reads nothing


class Leader:
    def __init__(self, size: int, timeout: float, per_rank: bool, reducer_of: ReducerOf, notices: Notices) -> None:
        def report(rank: int, what: str) -> None:
            message = f"Rank {rank} {what}. The curves go on without it; what it sends later becomes extra points."
            notices.warn(("rank", rank), message)

        self._merger = Merger(size, timeout, per_rank, reducer_of, report)
        self._channel: Channel | None = None
        self._notices = notices
        self._polled = 0.0

    @property
    def holds_values(self) -> bool:
        return bool(self._merger)

    def announce(self, group: Group, hello: Hello) -> None:
        """Tell the other ranks which run this is: at first, and again after each checkpoint."""
        if self._channel is None:
            self._channel = Channel.create(connect(group.store))
            self._merger.resize(group.size)
        self._channel.announce(hello)

    def merge(self, items: list[Item]) -> list[Item]:
        now = time.monotonic()
        self._merger.add_own(items, now)
        events = [item for item in items if not isinstance(item, Call)]
        if self._channel is not None and (now - self._polled >= period(self._merger.size) or events):
            self._polled = now
            try:
                self._poll(self._channel, now)
            except RuntimeError as error:
                message = f"Lost the other ranks, and goes on with rank 0 alone: {describe(error)}"
                self._notices.problem("store", message)
                self._channel = None
        # With no process group, nobody can be coming when the run is flushed or closed.
        alone = self._channel is None and any(isinstance(event, Flush | End) for event in events)
        return list(self._merger.release(now, wait=not alone))

    def _poll(self, channel: Channel, now: float) -> None:
        for rank in range(1, self._merger.size):
            for report in channel.collect(rank):
                for sent in report.calls:
                    self._merger.add(rank, sent.position, sent.call(), now)
                self._merger.heard(rank, report.position, report.status, now)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()


def find_leader(store: Store, rank: int, wish: Wish, exact: bool) -> Channel | None:
    """The earliest run on rank 0 that this rank has not joined: of the same name if `exact`, else of any."""
    for channel in Channel.open_ones(store):
        theirs = channel.hello().wish
        clash = wish.id and theirs.id and wish.id != theirs.id
        if not clash and (wish == theirs or not exact) and channel.join(rank):
            return channel
    return None


class Follower:
    def __init__(self, channel: Channel, group: Group, notices: Notices) -> None:
        self.channel = channel
        self._given_up = False
        self._rank = group.rank
        self._period = period(group.size)
        self._notices = notices
        self._position = START
        self._calls: deque[SentCall] = deque(maxlen=_BACKLOG)
        self._status: Status | None = None
        self._news = True
        self._posted = 0.0

    def write(self, items: list[Item]) -> None:
        barriers = []
        for item in items:
            self._position = advance(self._position, item)
            self._news = True
            if isinstance(item, Call):
                self._keep(item)
            elif isinstance(item, Event):
                self._status = item.status if isinstance(item, End) else None
            elif isinstance(item, Barrier):
                barriers.append(item)
        if not self._given_up and self._news and (barriers or time.monotonic() - self._posted >= self._period):
            try:
                self._post(force=bool(barriers))
            except RuntimeError as error:
                self._give_up(f"cannot reach rank 0 ({describe(error)})")
        if self._given_up:
            self._calls.clear()
        for barrier in barriers:
            barrier.reached()

    def _keep(self, call: Call) -> None:
        if call.scope.shared or (not call.numbers and call.samples is None):
            return
        if len(self._calls) == _BACKLOG:
            self._notices.problem("backlog", f"Rank 0 reads nothing, so rank {self._rank} drops its oldest values.")
        self._calls.append(SentCall.of(call, self._position.mark))

    def _post(self, force: bool) -> None:
        self._posted = time.monotonic()
        if self._calls and self.channel.is_closed():
            self._give_up("is still logging after rank 0 has closed the run")
            return
        while self._news:
            calls = []
            size = 0
            while self._calls and size < _VALUES_PER_REPORT:
                calls.append(self._calls.popleft())
                size += len(calls[-1].numbers) + 5
            report = Report(calls, calls[-1].position) if self._calls else Report(calls, self._position, self._status)
            if not self.channel.post(self._rank, report, force):
                self._calls.extendleft(reversed(calls))
                return
            self._news = bool(self._calls)

    def _give_up(self, why: str) -> None:
        if self._calls:
            self._notices.problem("store", f"Rank {self._rank} {why}. Its further values are left out.")
        self._given_up = True
