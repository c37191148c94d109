"""Tells an exit hook that ``sys.exit`` has ended the program, which Python itself does not."""

from __future__ import annotations

import dis
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn


class _Exit:
    """Stands in for ``sys.exit``. It changes nothing, and remembers the main thread's last call."""

    def __init__(self, original: Callable[..., NoReturn]) -> None:
        self.original = original
        self._raised: SystemExit | None = None
        self._callers: list[FrameType] = []

    def __call__(self, *code: object) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            self._raised = SystemExit(*code)
            self._callers = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        self.original(*code)

    def fatal(self) -> SystemExit | None:
        """The last call's exception, unless a caller has caught it, which shows in that caller having returned."""
        return None if any(map(has_returned, self._callers)) else self._raised


def has_returned(frame: FrameType) -> bool:
    """Whether a call is over, and has not ended in an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


_exit: _Exit | None = None


def listen() -> None:
    global _exit
    if _exit is None:
        _exit = _Exit(sys.exit)
        sys.exit = _exit


def stop_listening() -> None:
    """If someone has wrapped ours since, it stays where it is."""
    global _exit
    if _exit is not None and sys.exit is _exit:
        sys.exit = _exit.original
        _exit = None


def fatal_exit() -> SystemExit | None:
    return None if _exit is None else _exit.fatal()
