"""All of one run's deliveries: a worker for each backend, and the waits for them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from unilog.backends import Backend, PerRun, RunInfo
from unilog.backends.registry import is_named
from unilog.delivery import waiting
from unilog.delivery.connection import DISCARD, FinishOrder
from unilog.delivery.destinations import Destination, assign_keys, prepare
from unilog.delivery.health import Health
from unilog.delivery.servers import sync_command
from unilog.delivery.workers import Worker, start_worker
from unilog.journal.entries import StoredBackend
from unilog.journal.folder import journal_size
from unilog.util.notices import Notices, show


class Deliveries:
    """One run's deliveries. Call `enter`, write the start line with `targets`, then call `start`.

    Building one starts no thread and touches no disk, so that alone checks the backends' settings.
    """

    def __init__(
        self,
        backends: Sequence[Backend],
        notices: Notices,
        *,
        project: str | None,
        name: str | None,
        recorded: Mapping[str, StoredBackend],
    ) -> None:
        self._destinations = assign_keys([prepare(backend, project, name) for backend in backends], recorded)
        self._project = project
        self._name = name
        self._notices = notices
        self._info: RunInfo  # from `start` on
        self._workers: tuple[Worker, ...] = ()
        self._linked: set[Worker] = set()

    def enter(self, info: RunInfo, flush: Callable[[], None]) -> None:
        """Let the backends do what must happen on the opener's thread."""
        for destination in self._destinations:
            if isinstance(destination.backend, PerRun):
                destination.backend.enter(info, flush)

    def targets(self) -> list[StoredBackend]:
        """The backends, as the start line records them."""
        return [one.target() for one in self._destinations if not one.backend.traits.live_only]

    def start(self, info: RunInfo) -> None:
        """Begin to deliver. The start line is in the journal by now, and nothing comes after it yet."""
        self._info = info
        size = journal_size(info.dir)
        for destination in self._destinations:
            self._add(destination, size if destination.backend.traits.live_only else 0)

    def admit(self, backend: Backend, flush: Callable[[], None]) -> list[StoredBackend]:
        """After `start`, add a backend of a new type, which gets the whole run. Returns it as `targets` would."""
        (destination,) = assign_keys([prepare(backend, self._project, self._name)], recorded={})
        if isinstance(destination.backend, PerRun):
            destination.backend.enter(self._info, flush)
        self._destinations.append(destination)
        self._add(destination, journal_size(self._info.dir) if backend.traits.live_only else 0)
        return [] if backend.traits.live_only else [destination.target()]

    def obstructed(self, size: int) -> list[Backend]:
        """The backends that are known to be unable to take `size` bytes of the journal."""
        return [worker.destination.backend for worker in self._workers if worker.health.obstacle(size)]

    def subscribe(self, backend: Backend, begin_at: int) -> None:
        """After `start`, add a live backend that gets the journal's lines from the offset `begin_at` on."""
        self._add(Destination(backend, "subscriber"), begin_at)

    def _add(self, destination: Destination, begin_at: int) -> None:
        worker = start_worker(destination, replace(self._info, state={}), self._notices, begin_at)
        self._workers = (*self._workers, worker)

    def look_after(self) -> None:
        """Report calls that hang."""
        for worker in self._workers:
            worker.check_for_stall()

    def abandon(self) -> None:
        """Stop at once, and leave the trackers' runs to the attempt that has taken over."""
        workers, self._workers = self._workers, tuple(filter(_is_subscriber, self._workers))
        for worker in set(workers).difference(self._workers):
            worker.stop()

    def show_links(self) -> None:
        """Show each backend's link, once."""
        for worker in self._workers:
            if worker.health.link and worker not in self._linked:
                self._linked.add(worker)
                show(f"{type(worker.destination.backend).__name__}: {worker.health.link}")

    def wait(self, size: int, step: int, at_most: float | None, patient: bool) -> None:
        """Wait until every backend has `size` bytes of the journal; unless `patient`, not for one known to be down."""

        def is_excused(health: Health) -> bool:
            return health.has(size) or (bool(health.obstacle(size)) and not patient)

        def is_over(health: Health) -> bool:
            return is_excused(health) or health.obstacle(size).lasting

        for worker in self._workers:
            worker.wake()
        try:
            self._wait(is_over, size, at_most)
        finally:  # also after Ctrl-C
            self.show_links()
            self._report(is_excused, size, step)

    def await_offset(self, offset: int) -> None:
        """Wait until every backend that works has been written to up to `offset`, whatever its files do."""
        if behind := [worker for worker in self._awaited() if worker.health.offset < offset]:
            for worker in behind:
                worker.wake()
            waiting.wait(behind, offset, self._info.timeout, lambda one: one.offset >= offset or bool(one.writes))

    def finish(self, order: FinishOrder, step: int, at_most: float | None) -> None:
        """Deliver what is left, end the run on every backend, and stop the workers."""
        discarding = order.status == DISCARD

        def is_over(health: Health) -> bool:
            return waiting.has_ended(health) or (discarding and bool(health.writes))

        try:
            for worker in self._workers:
                worker.finish(order)
            self._wait(is_over, order.limit, at_most)
        finally:
            for worker in self._awaited():
                worker.stop()
            if not discarding:
                self.show_links()
            self._report(lambda health: discarding or health.is_finished(), order.limit, step)

    def _awaited(self) -> list[Worker]:
        """The workers to wait for. A subscriber that flushes or closes waits for no subscriber: that could deadlock."""
        if not any(worker.is_calling() for worker in self._workers):
            return list(self._workers)
        return [worker for worker in self._workers if not worker.is_calling() and not _is_subscriber(worker)]

    def _wait(self, is_over: Callable[[Health], bool], size: int, at_most: float | None) -> None:
        if workers := self._awaited():
            waiting.wait(workers, size, self._info.timeout, is_over, at_most)

    def _report(self, is_excused: Callable[[Health], bool], size: int, step: int) -> None:
        self.look_after()
        for worker in self._awaited():
            if not is_excused(worker.health) and not worker.destination.backend.traits.live_only:
                self._report_unsent(worker, size, step)

    def _report_unsent(self, worker: Worker, size: int, step: int) -> None:
        health = worker.health
        if health.offset < size:
            what = f"about {max(1 - health.offset / size, 0.01):.0%} of the run, now at step {step:,}, is"
        elif health.uploading:
            what = "the curves have arrived, but some of the run's files are"
        else:
            what = "the end of the run is"
        why = f" ({obstacle.text})" if (obstacle := health.obstacle(size)) else ""
        message = (
            f"{worker.destination.label}: {what} unsent{why}. {_way_out(worker.destination, self._info.dir, size)}"
        )
        if self._notices.strict:
            self._notices.problem(None, message)
        else:
            self._notices.emit(logging.WARNING, message)


def _way_out(destination: Destination, folder: Path, size: int) -> str:
    with suppress(OSError):
        is_kept = journal_size(folder) >= size
        if is_kept and is_named(type(destination.backend)):
            return f"It is safe on disk. To send it, run: {sync_command(folder, [destination.target()])}"
        if is_kept:
            return "It is safe on disk. Continue the run to send it, or give the class an entry point for unilog sync."
    return f"It cannot be sent from {folder}, which no longer holds the run."


def _is_subscriber(worker: Worker) -> bool:
    return worker.destination.backend.traits.windows_only
