"""What adapters' hooks have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar, cast

from unilog.driver.driver import Driver

_MAX_DEPTH = 4


class _Adapter(Protocol):
    @property
    def driver(self) -> Driver: ...


Hook = TypeVar("Hook", bound=Callable[..., None])


def guarded(hook: Hook) -> Hook:
    """For a method of something with a `driver`: does nothing once the run is closed, and makes errors warnings."""

    @functools.wraps(hook)
    def guarded_hook(self: _Adapter, *args: object, **kwargs: object) -> None:
        if self.driver.is_active:
            try:
                hook(self, *args, **kwargs)
            except Exception as error:
                self.driver.notices.failed(f"unilog's hook {hook.__name__}", error)

    return cast(Hook, guarded_hook)


def batch_size(batch: object, depth: int = 0) -> int:
    """The length of the first array in a batch, or 0 if there is none."""
    if hasattr(batch, "shape"):
        return int(batch.shape[0]) if len(batch.shape) else 0
    if depth < _MAX_DEPTH and isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            if size := batch_size(part, depth + 1):
                return size
    return 0
