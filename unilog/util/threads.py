"""Background threads."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_PREFIX = "unilog-"
_FORK_WAIT = 1.0
_MOST_CORES = 4  # more would wait for the GIL


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """None if it is too late: Python 3.12 starts no thread at exit, where a run may still have to be opened."""
    thread = threading.Thread(target=work, name=_PREFIX + name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def map_on_cores(work: Callable[[Item], Result], items: Sequence[Item], cores: int) -> list[Result]:
    """`map` on up to `cores` threads, the caller's among them, for work that lets go of the GIL.

    Each takes the next item when it is free, so a busy core holds up nothing. Errors are raised by the caller.
    """
    if cores < 2:
        return list(map(work, items))
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}

    def share() -> None:
        with suppress(Exception):  # none is left, or one has failed, which the caller then tries again
            while True:
                index, item = waiting.popleft()
                results[index] = work(item)

    threads = [start_thread("core", share) for _ in range(min(cores, os.cpu_count() or 1, _MOST_CORES) - 1)]
    try:
        share()
    finally:
        waiting.clear()
        for thread in filter(None, threads):
            thread.join()
    return [results[index] if index in results else work(item) for index, item in enumerate(items)]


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
