"""Ends open runs when the process does: at exit and on SIGTERM. A forked child leaves them alone."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Protocol

from unilog.journal.entries import Status

_SIGTERM_WAIT = 10.0  # schedulers allow about 30 s, and the trainer needs its share for a checkpoint
_SIGTERM_WAIT_BEFORE_HANDLER = 3.0


class Living(Protocol):
    def _close(self, status: Status, at_most: float | None = None, unused_ok: bool = False) -> None: ...
    def _interrupt(self, at_most: float) -> None: ...
    def _disown(self) -> None: ...


_open: dict[Living, object] = {}  # each with the uncaught exception that was already there when it began
_earlier: Any = None
_finalizer: Any = None


def enrol(run: Living) -> None:
    """Call again after importing an SDK: exit hooks run in reverse, and ours must come before the SDK's."""
    global _earlier, _finalizer
    _open.setdefault(run, getattr(sys, "last_value", None))
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() is not None and _finalizer is None:  # a forked worker skips atexit
        _finalizer = multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)
    if _earlier is None and threading.current_thread() is threading.main_thread():
        current = signal.getsignal(signal.SIGTERM)
        if current not in (None, signal.SIG_IGN, _on_sigterm):
            _earlier = signal.signal(signal.SIGTERM, _on_sigterm)


def withdraw(run: Living) -> None:
    _open.pop(run, None)
    if not _open:
        _restore_handler()


def _restore_handler() -> None:
    global _earlier
    if threading.current_thread() is threading.main_thread():
        if signal.getsignal(signal.SIGTERM) is _on_sigterm:
            signal.signal(signal.SIGTERM, _earlier or signal.SIG_DFL)
            _earlier = None
        elif signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            _earlier = None


def status_of(error: BaseException | None) -> Status:
    if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "SIGTERMException":  # the latter is Lightning's
        return "killed"
    return "finished" if error is None or (isinstance(error, SystemExit) and not error.code) else "failed"


def _at_exit() -> None:
    at_most = None
    for run, earlier_error in list(_open.items()):
        error = getattr(sys, "last_value", None)
        if error is earlier_error or hasattr(sys, "ps1"):  # at a prompt, an exception does not end the program
            error = sys.exc_info()[1]
        try:
            with suppress(RuntimeError):  # UNILOG_STRICT has nobody left to raise to
                run._close(status_of(error), at_most, unused_ok=True)
        except KeyboardInterrupt:
            at_most = 0.5


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    earlier = _earlier
    # If another handler has called this one, as Lightning's does, ending the process is up to that one.
    fatal = not callable(earlier) and signal.getsignal(number) is _on_sigterm
    for run in list(_open):
        with suppress(Exception):
            if fatal:
                run._close("killed", _SIGTERM_WAIT, unused_ok=True)
            else:
                run._interrupt(_SIGTERM_WAIT_BEFORE_HANDLER)
    if callable(earlier):
        earlier(number, frame)
    elif fatal:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _after_fork() -> None:
    global _finalizer
    for run in _open:
        run._disown()
    _open.clear()
    _finalizer = None
    _restore_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
