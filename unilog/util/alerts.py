"""Passes a run's alerts to the user's function, where that can hold up neither the training nor the journal."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from unilog.util.threads import start_thread

ALERTS = "alerts"
"""The text series that holds them."""
OnAlert = Callable[[str], object]
_WAITING = 1_000


class Messenger:
    """It has a thread only while there are alerts to pass on. `failed` hears of the function's errors."""

    def __init__(self, failed: Callable[[BaseException], None]) -> None:
        self._failed = failed
        self._function: Callable[[], OnAlert | None] | None = None
        self._texts: deque[str] = deque(maxlen=_WAITING)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Messenger, (self._failed,)

    def listen(self, function: OnAlert, weakly: bool) -> None:
        self._function = weakref.ref(function) if weakly else lambda: function

    def post(self, text: str) -> None:
        if self._function is None:
            return
        with self._lock:
            self._texts.append(text)
            self._thread = self._thread or start_thread("alerts", self._pass_on)
            too_late_for_threads = self._thread is None
        if too_late_for_threads:
            self._pass_on()

    def _pass_on(self) -> None:
        while (text := self._next()) is not None:
            try:
                self._take_function()(text)
            except (Exception, SystemExit) as error:
                self._failed(error)

    def _take_function(self) -> OnAlert:
        while self._function is None or (function := self._function()) is None:
            time.sleep(0.01)  # its `Listener` is being collected, and is about to hand it over
        return function

    def _next(self) -> str | None:
        with self._lock:
            if self._texts:
                return self._texts.popleft()
            self._thread = None
            return None

    def wait(self, seconds: float) -> None:
        """Until the function has had all alerts so far."""
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(max(seconds, 0))


class Listener:
    """Holds the user's function on behalf of the `Run`, since it may refer to that `Run` or to its trainer.

    Exit hooks lead to the messenger. So it takes the function over only once the `Run` is garbage, and due to close.
    """

    def __init__(self, function: OnAlert, messenger: Messenger) -> None:
        self.function = function
        self._messenger = messenger
        messenger.listen(self, weakly=True)

    def __call__(self, text: str) -> object:
        return self.function(text)

    def __del__(self) -> None:
        self._messenger.listen(self.function, weakly=False)
