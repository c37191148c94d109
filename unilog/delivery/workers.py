"""Runs a delivery loop on a thread, or supervises one in a helper process."""

from __future__ import annotations

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from pydantic import BaseModel, ConfigDict

from unilog.backends import RunInfo
from unilog.backends.base import traits_of
from unilog.delivery.destinations import Destination
from unilog.delivery.health import Health, Trouble
from unilog.delivery.loop import Delivery
from unilog.delivery.visit import FinishOrder
from unilog.util.notices import Notices, describe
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
_TOO_LATE = "Python starts no more threads at exit"


class Worker(Protocol):
    """A delivery that runs somewhere else."""

    destination: Destination
    health: Health

    def is_calling(self) -> bool:
        """Whether the current thread is this worker's own."""

    def check_for_stall(self) -> None:
        """Report a call that hangs."""

    def wake(self) -> None:
        """Someone is waiting."""

    def finish(self, order: FinishOrder) -> None:
        """Carry out `order`, without waiting for it."""

    def stop(self) -> None:
        """Give up, or clean up after the loop is done."""


def start_worker(destination: Destination, info: RunInfo, notices: Notices, begin_at: int = 0) -> Worker:
    backend = destination.backend
    if traits_of(backend).helper_process and getattr(backend, "process", True):
        try:
            return ProcessWorker(destination, info, notices)
        except (pickle.PicklingError, AttributeError, TypeError, OSError) as error:
            _warn_of_thread(destination, describe(error), notices)
    return ThreadWorker(destination, info, notices, begin_at)


def _warn_of_thread(destination: Destination, reason: str, notices: Notices) -> None:
    notices.warn(
        ("helper", destination.key),
        f"{destination.label} cannot run in a helper process ({reason}), so it uses a thread of this one. "
        "Define its class in a module that can be imported, or give it process=False.",
    )


class ThreadWorker(Delivery):
    def __init__(self, destination: Destination, info: RunInfo, notices: Notices, begin_at: int = 0) -> None:
        super().__init__(destination, info, notices, begin_at)
        self._thread: threading.Thread | None = None
        self._thread = start_thread(destination.key, self._work)

    def _work(self) -> None:
        self._thread = threading.current_thread()  # a subscriber may be called before `start_thread` has returned
        self.run()

    def is_calling(self) -> bool:
        return threading.current_thread() is self._thread

    def finish(self, order: FinishOrder) -> None:
        super().finish(order)
        if self._thread is None:  # nothing could then end a wait for a tracker, so only files are written
            self.lane.pace.gives_up = True
            if traits_of(self.destination.backend).never_hangs:
                self.run()
            self.health.writes = Trouble(self.health.writes.text or _TOO_LATE, lasting=True)

    def stop(self) -> None:
        super().stop()
        if self._thread:
            self._thread.join(0.2)  # it may be stuck in the SDK


@dataclass(frozen=True)
class HelperJob:
    """What the helper process is to do. It goes by pipe, as the backend may hold credentials."""

    destination: bytes
    """Pickled apart, so that the helper can report a class that it cannot import."""
    info: RunInfo
    parent: int


class HelperNews(BaseModel):
    """One line from the helper process."""

    model_config = ConfigDict(defer_build=True, extra="forbid")

    health: Health | None = None
    text: str | None = None
    level: int | None = None
    """Of the `text`, unless that is a problem."""
    cause: tuple[str, ...] | None = None
    unable: str | None = None
    """Why the backend cannot be built there."""


class ProcessWorker:
    """Keeps a `unilog.delivery.helper` running. It sends pickled orders, and reads lines of JSON."""

    def __init__(self, destination: Destination, info: RunInfo, notices: Notices) -> None:
        if type(destination.backend).__module__ == "__main__":
            raise pickle.PicklingError("its class is defined in the main script")
        self.destination = destination
        self.health = Health()
        self._notices = notices
        self._job = HelperJob(pickle.dumps(destination), info, os.getpid())
        self._order: FinishOrder | None = None
        self._stopped = threading.Event()
        self._deaths = 0  # since the cursor last moved
        self._reported = 0  # the progress of the present helper
        self._stand_in: ThreadWorker | None = None
        self._process = self._spawn()
        self._thread = start_thread(destination.key, self._supervise)

    def _spawn(self) -> subprocess.Popen[bytes]:
        # Not multiprocessing: that would run a script without a main guard again, and daemonic workers may not use it.
        process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0,
            env={**OWN_PROCESS_DEFAULTS, **os.environ},
            start_new_session=True,  # Ctrl-C, and a signal to the trainer's group, must leave it to finish
        )  # fmt: skip
        _tell(process, json.dumps([str(path) for path in sys.path]).encode() + b"\n" + pickle.dumps(self._job))
        return process

    def _supervise(self) -> None:
        while True:
            code = self._listen(self._process)
            if self.health.done or self._stopped.is_set() or self._stand_in:
                return
            self._deaths += 1
            if self._deaths > 1:
                self._report_deaths(code)
            if self._stopped.wait(min(0.1 * 2**self._deaths, 8)):
                return
            with suppress(OSError):
                self._respawn()

    def _listen(self, process: subprocess.Popen[bytes]) -> int:
        """Returns its exit code."""
        assert process.stdout is not None and process.stdin is not None
        if not process.stdout.closed:
            with process.stdin, process.stdout, open(process.stdout.fileno(), "rb", closefd=False) as lines:
                for line in lines:
                    with suppress(ValueError):  # torn by its death, or printed by a site hook
                        self._take(HelperNews.model_validate_json(line))
        return process.wait()

    def _report_deaths(self, code: int) -> None:
        self.health.writes = Trouble(f"its helper process ended with code {code}")
        message = f"{self.destination.label} is failing ({self.health.writes.text}). It is started again."
        self._notices.problem(("deaths", self.destination.key), message)

    def _respawn(self) -> None:
        self._reported = 0
        self._process = self._spawn()
        if self._stopped.is_set():
            _kill(self._process)
        elif self._order is not None:
            self.finish(self._order)

    def _take(self, news: HelperNews) -> None:
        if news.health is not None:
            self._take_health(news.health)
        elif news.unable is not None:
            self._use_a_thread(news.unable)
        elif news.text is not None and news.level is not None:
            self._notices.emit(news.level, news.text)
        elif news.text is not None:
            self._notices.problem(news.cause, news.text)

    def _take_health(self, health: Health) -> None:
        if health.offset > self.health.offset:
            self._deaths = 0
        progressed = health.progress != self._reported and self._deaths <= 1  # starting up again and again is none
        self._reported = health.progress
        health.progress = self.health.progress + progressed
        health.offset = max(health.offset, self.health.offset)
        health.uploading |= self.health.uploading and health.link is None  # a new helper does not know yet
        self.health = health

    def _use_a_thread(self, reason: str) -> None:
        _warn_of_thread(self.destination, reason, self._notices)
        self._stand_in = ThreadWorker(self.destination, self._job.info, self._notices)
        self.health = self._stand_in.health
        if self._stopped.is_set():
            self._stand_in.stop()
        elif self._order is not None:
            self._stand_in.finish(self._order)

    def is_calling(self) -> bool:
        return self._stand_in is not None and self._stand_in.is_calling()

    def check_for_stall(self) -> None:
        if self._stand_in:  # a helper checks for itself
            self._stand_in.check_for_stall()

    def wake(self) -> None:
        _tell(self._process, pickle.dumps(None))
        if self._stand_in:
            self._stand_in.wake()

    def finish(self, order: FinishOrder) -> None:
        self._order = order
        _tell(self._process, pickle.dumps(order))
        if self._stand_in:
            self._stand_in.finish(order)
        if self._thread is None:
            self.health.writes = Trouble(_TOO_LATE, lasting=True)

    def stop(self) -> None:
        self._stopped.set()
        _kill(self._process)
        if self._stand_in:
            self._stand_in.stop()
        if self._thread:
            self._thread.join(2)
        else:
            self._process.wait()


def _tell(process: subprocess.Popen[bytes], message: bytes) -> None:
    assert process.stdin is not None
    with suppress(OSError, ValueError):  # it has died, and will be started again
        process.stdin.write(message)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With whatever an SDK has started there, such as a program that fetches a token."""
    if process.returncode is None and hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
