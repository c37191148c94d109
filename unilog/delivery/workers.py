"""Runs a delivery loop on a thread, or supervises one in a helper process."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Protocol

from pydantic_core import to_json

from unilog.backends import MLflow, RunInfo
from unilog.delivery.destinations import Destination
from unilog.delivery.health import Health
from unilog.delivery.loop import Delivery, FinishOrder
from unilog.util.notices import Notices
from unilog.util.threads import start_thread

# MLflow's own retries can block one call for twenty minutes. In our own process, we can turn them off.
OWN_PROCESS_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "OPENBLAS_NUM_THREADS": "1",
}
_LAUNCH = """import json, sys
sys.path[:] = json.loads(sys.stdin.buffer.readline())
from unilog.delivery.helper import main
main()"""


class Worker(Protocol):
    destination: Destination
    health: Health

    def is_calling(self) -> bool:
        """Whether the current thread is this worker's own."""

    def wake(self) -> None: ...
    def finish(self, order: FinishOrder) -> None: ...
    def stop(self) -> None:
        """Give up, or clean up after the loop is done."""


def start_worker(destination: Destination, info: RunInfo, notices: Notices, begin_at: int = 0) -> Worker:
    if type(destination.backend) is MLflow and destination.backend.process:
        return ProcessWorker(destination, info, notices)
    return ThreadWorker(destination, info, notices, begin_at)


class ThreadWorker(Delivery):
    def __init__(self, destination: Destination, info: RunInfo, notices: Notices, begin_at: int = 0) -> None:
        super().__init__(destination, info, notices, begin_at)
        self._thread = start_thread(destination.key, self.run)

    def is_calling(self) -> bool:
        return threading.current_thread() is self._thread

    def finish(self, order: FinishOrder) -> None:
        super().finish(order)
        if self._thread is None:  # nothing could then end a wait for a tracker, so only files are written
            self._sender.gives_up = True
            self.health.hopeless = True
            if self._traits.never_hangs:
                self.run()

    def stop(self) -> None:
        super().stop()
        if self._thread:
            self._thread.join(0.2)  # it may be stuck in the SDK


class ProcessWorker:
    """Talks to `unilog.delivery.helper` in lines of JSON. Settings go by pipe, as they may hold credentials."""

    def __init__(self, destination: Destination, info: RunInfo, notices: Notices) -> None:
        self.destination = destination
        backend, key = destination.backend, destination.key
        self.health = Health(destination.label, notices)
        self._notices = notices
        self._job = {"settings": backend.model_dump(), "key": key, "info": dataclasses.asdict(info)}
        self._order: FinishOrder | None = None
        self._stopped = threading.Event()
        self._process = self._spawn()
        self._thread = start_thread(key, self._supervise)

    def _spawn(self) -> subprocess.Popen[bytes]:
        # Not multiprocessing: that would run a script without a main guard again, and daemonic workers may not use it.
        process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0,
            env={**OWN_PROCESS_DEFAULTS, **os.environ},
            start_new_session=True,  # Ctrl-C, and a signal to the trainer's group, must leave it to finish
        )  # fmt: skip
        for message in ([str(path) for path in sys.path], {**self._job, "parent": os.getpid()}):
            _tell(process, message)
        return process

    def _supervise(self) -> None:
        deaths = 0
        while True:
            process = self._process
            assert process.stdout is not None and process.stdin is not None
            with process.stdin, open(process.stdout.fileno(), "rb", closefd=False) as lines:
                for line in lines:
                    with suppress(ValueError):  # torn by its death, or printed by a site hook
                        self._take(json.loads(line))
            process.stdout.close()
            code = process.wait()
            if self.health.done or self._stopped.is_set():
                return
            deaths += 1
            if deaths > 1:
                self.health.failed(ChildProcessError(f"its helper process ended with code {code}"))
            if self._stopped.wait(min(0.1 * 2**deaths, 8)):
                return
            with suppress(OSError):
                self._respawn()

    def _respawn(self) -> None:
        self._process = self._spawn()
        if self._stopped.is_set():
            self._process.kill()
        elif self._order is not None:
            self.finish(self._order)

    def _take(self, message: dict[str, Any]) -> None:
        if "problem" in message:
            self._notices.problem(message["cause"], message["problem"])
        elif "log" in message:
            self._notices.emit(message["level"], message["log"])
        else:
            self.health.progress += message.pop("progressed")
            vars(self.health).update(message)

    def is_calling(self) -> bool:
        return False

    def wake(self) -> None:
        _tell(self._process, {})

    def finish(self, order: FinishOrder) -> None:
        self._order = order
        _tell(self._process, dataclasses.asdict(order))
        self.health.hopeless |= self._thread is None

    def stop(self) -> None:
        self._stopped.set()
        self._process.kill()
        self._thread.join(2) if self._thread else self._process.wait()


def _tell(process: subprocess.Popen[bytes], message: object) -> None:
    assert process.stdin is not None
    with suppress(OSError, ValueError):  # it has died, and will be started again
        process.stdin.write(to_json(message) + b"\n")
