"""Keeps a run's bucket up to date in the background, and all waiting for that."""

from __future__ import annotations

import functools
import logging
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from unilog.delivery.servers import sync_command
from unilog.journal.bucket import inbox, layout, push
from unilog.journal.bucket.fetch import fetch, is_written_elsewhere
from unilog.journal.bucket.listing import Listed
from unilog.journal.bucket.push import OvertakenError, Pusher
from unilog.journal.folder import is_locked, is_run, last_heard
from unilog.journal.guests import GuestFile
from unilog.journal.locate import runs_in
from unilog.journal.summary import Summary
from unilog.util import remote
from unilog.util.addresses import is_mirrored, shown
from unilog.util.notices import Notices, describe
from unilog.util.threads import start_thread

_FILES_EVERY = 2.0
_FIRST_DELAY = 1.0  # a checkpoint that is loaded right after `start` replaces the run before the bucket has seen it
_RETRY = 0.5
_LEAST_PATIENCE = 1.0
_EVENTS_RATE = 2**20  # bytes a second, at most, for event files, which are sent whole each time


class Pump:
    """Repeats a round of work on a thread of its own: every `period` seconds, and at once when someone asks."""

    def __init__(
        self, work: Callable[[remote.Progress, bool], None], period: float, delay: float = _FIRST_DELAY
    ) -> None:
        """`work` notes its progress, and is told whether someone waits for it."""
        self.progress = remote.Progress()
        self.is_behind = False
        """Someone has waited in vain, and no round has succeeded since."""
        self.error: Exception | None = None
        """Why the last round failed."""
        self.failing_since = math.inf
        self._work = work
        self._period = period
        self._asked = 0
        self._answered = 0
        self._is_stopped = False
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
        self._thread = start_thread("mirror", functools.partial(self._run, delay))

    def ask(self) -> Callable[[], bool]:
        """Returns what tells whether a round has succeeded since."""
        self._asked = ticket = self._asked + 1
        self._wakeups.put(None)
        if self._thread is None:  # Python starts none at exit
            self._round()
        return lambda: self._answered >= ticket

    def stop(self, wait: float = 0) -> None:
        self._is_stopped = True
        self._wakeups.put(None)
        if wait and self._thread is not None:
            self._thread.join(wait)

    def _run(self, pause: float) -> None:
        failures = 0
        while True:
            with suppress(queue.Empty):
                self._wakeups.get(timeout=max(pause, 0))
                while True:
                    self._wakeups.get_nowait()
            if self._is_stopped:
                return
            began = time.monotonic()
            self._round()
            failures = failures + 1 if self.error else 0
            pause = min(_RETRY * failures, self._period) if failures else began + self._period - time.monotonic()

    def _round(self) -> None:
        asked = self._asked
        try:
            self._work(self.progress, asked > self._answered)
        except Exception as error:
            self.error = error
            self.failing_since = min(self.failing_since, time.monotonic())
            self._is_stopped |= isinstance(error, OvertakenError)
        else:
            self.error = None
            self.failing_since = math.inf
            self.is_behind = False
            self._answered = asked


def _wait_for(pumps: Sequence[Pump], timeout: float, at_most: float | None, patient: bool) -> bool:
    """Whether each has done a round. Unless `patient`, one that is known to be behind is not waited for."""
    began = time.monotonic()
    answers = {pump: pump.ask() for pump in pumps}
    while late := [pump for pump, has_answered in answers.items() if not has_answered()]:
        waited = time.monotonic() - began
        if any(isinstance(pump.error, OvertakenError) for pump in late):
            return False
        for pump in late:
            if min(waited, pump.progress.silence()) > timeout or (at_most is not None and waited > at_most):
                pump.is_behind = True
        is_over = waited > timeout or (at_most is not None and waited > at_most)
        if (is_over or not patient) and all(pump.is_behind for pump in late):
            return False
        time.sleep(0.002 if waited < 0.2 else 0.02)
    return True


class Mirror:
    """The pumps of one run: for its journal, its files, and event files whose `log_dir` is an address."""

    def __init__(
        self, folder: Path, summary: Summary, notices: Notices, timeout: float, is_attempt: bool = True
    ) -> None:
        """Unless it `is_attempt`, it only finishes what others have begun."""
        self._folder = folder
        self._notices = notices
        self.timeout = max(timeout, _LEAST_PATIENCE)
        self._command = sync_command(folder, summary.backends.values())
        self._is_last = not is_attempt
        self._has_told = False
        self._pusher: Pusher | None = None
        self._files: list[Pump] = []
        self._journal: list[Pump] = []
        log_dirs = _log_dirs(summary)
        self._address = shown(folder if is_mirrored(folder) else log_dirs[0])
        events = [Pump(_Events(one, summary.created).push, layout.PERIOD) for one in log_dirs]
        if is_mirrored(folder):
            pusher = self._pusher = Pusher(folder, is_attempt)
            self._files = [Pump(functools.partial(_push_files, pusher, kind), _FILES_EVERY) for kind in layout.KINDS]
            work = functools.partial(self._push_journal, pusher)
            self._journal = [Pump(work, layout.PERIOD, _FIRST_DELAY if len(summary.attempts) == 1 else 0)]
        self._pumps = [*self._files, *self._journal, *events]

    def _push_journal(self, pusher: Pusher, progress: remote.Progress, is_asked: bool) -> None:
        """Lines wait a moment for their media, but never for long."""
        has_media = self._files[0].ask()
        deadline = time.monotonic() + _RETRY
        while not has_media() and time.monotonic() < deadline:
            time.sleep(0.002)
        pusher.push_journal(progress, with_summary=is_asked, is_last=self._is_last)

    @property
    def is_overtaken(self) -> bool:
        return any(isinstance(pump.error, OvertakenError) for pump in self._journal)

    def hurry(self) -> None:
        for pump in (*self._files, *self._journal):
            pump.ask()

    def look_after(self) -> None:
        """Report trouble that lasts, and its end."""
        if self.is_overtaken:
            self._stop()
            self._notices.warn(
                "overtaken",
                f"Another attempt has gone on with {self._address}. What this process adds from now on reaches "
                f"neither the bucket nor the trackers, and stays in {self._folder}.",
            )
        elif any(time.monotonic() - pump.failing_since > self.timeout for pump in self._pumps):
            self._tell()
        elif self._has_told and not any(pump.error or pump.is_behind for pump in self._pumps):
            self._has_told = False
            self._notices.emit(logging.INFO, f"{self._address} has caught up.")

    def wait(self, at_most: float | None = None, patient: bool = False) -> bool:
        """Until the bucket has all so far, for as long as it makes progress. Returns whether it has."""
        return self._reported(_wait_for(self._pumps, self.timeout, at_most, patient))

    def _reported(self, is_whole: bool) -> bool:
        if not is_whole and not self.is_overtaken:
            self._tell()
        else:
            self.look_after()
        return is_whole

    def _tell(self) -> None:
        if not self._has_told:
            self._has_told = True
            errors = [pump.error for pump in self._pumps if pump.error is not None]
            why = _explained(errors[0]) if errors else "It is slow, or does not answer."
            self._notices.problem(
                None,
                f"{self._address} has not got all of the run. {why} The run is safe on this machine's disk. If it "
                f"ends before the bucket has caught up, run: {self._command}",
            )

    def collect_guests(self) -> None:
        """A last look for guests' calls, before the journal is closed."""
        if self._pusher is not None and not any(pump.error or pump.is_behind for pump in self._journal):
            with suppress(OSError):
                inbox.collect(self._folder, _LEAST_PATIENCE)

    def close(self, at_most: float | None = None) -> bool:
        """Returns whether the bucket has everything. Nobody may write the folder any more."""
        try:  # the journal's last round comes after the files, since it removes the checkpoints that they replace
            has_files = _wait_for(self._files, self.timeout, at_most, patient=True)
            self._is_last = True
            others = [pump for pump in self._pumps if pump not in self._files]
            left = None if at_most is None and has_files else max(at_most or 0, _LEAST_PATIENCE)
            is_whole = self._reported(_wait_for(others, self.timeout, left, patient=True) and has_files)
        finally:
            self._stop()
        if is_whole and self._pusher is not None:
            self._pusher.mark_complete()
        return is_whole

    def discard(self) -> None:
        """The run turns out not to be needed."""
        self._stop(wait=_LEAST_PATIENCE)
        if self._pusher is not None and self._pusher.has_begun:
            with suppress(OSError):
                remote.patiently(lambda: push.remove(self._folder, spares_others=True), self.timeout)

    def _stop(self, wait: float = 0) -> None:
        for pump in self._pumps:
            pump.stop(wait)


class Courier:
    """Takes a guest's calls to the run's bucket, and keeps the guest's copy of the run up to date."""

    def __init__(self, folder: Path, file: GuestFile, timeout: float) -> None:
        self._folder = folder
        self._file = file
        self._sent = 0
        self._timeout = max(timeout, _LEAST_PATIENCE)
        self._pump = Pump(self._send, layout.PERIOD, layout.PERIOD)

    def _send(self, progress: remote.Progress, is_asked: bool) -> None:
        if (size := self._file.size) > self._sent:
            inbox.send(self._folder, self._file.writer, self._sent, size, progress)
            self._sent = size
        if not is_asked:
            fetch(self._folder, self._timeout)

    def wait(self, at_most: float | None) -> bool:
        """Returns whether the bucket has all calls so far."""
        return self._sent == self._file.size or _wait_for([self._pump], self._timeout, at_most, patient=False)

    def stop(self) -> None:
        self._pump.stop()


def _push_files(pusher: Pusher, kind: str, progress: remote.Progress, is_asked: bool) -> None:
    pusher.push_files(kind, progress)


def _explained(error: Exception) -> str:
    return str(error) if isinstance(error, remote.UnreachableError) else f"{describe(error)}."


def _log_dirs(summary: Summary) -> list[Path]:
    """Only those that this machine has a stand-in for, which a folder from elsewhere cannot bring about."""
    given = (backend["settings"].get("log_dir") for backend in summary.backends.values())
    return [Path(one) for one in given if isinstance(one, str) and is_mirrored(Path(one)) and Path(one).is_dir()]


def needs_mirror(folder: Path, summary: Summary) -> bool:
    return is_mirrored(folder) or any(_log_dirs(summary))


class _Events:
    """The event files that a run writes into the stand-in for a `log_dir`. TensorBoard reads only whole files."""

    def __init__(self, folder: Path, since: float) -> None:
        self._folder = folder
        self._since = since - 1
        self._sent: dict[Path, tuple[int, int]] = {}
        self._next = 0.0

    def push(self, progress: remote.Progress, is_asked: bool) -> None:
        if not is_asked and time.monotonic() < self._next:
            return
        stats = {path: path.stat() for path in self._folder.rglob("*tfevents*")}
        stamps = {path: (one.st_size, one.st_mtime_ns) for path, one in stats.items() if one.st_mtime >= self._since}
        changed = [path for path, stamp in stamps.items() if self._sent.get(path) != stamp]
        remote.each(lambda path: remote.write(path, path.read_bytes()), changed, math.inf, progress)
        if stamps.keys() != self._sent.keys():  # after a rewind, the run's curves are in a file of another name
            endings = {tuple(path.suffixes[-2:]) for path in stamps if path.suffix == ".unilog"}
            for path in (remote.child(self._folder, name) for name in remote.sizes(self._folder)):
                if tuple(path.suffixes[-2:]) in endings and path not in stats:
                    remote.delete(path)
        self._sent = stamps
        self._next = time.monotonic() + sum(stamps[path][0] for path in changed) / _EVENTS_RATE


@dataclass
class Visit:
    """Work on a run by a process that does not train it: a sync, a tag, a guest's values."""

    is_elsewhere: bool = False
    """Another machine is writing the run, so this one must leave its journal alone."""
    is_stored: bool = True
    """After the visit: whether the bucket has all that the folder has."""


@contextmanager
def visiting(folder: Path, timeout: float, waits: bool = True) -> Iterator[Visit]:
    """Fetches a run first, and sends what has changed afterwards. A bucket that is down only gives a warning."""
    visit = Visit()
    notices = Notices()
    if is_mirrored(folder):
        try:
            visit.is_elsewhere = fetch(folder, timeout) and is_written_elsewhere(folder, timeout, waits)
        except remote.UnreachableError as error:
            notices.emit(logging.WARNING, f"{shown(folder)} has not got all of the run. {error}")
            visit.is_stored = False
            visit.is_elsewhere = bool(last_heard(folder)) and not Summary.load(folder).ended
    before = push.read_cursors(folder)
    yield visit
    if visit.is_elsewhere or not visit.is_stored or not is_run(folder):
        return
    summary = Summary.load(folder)
    has_news = not is_mirrored(folder) or push.has_news(folder) or push.read_cursors(folder) != before
    if has_news and needs_mirror(folder, summary) and not is_locked(folder):
        summary.refresh(folder)
        visit.is_stored = Mirror(folder, summary, notices, timeout, is_attempt=False).close()


@contextmanager
def fetching(roots: Sequence[Path]) -> Iterator[None]:
    """Keeps the local copies of the runs at some addresses up to date meanwhile."""
    seen: dict[Path, Listed | None] = {}

    def refresh(progress: remote.Progress, is_asked: bool) -> None:
        for root in roots:
            for folder, listed in runs_in(root).items():
                if listed is not None and (listed.is_alive or listed != seen.get(folder)):
                    fetch(folder)
                    seen[folder] = listed

    refresh(remote.Progress(), False)
    pump = Pump(refresh, layout.PERIOD, layout.PERIOD)
    try:
        yield
    finally:
        pump.stop()
