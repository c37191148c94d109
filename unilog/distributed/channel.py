"""One run's mailbox in the Store. No operation here waits for another rank."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from unilog.distributed.messages import Hello, Position, Report, SentCall
from unilog.distributed.stores import Store
from unilog.journal.calls import Alert, Sample, Scope, Testimony

_UNREAD = 8  # reports that one rank may have in the Store
_LONGEST = 2**21  # bytes; the stores refuse a value of a few times this
_scope = functools.cache(Scope)


class Channel:
    def __init__(self, store: Store, number: int) -> None:
        self._number = number
        self._store = store
        self._next: dict[int, int] = {}
        self._summonses = 0

    @classmethod
    def create(cls, store: Store) -> Channel:
        return cls(store, store.add("runs", 1))

    @classmethod
    def open_ones(cls, store: Store) -> Iterator[Channel]:
        for number in range(1, store.add("runs", 0) + 1):
            if store.check([f"{number}/hello"]) and not store.check([f"{number}/closed"]):
                yield cls(store, number)

    def announce(self, hello: Hello) -> None:
        self._store.set(f"{self._number}/hello", to_json(hello))

    def hello(self) -> Hello:
        return _hellos().validate_json(self._store.get(f"{self._number}/hello"))

    def join(self, rank: int) -> bool:
        """False if this rank has been here before."""
        return self._store.add(f"{self._number}/joined/{rank}", 1) == 1

    def post(self, rank: int, report: Report, force: bool = False) -> bool:
        """False if rank 0 has too many of this rank's reports still to read."""
        index = self._next.get(rank, 0)
        if not force and index >= _UNREAD and self._store.check([self._key(rank, index - _UNREAD)]):
            return False
        self._put(self._key(rank, index), to_json(report, inf_nan_mode="constants"))
        self._next[rank] = index + 1
        return True

    def collect(self, rank: int) -> Iterator[Report]:
        for _ in range(_UNREAD):
            key = self._key(rank, self._next.get(rank, 0))
            if not self._store.check([key]):
                return
            report = _decode(self._take(key))
            self._next[rank] = self._next.get(rank, 0) + 1
            yield report

    def _put(self, key: str, data: bytes) -> None:
        """What is too long for one value goes in parts, and the key itself holds their number."""
        if len(data) > _LONGEST:
            parts = range(0, len(data), _LONGEST)
            for number, start in enumerate(parts):
                self._store.set(f"{key}.{number}", data[start : start + _LONGEST])
            data = str(len(parts)).encode()
        self._store.set(key, data)

    def _take(self, key: str) -> bytes:
        data = self._store.get(key)
        self._store.delete_key(key)
        if not data.isdigit():
            return data
        parts = [self._store.get(f"{key}.{number}") for number in range(int(data))]
        for number in range(len(parts)):
            self._store.delete_key(f"{key}.{number}")
        return b"".join(parts)

    def refuse(self, owners: dict[str, int]) -> None:
        """Say which names' media are wanted from one rank only."""
        self._store.set(f"{self._number}/refused", to_json(owners))

    def refused(self) -> dict[str, int]:
        key = f"{self._number}/refused"
        return dict(from_json(self._store.get(key))) if self._store.check([key]) else {}

    def ask(self, checkpoint: int) -> None:
        """Have the ranks send all that they have, for rank 0's checkpoint of this number."""
        self._store.add(f"{self._number}/asked", checkpoint - self.asked())

    def asked(self) -> int:
        """Negative once the run is closed."""
        return self._store.add(f"{self._number}/asked", 0)

    def summon(self, step: int) -> None:
        """Have the ranks send what they have kept of a step."""
        self._store.set(f"{self._number}/summons/{self._summonses}", str(step))
        self._summonses = self._store.add(f"{self._number}/summoned", 1)

    def summonses(self) -> list[int]:
        """The steps that rank 0 has asked for since the last call."""
        heard, self._summonses = self._summonses, self._store.add(f"{self._number}/summoned", 0)
        return [int(self._store.get(f"{self._number}/summons/{one}")) for one in range(heard, self._summonses)]

    def close(self) -> None:
        self._store.set(f"{self._number}/closed", "1")
        self.ask(-1)

    def is_closed(self) -> bool:
        return self._store.check([f"{self._number}/closed"])

    def _key(self, rank: int, index: int) -> str:
        return f"{self._number}/{rank}/{index}"


@functools.cache
def _hellos() -> TypeAdapter[Hello]:
    return TypeAdapter(Hello)


def _decode(data: bytes) -> Report:
    """Without validation, which would halve the number of ranks that rank 0 keeps up with."""
    report = from_json(data)
    calls = [
        SentCall(leg, mark, step, at, epoch, time, _scope(*scope), *rest)
        for leg, mark, step, at, epoch, time, scope, *rest in report["calls"]
    ]
    notes = [_kind_of(note)(**note) for note in report["notes"]]
    return Report(calls, Position(*report["position"]), report["status"], report["targets"], report["answered"], notes)


def _kind_of(note: dict[str, object]) -> type[Sample | Testimony | Alert]:
    return Sample if "values" in note else Testimony if "steps" in note else Alert


def period(size: int) -> float:
    """Seconds between a rank's reports. It grows with the job, so that rank 0 makes a bounded number of requests."""
    return max(0.1, size / 200)
