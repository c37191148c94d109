"""The key-value stores that a distributed job already has: torch's and JAX's."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

_PREFIX = "unilog"
_adding = threading.Lock()


class Store(Protocol):
    """The part of torch.distributed's store that the ranks use. A store that is gone raises RuntimeError."""

    def set(self, key: str, value: bytes | str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def add(self, key: str, amount: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def delete_key(self, key: str) -> bool: ...


def connect(store: Store) -> Store:
    """With keys of our own, and where possible a connection of our own, so that we never queue behind the trainer."""
    if isinstance(store, JaxStore):
        return store
    own = store.clone() if hasattr(store, "clone") else store
    prefixed: Store = sys.modules["torch.distributed"].PrefixStore(_PREFIX, own)
    return prefixed


class JaxStore:
    """The store of `jax.distributed`. `state` is JAX's record of the job, which loses its client at shutdown."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def before_shutdown(self, action: Callable[[], None]) -> None:
        """Have ``jax.distributed.shutdown`` call `action` first. It is held weakly, and must be a method."""
        shutdown = self._state.shutdown
        reference = weakref.WeakMethod(action)

        def act_then_shut_down() -> None:
            try:
                if (alive := reference()) is not None:
                    alive()
            finally:
                shutdown()

        self._state.shutdown = act_then_shut_down

    def _client(self) -> Any:
        if (client := self._state.client) is None:
            raise RuntimeError("jax.distributed has been shut down")
        return client

    def set(self, key: str, value: bytes | str) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._client().key_value_set_bytes(f"{_PREFIX}/{key}", data, allow_overwrite=True)

    def get(self, key: str) -> bytes:
        data: bytes = self._client().key_value_try_get_bytes(f"{_PREFIX}/{key}")
        return data

    def add(self, key: str, amount: int) -> int:
        """Atomic only within this process. That will do, since each counter has one rank that raises it."""
        with _adding:
            count = amount + (int(self.get(key)) if self.check([key]) else 0)
            if amount:
                self.set(key, str(count))
            return count

    def check(self, keys: list[str]) -> bool:
        try:
            for key in keys:
                self.get(key)
        except RuntimeError as error:
            if "NOT_FOUND" in str(error):
                return False
            raise
        return True

    def delete_key(self, key: str) -> bool:
        self._client().key_value_delete(f"{_PREFIX}/{key}")
        return True
