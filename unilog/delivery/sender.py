"""Calls a backend until it succeeds, and singles out what it will never accept."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from unilog.backends import Backend, Monitored, Resend, StartOver
from unilog.backends.base import traits_of
from unilog.delivery.health import Health
from unilog.loggables import Record, Scalar
from unilog.loggables.base import settle
from unilog.loggables.record import Values, split
from unilog.util.notices import Notices, describe

_BACKOFF = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_HURRIED = 0.5  # the longest pause while someone is waiting
_PATIENCE = (0.5, 1.0, 2.0)  # an overloaded MLflow answers 400, so a first refusal is not final
_VALUES_PER_WRITE = 1_000
_REFUSALS = (ValueError, TypeError, OverflowError)


class Stopped(BaseException):
    """Delivery was given up."""


class Sender:
    def __init__(self, backend: Backend, health: Health, notices: Notices) -> None:
        self.set_aside = 0
        self.stop = threading.Event()
        self.hurry_until = 0.0
        self.gives_up = False  # at the first failure
        self._backend, self._health, self._notices = backend, health, notices
        self._refused: set[str] = set()

    def retry(self, action: Callable[[], object]) -> None:
        failures = 0
        while True:
            try:
                return self._call(action)
            except (StartOver, Resend):
                raise
            except Exception as error:
                self.failed(error, failures)
                failures += 1

    def failed(self, error: Exception, failures: int) -> None:
        self._sleep(0)  # a call that was abandoned is no news
        self._health.failed(error)
        if self.gives_up:
            raise Stopped
        began = time.monotonic()
        while (now := time.monotonic()) - began < _BACKOFF[min(failures, len(_BACKOFF) - 1)]:
            self._sleep(0.05)
            if now < self.hurry_until and now - began >= _HURRIED:
                break

    def _sleep(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise Stopped

    @contextmanager
    def calling(self) -> Iterator[None]:
        self._sleep(0)
        self._health.calling_since = time.monotonic()
        try:
            yield
        finally:
            self._health.calling_since = None

    def _call(self, action: Callable[[], object]) -> None:
        with self.calling():
            action()
        self._health.progress += 1
        if not traits_of(self._backend).confirms_at_close:  # there, only a poll shows that the tracker is back
            self._health.succeeded()

    def send(self, records: Sequence[Record]) -> None:
        """Records with media go one at a time, so that memory stays small and a retry repeats little."""
        chunk: list[Record] = []
        size = 0
        for record in records:
            numbers, objects = split(record)
            if chunk and (objects or size + len(numbers) > _VALUES_PER_WRITE):
                self._send(self.usable(chunk))
                chunk, size = [], 0
            chunk.append(record)
            size += _VALUES_PER_WRITE + 1 if objects else len(numbers)
            if objects:
                self._send(self.usable(chunk))
                objects.clear()
                chunk, size = [], 0
        self._send(self.usable(chunk))

    def usable(self, records: Sequence[Record]) -> list[Record]:
        """The records without the kinds that the backend does not take, and without media that cannot be read."""
        kept = []
        for record in records:
            numbers, objects = split(record)
            if objects or Scalar not in self._backend.kinds:
                numbers = {name: value for name, value in numbers.items() if self._takes(name, Scalar)}
                objects = {
                    name: v for name, v in objects.items() if self._takes(name, type(v)) and self._loads(name, v)
                }
                record = replace(record, values=Values(numbers, objects))
            if numbers or objects:
                kept.append(record)
        return kept

    def _takes(self, name: str, kind: type) -> bool:
        if kind not in self._backend.kinds and not traits_of(self._backend).live_only:
            message = (
                f"{self._health.label} does not take {kind.__name__} values such as {name!r}; the journal has them."
            )
            self._notices.warn((self._health.label, kind), message)
        return kind in self._backend.kinds

    def _loads(self, name: str, value: Any) -> bool:
        try:
            settle(value)
        except (OSError, ValueError) as error:
            self._notices.skipped(name, describe(error))
            return False
        return True

    def _send(self, records: list[Record]) -> None:
        if not records:
            return
        suspects = self._refused and {name for record in records for name in record.values} & self._refused
        if suspects:  # apart, so that the rest still goes in one piece
            self._send(_only(records, lambda name: name not in suspects))
            self._narrow(_only(records, suspects.__contains__))
            return
        for pause in _PATIENCE:
            if self._refusal(records) is None:
                return
            self._health.progress += 1  # the tracker answers, so whoever waits should go on waiting
            self._sleep(pause)
        self._narrow(records)

    def _refusal(self, records: list[Record]) -> Exception | None:
        """Write, outlasting outages. Returns the error if the tracker is working and still refuses these records."""
        refusal: Exception | None = None

        def write() -> None:
            nonlocal refusal
            for _ in range(2):  # refused both before and after a probe that was taken
                try:
                    refusal = None
                    return self._backend.write(records)
                except _REFUSALS as error:
                    refusal = error
                    self._backend.probe() if isinstance(self._backend, Monitored) else self._backend.write([])
            return None

        self.retry(write)
        return refusal

    def _narrow(self, records: list[Record]) -> None:
        error = self._refusal(records)
        if error is None:
            return
        names = list(dict.fromkeys(name for record in records for name in record.values))
        if len(names) > 1:
            first = set(names[: len(names) // 2])
            self._narrow(_only(records, first.__contains__))
            self._narrow(_only(records, lambda name: name not in first))
        elif len(records) > 1:
            self._narrow(records[: len(records) // 2])
            self._narrow(records[len(records) // 2 :])
        else:
            self.set_aside += 1
            self._refused.add(names[0])
            self._notices.problem(
                (self._health.label, names[0]),
                f"{self._health.label} refuses {names[0]!r} at step {records[0].step} ({describe(error)}). "
                "The value is set aside, and stays in the journal; the rest goes on.",
            )


def _only(records: list[Record], wanted: Callable[[str], bool]) -> list[Record]:
    kept = []
    for record in records:
        numbers, objects = ({name: v for name, v in part.items() if wanted(name)} for part in split(record))
        if numbers or objects:
            kept.append(replace(record, values=Values(numbers, objects)))
    return kept
