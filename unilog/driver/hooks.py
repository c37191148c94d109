"""What the hooks of adapters and the methods of stand-ins have in common."""

from __future__ import annotations

import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar, cast

from unilog.driver.driver import Driver
from unilog.driver.stand_in import StandInDriver
from unilog.loggables.compiling import in_compiled_call, untraced

_MAX_DEPTH = 4


class _Driving(Protocol):
    @property
    def driver(self) -> Driver | StandInDriver: ...


class StandIn:
    """Marks a class that users' code calls in place of another logger. Its `guarded` methods outlast the run."""


Method = TypeVar("Method", bound=Callable[..., None])


def guarded(method: Method) -> Method:
    """Keep a method of something with a `driver` from ending training: an error becomes one warning.

    Once the run is closed, a framework's hook does nothing. A `StandIn` goes on, so that its caller is told.
    """

    @functools.wraps(method)
    def call(self: _Driving, /, *args: object, **kwargs: object) -> None:
        if in_compiled_call():
            return untraced(call)(self, *args, **kwargs)
        if not (self.driver.is_active or isinstance(self, StandIn)):
            return None
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            tag = args[0] if args else kwargs.get("tag")
            what = method.__name__ + (f" of {tag[:120]!r}" if isinstance(tag, str) else "")
            kind = "A call to" if isinstance(self, StandIn) else "unilog's hook"
            self.driver.notices.failed(f"{kind} {what}", error, cause=str(error)[:12])
        return self.driver.notices.check() if isinstance(self, StandIn) else None

    return cast(Method, call)


def callers_in(*packages: str) -> Iterator[dict[str, Any]]:
    """The local variables of the calls in progress whose code is in one of `packages`, innermost first.

    They hold what a framework has at hand, but does not pass to its callbacks.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in packages:
            yield dict(frame.f_locals)  # from Python 3.13 on, that is a proxy which acts as a dict only in part


def calling_modules(count: int) -> list[str]:
    """The modules of the innermost `count` calls in progress."""
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), count)
    return [str(frame.f_globals.get("__name__")) for frame, _ in frames]


def batch_size(batch: object, depth: int = 0) -> int:
    """The length of the first array in a batch, or 0 if there is none."""
    if hasattr(batch, "shape"):
        return int(batch.shape[0]) if len(batch.shape) else 0
    if depth < _MAX_DEPTH and isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            if size := batch_size(part, depth + 1):
                return size
    return 0
