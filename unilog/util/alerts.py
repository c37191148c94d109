"""Passes a run's alerts to the user's function, where that can hold up neither the training nor the journal."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable

from unilog.util.threads import Background

ALERTS = "alerts"
"""The text series that holds them."""
OnAlert = Callable[[str], object]
_WAITING = 1_000


class Messenger:
    """Calls the function with each alert, in the background. `failed` hears of the function's errors."""

    def __init__(self, failed: Callable[[BaseException], None]) -> None:
        self._failed = failed
        self._function: Callable[[], OnAlert | None] | None = None
        self._texts = Background("alerts", self._pass_on, most=_WAITING)

    def __reduce__(self) -> tuple[object, ...]:
        return Messenger, (self._failed,)

    def listen(self, function: OnAlert, weakly: bool) -> None:
        self._function = weakref.ref(function) if weakly else lambda: function

    def post(self, text: str) -> None:
        if self._function is not None:
            self._texts.put(text)

    def _pass_on(self, text: str) -> None:
        try:
            self._take_function()(text)
        except (Exception, SystemExit) as error:
            self._failed(error)

    def _take_function(self) -> OnAlert:
        while self._function is None or (function := self._function()) is None:
            time.sleep(0.01)  # its `Listener` is being collected, and is about to hand it over
        return function

    def wait(self, seconds: float) -> None:
        """Until the function has had all alerts so far."""
        self._texts.wait(seconds)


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
