"""Background threads."""

from __future__ import annotations

import threading
from collections.abc import Callable

_PREFIX = "unilog-"


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """None if it is too late: Python 3.12 starts no thread at exit, where a run may still have to be opened."""
    thread = threading.Thread(target=work, name=_PREFIX + name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def is_our_thread() -> bool:
    return threading.current_thread().name.startswith(_PREFIX)
