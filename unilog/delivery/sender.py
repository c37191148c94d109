"""Hands records to a backend in pieces, and singles out what it will never accept."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from unilog.backends import Backend, Monitored, QuotaError, Uploading
from unilog.backends.fallbacks import plainer
from unilog.delivery.retries import Retrier
from unilog.loggables import Artifact, Blob, Counted, HParams, Record, Scalar, Value
from unilog.loggables.artifact import is_replaced
from unilog.loggables.base import settle
from unilog.loggables.record import Values, split
from unilog.util.alerts import ALERTS
from unilog.util.notices import describe
from unilog.util.threads import start_thread

_PATIENCE = (0.5, 1.0, 2.0)  # an overloaded MLflow answers 400, so a first refusal is not final
_VALUES_PER_WRITE = 1_000
_REFUSALS = (ValueError, TypeError, OverflowError)
_TICK = 0.2
_NOTABLE = 2**18  # bytes; the process reads a little for other reasons
_ASSUMED_SPEED = 2**21  # bytes a second, where the system does not count
_STORING_SPEED = 2**24  # bytes a second at which a server passes a file on to its bucket


class Sender:
    """Sends through `write`, or the `upload` that it is given. It tells of each value whose file is `missing`."""

    def __init__(
        self,
        backend: Backend,
        retrier: Retrier,
        missing: Callable[[Record, str], None],
        upload: Callable[[Sequence[Record]], None] | None = None,
    ) -> None:
        self._missing = missing
        self._backend = backend
        self._retrier = retrier
        self._write = upload or backend.write
        self._reads_files = upload is not None or not isinstance(backend, Uploading)
        self._refused: set[str] = set()
        self._over_quota: set[str] = set()

    def send(self, records: Sequence[Record]) -> None:
        """Records with media go one at a time, so that memory stays small and a retry repeats little."""
        chunk: list[Record] = []
        size = 0
        for record in records:
            numbers, objects = split(record)
            alone = bool(objects) and (self._reads_files or any(type(one) is HParams for one in objects.values()))
            count = len(numbers) + len(objects)
            if alone or size + count > _VALUES_PER_WRITE:
                self._send(self.usable(chunk))
                chunk = []
                size = 0
            if alone:
                self._send(self.usable([record]))
                objects.clear()
            else:
                chunk.append(record)
                size += count
        self._send(self.usable(chunk))

    def usable(self, records: Sequence[Record]) -> list[Record]:
        """The records without the kinds that the backend does not take, and without media that cannot be read."""
        kept = []
        for record in records:
            numbers, objects = split(record)
            if objects or Scalar not in self._backend.kinds:
                numbers = {name: value for name, value in numbers.items() if self._takes(name, Scalar)}
                forms = [form for name, value in objects.items() for form in self._forms(name, value).items()]
                objects = {name: v for name, v in forms if self._takes(name, type(v)) and self._loads(record, name, v)}
                record = replace(record, values=Values(numbers, objects))
            if numbers or objects:
                kept.append(record)
        return kept

    def _forms(self, name: str, value: Value) -> dict[str, Value]:
        if self._backend.traits.live_only:
            return {name: value}
        try:
            return plainer(name, value, self._backend.kinds)
        except (OSError, ValueError):  # `_loads` says what is wrong with it
            return {name: value}

    def _takes(self, name: str, kind: type) -> bool:
        if kind not in self._backend.kinds and not self._backend.traits.live_only and name != ALERTS:
            label = self._retrier.label
            message = f"{label} does not take {kind.__name__} values such as {name!r}; the journal has them."
            self._retrier.notices.warn(("kind", label, kind), message)
        return kind in self._backend.kinds

    def _loads(self, record: Record, name: str, value: Value) -> bool:
        try:
            if self._reads_files or not isinstance(value, Blob | Artifact | Counted):
                settle(value)
        except ConnectionError:  # the file is elsewhere, and out of reach for now
            raise
        except (OSError, ValueError) as error:
            if isinstance(error, OSError):
                self._missing(record, name)
            self._retrier.notices.skipped(name, describe(error))
            self._retrier.health.set_aside += 1
            return False
        return not (self._reads_files and is_replaced(value))

    def _send(self, records: list[Record]) -> None:
        if self._over_quota:
            self._retrier.health.set_aside += sum(name in self._over_quota for one in records for name in one.values)
            records = _only(records, lambda name: name not in self._over_quota)
        if not records:
            return
        suspects = self._refused and {name for record in records for name in record.values} & self._refused
        if suspects:  # apart, so that the rest still goes in one piece
            self._send(_only(records, lambda name: name not in suspects))
            self._narrow(_only(records, suspects.__contains__))
            return
        for pause in _PATIENCE:
            error = self._refusal(records)
            if error is None:
                return
            if isinstance(error, QuotaError):
                break
            self._retrier.sleep(pause)
        self._narrow(records)

    def _refusal(self, records: list[Record]) -> Exception | None:
        """Write, outlasting outages. Returns the error if the tracker is working and still refuses these records."""
        refusal: Exception | None = None

        def write() -> None:
            nonlocal refusal
            for _ in range(2):  # refused both before and after a probe that was taken
                try:
                    refusal = None
                    self._write_what_stands(records)
                    return
                except QuotaError as error:
                    refusal = error
                    return
                except _REFUSALS as error:
                    refusal = error
                    probe(self._backend)

        self._retrier.retry(write, proves_health=not self._backend.traits.confirms_at_close)
        return refusal

    def _write_what_stands(self, records: list[Record]) -> None:
        """A checkpoint may be replaced while it waits for a retry, or while the backend reads it."""
        objects = split(records[0])[1] if self._reads_files else {}  # a record with files comes alone
        artifacts = {name: value for name, value in objects.items() if isinstance(value, Artifact)}
        if not artifacts:
            self._write(records)
            return
        size = 0 if self._retrier.trouble else sum(one.size for one in artifacts.values())  # a retry is no progress
        try:
            if not any(map(is_replaced, artifacts.values())):
                with _watching_upload(size, self._retrier.advanced):
                    self._write(records)
                return
        except Exception:
            if not any(map(is_replaced, artifacts.values())):
                raise
        if rest := _only(records, lambda name: not is_replaced(artifacts.get(name))):
            self._write_what_stands(rest)

    def _narrow(self, records: list[Record]) -> None:
        error = self._refusal(records)
        if error is None:
            return
        names = list(dict.fromkeys(name for record in records for name in record.values))
        if len(names) > 1:
            first = set(names[: len(names) // 2])
            self._narrow(_only(records, first.__contains__))
            self._narrow(_only(records, lambda name: name not in first))
        elif isinstance(error, QuotaError):
            self._set_aside_series(names[0], records, error)
        elif len(records) > 1:
            self._narrow(records[: len(records) // 2])
            self._narrow(records[len(records) // 2 :])
        else:
            self._set_aside_value(names[0], records[0], error)

    def _set_aside_value(self, name: str, record: Record, error: Exception) -> None:
        retrier = self._retrier
        retrier.health.set_aside += 1
        self._refused.add(name)
        retrier.notices.problem(
            ("refused", retrier.label, name),
            f"{retrier.label} refuses {name!r} at step {record.step} ({describe(error)}). "
            "The value is set aside, and stays in the journal; the rest goes on.",
        )

    def _set_aside_series(self, name: str, records: list[Record], error: QuotaError) -> None:
        retrier = self._retrier
        retrier.health.set_aside += len(records)
        self._over_quota.add(name)
        retrier.notices.problem(
            ("quota", retrier.label, name == "hparams"),
            f"{retrier.label} has reached a quota, first with {name!r} at step {records[0].step} ({error}). "
            "What it has no room for is set aside, and stays in the journal; the rest goes on.",
        )


def probe(backend: Backend) -> None:
    """Raise unless the tracker would take a valid write now."""
    if isinstance(backend, Monitored):
        backend.probe()
    else:
        backend.write([])


def _only(records: list[Record], wanted: Callable[[str], bool]) -> list[Record]:
    kept = []
    for record in records:
        all_numbers, all_objects = split(record)
        numbers = {name: value for name, value in all_numbers.items() if wanted(name)}
        objects = {name: value for name, value in all_objects.items() if wanted(name)}
        if numbers or objects:
            kept.append(replace(record, values=Values(numbers, objects)))
    return kept


@contextmanager
def _watching_upload(size: int, advanced: Callable[[], None]) -> Iterator[None]:
    """Tell a long upload from a hung one. No SDK says how far it has got, but it reads the file as it sends.

    So `advanced` is called while the process reads, up to twice the `size`, and then while a server would store that.
    """
    over = threading.Event()
    first = _bytes_read()

    def watch() -> None:
        counted = 0
        storing = size / _STORING_SPEED
        while not over.wait(_TICK):
            read = counted + int(_ASSUMED_SPEED * _TICK) if first is None else (_bytes_read() or 0) - first
            if read - counted >= _NOTABLE and counted < 2 * size:  # some stores take a checksum first
                counted = read
                advanced()
            elif read >= size and (storing := storing - _TICK) > 0:
                advanced()

    start_thread("gauge", watch)
    try:
        yield
    finally:
        over.set()


def _bytes_read() -> int | None:
    """By this process so far. Only Linux tells."""
    try:
        return int(Path("/proc/self/io").read_text().split()[1])
    except OSError:
        return None
