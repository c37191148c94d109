"""Delivers a run from its folder: what is unsent, or all of it to a backend that it never used."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unilog.backends import Backend, PerRun, Restorable, Rewritable, RunInfo
from unilog.backends.registry import find
from unilog.delivery.cursor import Cursor, is_claimed
from unilog.delivery.destinations import Destination, first_key, prepare
from unilog.delivery.loop import FinishOrder
from unilog.delivery.waiting import wait
from unilog.delivery.workers import ThreadWorker
from unilog.journal.folder import find_runs, journal_size
from unilog.journal.summary import Summary
from unilog.util.notices import Notices, show, tell

_FOLLOW_EVERY = 1.0


class Job:
    """One run's deliveries. They start at once, and go on while the run does, until `finish`."""

    def __init__(
        self, folder: Path, to: Sequence[str], every: int | str | None, timeout: float, following: bool
    ) -> None:
        self.folder, self._timeout = folder, timeout
        self._workers: list[ThreadWorker] = []
        summary, notices = Summary.load(folder), Notices()
        if (start := summary.start) is None:
            raise ValueError(f"The run in {folder} is empty.")
        status, seen = summary.status(folder), set()
        self._unreachable = False
        for key, target in () if to else summary.backends.items():
            if not _kind(target["type"]) and not Cursor.load(folder, key).is_complete(summary.offset, status):
                self._unreachable = True
                tell(
                    logging.WARNING, f"Cannot send to {target['type']!r}: it has no `unilog.backends` entry point here."
                )
        for backend in list(_backends(summary, to, every)):  # all are built before any starts
            key = first_key(backend)
            destination = Destination(backend, key)
            if key in seen:
                continue
            seen.add(key)
            cursor = Cursor.load(folder, key)
            info = RunInfo(
                start["id"], start["name"], start["project"], folder, start["tags"], summary.created, timeout
            )
            whole = not isinstance(backend, Rewritable) or backend.still_has(replace(info, state=cursor.state))
            if cursor.is_complete(summary.offset, status) and whole:
                advice = backend.advice() if isinstance(backend, Restorable) else ""
                if not following:
                    show(f"{start['name']}: {destination.label} is up to date.{advice}")
                continue
            if status == "running" and not following and is_claimed(folder, key):
                show(f"{start['name']}: {destination.label} is being sent to by another process.")
                continue
            show(f"{start['name']}: sending to {destination.label}")
            if isinstance(backend, PerRun):
                backend.enter(info, lambda: None)
            self._workers.append(ThreadWorker(destination, info, notices))

    def is_running(self) -> bool:
        for worker in self._workers:
            worker.health.check_for_stall()
        return Summary.load(self.folder).is_alive(self.folder)

    def finish(self) -> bool:
        """Whether all was delivered. A run that is still going is left open on its trackers."""
        summary = Summary.load(self.folder)
        status = None if summary.is_alive(self.folder) else summary.status(self.folder)
        try:
            for worker in self._workers:
                worker.finish(FinishOrder(summary.offset, status))
            unsent = wait([worker.health for worker in self._workers], summary.offset, self._timeout, lambda h: h.done)
        finally:
            for worker in self._workers:
                worker.stop()
        for health in (worker.health for worker in self._workers):
            if health in unsent:
                tell(
                    logging.WARNING,
                    f"{health.label} has not got all of {self.folder} ({health.trouble or 'no answer'}).",
                )
            else:
                show(f"{health.label.split(' (')[0]}: {health.link or 'sent'}")
        return not unsent and not self._unreachable


def _backends(summary: Summary, to: Sequence[str], every: int | str | None) -> Iterator[Backend]:
    """The run's own backends; or those in `to`, with the settings that the run had for them."""
    recorded = list(summary.backends.values())
    wanted: list[tuple[type[Backend], dict[str, Any]]] = []
    for name in to:
        kind = find(name)
        wanted.append((kind, next((one["settings"] for one in reversed(recorded) if _kind(one["type"]) is kind), {})))
    wanted += [(known, one["settings"]) for one in recorded if not to and (known := _kind(one["type"]))]
    for kind, settings in wanted:
        settings = {**settings, **({"every": every} if every else {})}
        yield prepare(
            kind.restore(settings, bool(to)) if issubclass(kind, Restorable) else kind(**settings), None, None
        )


def _kind(name: str) -> type[Backend] | None:
    try:
        return find(name)
    except ValueError:
        return None


def sync(folders: Sequence[Path], to: Sequence[str], every: int | str | None, timeout: float) -> bool:
    """Whether every run was delivered. One that cannot be read does not keep the others from it."""
    jobs = (_job(folder, to, every, timeout, following=False) for folder in folders)
    return all([job is not None and job.finish() for job in jobs])  # noqa: C419 - every job must run


def _job(folder: Path, to: Sequence[str], every: int | str | None, timeout: float, following: bool) -> Job | None:
    try:
        return Job(folder, to, every, timeout, following)
    except (OSError, ValueError, ImportError) as error:
        tell(logging.ERROR, f"{folder}: {error}")
        return None


def follow(roots: Sequence[Path], to: Sequence[str], every: int | str | None, timeout: float, forever: bool) -> bool:
    """Deliver runs as they are written. With `forever`, also those that turn up or are resumed later."""
    jobs: dict[Path, Job] = {}
    handled: dict[Path, int] = {}  # the journal's size when it was last dealt with
    delivered = True
    while True:
        for folder in (folder for root in roots for folder in find_runs(root) if folder not in jobs):
            size = journal_size(folder)
            if size and handled.get(folder) != size and (forever or folder not in handled):
                job, handled[folder] = _job(folder, to, every, timeout, following=True), size
                jobs |= {folder: job} if job else {}
                delivered &= job is not None
                if job and not job.is_running():  # one at a time, since there may be hundreds
                    delivered &= jobs.pop(folder).finish()
        for folder in [folder for folder, job in jobs.items() if not job.is_running()]:
            delivered &= jobs.pop(folder).finish()
        if not jobs and not forever:
            return delivered
        time.sleep(_FOLLOW_EVERY)
