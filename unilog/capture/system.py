"""The one thread that samples the system for all runs of a process."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from unilog.capture.gpus import Gpus
from unilog.util.notices import Notices
from unilog.util.threads import no_fork, start_thread

_KEPT = 100  # readings, for a run whose disk does not answer


@dataclass(frozen=True)
class Reading:
    time: float
    values: dict[str, float]


class Feed:
    """One run's readings, of which the first comes after about one `period`. A short run starts no thread."""

    def __init__(self, period: float, folder: Path, notices: Notices) -> None:
        self.period = period
        self._folder = folder
        self._notices = notices
        self._readings: deque[Reading] = deque(maxlen=_KEPT)
        self._joins_at = time.monotonic() + period / 2
        self._sampler: _Sampler | None = None
        self._closed = False

    def take(self) -> list[Reading]:
        if self._sampler is None and time.monotonic() >= self._joins_at:
            self._join()
        if self._sampler is not None and self._sampler.error is not None:
            self._notices.failed("Sampling the system", self._sampler.error)
        return [self._readings.popleft() for _ in range(len(self._readings))]

    def _join(self) -> None:
        with _lock:
            if not self._closed:
                self._sampler = _samplers.get(self.period) or _Sampler(self.period, self._folder)
                self._sampler.queues[self] = self._readings
                _samplers[self.period] = self._sampler

    def close(self) -> None:
        with _lock:
            self._closed = True
            sampler = self._sampler
            if sampler is None or sampler.queues.pop(self, None) is None or sampler.queues:
                return
            _samplers.pop(self.period, None)
        sampler.stop()


class _Sampler:
    def __init__(self, period: float, folder: Path) -> None:
        self.queues: dict[Feed, deque[Reading]] = {}
        self.error: Exception | None = None
        self._period = period
        self._folder = folder
        self._stopping = threading.Event()
        self._thread = start_thread("system", self._run)

    def _run(self) -> None:
        try:
            with Gpus.opened() as gpus:
                self._sample(gpus)
        except Exception as error:
            self.error = error

    def _sample(self, gpus: Gpus) -> None:
        with no_fork():
            from unilog.capture.gauges import Gauges  # psutil would slow `import unilog`

        gauges = Gauges(self._folder, gpus)
        gauges.read()
        pause = self._period / 2
        while not self._stopping.wait(pause):
            reading = Reading(time.time(), gauges.read())
            for queue in self.queues.copy().values():
                queue.append(reading)
            pause = self._period

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(1)  # a broken driver or mount may hold it


_samplers: dict[float, _Sampler] = {}  # by period, of which there is one unless the variable is changed
_lock = threading.RLock()


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _samplers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
