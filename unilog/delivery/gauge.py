"""Tells a long upload from a hung one. No SDK says how far it has got, but it reads the file as it sends."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from unilog.util.threads import start_thread

_TICK = 0.2
_NOTABLE = 2**18  # bytes; the process reads a little for other reasons
_ASSUMED_SPEED = 2**21  # bytes a second, where the system does not count


@contextmanager
def gauging(size: int, advanced: Callable[[], None]) -> Iterator[None]:
    """Within this, `advanced` is called while the process reads, until it has read `size` bytes twice over."""
    over = threading.Event()
    first = _bytes_read()

    def watch() -> None:
        counted = 0
        while not over.wait(_TICK) and counted < 2 * size:  # some stores take a checksum first
            read = counted + int(_ASSUMED_SPEED * _TICK) if first is None else (_bytes_read() or 0) - first
            if read - counted >= _NOTABLE:
                counted = read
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
