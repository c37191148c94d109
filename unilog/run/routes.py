"""Where a process's items go: into a sink of its own, merged with other ranks' first, or to rank 0."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from unilog.distributed import launch
from unilog.distributed.channel import connect
from unilog.distributed.merger import GRACE
from unilog.distributed.messages import Hello, Wish
from unilog.distributed.roles import Follower, Leader, find_leader
from unilog.journal.calls import Item
from unilog.journal.identity import Identity, Progress
from unilog.run.options import Options
from unilog.run.sinks import Sink
from unilog.util.notices import Notices

_NAME_WAIT = 1.0  # for a run of our own name on rank 0, before one of any name will do
_POLL = 0.02


class Host(Protocol):
    """What the router asks of the run that it serves."""

    checkpoints: int
    """How many this process has loaded."""

    def open_sink(self) -> Sink: ...
    def adopt(self, identity: Identity, progress: Progress | None) -> None: ...


class Router:
    """Finds the route, and then is it.

    Until a process group exists, a launcher's variables cannot tell a rank from an independent job. So a process that
    may be a rank other than 0 searches, its items waiting in the inbox, until it has found rank 0's run. If none turns
    up, it opens a run of its own. Callers and the collector may both be searching, hence the lock.
    """

    def __init__(self, host: Host, options: Options, notices: Notices) -> None:
        self.sink: Sink | None = None
        self.switching = False
        """Whether one sink is being closed for another."""
        self._host = host
        self._options = options
        self._notices = notices
        self._lock = threading.RLock()
        self._group: launch.Group | None = None
        self._leader: Leader | None = None
        self._follower: Follower | None = None
        self._announced: Hello | None = None
        self._search = _Search()

    @property
    def settled(self) -> bool:
        return self.sink is not None or self._follower is not None

    @property
    def has_ranks(self) -> bool:
        return self._leader is not None or self.sink is None

    @property
    def backlog(self) -> int:
        return 0 if self.sink is None else self.sink.backlog

    def notice_group(self) -> bool:
        """Take hold of the Store while the group exists. Returns whether a group may still come up."""
        if self._group is None and self._options.merges_ranks:
            self._group = launch.current_group()
        return self._group is None and self.has_ranks

    def is_misplaced(self) -> bool:
        """Whether this opened a run of its own, and now turns out to be a rank other than 0."""
        if self.sink is None or self._group is not None:
            return False
        self.notice_group()
        return self._group is not None and self._group.rank > 0

    # Finding the route

    def settle(self, wait: float = 0, alone: bool = False) -> None:
        """Look for up to `wait` seconds. With `alone`, then open a run of our own."""
        deadline = time.monotonic() + wait
        with self._lock:
            if not self._options.merges_ranks:
                self.sink = self.sink or self._host.open_sink()
                return
            self.notice_group()
            group = self._group
            if group is not None and group.rank > 0:
                with suppress(RuntimeError):  # rank 0 and its Store are gone
                    while not self.settled and not self._follow(group) and time.monotonic() < deadline:
                        time.sleep(_POLL)
            leads = not launch.may_follow() if group is None else group.rank == 0
            if not self.settled and (alone or leads):
                if leads and group is None and launch.announced_size() > 1:
                    self._become_leader(launch.announced_size())
                self.sink = self._host.open_sink()
            self.announce()

    def search(self, has_trained: bool) -> None:
        """A process that trains for `timeout` seconds without meeting a rank 0 is a job of its own."""
        now = time.monotonic()
        if has_trained and self._search.training_since is None:
            self._search.training_since = now
        since = self._search.training_since
        self.settle(alone=since is not None and now - since > self._options.timeout)

    def force(self) -> None:
        if not self.settled:
            self.settle(min(self._options.timeout, 4 * GRACE), alone=True)

    def learn_identity(self) -> None:
        """On another rank, wait until rank 0 has said which run this is. If it does not, not a second time."""
        checkpoints = self._host.checkpoints
        if self.sink is not None or self._search.waited_after == checkpoints:
            return
        self.notice_group()
        if self._group is None:
            return
        self._search.waited_after = checkpoints
        deadline = time.monotonic() + min(self._options.timeout, GRACE)
        self.settle(deadline - time.monotonic())
        with suppress(RuntimeError):
            while self._follower is not None and not self._hear(self._follower) and time.monotonic() < deadline:
                time.sleep(_POLL)

    def _follow(self, group: launch.Group) -> bool:
        search = self._search
        search.store = search.store or connect(group.store)
        search.since = search.since or time.monotonic()
        wish = Wish(self._options.id, self._options.name)
        channel = find_leader(search.store, group.rank, wish, exact=True)
        if channel is None and time.monotonic() - search.since > _NAME_WAIT:
            channel = find_leader(search.store, group.rank, wish, exact=False)
        if channel is not None:
            hello = channel.hello()
            self._host.adopt(hello.identity, hello.progress)
            self._follower = Follower(channel, group, self._notices)
        return channel is not None

    def _hear(self, follower: Follower) -> bool:
        """Whether rank 0 has loaded the checkpoints that this rank has, and so knows which run this is."""
        hello = follower.channel.hello()
        self._host.adopt(hello.identity, None)
        return hello.checkpoints >= self._host.checkpoints

    def _become_leader(self, size: int) -> Leader:
        options = self._options
        self._leader = Leader(size, options.timeout, options.per_rank, options.rules.reducer, self._notices)
        return self._leader

    def announce(self) -> None:
        """On rank 0, tell the others which run this is, if that is news."""
        group = self._group
        if self.sink is None or group is None or group.rank > 0:
            return
        hello = Hello(
            Wish(self._options.id, self._options.name), self.sink.identity, self.sink.found, self._host.checkpoints
        )
        with self._lock:
            if hello != self._announced:
                self._announced = hello
                with self._notices.guard("Announcing the run to the other ranks"):
                    (self._leader or self._become_leader(group.size)).announce(group, hello)

    # Being the route

    def write(self, items: list[Item]) -> bool:
        if self._follower is not None:
            self._follower.write(self._options.rules.with_copies(items))
            return False
        with self._lock:
            if self._leader is not None and self._group is None:
                self.notice_group()
            if self._announced is None:
                self.announce()
            if self._leader is not None:
                items = self._leader.merge(self._options.rules.with_copies(items))
            assert self.sink is not None
            progressed = self.sink.write(items)
        return progressed or (self._leader is not None and self._leader.holds_values)

    def switch(self, leave: Callable[[Sink], None]) -> None:
        """Let `leave` close the sink, and open the next. The other ranks go on sending as before."""
        with self._lock:
            assert self.sink is not None
            self.switching = True
            try:
                leave(self.sink)
                self.sink = self._host.open_sink()
            finally:
                self.switching = False

    def close(self, at_most: float | None, discard: bool) -> None:
        if self._leader is not None:
            with suppress(RuntimeError):
                self._leader.close()
        if self.sink is not None:
            self.sink.close(at_most, discard)


@dataclass
class _Search:
    store: launch.Store | None = None
    since: float | None = None
    training_since: float | None = None
    waited_after: int | None = None
    """The number of checkpoints at the last wait for rank 0."""
