"""Tells an exit hook that ``sys.exit`` has ended the program, which Python itself does not."""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn


class _Exit:
    """Stands in for ``sys.exit`` while a run is open. It changes nothing, and remembers the main thread's last call."""

    def __init__(self, original: Callable[..., NoReturn]) -> None:
        self.original = original
        self._raised: SystemExit | None = None
        self._program: FrameType | None = None

    def __call__(self, *code: object) -> NoReturn:
        try:
            self.original(*code)
        except SystemExit as raised:
            if threading.current_thread() is threading.main_thread():
                self._raised = raised
                self._program = _outermost(raised.__traceback__.tb_frame if raised.__traceback__ else None)
            raise

    def fatal(self) -> SystemExit | None:
        """The call's exception, if it got as far as the program's outermost frame and that never returned."""
        program = self._program
        if self._raised is None or program is None or self._raised.__traceback__ is None:
            return None
        returned = dis.opname[program.f_code.co_code[program.f_lasti]].startswith("RETURN")
        return self._raised if self._raised.__traceback__.tb_frame is program and not returned else None


def _outermost(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    return frame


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
