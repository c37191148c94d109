"""The helper process: MLflow's delivery loop, away from the trainer's GIL. It outlives a killed trainer."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.backends import MLflow, RunInfo
from unilog.delivery.destinations import Destination
from unilog.delivery.loop import Delivery, FinishOrder
from unilog.delivery.workers import ThreadWorker
from unilog.journal.summary import Summary
from unilog.util.notices import Notices

_TICK = 0.1
_SHARED = ("offset", "trouble", "hopeless", "done", "link")


class _Parent(Notices):
    """Passes all that there is to say to the trainer's process."""

    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.dup(1)
        os.dup2(2, 1)  # whatever the SDK prints must not reach the pipe
        self._writing = threading.Lock()

    def send(self, message: dict[str, Any]) -> None:
        with self._writing, suppress(OSError):
            os.write(self._pipe, json.dumps(message).encode() + b"\n")

    def problem(self, cause: Hashable | None, message: str) -> None:
        self.send({"problem": message, "cause": cause and repr(cause)})

    def emit(self, level: int, message: str) -> None:
        self.send({"log": message, "level": level})


def main() -> None:
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # a scheduler signals every process of the job; we end after the trainer
    if hasattr(os, "nice"):
        os.nice(5)
    parent, job = _Parent(), json.loads(sys.stdin.buffer.readline())
    info = RunInfo(**{**job["info"], "dir": Path(job["info"]["dir"])})
    delivery = ThreadWorker(Destination(MLflow(**job["settings"]), job["key"]), info, parent)
    listener = threading.Thread(target=_listen, args=(delivery,), daemon=True)
    listener.start()
    health = delivery.health
    sent: dict[str, Any] = {}
    orphaned, progress, moved, busy = False, 0, time.monotonic(), time.process_time()
    while True:
        time.sleep(_TICK)
        # Importing MLflow and creating its database take seconds, and are progress too.
        starting = health.link is None and health.trouble is None and time.process_time() - busy > 0.01
        progressed = starting or health.progress != progress
        if progressed:
            progress, moved = health.progress, time.monotonic()
        busy = time.process_time()
        if starting and health.calling_since:
            health.calling_since = time.monotonic()
        health.check_for_stall()
        state = {name: getattr(health, name) for name in _SHARED}
        if progressed or state != sent:
            parent.send({**(sent := state), "progressed": progressed})
        # Forked workers of the trainer can hold our stdin open after its death, so the parent's id is watched too.
        if not orphaned and (not listener.is_alive() or (os.name == "posix" and os.getppid() != job["parent"])):
            orphaned, moved = True, time.monotonic()
            _finish_alone(delivery, info.dir)
        if state["done"] or (orphaned and time.monotonic() - moved > info.timeout):
            os._exit(0)


def _listen(delivery: Delivery) -> None:
    for line in sys.stdin.buffer:
        if order := json.loads(line):
            delivery.finish(FinishOrder(**order))
        else:
            delivery.wake()


def _finish_alone(delivery: Delivery, folder: Path) -> None:
    summary = Summary.load(folder)
    delivery.finish(FinishOrder(summary.offset, summary.marked or "killed"))
