"""One run's mailbox in the Store. No operation here waits for another rank."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

_UNREAD = 8  # messages that one rank may have in the Store


def connect(store: Any) -> Any:
    """A connection of our own, so that we never queue behind the trainer's."""
    own = store.clone() if hasattr(store, "clone") else store
    return sys.modules["torch.distributed"].PrefixStore("unilog", own)


class Channel:
    def __init__(self, store: Any, number: int) -> None:
        self.number = number
        self._store = store
        self._next: dict[int, int] = {}

    @classmethod
    def announce(cls, store: Any, hello: dict[str, Any]) -> Channel:
        channel = cls(store, store.add("runs", 1))
        store.set(f"{channel.number}/hello", to_json(hello))
        return channel

    @classmethod
    def announced(cls, store: Any) -> Iterator[tuple[Channel, dict[str, Any]]]:
        for number in range(1, store.add("runs", 0) + 1):
            if store.check([f"{number}/hello"]) and not store.check([f"{number}/closed"]):
                yield cls(store, number), from_json(store.get(f"{number}/hello"))

    def join(self, rank: int) -> bool:
        """False if this rank has been here before."""
        return bool(self._store.add(f"{self.number}/joined/{rank}", 1) == 1)

    def post(self, rank: int, message: dict[str, Any], force: bool = False) -> bool:
        """False if rank 0 has too many of this rank's messages still to read."""
        index = self._next.get(rank, 0)
        if not force and index >= _UNREAD and self._store.check([self._key(rank, index - _UNREAD)]):
            return False
        self._store.set(self._key(rank, index), to_json(message, inf_nan_mode="constants"))
        self._next[rank] = index + 1
        return True

    def collect(self, rank: int) -> Iterator[dict[str, Any]]:
        for _ in range(_UNREAD):
            key = self._key(rank, self._next.get(rank, 0))
            if not self._store.check([key]):
                return
            message = from_json(self._store.get(key))
            self._store.delete_key(key)
            self._next[rank] = self._next.get(rank, 0) + 1
            yield message

    def close(self) -> None:
        self._store.set(f"{self.number}/closed", "1")

    def is_closed(self) -> bool:
        return bool(self._store.check([f"{self.number}/closed"]))

    def _key(self, rank: int, index: int) -> str:
        return f"{self.number}/{rank}/{index}"


def period(size: int) -> float:
    """Seconds between a rank's messages. It grows with the job, so that rank 0 makes a bounded number of requests."""
    return max(0.1, size / 200)
