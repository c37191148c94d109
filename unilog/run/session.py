"""One process's hold on a run's folder: the journal's writer, and a delivery for each backend."""

from __future__ import annotations

import logging
import shlex
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from unilog.backends import Backend, RunInfo
from unilog.backends.registry import name_of
from unilog.delivery.cursor import keys_of
from unilog.delivery.health import Health
from unilog.delivery.loop import DISCARD, FinishOrder
from unilog.delivery.waiting import wait
from unilog.delivery.workers import Worker, start_worker
from unilog.journal.entries import FORMAT
from unilog.journal.writer import Writer
from unilog.run.options import Options, provenance
from unilog.run.scribe import Scribe
from unilog.util import notices as messages
from unilog.util.notices import Notices

_OURS = ("journal.jsonl", "journal.lock", "summary.json", "delivery", "csv", "tensorboard", "rerun", "wandb")


class Session:
    def __init__(self, info: RunInfo, options: Options, notices: Notices, flush: Callable[[], None]) -> None:
        self._notices, self._timeout = notices, options.timeout
        backends = [backend._resolve(options.project, options.name) for backend in options.backends]
        keys = keys_of(backends)
        self.writer = Writer(info.dir, notices)
        try:
            summary = self.writer.summary
            self.is_new = summary.start is None
            if summary.start is not None:
                info = replace(info, name=options.name or summary.start["name"], tags=summary.start["tags"])
            tags = {**info.tags, **provenance(), **options.tags}
            self.info = replace(info, tags=tags, start_time=summary.created or time.time(), timeout=options.timeout)
            for backend in backends:
                backend._enter(self.info, flush)
        except BaseException:
            self.writer.close()
            raise
        self._begin(backends, keys)
        self.scribe = Scribe(self.writer, options.reduce, notices)
        self._workers: list[Worker] = []
        self._linked: set[Health] = set()
        self._durable: set[Health] = set()
        for backend, key in zip(backends, keys, strict=True):
            self.add(backend, key)

    def _begin(self, backends: Sequence[Backend], keys: Sequence[str]) -> None:
        info, summary = self.info, self.writer.summary
        targets = [
            {"key": key, "type": name_of(type(backend)), "settings": backend._settings()}
            for backend, key in zip(backends, keys, strict=True)
            if not backend._live_only
        ]
        identity = {"id": info.id, "project": info.project, "name": info.name, "tags": info.tags}
        place = {"step": summary.step, "epoch": summary.epoch, "time": time.time()}
        line = {"t": "start", "format": FORMAT, **identity, **place, "host": socket.gethostname(), "backends": targets}
        self.writer.append([line])

    def add(self, backend: Backend, key: str = "subscriber") -> None:
        begin_at = self.writer.summary.offset if backend._live_only else 0
        worker = start_worker(backend, key, replace(self.info, state={}), self._notices, begin_at)
        self._workers = [*self._workers, worker]
        if not backend._live_only:
            self._durable.add(worker.health)

    def look_after(self) -> None:
        for worker in self._workers:
            health = worker.health
            health.check_for_stall()
            if health.link and health not in self._linked:
                self._linked.add(health)
                messages.show(f"{health.label.split(' (')[0]}: {health.link}")

    def deliver(self, at_most: float | None, patient: bool) -> None:
        """Wait until every backend has all of the journal; unless `patient`, not for one known to be down."""
        size = self.writer.summary.offset
        for worker in self._workers:
            worker.wake()
        self._wait(lambda health: health.offset >= size or bool(health.trouble and not patient), at_most)

    def close(self, status: str, at_most: float | None) -> None:
        summary = self.writer.summary
        self.writer.close()
        for worker in self._workers:
            worker.finish(FinishOrder(summary.offset, status if status == DISCARD else summary.marked or status))
        try:
            self._wait(lambda health: health.done or bool(health.trouble and status == DISCARD), at_most)
        finally:
            for worker in self._workers:
                worker.stop()
        if status == DISCARD:
            _remove(self.info.dir)

    def _wait(self, arrived: Callable[[Health], bool], at_most: float | None) -> None:
        healths = [worker.health for worker in self._workers]
        try:
            wait(healths, self.writer.summary.offset, self._timeout, arrived, at_most)
        finally:  # also after Ctrl-C
            self.look_after()
            for health in healths:
                if health in self._durable and not arrived(health):
                    self._report_unsent(health)

    def _report_unsent(self, health: Health) -> None:
        summary = self.writer.summary
        if health.offset < summary.offset:
            share = max(1 - health.offset / summary.offset, 0.01)
            what = f"about {share:.0%} of the run, now at step {summary.step:,}, is"
        else:
            what = "the end of the run is"
        why = f" ({health.trouble})" if health.trouble else ""
        message = f"{health.label}: {what} unsent{why}. It is safe on disk. To send it, run: "
        message += f"unilog sync {shlex.quote(str(self.info.dir))}"
        if self._notices.strict:
            self._notices.problem(None, message)
        else:
            self._notices.emit(logging.WARNING, message)


def _remove(folder: Path) -> None:
    for path in (folder / name for name in _OURS):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
    with suppress(OSError):  # the user has put files there
        folder.rmdir()
