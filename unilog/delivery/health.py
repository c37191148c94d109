"""Whether a delivery is getting anywhere, and the two lines that an outage is worth."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from unilog.backends.errors import CredentialsError, PermanentError
from unilog.util.notices import Notices, describe

_STALL = 10.0


class Health:
    """Written by the delivery loop, and read by whoever waits for it."""

    def __init__(self, label: str, notices: Notices) -> None:
        self.label = label
        self.offset = 0  # up to which the backend has been handed everything
        self.progress = 0  # rises whenever something was achieved
        self.trouble: str | None = None
        self.hopeless = False
        self.done = False
        self.link: str | None = None
        self.calling_since: float | None = None
        self.gauge: Callable[[], int] = lambda: 0  # the backend's own count of progress
        self._gauged = 0
        self._advanced = 0.0  # when that last rose
        self._notices = notices

    def failed(self, error: Exception) -> None:
        if not isinstance(error, PermanentError):
            self.hopeless = False
            self._begin(describe(error))
            return
        refused = isinstance(error, CredentialsError)
        if not self.hopeless:
            what = "refused the credentials" if refused else "cannot take this run"
            self._notices.problem(None, f"{self.label} {what}: {error}. The run is kept on disk for `unilog sync`.")
        self.trouble = "the credentials were refused" if refused else str(error)
        self.hopeless = True

    def succeeded(self) -> None:
        if self.trouble:
            self._notices.emit(logging.INFO, f"{self.label} is back, and is catching up.")
        self.trouble, self.hopeless = None, False

    def check_for_stall(self) -> None:
        if (gauged := self.gauge()) != self._gauged:
            self._gauged = gauged
            self._advanced = time.monotonic()
            self.progress += 1
        since = self.calling_since
        if since is not None and time.monotonic() - max(since, self._advanced) > _STALL:
            self._begin(f"no answer for {_STALL:.0f} s")

    def _begin(self, trouble: str) -> None:
        first, self.trouble = self.trouble is None, trouble
        if first:
            message = f"{self.label} is failing ({trouble}). Training goes on; the run is kept on disk and retried."
            self._notices.problem(None, message)
