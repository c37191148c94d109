"""Delivers a run from its folder: what is unsent, or all of it to a backend that it never used."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from unilog.backends import Addressed, Backend, PerRun, Restorable, RunInfo
from unilog.backends.registry import find
from unilog.delivery import waiting
from unilog.delivery.connection import FinishOrder, fill_in
from unilog.delivery.cursor import is_claimed
from unilog.delivery.destinations import Destination, assign_keys, first_key, prepare
from unilog.delivery.loop import is_up_to_date
from unilog.delivery.servers import check_servers
from unilog.delivery.workers import ThreadWorker, Worker, start_worker
from unilog.journal.cursors import Cursor
from unilog.journal.entries import StoredBackend
from unilog.journal.folder import find_runs, journal_size, last_heard
from unilog.journal.reader import is_imported
from unilog.journal.summary import Summary
from unilog.util.notices import Notices, show, tell

_FOLLOW_EVERY = 1.0
_UNUSABLE = (OSError, ValueError, ImportError)


@dataclass(frozen=True)
class Request:
    """What is to be sent, and how."""

    timeout: float
    to: Sequence[str] = ()
    """Backends by name. With none, the run's own."""
    backends: Sequence[Backend] = ()
    """Backends that are built already, in place of those."""
    every: int | str | None = None
    trusted: Sequence[str] = ()
    """Servers that may get the user's credentials, besides those that the environment names."""
    usual: Sequence[Backend] = ()
    """The team's. One of `to` that the run has never used gets its settings from these."""
    following: bool = False
    as_guest: bool = False
    """From a user's process: say only what goes wrong, and use helper processes as a run does."""


class Job:
    """One run's deliveries. They start at once, and go on while the run does, until `finish`."""

    def __init__(self, folder: Path, request: Request) -> None:
        summary = Summary.load(folder)
        if (start := summary.start) is None:
            raise ValueError(f"The run in {folder} is empty.")
        self.folder = folder
        self._request = request
        self._info = RunInfo(start["id"], start["name"], start["project"], folder, timeout=request.timeout)
        fill_in(self._info, summary)
        self._size = summary.offset
        self._alive = summary.is_alive(folder)
        self._own_keys = set(summary.backends)
        self._notices = Notices()
        self._workers: list[Worker] = []
        self._unreachable = False
        for destination in {one.key: one for one in self._destinations(summary.backends)}.values():
            if self._needs_sending(destination):
                self._start(destination)

    def _destinations(self, recorded: Mapping[str, StoredBackend]) -> list[Destination]:
        if self._request.backends:
            return assign_keys([prepare(backend, None, None) for backend in self._request.backends], recorded)
        return self._named(recorded) if self._request.to else self._recorded(recorded)

    def _named(self, recorded: Mapping[str, StoredBackend]) -> list[Destination]:
        """The backends of `to`, with the run's settings for them. Of those with an address, the latest counts."""
        destinations = []
        for kind in map(find, self._request.to):
            known = [target for target in recorded.values() if _kind(target["type"]) is kind]
            targets: Sequence[StoredBackend | None] = known[-1:] if issubclass(kind, Addressed) else known
            destinations += [self._restore(kind, target) for target in targets or [None]]
        return destinations

    def _recorded(self, recorded: Mapping[str, StoredBackend]) -> list[Destination]:
        """The run's own backends. One that cannot be built here does not keep the run from the others."""
        destinations = []
        for key, target in recorded.items():
            try:
                if (kind := _kind(target["type"])) is None:
                    raise ImportError("it has no `unilog.backends` entry point here.")
                destinations.append(self._restore(kind, target))
            except _UNUSABLE as error:
                if not Cursor.load(self.folder, key).is_complete(self._size, self._info.status):
                    self._unreachable = True
                    tell(logging.WARNING, f"Cannot send to {target['type']!r}: {error}")
        return destinations

    def _restore(self, kind: type[Backend], target: StoredBackend | None) -> Destination:
        teams = next((one.model_dump(exclude_unset=True) for one in self._request.usual if type(one) is kind), {})
        settings = dict(target["settings"]) if target else teams
        if self._request.every:
            settings["every"] = self._request.every
        elif target is None and is_imported(self.folder):  # its tracker has thinned it already
            settings["every"] = 1
        backend = (
            kind.restore(settings, bool(self._request.to))
            if issubclass(kind, Restorable) and (target or not teams)
            else kind(**settings)
        )
        check_servers(backend, self._request.trusted)
        backend = prepare(backend, None, None)
        if target is None or isinstance(backend, Addressed):  # the environment may have given it another address
            return Destination(backend, first_key(backend))
        return Destination(backend, target["key"])

    def _needs_sending(self, destination: Destination) -> bool:
        cursor = Cursor.load(self.folder, destination.key)
        following = self._request.following
        if self._alive:
            if last_heard(self.folder) and destination.key in self._own_keys:
                self._say(f"{self._info.name}: {destination.label} is left to the machine that is writing the run.")
                return False
            if not following and is_claimed(self.folder, destination.key):
                self._say(f"{self._info.name}: {destination.label} is being sent to by another process.")
                return False
        elif is_up_to_date(destination, self._info, cursor, FinishOrder(self._size, self._info.status)):
            if not following:
                self._say(f"{self._info.name}: {destination.label} is up to date{_remarks(destination, cursor)}")
            return False
        return True

    def _start(self, destination: Destination) -> None:
        self._say(f"{self._info.name}: sending to {destination.label}")
        info = replace(self._info, state={})
        if isinstance(destination.backend, PerRun):
            destination.backend.enter(info, lambda: None)
        start: Callable[[Destination, RunInfo, Notices], Worker] = ThreadWorker
        if self._request.as_guest:
            start = start_worker
        self._workers.append(start(destination, info, self._notices))

    def _say(self, message: str) -> None:
        if not self._request.as_guest:
            show(message)

    def is_running(self) -> bool:
        for worker in self._workers:
            worker.check_for_stall()
        return Summary.load(self.folder).is_alive(self.folder)

    def finish(self) -> bool:
        """Whether all was delivered. A run that is still going is left open on its trackers."""
        try:
            summary = Summary.load(self.folder)
            order = FinishOrder(summary.offset, None if summary.is_alive(self.folder) else summary.status(self.folder))
            for worker in self._workers:
                worker.finish(order)
            waiting.wait(self._workers, order.limit, self._request.timeout, waiting.has_ended)
        finally:
            for worker in self._workers:
                worker.stop()
        for worker in self._workers:
            health = worker.health
            if health.is_finished():
                self._say(f"{type(worker.destination.backend).__name__}: {health.link or 'sent'}")
            else:
                why = health.obstacle(order.limit).text or "no answer"
                tell(logging.WARNING, f"{worker.destination.label} has not got all of {self.folder} ({why}).")
        return all(worker.health.is_finished() for worker in self._workers) and not self._unreachable


def _remarks(destination: Destination, cursor: Cursor) -> str:
    lacking = f", but lacks what was set aside: {cursor.set_aside:,} of the run's values." if cursor.set_aside else "."
    return lacking + (destination.backend.advice() if isinstance(destination.backend, Restorable) else "")


def _kind(name: str) -> type[Backend] | None:
    try:
        return find(name)
    except ValueError:
        return None


def send(folder: Path, request: Request) -> bool:
    """Whether the run was delivered."""
    return _finish(_begin(folder, request))


def deliver(folder: Path, timeout: float) -> bool:
    """Send what is unsent to the run's own backends, and say only what goes wrong. Returns whether all arrived.

    Any number of processes may call it at once: they take turns. A backend that a live run serves is left to that.
    """
    return send(folder, Request(timeout, as_guest=True))


def _begin(folder: Path, request: Request) -> Job | None:
    try:
        return Job(folder, request)
    except _UNUSABLE as error:
        tell(logging.ERROR, f"{folder}: {error}")
        return None


def _finish(job: Job | None) -> bool:
    if job is None:
        return False
    try:
        return job.finish()
    except OSError as error:
        tell(logging.ERROR, f"{job.folder}: {error}")
        return False


def _is_running(job: Job | None) -> bool:
    try:
        return job is not None and job.is_running()
    except OSError:  # its folder is gone, which `_finish` will say
        return False


def follow(roots: Sequence[Path], request: Request, forever: bool) -> bool:
    """Deliver runs as they are written. With `forever`, also those that turn up or are resumed later."""
    request = replace(request, following=True)
    jobs: dict[Path, Job | None] = {}
    handled: dict[Path, int] = {}  # the journal's size when it was last dealt with
    delivered = True
    while True:
        for folder in (folder for root in roots for folder in find_runs(root) if folder not in jobs):
            size = journal_size(folder)
            if size and handled.get(folder) != size and (forever or folder not in handled):
                handled[folder] = size
                jobs[folder] = _begin(folder, request)
                if not _is_running(jobs[folder]):  # one at a time, since there may be hundreds
                    delivered &= _finish(jobs.pop(folder))
        for folder in [folder for folder, job in jobs.items() if not _is_running(job)]:
            delivered &= _finish(jobs.pop(folder))
        if not jobs and not forever:
            return delivered
        time.sleep(_FOLLOW_EVERY)
