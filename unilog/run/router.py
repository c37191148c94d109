"""Where a process's items go: into a sink of its own, merged with other ranks' first, or to rank 0."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from unilog.distributed import launch
from unilog.distributed.merger import GRACE, Merger
from unilog.distributed.messages import Hello, Wish
from unilog.distributed.pool import Pool, whole_numbers
from unilog.distributed.roles import Follower, Leader, find_leader
from unilog.distributed.stores import JaxStore, Store, connect
from unilog.journal.calls import Call, Item
from unilog.recording.spikes.judge import Judge
from unilog.recording.spikes.witness import Witness
from unilog.run.ending import exits
from unilog.run.opener import Opener
from unilog.run.options import Options
from unilog.run.resume import Opening
from unilog.run.sinks import Sink
from unilog.util.notices import Notices

_NAME_WAIT = 1.0  # for a run of our own name on rank 0, before one of any name will do
_POLL = 0.02


class Router:
    """Passes items to this process's sink or to rank 0, once it has found out which is right.

    Until a process group exists, a launcher's variables cannot tell a rank from an independent job. So a process that
    may be a rank other than 0 searches, its items waiting in the inbox, until it has found rank 0's run. If none turns
    up, it opens a run of its own. Callers and the collector may both be searching, hence the lock.
    """

    def __init__(self, opener: Opener, options: Options, notices: Notices) -> None:
        self.sink: Sink | None = None
        self.is_paused = False
        self._opener = opener
        self._options = options
        self._notices = notices
        self._lock = threading.RLock()
        self._group: launch.Group | None = None
        self._leader: Leader | None = None
        self._follower: Follower | None = None
        self._announced: Hello | None = None
        self._search = _Search()
        spikes = options.spikes
        self._witness = None if spikes is None else Witness(spikes.keep)
        self._judge = None if spikes is None else Judge(spikes, options.rules.reducer, notices)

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
            if self._group is not None and isinstance(store := self._group.store, JaxStore):
                exits.go_first()  # JAX shuts its store down in an exit hook, unless the user does
                store.before_shutdown(self._opener.flush)
        return self._group is None and self.has_ranks

    def is_misplaced(self) -> bool:
        """Whether this opened a run of its own, and now turns out to be a rank other than 0."""
        if self.sink is None or self._search.gave_up:
            return False
        self.notice_group()
        return self._group is not None and self._group.rank > 0

    # Finding the route

    def settle(self, wait: float = 0, alone: bool = False) -> None:
        """Look for up to `wait` seconds. With `alone`, then open a run of our own."""
        deadline = time.monotonic() + wait
        with self._lock:
            if not self._options.merges_ranks:
                self.sink = self.sink or self._opener.open_sink()
                return
            self.notice_group()
            group = self._group
            if group is not None and group.rank > 0:
                with suppress(RuntimeError):  # rank 0 and its Store are gone
                    while not self.settled and not self._follow(group) and time.monotonic() < deadline:
                        time.sleep(_POLL)
            leads = not launch.may_follow() if group is None else group.rank == 0
            if not self.settled and (alone or leads):
                self._search.gave_up = group is not None and not leads
                sink = self._opener.open_sink()
                if leads and group is None and launch.announced_size() > 1:
                    self._become_leader(launch.announced_size(), sink)
                self.sink = sink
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
        """On another rank, hear which run this is. It waits for rank 0 to say so, but only once for each checkpoint."""
        if self.sink is not None:
            return
        self.notice_group()
        if self._group is None:
            return
        checkpoints = self._opener.checkpoints
        wait = 0 if self._search.waited_after == checkpoints else min(self._options.timeout, GRACE)
        self._search.waited_after = checkpoints
        deadline = time.monotonic() + wait
        self.settle(wait)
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
            self._opener.adopt(_opening_of(hello), hello.progress)
            self._follower = Follower(channel, group, self._opener.has_nothing_queued, self._notices)
        return channel is not None

    def _hear(self, follower: Follower) -> bool:
        """Whether rank 0 has loaded the checkpoints that this rank has, and so knows which run this is."""
        hello = follower.channel.hello()
        self._opener.adopt(_opening_of(hello), None)
        if hello.checkpoints < self._opener.checkpoints:
            return False
        if hello.resumed_at is not None and hello.checkpoints > self._search.caught_up_with:
            self._search.caught_up_with = hello.checkpoints
            if hello.checkpoints > self._opener.checkpoints or self._opener.resumed_at is None:
                self._opener.catch_up(hello.resumed_at)
        return True

    def _become_leader(self, size: int, sink: Sink) -> Leader:
        options = self._options
        start = sink.summary.progress()
        pool = Pool(options.per_rank or options.spikes is not None, options.rules.reducer)
        merger = Merger(size, start.place.step, options.timeout, pool, self._notices.warn, options.per_rank)
        self._leader = Leader(merger, start, self._notices)
        return self._leader

    def announce(self) -> None:
        """On rank 0, tell the others which run this is, if that is news."""
        group = self._group
        opener = self._opener
        with self._lock:
            if self.sink is None or group is None or group.rank > 0:
                return
            leader = self._leader or self._become_leader(group.size, self.sink)
            hello = Hello(
                Wish(self._options.id, self._options.name), self.sink.identity, leader.start, opener.checkpoints,
                opener.resumed_at, self.sink.summary.label.parent, opener.is_borrowed,
            )  # fmt: skip
            if hello != self._announced:
                self._announced = hello
                with self._notices.guard("Announcing the run to the other ranks"):
                    leader.announce(group, hello)

    # Passing items on

    def write(self, items: list[Item]) -> bool:
        if self._follower is not None:
            if self._witness is not None:
                items = self._witness.pass_on(items, self._follower.summonses())
            self._follower.write(self._options.rules.with_copies(items))
            return False
        with self._lock:
            if self._leader is not None and self._group is None:
                self.notice_group()
            if self._announced is None:
                self.announce()
            if self._leader is not None:
                items = self._leader.merge(self._options.rules.with_copies(items))
            else:
                self._drop_terms(items)
            if self._judge is not None:
                items = self._judge.pass_on(items, None if self._leader is None else self._leader.summon)
                items = items if self._options.per_rank else list(filter(_is_of_all_ranks, items))
            assert self.sink is not None
            progressed = self.sink.write(items)
        return progressed or (self._leader is not None and self._leader.holds_values)

    def _drop_terms(self, items: list[Item]) -> None:
        for item in items:
            if type(item) is Call and item.pending is not None and item.pending.shares:
                whole = whole_numbers(item.numbers, item.pending.shares)
                for key in item.numbers.keys() - whole.keys():
                    self._notices.skipped(key, "it is one term of a sum over ranks; log its full_tensor()")
                item.numbers = whole

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Write nothing, while one sink is closed and the next opened. The other ranks go on sending as before."""
        with self._lock:
            self.is_paused = True
            try:
                yield
            finally:
                self.is_paused = False

    def use(self, sink: Sink) -> None:
        """Go on with another run's sink."""
        self.sink = sink
        if self._leader is not None:
            self._leader.leave_run(sink.found.place.step)

    def close(self, at_most: float | None, discard: bool) -> None:
        if self._leader is not None:
            with suppress(RuntimeError):
                self._leader.close()
        if self.sink is not None:
            self.sink.close(at_most, discard)


def _is_of_all_ranks(item: Item) -> bool:
    return type(item) is not Call or item.scope.rank is None


def _opening_of(hello: Hello) -> Opening:
    return Opening(hello.identity, hello.parent, borrowed=hello.borrowed)


@dataclass
class _Search:
    store: Store | None = None
    since: float | None = None
    training_since: float | None = None
    gave_up: bool = False
    """It knows that it is another rank, but has found no run on rank 0."""
    waited_after: int | None = None
    """The number of checkpoints at the last wait for rank 0."""
    caught_up_with: int = 0
    """How many of rank 0's checkpoints have been heard of."""
