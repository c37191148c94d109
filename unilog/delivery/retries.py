"""One thread's calls to a backend: made again until they succeed, with the two lines that an outage is worth."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unilog.backends import CredentialsError, PermanentError, Resend, StartOver
from unilog.delivery.health import Health, Trouble
from unilog.journal.folder import is_run
from unilog.util.notices import Notices, describe

_BACKOFF = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_HURRIED = 0.5  # the longest pause while someone is waiting
_STALL = 10.0
_QUIET_UPLOAD_FAILURES = 3  # by then, an outage of the whole tracker has shown in the writes


class Stopped(BaseException):
    """Delivery was given up."""


class Urgency:
    """How other threads hurry or stop a delivery, and hear when it has caught up."""

    def __init__(self, caught_up: Callable[[], None]) -> None:
        self.caught_up = caught_up
        self.hurry_until = 0.0
        self.gives_up = False  # at the first failure
        self.stopped = threading.Event()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler

    def hurry(self, seconds: float) -> None:
        """Someone is waiting: look at the journal now, and keep retries short."""
        self.hurry_until = time.monotonic() + seconds
        self._wakeups.put(None)

    def stop(self) -> None:
        self.stopped.set()
        self._wakeups.put(None)

    def idle(self, seconds: float) -> None:
        """There is nothing to do. Sleep, unless hurried."""
        self.caught_up()
        with suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)
        if self.stopped.is_set():
            raise Stopped


class Retrier:
    """Makes the calls to `open`, `write` and `close`, and keeps their `Trouble`."""

    def __init__(self, label: str, folder: Path, health: Health, urgency: Urgency, notices: Notices) -> None:
        self.label = label
        self.folder = folder
        self.health = health
        self.urgency = urgency
        self.notices = notices
        self._calling_since: float | None = None
        self.ended = False
        self._advanced = 0.0
        self._announced = False

    @property
    def trouble(self) -> Trouble:
        return self.health.writes

    def sleep(self, seconds: float) -> None:
        if self.urgency.stopped.wait(seconds) or self.ended:
            raise Stopped

    @contextmanager
    def calling(self) -> Iterator[None]:
        self.sleep(0)
        self._calling_since = time.monotonic()
        try:
            yield
        except SystemExit as error:  # it would end this thread in silence
            raise PermanentError("it called sys.exit") from error
        finally:
            self._calling_since = None

    def retry(self, action: Callable[[], object], proves_health: bool = True) -> None:
        """Call `action` until it succeeds. Unless it `proves_health`, that does not end an outage."""
        failures = 0
        while True:
            try:
                with self.calling():
                    action()
                break
            except (StartOver, Resend):
                raise
            except Exception as error:
                self.failed(error, failures)
                failures += 1
        self.health.progressed()
        if proves_health:
            self.succeeded()

    def failed(self, error: Exception, failures: int) -> None:
        """Report the error, and wait until the next try is due."""
        self.sleep(0)  # a call that was abandoned is no news
        self._report(error, failures)
        if self.urgency.gives_up:
            raise Stopped
        pause = _BACKOFF[-1 if self.trouble.lasting else min(failures, len(_BACKOFF) - 1)]
        began = time.monotonic()
        while (now := time.monotonic()) - began < pause:
            self.sleep(0.05)
            if not self.trouble.lasting and now < self.urgency.hurry_until and now - began >= _HURRIED:
                break

    def _report(self, error: Exception, failures: int) -> None:
        if not is_run(self.folder):
            self._note_lasting(f"cannot go on: {self.folder} was deleted or moved", "the run's folder is gone")
        elif isinstance(error, CredentialsError):
            self._note_lasting(f"refused the credentials: {error}", "the credentials were refused")
        elif isinstance(error, PermanentError):
            self._note_lasting(f"cannot go on: {error}", str(error) or type(error).__name__)
        else:
            self._note_outage(describe(error), failures)

    def succeeded(self) -> None:
        if self._announced:
            self.notices.emit(logging.INFO, f"{self.label} is back, and is catching up.")
        self._announced = False
        self.trouble.text = ""
        self.trouble.lasting = False

    def advanced(self) -> None:
        """The call under way is getting somewhere."""
        self.health.progressed()
        self._advanced = time.monotonic()

    def check_for_stall(self) -> None:
        since = self._calling_since
        if since is not None and time.monotonic() - max(since, self._advanced) > _STALL and not self.trouble.lasting:
            self._note_outage(f"no answer for {_STALL:.0f} s", 0)

    def _note_lasting(self, what: str, text: str) -> None:
        if not self.trouble.lasting:
            self._announce(f"{self.label} {what.rstrip('.')}. Training goes on.")
        self.trouble.text = text.rstrip(".")
        self.trouble.lasting = True

    def _note_outage(self, text: str, failures: int) -> None:
        self.trouble.text = text
        self.trouble.lasting = False
        if not self._announced and self._is_worth_telling(failures):
            self._announce(f"{self.label} is failing ({text}). Training goes on, and delivery is retried.")

    def _is_worth_telling(self, failures: int) -> bool:
        return True

    def _announce(self, message: str) -> None:
        self._announced = True
        self.notices.problem(None, message)


class UploadRetrier(Retrier):
    """Makes the calls to `upload`. It keeps quiet about an outage that the writes have too."""

    @classmethod
    def beside(cls, writes: Retrier) -> UploadRetrier:
        return cls(f"The file store of {writes.label}", writes.folder, writes.health, writes.urgency, writes.notices)

    @property
    def trouble(self) -> Trouble:
        return self.health.uploads

    def _is_worth_telling(self, failures: int) -> bool:
        return failures >= _QUIET_UPLOAD_FAILURES

    def _announce(self, message: str) -> None:
        if not self.health.writes:
            super()._announce(message)
