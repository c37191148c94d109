"""Tells an exit hook that ``sys.exit``, ``exit`` or ``quit`` has ended the program, which Python itself does not."""

from __future__ import annotations

import builtins
import dis
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, NoReturn

_WAYS_OUT = ((sys, "exit"), (builtins, "exit"), (builtins, "quit"))


class _Call(NamedTuple):
    raised: SystemExit
    callers: list[FrameType]


_last: _Call | None = None
_is_listening = False


class _Exit:
    """Stands in for ``sys.exit`` or its like. It changes nothing, and remembers the main thread's last call."""

    def __init__(self, original: Callable[..., NoReturn]) -> None:
        self.original = original

    def __call__(self, code: object = None) -> NoReturn:
        global _last
        if threading.current_thread() is threading.main_thread():
            _last = _Call(SystemExit(code), [frame for frame, _ in traceback.walk_stack(inspect.currentframe())])
        self.original(code)

    def __repr__(self) -> str:
        return repr(self.original)  # which is how a prompt explains ``exit``


def has_returned(frame: FrameType) -> bool:
    """Whether a call is over, and has not ended in an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def listen() -> None:
    global _is_listening
    for module, name in () if _is_listening else _WAYS_OUT:
        if hasattr(module, name):
            setattr(module, name, _Exit(getattr(module, name)))
    _is_listening = True


def stop_listening() -> None:
    """If someone has wrapped ours since, it stays where it is."""
    global _is_listening, _last
    _is_listening, _last = False, None
    for module, name in _WAYS_OUT:
        if isinstance(ours := getattr(module, name, None), _Exit):
            setattr(module, name, ours.original)


def fatal_exit() -> SystemExit | None:
    """The last call's exception, unless a caller has caught it, which shows in that caller having returned."""
    return None if _last is None or any(map(has_returned, _last.callers)) else _last.raised
