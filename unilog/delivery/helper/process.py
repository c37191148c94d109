"""The helper process: delivery loops, away from the trainer's GIL. It outlives a killed trainer."""

from __future__ import annotations

import copy
import enum
import logging
import os
import pickle
import queue
import time
from collections.abc import Callable, Hashable
from contextlib import suppress

from unilog.delivery.connection import FinishOrder
from unilog.delivery.helper.messages import Begin, Finish, News, Renew, Request, Stop, Wake
from unilog.delivery.workers import ThreadWorker
from unilog.journal.summary import Summary
from unilog.util.child import Parent
from unilog.util.notices import Notices, describe, logger
from unilog.util.threads import start_thread

_TICK = 0.1  # between reports of progress and trouble. A job that has caught up reports at once
_START_UP = 300.0  # seconds for which a busy processor counts as progress
_LAST_WORDS = 1.0  # seconds in which to read what a dead trainer had sent


class _ParentsLog(logging.Handler):
    """Passes all that there is to say to the trainer's process."""

    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(News(text=record.getMessage(), level=record.levelno))


class _ParentsNotices(Notices):
    """Only the parent knows whether a problem is to be raised."""

    def __init__(self, parent: Parent, job: int) -> None:
        super().__init__()
        self._parent = parent
        self._job = job

    def problem(self, cause: Hashable | None, message: str) -> None:
        parts = cause if isinstance(cause, tuple) else (cause,)
        causes = None if cause is None else tuple(map(ascii, parts))
        self._parent.send(News(job=self._job, text=message, cause=causes))


class _Job:
    """One run's delivery to one destination."""

    def __init__(self, request: Begin, parent: Parent, caught_up: Callable[[], None]) -> None:
        notices = _ParentsNotices(parent, request.job)
        self.delivery = ThreadWorker(pickle.loads(request.destination), request.info, notices, caught_up=caught_up)
        self._number = request.job
        self._info = request.info
        self._parent = parent
        self._began = time.monotonic()
        self._moved = self._began
        self._progress = 0
        self._sent = ""
        self._is_alone = False

    @property
    def is_starting(self) -> bool:
        health = self.delivery.health
        return not health.offset and not health.writes and time.monotonic() - self._began < _START_UP

    def watch(self, orphaned: bool) -> bool:
        """Tell the parent how it goes. False once the delivery is done, or gets nowhere with no parent left."""
        health = self.delivery.health
        if health.progress != self._progress:
            self._progress = health.progress
            self._moved = time.monotonic()
        self.delivery.check_for_stall()
        done = health.done
        if done:  # first, since the parent may then end this process
            self.delivery.stop()
        state = copy.deepcopy(health)
        if repr(state) != self._sent and state.done == done:
            self._parent.send(News(job=self._number, health=state))
            self._sent = repr(state)
        if done or not orphaned:
            return not done
        if not self._is_alone:
            self._finish_alone()
        if health.writes.lasting or time.monotonic() - self._moved > self._info.timeout:
            self.delivery.stop()
            return False
        return True

    def _finish_alone(self) -> None:
        self._is_alone = True
        self._moved = time.monotonic()
        with suppress(OSError):  # its folder is gone, which the delivery finds too
            summary = Summary.load(self._info.dir)
            self.delivery.finish(FinishOrder(summary.offset, summary.marked or "killed"))


class _Event(enum.Enum):
    CAUGHT_UP = enum.auto()
    HEARD_ALL = enum.auto()


class _Helper:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._jobs: dict[int, _Job] = {}
        self._requests: queue.SimpleQueue[Request | _Event] = queue.SimpleQueue()
        self._orphaned_at: float | None = None
        self._has_heard_all = False

    def listen(self) -> None:
        try:
            while (request := self._parent.receive()) is not None:
                self._requests.put(request)
        finally:
            self._requests.put(_Event.HEARD_ALL)

    def serve(self) -> None:
        while self._jobs or not self._is_deserted():
            busy = time.process_time()
            with suppress(queue.Empty):
                self._take(self._requests.get(timeout=_TICK))
            is_orphan = self._has_heard_all or self._parent.has_died
            if is_orphan and self._orphaned_at is None:
                self._orphaned_at = time.monotonic()
            if time.process_time() - busy > 0.01 and all(job.is_starting for job in self._jobs.values()):
                for job in self._jobs.values():  # importing an SDK, or creating its database
                    job.delivery.retrier.advanced()
            self._jobs = {number: job for number, job in self._jobs.items() if job.watch(is_orphan)}

    def _is_deserted(self) -> bool:
        return self._has_heard_all or (
            self._orphaned_at is not None and time.monotonic() - self._orphaned_at > _LAST_WORDS
        )

    def _take(self, request: Request | _Event) -> None:
        match request:
            case _Event.HEARD_ALL:
                self._has_heard_all = True
            case Begin():
                self._begin(request)
            case Renew() if request.job in self._jobs:
                os.environ.update(request.variables)
                self._jobs[request.job].delivery.health.hope()
            case Wake() if request.job in self._jobs:
                self._jobs[request.job].delivery.wake()
            case Finish() if request.job in self._jobs:
                self._jobs[request.job].delivery.finish(request.order)
            case Stop():
                if job := self._jobs.pop(request.job, None):
                    job.delivery.stop()
                self._parent.send(News())  # its thread in the trainer may be waiting for news

    def _begin(self, request: Begin) -> None:
        if not self._jobs:
            request.surroundings.enter()
        try:
            self._jobs[request.job] = _Job(request, self._parent, lambda: self._requests.put(_Event.CAUGHT_UP))
        except Exception as error:
            self._parent.send(News(job=request.job, unable=describe(error)))


def main(parent: Parent) -> None:
    logger.addHandler(_ParentsLog(parent))
    helper = _Helper(parent)
    start_thread("import", parent.import_sdk)
    start_thread("requests", helper.listen)
    try:
        helper.serve()
    finally:
        os._exit(0)  # an SDK's exit hook could hang
