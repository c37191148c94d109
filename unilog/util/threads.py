"""Background threads."""

from __future__ import annotations

import threading
from collections.abc import Callable


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """None if it is too late: Python 3.12 starts no thread at exit, where a run may still have to be opened."""
    thread = threading.Thread(target=work, name=f"unilog-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
