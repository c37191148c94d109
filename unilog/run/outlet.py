"""Where a process's values go: into its own journal, merged with other ranks' first, or to rank 0."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from unilog.distributed import launch
from unilog.distributed.channel import connect
from unilog.distributed.merger import GRACE
from unilog.distributed.roles import Follower, Leader, find_leader
from unilog.journal.calls import Item
from unilog.run.names import reducer_of
from unilog.run.options import Options
from unilog.run.session import Session
from unilog.util.notices import Notices

Standing = dict[str, Any]
"""Which run this is and where it stands, as plain data: rank 0 passes it to the others."""

_NAME_WAIT = 1.0  # for a run of our own name on rank 0, before one of any name will do


class Outlet:
    """Until a process group exists, a launcher's variables cannot tell a rank from an independent job.

    So a process that may be a rank other than 0 stays unsettled, its values waiting in memory, until it has found
    rank 0's run. If none turns up, it opens a run of its own.
    """

    def __init__(
        self, options: Options, notices: Notices, open_session: Callable[[], Session], adopt: Callable[[Standing], None]
    ) -> None:
        self.session: Session | None = None
        self.leader: Leader | None = None
        self.follower: Follower | None = None
        self.group: launch.Group | None = None
        self._options, self._notices, self._open_session, self._adopt = options, notices, open_session, adopt
        self._wish = {"id": options.id, "name": options.name}
        self._standing: Standing = {}
        self._store: Any = None
        self._has_waited = False
        self._searching_since: float | None = None
        self._settling = threading.RLock()

    @property
    def settled(self) -> bool:
        return self.session is not None or self.follower is not None

    @property
    def expects_group(self) -> bool:
        return self.group is None and (self.leader is not None or not self.settled)

    def notice_group(self) -> None:
        """Take hold of the Store while the group exists. Cheap enough for the training thread."""
        self.group = self.group or launch.current_group()

    def settle(self, wait: float = 0, alone: bool = False) -> None:
        """Look for up to `wait` seconds. With `alone`, then open a run of our own."""
        deadline = time.monotonic() + wait
        with self._settling:
            self.notice_group()
            while not self.settled and self.group is not None and self.group.rank > 0:
                with suppress(RuntimeError):  # rank 0 and its Store are gone
                    self._follow(self.group)
                    if not self.settled and time.monotonic() < deadline:
                        time.sleep(0.02)
                        continue
                break
            if not self.settled and (alone or (self.group.rank == 0 if self.group else not launch.may_follow())):
                self._open()
            self._lead()

    def _open(self) -> None:
        session = self._open_session()
        summary, info = session.writer.summary, session.info
        self._standing = {
            "id": info.id, "project": info.project, "name": info.name, "step": summary.step, "epoch": summary.epoch,
            "val_batches": summary.val_batches, "epoch_ends": list(summary.epoch_ends.items()),
            "keys": summary.leading_keys(),
        }  # fmt: skip
        self._adopt(self._standing)
        if self.group is None and not launch.may_follow() and launch.announced_size() > 1:
            self._become_leader(launch.announced_size())
        self.session = session

    def _become_leader(self, size: int) -> Leader:
        reducer = functools.partial(reducer_of, self._options.reduce)
        self.leader = Leader(size, self._options.timeout, self._options.per_rank, reducer, self._notices)
        return self.leader

    def _lead(self) -> None:
        if self.session is not None and self.group is not None and self.group.rank == 0 and self._standing:
            hello, self._standing = {**self._standing, "wish": self._wish}, {}
            with self._notices.guard("Announcing the run to the other ranks"):
                (self.leader or self._become_leader(self.group.size)).announce(self.group, hello)

    def _follow(self, group: launch.Group) -> None:
        self._store = self._store or connect(group.store)
        self._searching_since = self._searching_since or time.monotonic()
        found = find_leader(self._store, group.rank, self._wish, exact=True)
        if found is None and time.monotonic() - self._searching_since > _NAME_WAIT:
            found = find_leader(self._store, group.rank, self._wish, exact=False)
        if found is not None:
            self._adopt(found[1])
            self.follower = Follower(found[0], group, self._notices)

    def settle_once(self) -> None:
        """Wait for rank 0's run if the process group exists; but if there is no such run, not a second time."""
        self.notice_group()
        if not self.settled and self.group is not None and not self._has_waited:
            self._has_waited = True
            self.settle(min(self._options.timeout, GRACE))

    def force(self) -> None:
        self.settle(min(self._options.timeout, 4 * GRACE), alone=True)

    def write(self, items: list[Item]) -> None:
        with self._settling:
            if self.leader is not None:
                self.notice_group()
            self._lead()
            if self.leader is not None:
                items = self.leader.merge(items)
        if self.follower is not None:
            self.follower.write(items)
        elif self.session is not None:
            self.session.scribe.write(items)
            self.session.look_after()

    @property
    def holds_values(self) -> bool:
        return self.leader is not None and bool(self.leader.merger)

    def close(self, status: str, at_most: float | None) -> None:
        if self.leader is not None:
            with suppress(RuntimeError):
                self.leader.close()
        if self.session is not None:
            self.session.close(status, at_most)
