"""What the processes that work for a trainer do to stay out of its way."""

from __future__ import annotations

import gc
import importlib
import os
from contextlib import suppress
from pathlib import Path

_NICENESS = 5


def give_way() -> None:
    """Lower the priority of this process, which leads a session of its own."""
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    with suppress(OSError):  # Linux may share the processor out among sessions, whatever their processes' priority
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def import_sdk(name: str) -> None:
    """Then turn on the garbage collector, which was off since the launch: nearly all that imports make will stay."""
    try:
        importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
