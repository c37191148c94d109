"""Rank 0 leads: it reads the others' messages and writes the run. Every other rank follows."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from unilog.distributed.channel import Channel, connect, period
from unilog.distributed.launch import Group
from unilog.distributed.merger import Merger, Position, advance
from unilog.journal.calls import Item, Scope
from unilog.util.notices import Notices, describe

_VALUES_PER_MESSAGE = 20_000
_BACKLOG = 200_000  # calls that a rank keeps while rank 0 reads nothing
_scope = functools.cache(Scope)


class Leader:
    def __init__(
        self, size: int, timeout: float, per_rank: bool, reducer_of: Callable[[Scope, str], str], notices: Notices
    ) -> None:
        def report(rank: int, what: str) -> None:
            message = f"Rank {rank} {what}. The curves go on without it; what it sends later becomes extra points."
            notices.warn(("rank", rank), message)

        self.merger = Merger(size, timeout, per_rank, reducer_of, report)
        self.channel: Channel | None = None
        self._notices = notices
        self._polled = 0.0

    def announce(self, group: Group, hello: dict[str, Any]) -> None:
        self.channel = Channel.announce(connect(group.store), hello)
        self.merger.resize(group.size)

    def merge(self, items: list[Item]) -> list[Item]:
        now = time.monotonic()
        self.merger.add_own(items, now)
        events = {item["t"] for item in items if isinstance(item, dict)}
        if self.channel is not None and (now - self._polled >= period(len(self.merger.ranks)) or events):
            self._polled = now
            try:
                self._poll(self.channel, now)
            except RuntimeError as error:
                self._notices.problem(
                    "store", f"Lost the other ranks, and goes on with rank 0 alone: {describe(error)}"
                )
                self.channel = None
        # With no process group, nobody can be coming when the run is flushed or closed.
        return list(self.merger.release(now, wait=self.channel is not None or not events & {"flush", "end"}))

    def _poll(self, channel: Channel, now: float) -> None:
        add = self.merger.add
        for rank in range(1, len(self.merger.ranks)):
            for message in channel.collect(rank):
                for mark, step, at, epoch, when, scope, weight, numbers, samples in message["calls"]:
                    add(rank, (at, mark), (step, at, epoch, when, _scope(*scope), weight, numbers, None, samples), now)
                self.merger.heard(rank, message["position"] and tuple(message["position"]), message["status"], now)

    def close(self) -> None:
        if self.channel is not None:
            self.channel.close()


def find_leader(store: Any, rank: int, wish: dict[str, Any], exact: bool) -> tuple[Channel, dict[str, Any]] | None:
    """The earliest run on rank 0 that this rank has not joined: of the same name if `exact`, else of any."""
    for channel, hello in Channel.announced(store):
        theirs = hello["wish"]
        clash = wish["id"] and theirs["id"] and wish["id"] != theirs["id"]
        if not clash and (wish == theirs or not exact) and channel.join(rank):
            return channel, hello
    return None


class Follower:
    def __init__(self, channel: Channel, group: Group, notices: Notices) -> None:
        self._channel: Channel | None = channel
        self._rank, self._period, self._notices = group.rank, period(group.size), notices
        self._position: Position = (-1, 0)
        self._calls: deque[tuple[Any, ...]] = deque(maxlen=_BACKLOG)
        self._status: str | None = None
        self._news = True
        self._posted = 0.0

    def write(self, items: list[Item]) -> None:
        actions = []
        for item in items:
            self._position, self._news = advance(self._position, item), True
            if isinstance(item, tuple):
                step, at, epoch, when, scope, weight, numbers, _, samples = item
                if len(self._calls) == _BACKLOG:
                    self._notices.problem(
                        "backlog", f"Rank 0 reads nothing, so rank {self._rank} drops its oldest values."
                    )
                if not scope.shared and (numbers or samples is not None):
                    self._calls.append((self._position[1], step, at, epoch, when, scope, weight, numbers, samples))
            elif isinstance(item, dict):
                self._status = item["status"] if item["t"] == "end" else None
            else:
                actions.append(item)
        if self._channel is not None and self._news and (actions or time.monotonic() - self._posted >= self._period):
            try:
                self._post(self._channel, force=bool(actions))
            except RuntimeError as error:
                self._give_up(f"cannot reach rank 0 ({describe(error)})")
        if self._channel is None:
            self._calls.clear()
        for action in actions:
            action()

    def _post(self, channel: Channel, force: bool) -> None:
        self._posted = time.monotonic()
        if self._calls and channel.is_closed():
            self._give_up("is still logging after rank 0 has closed the run")
            return
        while self._news:
            calls, size = [], 0
            while self._calls and size < _VALUES_PER_MESSAGE:
                calls.append(self._calls.popleft())
                size += len(calls[-1][7]) + 5
            position: Position | None
            if self._calls:
                position, status = (calls[-1][2], calls[-1][0]), None
            else:
                position, status = None if self._status else self._position, self._status
            if not channel.post(self._rank, {"calls": calls, "position": position, "status": status}, force):
                self._calls.extendleft(reversed(calls))
                return
            self._news = bool(self._calls)

    def _give_up(self, why: str) -> None:
        if self._calls:
            self._notices.problem("store", f"Rank {self._rank} {why}. Its further values are left out.")
        self._channel = None
