"""Ends open runs when the process does: at exit and on SIGTERM. A forked child leaves them alone."""

from __future__ import annotations

import atexit
import importlib
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from contextlib import suppress
from typing import Any, Protocol

from unilog.journal.entries import Status
from unilog.run import sigterm
from unilog.util.notices import describe, tell

_SIGTERM_WAIT = 10.0  # schedulers allow about 30 s, and the trainer needs its share for a checkpoint
_SIGTERM_WAIT_BEFORE_HANDLER = 3.0


class Living(Protocol):
    def _close(self, status: Status, at_most: float | None = None, unused_ok: bool = False) -> None: ...
    def _interrupt(self, at_most: float) -> None: ...
    def _disown(self) -> None: ...


_open: dict[Living, tuple[object, object]] = {}  # each with the exceptions that were already there when it began
_finalizer: Any = None


def enrol(run: Living) -> None:
    """Call again after importing an SDK: exit hooks run in reverse, and ours must come before the SDK's."""
    global _finalizer
    if run not in _open:
        importlib.import_module("filelock")  # a run may be opened as late as exit, when importing it would fail
        _open[run] = _errors()
        hear_sigterm()
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() is not None and _finalizer is None:  # a forked worker skips atexit
        _finalizer = multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)


def hear_sigterm() -> None:
    sigterm.hear(_on_sigterm)


def _on_sigterm(fatal: bool) -> None:
    for run in list(_open):
        with suppress(Exception):
            if fatal:
                run._close("killed", _SIGTERM_WAIT, unused_ok=True)
            else:
                run._interrupt(_SIGTERM_WAIT_BEFORE_HANDLER)


def withdraw(run: Living) -> None:
    _open.pop(run, None)
    if not _open:
        sigterm.stop_hearing()


def _errors() -> tuple[BaseException | None, BaseException | None]:
    """The exception that is being handled, and the last uncaught one."""
    return sys.exc_info()[1], getattr(sys, "last_value", None)


def status_now(run: Living, exiting: bool = False) -> Status:
    """For a run that is closed in a ``finally`` or ``except`` block, or at exit."""
    handled, uncaught = (None if error in _open.get(run, ()) else error for error in _errors())
    exiting = exiting or not threading.main_thread().is_alive()
    fatal = exiting and not hasattr(sys, "ps1")  # at a prompt, an exception does not end the program
    return status_of((uncaught if fatal else None) or handled)


def status_of(error: BaseException | None) -> Status:
    if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "SIGTERMException":  # the latter is Lightning's
        return "killed"
    harmless = isinstance(error, StopIteration | GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    return "finished" if error is None or harmless else "failed"


def _at_exit() -> None:
    at_most = None
    for run in list(_open):
        try:
            run._close(status_now(run, exiting=True), at_most, unused_ok=True)
        except Exception as error:  # there is nobody left to raise to
            tell(logging.WARNING, f"Closing the run at exit failed: {describe(error)}")
        except KeyboardInterrupt:
            at_most = 0.5


def _after_fork() -> None:
    global _finalizer
    for run in _open:
        run._disown()
    _open.clear()
    _finalizer = None
    sigterm.stop_hearing(forked=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
