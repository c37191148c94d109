"""Background threads."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PREFIX = "unilog-"
_FORK_WAIT = 1.0


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """None if it is too late: Python 3.12 starts no thread at exit, where a run may still have to be opened."""
    thread = threading.Thread(target=work, name=_PREFIX + name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def is_our_thread(thread: threading.Thread | None = None) -> bool:
    return (thread or threading.current_thread()).name.startswith(_PREFIX)


@contextmanager
def no_fork() -> Iterator[None]:
    """Around a background thread's import or new process, whose locks and pipes a forked loader must not inherit."""
    token = object()
    _unforkable.add(token)
    try:
        yield
    finally:
        _unforkable.discard(token)


def _wait_until_forkable() -> None:
    deadline = time.monotonic() + _FORK_WAIT
    while _unforkable and time.monotonic() < deadline:
        time.sleep(0.001)


_unforkable: set[object] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_until_forkable, after_in_child=_unforkable.clear)
