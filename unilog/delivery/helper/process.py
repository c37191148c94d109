"""The helper process: delivery loops, away from the trainer's GIL. It outlives a killed trainer."""

from __future__ import annotations

import enum
import logging
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress

from unilog.delivery.connection import FinishOrder
from unilog.delivery.helper.messages import Begin, Finish, News, Request, Stop, Wake
from unilog.delivery.workers import ThreadWorker
from unilog.journal.summary import Summary
from unilog.util.notices import Notices, describe, logger
from unilog.util.processes import give_way, import_sdk
from unilog.util.text import encodable
from unilog.util.threads import start_thread

_TICK = 0.1  # between reports of progress and trouble. A job that has caught up reports at once
_START_UP = 300.0  # seconds for which a busy processor counts as progress
_LAST_WORDS = 1.0  # seconds in which to read what a dead trainer had sent


class _Parent(logging.Handler):
    """Passes all that there is to say to the trainer's process."""

    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.dup(1)
        os.dup2(2, 1)  # whatever the SDK prints must not reach the pipe
        self._writing = threading.Lock()
        self.send("")  # ends a line that a site hook has begun

    def send(self, line: str) -> None:
        with self._writing, suppress(OSError):
            os.write(self._pipe, line.encode() + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.send(News(text=encodable(record.getMessage()), level=record.levelno).model_dump_json())


class _ParentsNotices(Notices):
    """Only the parent knows whether a problem is to be raised."""

    def __init__(self, parent: _Parent, job: int) -> None:
        super().__init__()
        self._parent = parent
        self._job = job

    def problem(self, cause: Hashable | None, message: str) -> None:
        parts = cause if isinstance(cause, tuple) else (cause,)
        causes = None if cause is None else tuple(map(ascii, parts))
        self._parent.send(News(job=self._job, text=encodable(message), cause=causes).model_dump_json())


class _Job:
    """One run's delivery to one destination."""

    def __init__(self, request: Begin, parent: _Parent, caught_up: Callable[[], None]) -> None:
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
        line = News(job=self._number, health=health).model_dump_json()
        if line != self._sent and health.done == done:
            self._parent.send(line)
            self._sent = line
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
    def __init__(self, trainer: int, parent: _Parent) -> None:
        self._trainer = trainer
        self._parent = parent
        self._jobs: dict[int, _Job] = {}
        self._requests: queue.SimpleQueue[Request | _Event] = queue.SimpleQueue()
        self._orphaned_at: float | None = None
        self._has_heard_all = False

    def listen(self) -> None:
        try:
            with suppress(EOFError, pickle.UnpicklingError):
                while True:
                    self._requests.put(pickle.load(sys.stdin.buffer))
        finally:
            self._requests.put(_Event.HEARD_ALL)

    def serve(self) -> None:
        while self._jobs or not self._is_deserted():
            busy = time.process_time()
            with suppress(queue.Empty):
                self._take(self._requests.get(timeout=_TICK))
            # Forked workers of the trainer can hold our stdin open after its death, so its id is watched too.
            is_orphan = self._has_heard_all or (os.name == "posix" and os.getppid() != self._trainer)
            if is_orphan and self._orphaned_at is None:
                self._orphaned_at = time.monotonic()
            if time.process_time() - busy > 0.01 and all(job.is_starting for job in self._jobs.values()):
                for job in self._jobs.values():  # importing an SDK, or creating its database
                    job.delivery.lane.advanced()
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
            case Wake() if request.job in self._jobs:
                self._jobs[request.job].delivery.wake()
            case Finish() if request.job in self._jobs:
                self._jobs[request.job].delivery.finish(request.order)
            case Stop():
                if job := self._jobs.pop(request.job, None):
                    job.delivery.stop()
                self._parent.send("")  # its thread in the trainer may be waiting for a line

    def _begin(self, request: Begin) -> None:
        if not self._jobs:
            request.surroundings.enter()
        try:
            self._jobs[request.job] = _Job(request, self._parent, lambda: self._requests.put(_Event.CAUGHT_UP))
        except Exception as error:
            self._parent.send(News(job=request.job, unable=describe(error)).model_dump_json())


def _warm_up(sdk: str) -> None:
    with suppress(Exception):  # there is none, or the backend meets the error again
        import_sdk(sdk)


def main(trainer: int, sdk: str) -> None:
    """Serve the process `trainer`, whose backends will need the module `sdk`."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process of the job
    give_way()
    parent = _Parent()
    logger.addHandler(parent)
    helper = _Helper(trainer, parent)
    start_thread("import", lambda: _warm_up(sdk))
    start_thread("requests", helper.listen)
    try:
        helper.serve()
    finally:
        os._exit(0)  # an SDK's exit hook could hang
