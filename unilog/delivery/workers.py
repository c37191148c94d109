"""Runs a delivery loop on a thread, or supervises one in a helper process."""

from __future__ import annotations

import itertools
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from unilog.backends import Backend, RunInfo
from unilog.delivery.connection import FinishOrder
from unilog.delivery.destinations import Destination, assign_keys, prepare
from unilog.delivery.health import Health, Trouble
from unilog.delivery.helper import pool
from unilog.delivery.helper.messages import Begin, Finish, News, Renew, Surroundings, Wake
from unilog.delivery.loop import Delivery
from unilog.util.notices import Notices, describe
from unilog.util.secret_names import may_be_secret
from unilog.util.threads import start_thread

_NO_THREAD = "no thread could be started for it"
_RENEW_EVERY = 2.0
_job_numbers = itertools.count()


class Worker(Protocol):
    """A delivery that runs somewhere else."""

    destination: Destination

    @property
    def health(self) -> Health:
        """How far it has got."""

    def is_calling(self) -> bool:
        """Whether the current thread is this worker's own."""

    def check_for_stall(self) -> None:
        """Report a call that hangs. It is called several times a second."""

    def wake(self) -> None:
        """Someone is waiting."""

    def finish(self, order: FinishOrder) -> None:
        """Carry out `order`, without waiting for it."""

    def stop(self) -> None:
        """Give up, or clean up after the loop is done."""


def start_worker(destination: Destination, info: RunInfo, notices: Notices, begin_at: int = 0) -> Worker:
    if _wants_helper(destination.backend):
        try:
            return ProcessWorker(destination, info, notices)
        except (pickle.PicklingError, AttributeError, TypeError, OSError) as error:
            _warn_of_thread(destination, describe(error), notices)
    return ThreadWorker(destination, info, notices, begin_at)


def warm_up(backends: Sequence[Backend], project: str | None, name: str | None) -> None:
    """For a run that will open later: let the helper processes import their SDKs meanwhile."""
    prepared = [prepare(backend, project, name) for backend in backends if _wants_helper(backend)]
    for destination in assign_keys(prepared, recorded={}):
        if _wants_helper(destination.backend) and type(destination.backend).__module__ != "__main__":
            pool.warm_up(destination)


def _wants_helper(backend: Backend) -> bool:
    return backend.traits.helper_process and bool(getattr(backend, "process", True))


def _warn_of_thread(destination: Destination, reason: str, notices: Notices) -> None:
    notices.warn(
        ("helper", destination.key),
        f"{destination.label} cannot run in a helper process ({reason}), so it uses a thread of this one. "
        "Define its class in a module that can be imported, or give it process=False.",
    )


class ThreadWorker(Delivery):
    """A delivery on a thread of this process."""

    def __init__(
        self,
        destination: Destination,
        info: RunInfo,
        notices: Notices,
        begin_at: int = 0,
        caught_up: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(destination, info, notices, begin_at, caught_up)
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
            self.retrier.urgency.gives_up = True
            if self.destination.backend.traits.never_hangs:
                self.run()
            self.health.writes = Trouble(self.health.writes.text or _NO_THREAD, lasting=True)

    def stop(self) -> None:
        super().stop()
        if self._thread:
            self._thread.join(0.2)  # it may be stuck in the SDK


class ProcessWorker:
    """A delivery in a helper process. If its backend cannot be built there, it moves to a thread of this one."""

    def __init__(self, destination: Destination, info: RunInfo, notices: Notices) -> None:
        if type(destination.backend).__module__ == "__main__":
            raise pickle.PicklingError("its class is defined in the main script")
        self.destination = destination
        self._info = info
        self._notices = notices
        self._order: FinishOrder | None = None
        self._is_stopped = False
        job = _HelperJob(destination, info, notices, self._move_to_thread)
        self._worker: Worker = job
        job.start()

    def _move_to_thread(self, reason: str) -> None:
        _warn_of_thread(self.destination, reason, self._notices)
        self._worker = ThreadWorker(self.destination, self._info, self._notices)
        if self._is_stopped:
            self.stop()
        elif self._order is not None:
            self.finish(self._order)

    @property
    def health(self) -> Health:
        return self._worker.health

    def is_calling(self) -> bool:
        return self._worker.is_calling()

    def check_for_stall(self) -> None:
        self._worker.check_for_stall()

    def wake(self) -> None:
        self._worker.wake()

    def finish(self, order: FinishOrder) -> None:
        self._order = order
        self._worker.finish(order)

    def stop(self) -> None:
        self._is_stopped = True
        self._worker.stop()


class _HelperJob:
    """Keeps one job going in a helper process, and gives it to another if that dies."""

    def __init__(
        self, destination: Destination, info: RunInfo, notices: Notices, unable: Callable[[str], None]
    ) -> None:
        self.destination = destination
        self.health = Health()
        self._notices = notices
        self._unable = unable
        self._request = Begin(next(_job_numbers), pickle.dumps(destination), info, Surroundings.of(destination.backend))
        self._order: FinishOrder | None = None
        self._stopped = threading.Event()
        self._deaths = 0  # since the cursor last moved
        self._was_restarted = False
        self._reported = 0  # the progress of the present helper
        self._renewed = time.monotonic()

    def start(self) -> None:
        self._helper = pool.begin(self._request, self.destination, self._take)
        self._thread = start_thread(self.destination.key, self._supervise)

    def _supervise(self) -> None:
        while True:
            self._helper.attend(self._request.job)
            if self.health.done or self._stopped.is_set():
                return
            self._deaths += 1
            if self._deaths > 1:
                self._report_deaths()
            if self._stopped.wait(min(0.1 * 2**self._deaths, 8)):
                return
            with suppress(OSError):
                self._begin_again()

    def _report_deaths(self) -> None:
        self.health.writes = Trouble(f"its helper process ended with code {self._helper.exit_code}")
        message = f"{self.destination.label} is failing ({self.health.writes.text}). It is started again."
        self._notices.problem(("deaths", self.destination.key), message)

    def _begin_again(self) -> None:
        self._reported = 0
        self._was_restarted = True
        self._helper = pool.begin(self._request, self.destination, self._take)
        if self._stopped.is_set():
            self._release(went_well=False)
        elif self._order is not None:
            self.finish(self._order)

    def _release(self, went_well: bool) -> None:
        self._helper.release(self._request.job, went_well)

    def _take(self, news: News) -> None:
        if news.health is not None:
            self._take_health(news.health)
        elif news.unable is not None:
            self._stopped.set()
            self._unable(news.unable)
            self._release(went_well=False)
        elif news.text is not None:
            self._notices.problem(news.cause, news.text)

    def _take_health(self, health: Health) -> None:
        if health.offset > self.health.offset:
            self._deaths = 0
        progressed = health.progress != self._reported and self._deaths <= 1  # starting up again and again is none
        self._reported = health.progress
        health.progress = self.health.progress + progressed
        health.uploading |= self.health.uploading and not health.offset  # a new helper does not know yet
        health.offset = max(health.offset, self.health.offset)
        self.health = health
        if health.done:
            self._release(self._has_gone_well())

    def _has_gone_well(self) -> bool:
        return self.health.is_finished() and not self._was_restarted

    def _renew_credentials(self) -> None:
        """A script may renew a short-lived token. If it has also named another server, the token is for that."""
        self._renewed = time.monotonic()
        known = self._request.surroundings.environment
        credentials = {name: os.environ.get(name) for name in os.environ if may_be_secret(name)}
        renewed = {name: value for name, value in credentials.items() if value and value != known.get(name)}
        servers = (name for name, value in known.items() if "://" in value and name not in renewed)
        if renewed and all(os.environ.get(name) == known[name] for name in servers):
            known.update(renewed)
            self.health.hope()
            self._helper.send(Renew(self._request.job, renewed))

    def is_calling(self) -> bool:
        return False

    def check_for_stall(self) -> None:
        """A helper looks for stalls itself. Reading the whole environment each time would slow the trainer."""
        if time.monotonic() - self._renewed > _RENEW_EVERY:
            self._renew_credentials()

    def wake(self) -> None:
        self._renew_credentials()
        self._helper.send(Wake(self._request.job))

    def finish(self, order: FinishOrder) -> None:
        self._order = order
        self._renew_credentials()
        self._helper.send(Finish(self._request.job, order))
        if self._thread is None:
            self.health.writes = Trouble(_NO_THREAD, lasting=True)

    def stop(self) -> None:
        self._stopped.set()
        self._release(self._has_gone_well())
        if self._thread:
            self._thread.join(2)
