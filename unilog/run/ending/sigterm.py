"""Hears SIGTERM, also while the main thread is stuck in a collective and can run no Python handler."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType

from unilog.util.threads import start_thread

_STUCK = 2.0  # seconds after which a main thread that has not begun to handle the signal is not waited for
_watchdog: _Watchdog | None = None
_AnyHandler = Callable[[int, FrameType | None], object] | int | None


class _Handler:
    """Each holds the one that it replaced, since others' handlers may come between ours."""

    def __init__(self, act: Callable[[bool], None], is_busy: Callable[[], bool], earlier: _AnyHandler) -> None:
        self.act = act
        self.is_busy = is_busy
        self.earlier = earlier
        self.taken = threading.Lock()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # If another handler has called this one, as Lightning's does, ending the process is up to that one.
        in_front = signal.getsignal(number) is self
        if callable(self.earlier) or not in_front:
            self.act(False)
            if callable(self.earlier):
                self.earlier(number, frame)
        elif self.is_busy():  # the frame that this has interrupted must get on, so another thread waits for it
            start_thread("sigterm", self.wind_up_and_exit)
        elif self.wind_up():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            os._exit(128 + number)  # a container's first process survives that, and would train on with no run

    def wind_up(self) -> bool:
        """False if the other thread, main or watchdog, has begun to."""
        first = self.taken.acquire(blocking=False)
        if first:
            self.act(True)
        return first

    def wind_up_and_exit(self) -> None:
        """Only the main thread could restore the default action."""
        if self.wind_up():
            os._exit(128 + signal.SIGTERM)


class _Watchdog:
    """Python writes each signal's number to the wake-up socket at once, whatever the main thread is doing."""

    def __init__(self) -> None:
        self.reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)
        self.thread = start_thread("sigterm", self._watch)

    def _watch(self) -> None:
        with self.reader:
            while number := self.reader.recv(1):
                handler = signal.getsignal(signal.SIGTERM)
                if number[0] == signal.SIGTERM and isinstance(handler, _Handler) and not callable(handler.earlier):
                    time.sleep(_STUCK)
                    handler.wind_up_and_exit()


def hear(act: Callable[[bool], None], is_busy: Callable[[], bool]) -> None:
    """Go in front of the current handler. `act` is told whether the process ends right after it.

    `is_busy` says whether the main thread is in the middle of what `act` would do.
    """
    global _watchdog
    current = signal.getsignal(signal.SIGTERM)
    if _on_main_thread() and current not in (None, signal.SIG_IGN) and not isinstance(current, _Handler):
        signal.signal(signal.SIGTERM, _Handler(act, is_busy, current))
        if _watchdog is None and not callable(current):
            _watchdog = _Watchdog()
            if (theirs := signal.set_wakeup_fd(_watchdog.writer.fileno(), warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(theirs)  # an event loop's


def stop_hearing(forked: bool = False) -> None:
    global _watchdog
    if not _on_main_thread():
        return
    if isinstance(current := signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, current.earlier)
    watchdog = _watchdog
    _watchdog = None
    if watchdog is not None:
        if (theirs := signal.set_wakeup_fd(-1)) != watchdog.writer.fileno():
            signal.set_wakeup_fd(theirs)
        if watchdog.thread and not forked:
            watchdog.writer.shutdown(socket.SHUT_WR)
            watchdog.thread.join(0.1)
        watchdog.writer.close()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
