"""One process's hold on a run's folder: the journal's writer, and a delivery for each backend."""

from __future__ import annotations

import shutil
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from unilog.backends import Backend, RunInfo
from unilog.delivery.cursor import pull_back
from unilog.delivery.deliveries import Deliveries
from unilog.delivery.loop import DISCARD, FinishOrder
from unilog.journal.entries import FORMAT
from unilog.journal.writer import Writer
from unilog.run.options import Options, provenance
from unilog.run.scribe import Scribe
from unilog.util.notices import Notices

_OURS = ("journal.jsonl", "journal.lock", "summary.json", "delivery", "csv", "tensorboard", "rerun", "wandb")


class Session:
    def __init__(self, info: RunInfo, options: Options, notices: Notices, flush: Callable[[], None]) -> None:
        self.writer = Writer(info.dir, notices)
        try:
            summary = self.writer.summary
            pull_back(info.dir, summary.offset)
            self._deliveries = Deliveries(
                options.backends, notices, project=options.project, name=options.name, recorded=summary.backends
            )
            self.is_new = summary.start is None
            if summary.start is not None:
                info = replace(info, name=options.name or summary.start["name"], tags=summary.start["tags"])
            tags = {**info.tags, **provenance(), **options.tags}
            self.info = replace(info, tags=tags, start_time=summary.created or time.time(), timeout=options.timeout)
            self._deliveries.enter(self.info, flush)
            self._begin()
        except BaseException:
            self.writer.close()
            raise
        self.scribe = Scribe(self.writer, options.reduce, notices)
        self._deliveries.start(self.info)

    def _begin(self) -> None:
        info, summary = self.info, self.writer.summary
        targets = self._deliveries.targets()
        identity = {"id": info.id, "project": info.project, "name": info.name, "tags": info.tags}
        place = {"step": summary.step, "epoch": summary.epoch, "time": time.time()}
        line = {"t": "start", "format": FORMAT, **identity, **place, "host": socket.gethostname(), "backends": targets}
        self.writer.append([line])

    def add(self, backend: Backend) -> None:
        self._deliveries.subscribe(backend, self.writer.summary.offset)

    def look_after(self) -> None:
        self._deliveries.look_after()

    def deliver(self, at_most: float | None, patient: bool) -> None:
        self._deliveries.wait(self.writer.summary.offset, self.writer.summary.step, at_most, patient)

    def close(self, status: str, at_most: float | None) -> None:
        summary = self.writer.summary
        self.writer.close()
        order = FinishOrder(summary.offset, status if status == DISCARD else summary.marked or status)
        self._deliveries.finish(order, summary.step, at_most)
        if status == DISCARD:
            _remove(self.info.dir)


def _remove(folder: Path) -> None:
    for path in (folder / name for name in _OURS):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
    with suppress(OSError):  # the user has put files there
        folder.rmdir()
