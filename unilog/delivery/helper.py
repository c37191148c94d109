"""The helper process: one backend's delivery loop, away from the trainer's GIL. It outlives a killed trainer."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from unilog.delivery.loop import Delivery
from unilog.delivery.visit import FinishOrder
from unilog.delivery.workers import HelperJob, HelperNews, ThreadWorker
from unilog.journal.summary import Summary
from unilog.util.notices import Notices, describe, logger
from unilog.util.text import encodable

_TICK = 0.1
_START_UP = 300.0  # seconds for which a busy processor counts as progress


class _Parent(logging.Handler):
    """Passes all that there is to say to the trainer's process."""

    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.dup(1)
        os.dup2(2, 1)  # whatever the SDK prints must not reach the pipe
        self._writing = threading.Lock()

    def send(self, line: str) -> None:
        with self._writing, suppress(OSError):
            os.write(self._pipe, line.encode() + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.send(HelperNews(text=encodable(record.getMessage()), level=record.levelno).model_dump_json())


class _ParentsNotices(Notices):
    """Only the parent knows whether a problem is to be raised."""

    def __init__(self, parent: _Parent) -> None:
        super().__init__()
        self._parent = parent

    def problem(self, cause: Hashable | None, message: str) -> None:
        parts = cause if isinstance(cause, tuple) else (cause,)
        news = HelperNews(text=encodable(message), cause=None if cause is None else tuple(map(ascii, parts)))
        self._parent.send(news.model_dump_json())


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process of the job
    if hasattr(os, "nice"):
        os.nice(5)
    parent = _Parent()
    logger.addHandler(parent)
    job: HelperJob = pickle.load(sys.stdin.buffer)
    try:
        destination = pickle.loads(job.destination)
    except Exception as error:
        parent.send(HelperNews(unable=describe(error)).model_dump_json())
        return
    delivery = ThreadWorker(destination, job.info, _ParentsNotices(parent))
    try:
        _watch(delivery, job, parent)
    finally:
        delivery.stop()
        os._exit(0)  # an SDK's exit hook could hang


def _watch(delivery: Delivery, job: HelperJob, parent: _Parent) -> None:
    """Tell the parent how it goes, until the delivery is done, or gets nowhere with no parent left."""
    listener = threading.Thread(target=_listen, args=(delivery,), daemon=True)
    listener.start()
    health = delivery.health
    began = time.monotonic()
    moved = began
    progress = health.progress
    sent = ""
    orphaned = False
    while True:
        busy = time.process_time()
        time.sleep(_TICK)
        now = time.monotonic()
        starting = not health.offset and not health.writes and now - began < _START_UP
        if starting and time.process_time() - busy > 0.01:  # importing an SDK, or creating its database
            delivery.lane.advanced()
        if health.progress != progress:
            progress = health.progress
            moved = now
        delivery.check_for_stall()
        done = health.done
        if (line := HelperNews(health=health).model_dump_json()) != sent:
            parent.send(line)
            sent = line
        # Forked workers of the trainer can hold our stdin open after its death, so the parent's id is watched too.
        if not orphaned and (not listener.is_alive() or (os.name == "posix" and os.getppid() != job.parent)):
            orphaned = True
            moved = now
            _finish_alone(delivery, job.info.dir)
        if done or (orphaned and (health.writes.lasting or now - moved > job.info.timeout)):
            return


def _listen(delivery: Delivery) -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            if order := pickle.load(sys.stdin.buffer):
                delivery.finish(order)
            else:
                delivery.wake()


def _finish_alone(delivery: Delivery, folder: Path) -> None:
    summary = Summary.load(folder)
    delivery.finish(FinishOrder(summary.offset, summary.marked or "killed"))
