"""Rank 0 leads: it reads the others' reports and writes the run. Every other rank follows."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from unilog.distributed.channel import Channel, period
from unilog.distributed.launch import Group
from unilog.distributed.media import media_of, name_of_medium, sendable_medium
from unilog.distributed.merger import Merger
from unilog.distributed.messages import START, Hello, Report, SentCall, Wish, advance, sendable
from unilog.distributed.stores import Store, connect
from unilog.journal.calls import Alert, Barrier, Call, End, Event, Flush, Item, Sample, Seek, Testimony, counted_of
from unilog.journal.entries import Status
from unilog.journal.identity import Progress
from unilog.util import limits
from unilog.util.notices import Notices, describe

_VALUES_PER_REPORT = 20_000
_HURRY = 5  # how much more often rank 0 looks for reports while its trainer waits
_BACKLOG = 200_000  # calls that a rank keeps while rank 0 reads nothing
_MEDIA_BACKLOG = 2**28
_NOTES = 100


class Leader:
    def __init__(self, merger: Merger, start: Progress, notices: Notices) -> None:
        self.start = start
        """Where the run stood when the merging began."""
        self._merger = merger
        self._channel: Channel | None = None
        self._notices = notices
        self._polled = 0.0
        self._refused: dict[str, int] = {}
        self._asked = 0

    @property
    def holds_values(self) -> bool:
        return bool(self._merger)

    def announce(self, group: Group, hello: Hello) -> None:
        """Tell the other ranks which run this is: at first, and again after each checkpoint."""
        if self._channel is None:
            self._channel = Channel.create(connect(group.store))
            self._merger.resize(group.size)
        self._channel.announce(hello)

    def summon(self, step: int) -> None:
        """Ask the other ranks what they have kept of a step."""
        if self._channel is not None:
            with suppress(RuntimeError):  # the next poll says that they are lost
                self._channel.summon(step)

    def leave_run(self, step: int) -> None:
        self._merger.leave_run(step)

    def merge(self, items: list[Item]) -> list[Item]:
        now = time.monotonic()
        notes: list[Item] = [item for item in items if _is_urgent(item)]
        items = [item for item in items if not _is_urgent(item)] if notes else items
        self._merger.add_own(items, now)
        events = [item for item in items if not isinstance(item, Call)]
        pause = period(self._merger.size) / (_HURRY if self._merger.is_awaited else 1)
        if self._channel is not None and (now - self._polled >= pause or events):
            self._polled = now
            try:
                self._poll(self._channel, now, notes)
            except RuntimeError as error:
                message = f"Lost the other ranks, and goes on with rank 0 alone: {describe(error)}"
                self._notices.problem("store", message)
                self._channel = None
        # With no process group, nobody can be coming when the run is flushed or closed.
        alone = self._channel is None and any(isinstance(event, Flush | End) for event in events)
        return [*notes, *self._merger.release(now, wait=not alone)]

    def _poll(self, channel: Channel, now: float, notes: list[Item]) -> None:
        if self._asked < self._merger.checkpoints:
            self._asked = self._merger.checkpoints
            channel.ask(self._asked)
        if self._refused != self._merger.owners.refused:
            self._refused = dict(self._merger.owners.refused)
            channel.refuse(self._refused)
        for rank in range(1, self._merger.size):
            for report in channel.collect(rank):
                self._merger.add_report(rank, report, now)
                notes += report.notes

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()


def _is_urgent(item: Item) -> bool:
    """Samples and stalls wait for no other rank, since that may be the one that hangs."""
    return type(item) is Sample or (type(item) is Alert and bool(item.stacks))


def find_leader(store: Store, rank: int, wish: Wish, exact: bool) -> Channel | None:
    """The earliest run on rank 0 that this rank has not joined: of the same name if `exact`, else of any."""
    for channel in Channel.open_ones(store):
        theirs = channel.hello().wish
        clash = wish.id and theirs.id and wish.id != theirs.id
        if not clash and (wish == theirs or not exact) and channel.join(rank):
            return channel
    return None


class Follower:
    """`has_all` says whether nothing more is on its way from the threads that log."""

    def __init__(self, channel: Channel, group: Group, has_all: Callable[[], bool], notices: Notices) -> None:
        self.channel = channel
        self._given_up = False
        self._group = group
        self._has_all = has_all
        self._notices = notices
        self._position = START
        self._calls: deque[SentCall] = deque(maxlen=_BACKLOG)
        self._notes: deque[Sample | Alert | Testimony] = deque(maxlen=_NOTES)
        self._targets: list[int] = []
        self._status: Status | None = None
        self._checkpoints = 0
        self._asked = 0
        self._answered = 0
        self._news = True
        self._posted = 0.0
        self._refused: dict[str, int] = {}
        self._media_bytes = 0  # since `_calls` was last empty

    def write(self, items: list[Item]) -> None:
        barriers = []
        for item in items:
            self._position = advance(self._position, item)
            self._news = True
            if isinstance(item, Call):
                self._keep(item)
            elif isinstance(item, Sample | Alert | Testimony):
                self._notes.append(replace(item, rank=self._group.rank))
            elif isinstance(item, Seek):
                self._targets.append(item.step)
            elif isinstance(item, Event):
                self._status = item.status if isinstance(item, End) else None
            elif isinstance(item, Barrier):
                barriers.append(item)
                self._checkpoints += item.durable  # where all ranks save, rank 0 need not wait to ask
        if not self._given_up and (barriers or time.monotonic() - self._posted >= period(self._group.size)):
            try:
                self._answer()
                self._post(force=bool(barriers))
            except RuntimeError as error:
                self._give_up(f"cannot reach rank 0 ({describe(error)})")
        if self._given_up:
            self._calls.clear()
        for barrier in barriers:
            barrier.reached()

    def summonses(self) -> list[int]:
        """The steps whose details rank 0 has newly asked for."""
        if self._given_up or self._asked < 0 or time.monotonic() - self._posted < period(self._group.size):
            return []
        try:
            return self.channel.summonses()
        except RuntimeError:  # `write` says that rank 0 is lost
            return []

    def _answer(self) -> None:
        if self._asked >= 0:  # else rank 0 has closed the run, and its store may go at any time
            self._asked = self.channel.asked()
        answered = max(self._asked if self._has_all() else 0, self._checkpoints)
        if answered > self._answered:
            self._answered = answered
            self._news = True

    def _keep(self, call: Call) -> None:
        counted = counted_of(call)
        media = {} if call.scope.shared or call.pending is None else self._sendable_media(call)
        if call.scope.shared or (not call.numbers and not counted and not media and call.samples is None):
            return
        if len(self._calls) == _BACKLOG:
            message = f"Rank 0 reads nothing, so rank {self._group.rank} drops its oldest values."
            self._notices.problem("backlog", message)
        sent = SentCall.of(call, self._position)._replace(media=media or None)
        self._media_bytes += sent.media_bytes
        for key, value in counted.items():
            try:
                sent = sent._replace(counted={**(sent.counted or {}), key: sendable(value)})
            except Exception as error:
                self._notices.skipped(key, error)
        self._calls.append(sent)

    def _sendable_media(self, call: Call) -> dict[str, tuple[str, str]]:
        """Those that rank 0 has not said that it leaves out."""
        media = media_of(call)
        if not media or self._given_up:
            return {}
        if not self._calls:
            self._media_bytes = 0
        with suppress(RuntimeError):  # `write` says that rank 0 is lost
            self._refused = self.channel.refused()
        sent = {}
        for key, value in media.items():
            try:
                if self._refused.get(name_of_medium(call, key), self._group.rank) == self._group.rank:
                    limits.check(self._media_bytes, _MEDIA_BACKLOG, "bytes of media before it that rank 0 has not read")
                    sent[key] = sendable_medium(value)
            except Exception as error:
                self._notices.skipped(key, error)
        return sent

    def _post(self, force: bool) -> None:
        self._posted = time.monotonic()
        if (self._calls or self._notes) and self.channel.is_closed():
            self._give_up("is still logging after rank 0 has closed the run")
            return
        while self._news:
            calls = []
            size = 0
            while self._calls and size < _VALUES_PER_REPORT:
                calls.append(self._calls.popleft())
                size += calls[-1].media_bytes // 200
                size += (
                    len(calls[-1].numbers) + 5 + sum(len(one[1]) // 20 for one in (calls[-1].counted or {}).values())
                )
            if self._calls:
                report = Report(calls, calls[-1].position, None, self._targets)
            else:
                report = Report(calls, self._position, self._status, self._targets, self._answered, list(self._notes))
            if not self.channel.post(self._group.rank, report, force):
                self._calls.extendleft(reversed(calls))
                return
            if report.notes:
                self._notes.clear()
            self._targets = []
            self._news = bool(self._calls)

    def _give_up(self, why: str) -> None:
        if self._calls:
            self._notices.problem("store", f"Rank {self._group.rank} {why}. Its further values are left out.")
        self._given_up = True
