"""Background threads."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_PREFIX = "unilog-"
_FORK_WAIT = 1.0
_MOST_CORES = 4  # more would wait for the GIL


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """Start `work` on a daemon thread. None if none can start: at a limit of the system, or at exit on Python 3.12."""
    thread = threading.Thread(target=work, name=_PREFIX + name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


class Background(Generic[Item]):
    """Does `work` on items in order, on a thread that lasts while there are any. Beyond `most`, the oldest give way.

    Where no thread can start, `put` does the work. It never waits for a lock, so a signal handler may call it.
    """

    def __init__(self, name: str, work: Callable[[Item], None], most: int | None = None) -> None:
        self._name = name
        self._work = work
        self._items: deque[Item] = deque(maxlen=most)
        self._busy = threading.Lock()
        self._worker: threading.Thread | None = None

    def put(self, item: Item) -> None:
        self._items.append(item)
        if self._busy.acquire(blocking=False) and start_thread(self._name, self._run) is None:
            self._run()

    def _run(self) -> None:
        while True:
            self._worker = threading.current_thread()
            try:
                with suppress(IndexError):
                    self._work(self._items.popleft())
            finally:
                self._worker = None
                self._busy.release()
            if not (self._items and self._busy.acquire(blocking=False)):
                return

    def clear(self) -> None:
        """Drop the items that have not been begun."""
        self._items.clear()

    def wait(self, seconds: float = math.inf) -> None:
        """Until all items are done. The work itself does not wait."""
        deadline = time.monotonic() + seconds
        while (self._items or self._busy.locked()) and self._worker is not threading.current_thread():
            if time.monotonic() >= deadline:
                return
            time.sleep(0.002)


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
