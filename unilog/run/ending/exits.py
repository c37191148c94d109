"""Ends the runs that nobody closes: at exit, on SIGTERM, and once their owner is gone. A forked child ends none."""

from __future__ import annotations

import atexit
import functools
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from unilog.run.ending import exit_code, sigterm
from unilog.run.ending.outcome import Ending, Outcome
from unilog.util.notices import describe, tell
from unilog.util.threads import start_thread

_SIGTERM_WAIT = 10.0  # schedulers allow about 30 s, and the trainer needs its share for a checkpoint
_SIGTERM_WAIT_BEFORE_HANDLER = 3.0


class Living(Protocol):
    """What this module asks of a run's `Lifecycle`."""

    outcome: Outcome

    @property
    def folder(self) -> Path: ...
    @property
    def is_open(self) -> bool: ...
    @property
    def is_guest(self) -> bool: ...
    @property
    def is_closing_here(self) -> bool: ...
    def close(self, seen: Ending, at_most: float | None = None, deliberate: bool = True) -> None: ...
    def interrupt(self, at_most: float) -> None: ...
    def undo_provisional(self) -> None: ...
    def disown(self) -> None: ...


@dataclass
class _Entry:
    earlier_errors: tuple[BaseException | None, ...]
    """Those that were there before the run began, and so are not its own."""
    followed: bool = False
    """A later run has begun."""
    dropped: bool = False
    """Nobody holds its `Run` any more."""
    travels: bool = False
    """A forked worker may train it."""


_runs: dict[Living, _Entry] = {}
_finalizer: multiprocessing.util.Finalize | None = None


def register(run: Living) -> None:
    if run not in _runs:
        note_beginning(run)
        _runs[run] = _Entry(_errors())
        hear_sigterm()
        exit_code.listen()
    go_first()


def go_first() -> None:
    """Call after importing an SDK: exit hooks run in reverse, and ours must come before the SDK's."""
    global _finalizer
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() is not None and _finalizer is None:  # a forked worker skips atexit
        _finalizer = multiprocessing.util.Finalize(None, close_all, exitpriority=100)


def withdraw(run: Living) -> None:
    _runs.pop(run, None)
    if not _runs:
        sigterm.stop_hearing()
        exit_code.stop_listening()


def let_travel(run: Living) -> None:
    if run in _runs:
        _runs[run].travels = True


# One run after another


def note_beginning(run: Living) -> None:
    """`run` is created, or begins to train. Errors from now on are not those of the runs that are done."""
    for other, entry in list(_runs.items()):
        if other is not run:
            other.outcome.supersede()
            entry.followed = True
            if entry.dropped:
                _close_in_background(other)


def close_with(owner: object, run: Living) -> None:
    """Close `run` once `owner` is garbage. A plain loop's waits for a later run, or else takes its status from exit."""
    weakref.finalize(owner, _dropped, run).atexit = False


def _dropped(run: Living) -> None:
    if (entry := _runs.get(run)) is not None:
        entry.dropped = True
        if entry.followed or run.outcome.is_resting:
            _close_in_background(run)


def _close_in_background(run: Living) -> None:
    """The garbage collector may have interrupted any thread, holding any lock."""
    start_thread("closer", functools.partial(close_quietly, run, Ending(), None))


def resting_in(folder: Path) -> list[Living]:
    """This process's runs that hold `folder` open, although their framework is done."""
    holders = [run for run in list(_runs) if run.is_open and not run.is_guest and run.folder == folder]
    return [run for run in holders if run.outcome.is_resting]


def close_resting(folder: Path) -> None:
    for run in resting_in(folder):
        run.close(Ending())


def close_dropped(folder: Path) -> None:
    """A run that nobody holds any more must not keep its folder from the next."""
    for run, entry in list(_runs.items()):
        if entry.dropped and not run.is_guest and run.folder == folder:
            close_quietly(run, Ending(), None)


# The end of the process


def ending_now(run: Living, exiting: bool = False) -> Ending:
    """The ending that the errors at hand give a run, in a ``finally`` or ``except`` block, or at exit."""
    earlier = _runs[run].earlier_errors if run in _runs else ()
    handled, uncaught = (None if error in earlier else error for error in _errors())
    exiting = exiting or not threading.main_thread().is_alive()
    if exiting and not hasattr(sys, "ps1"):  # at a prompt, an exception does not end the program
        return Ending.of(uncaught or exit_code.fatal_exit() or handled)
    return Ending.of(handled)


def _errors() -> tuple[BaseException | None, ...]:
    """The exception that is being handled, and the last uncaught one."""
    return sys.exc_info()[1], getattr(sys, "last_value", None)


def close_all(at_most: float | None = None) -> None:
    for run in list(_runs):
        try:
            close_quietly(run, ending_now(run, exiting=True), at_most)
        except KeyboardInterrupt:
            at_most = 0.5


def _at_exit() -> None:
    """Close all runs, and keep the exit code of Ctrl-C.

    Python dies by SIGINT only if the last code that it ran from a string was interrupted. Making a dataclass runs such
    code, so a late import while closing would turn that into exit code 1.
    """
    close_all()
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def close_quietly(run: Living, seen: Ending, at_most: float | None) -> None:
    try:
        run.close(seen, at_most, deliberate=False)
    except Exception as error:  # there is nobody to raise to
        tell(logging.WARNING, f"Closing the run failed: {describe(error)}")


def hear_sigterm() -> None:
    sigterm.hear(_on_sigterm, is_busy=lambda: any(run.is_closing_here for run in list(_runs)))


def _on_sigterm(fatal: bool) -> None:
    for run in list(_runs):
        with suppress(Exception):
            if fatal:
                run.close(Ending("killed"), _SIGTERM_WAIT, deliberate=False)
            else:
                run.interrupt(_SIGTERM_WAIT_BEFORE_HANDLER)


def _before_fork() -> None:
    for run, entry in list(_runs.items()):
        if entry.travels and not run.is_open:
            run.undo_provisional()


def _after_fork() -> None:
    global _finalizer
    for run in _runs:
        run.disown()
    _runs.clear()
    _finalizer = None
    sigterm.stop_hearing(forked=True)
    exit_code.stop_listening()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
