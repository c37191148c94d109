"""A guest: it adds values to a run that another process may be writing."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from unilog.backends import Backend
from unilog.delivery import sync
from unilog.delivery.cursor import pull_back
from unilog.delivery.mirror import Courier, visiting
from unilog.delivery.servers import sync_command
from unilog.journal.bucket import inbox
from unilog.journal.calls import Alert, Barrier, Call, End, Flush, HParamsChange, Item, PassEnd, Scope
from unilog.journal.folder import AlreadyOpenError
from unilog.journal.guests import GuestCall, GuestFile, waiting
from unilog.journal.identity import Identity
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.loggables import HParams, Text, Value
from unilog.loggables.hparams import flatten
from unilog.run.options import Options
from unilog.util import remote
from unilog.util.addresses import is_mirrored, shown
from unilog.util.alerts import ALERTS
from unilog.util.notices import Notices
from unilog.writing.appender import Appender
from unilog.writing.encoder import Encoding
from unilog.writing.rules import Rules
from unilog.writing.sums import Sum, Sums

_POLL = 0.05


class GuestCalls:
    """Turns items into the lines of a guest's file, which it gives to `send`. Their media go into `folder`."""

    def __init__(self, folder: Path, notices: Notices, send: Callable[[Sequence[GuestCall]], None]) -> None:
        self._folder = folder
        self._notices = notices
        self._send = send
        self._sums = Sums(notices)
        self._complete = True  # no value has come since the guest last said that all is complete

    def write(self, items: Sequence[Item]) -> None:
        lines: list[GuestCall] = []
        for item in self._sums.among(items):
            if isinstance(item, Call):
                self._add_call(item, lines)
            elif isinstance(item, Sum):
                self._add_value(item.call, item.key, item.value, lines, item.grew)
            elif isinstance(item, Alert):
                lines.append(GuestCall(item.time, Scope(None, "point"), media={ALERTS: Text(item.text).model_dump()}))
                self._complete = False
            elif isinstance(item, PassEnd | Flush | End) and not self._complete:
                lines.append(GuestCall(item.time, Scope(None, "point"), done=True))
                self._complete = True
            elif isinstance(item, HParamsChange) and not item.auto:
                self._refuse_hparams()
        self._append(lines)

    def _add_call(self, call: Call, lines: list[GuestCall]) -> None:
        step = call.step if call.scope.explicit else None
        if call.numbers:
            lines.append(GuestCall(call.time, call.scope, step, call.weight, call.pass_number, call.numbers))
        for key, value in call.pending.objects.items() if call.pending else ():
            if isinstance(value, HParams):
                self._refuse_hparams()
            else:
                self._add_value(call, key, value, lines)
        self._complete = False

    def _add_value(self, call: Call, key: str, value: Value, lines: list[GuestCall], grew: bool = False) -> None:
        self._append(lines)  # they must not wait for the encoding
        encoding = Encoding(call, key, value, nbytes=0)
        encoding.run(self._folder, self._notices)
        if encoding.stored is not None:
            step = call.step if call.scope.explicit else None
            media = {key: encoding.stored}
            lines.append(GuestCall(call.time, call.scope, step, pass_number=call.pass_number, media=media, grew=grew))
        elif encoding.disk_error is not None:
            self._notices.skipped(key, encoding.disk_error)

    def _refuse_hparams(self) -> None:
        self._notices.problem("joined", "A guest or a sharer adds values only, not hyperparameters.")

    def _append(self, lines: list[GuestCall]) -> None:
        if lines:
            self._send(lines)
        lines.clear()


class GuestSink:
    """Appends to a file of its own. Whoever holds the journal copies from that; if nobody does, the guest itself."""

    is_new = False
    backlog = 0

    def __init__(self, folder: Path, identity: Identity, options: Options, notices: Notices) -> None:
        self.identity = identity
        self._folder = folder
        self._options = options
        self._notices = notices
        self._file = GuestFile(folder)
        self._calls = GuestCalls(folder, notices, self._append)
        self._copied = 0  # how much of the file is known to be in the journal
        self._delivered = 0
        self.found = self.summary.progress()
        self._courier = Courier(folder, self._file, options.timeout) if is_mirrored(folder) else None

    @property
    def summary(self) -> Summary:
        return Summary.load(self._folder)

    def write(self, items: Sequence[Item]) -> bool:
        self._calls.write(items)
        if self._courier is None:  # else only a look at the bucket tells whether the journal is free
            self._copy_if_free()
        for item in items:
            if isinstance(item, Barrier):
                item.reached()
        return False

    def _append(self, lines: Sequence[GuestCall]) -> None:
        try:
            self._file.append(lines)
        except OSError as error:
            self._notices.problem("disk", f"Cannot write to {self._folder}: {error}. Values are lost until that works.")

    def _copy_if_free(self) -> None:
        if self._copied < self._file.size and (summary := _take_in_guests(self._folder, self._notices)) is not None:
            self._copied = summary.guests.get(self._file.writer, 0)

    def subscribe(self, listener: Backend) -> None:
        self._notices.problem("subscribe", "A guest (from unilog.join) has no windows, so its subscribers get nothing.")

    def back_up(self) -> None:
        if self._courier is not None and not self._courier.wait(self._options.timeout):
            command = sync_command(self._folder, self.summary.backends.values())
            message = f"{shown(self._folder)} has not got this guest's values. If that stays so, run: {command}"
            self._notices.problem("bucket", message)

    def deliver(self, at_most: float | None, patient: bool) -> None:
        self._deliver(at_most, is_last=False)

    def _deliver(self, at_most: float | None, is_last: bool) -> None:
        """A process that holds the run delivers what it has copied. Otherwise that falls to the guest."""
        size = self._file.size
        if self._delivered == size:
            return
        timeout = self._options.timeout if at_most is None else min(self._options.timeout, at_most)
        self.back_up()
        if self._courier is not None and not self._courier.wait(at_most=0):
            return
        with visiting(self._folder, timeout, waits=is_last and at_most is None) as visit:
            if not visit.is_elsewhere:
                self._deliver_here(size, timeout)

    def _deliver_here(self, size: int, timeout: float) -> None:
        self._copy_if_free()
        summary = self._wait_until_copied(size, time.monotonic() + max(timeout, 1))
        if self._copied < size:
            message = (
                f"The process that holds the run has not taken this guest's values. They wait in {self._folder}. "
                f"Once it has ended, run: {sync_command(self._folder, summary.backends.values())}"
            )
            self._notices.emit(logging.WARNING, message)
        elif summary.is_alive(self._folder) or sync.deliver(self._folder, timeout):
            self._delivered = size

    def _wait_until_copied(self, size: int, deadline: float) -> Summary:
        summary = self.summary
        while summary.guests.get(self._file.writer, 0) < size and time.monotonic() < deadline:
            time.sleep(_POLL)
            self._copy_if_free()
            summary.catch_up(self._folder)
        self._copied = summary.guests.get(self._file.writer, 0)
        return summary

    def close(self, at_most: float | None, discard: bool = False) -> None:
        self._deliver(at_most, is_last=True)
        if self._courier is not None:
            self._courier.stop()
        if self._copied == self._file.size:
            self._file.remove()


def add_tags(folder: Path, tags: Mapping[str, str], timeout: float) -> bool:
    """Tag a live or ended run. False if the tags still wait in its inbox, for whoever next holds the journal."""
    masked = {name: str(value) for name, value in flatten(tags).items()}
    file = GuestFile(folder)
    file.append([GuestCall(time.time(), Scope(None, "point"), tags=masked)])
    if is_mirrored(folder):
        remote.patiently(lambda: inbox.send(folder, file.writer, 0, file.size, remote.Progress()))
    with visiting(folder, remote.PATIENCE) as visit:
        return visit.is_elsewhere or _wait_until_taken(folder, file, timeout)


def _wait_until_taken(folder: Path, file: GuestFile, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    summary = Summary.load(folder)
    while True:
        if not summary.is_alive(folder):
            take_in_leftovers(folder)
        summary = Summary.load(folder)
        if summary.guests.get(file.writer, 0) >= file.size:
            file.remove()
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL)


def take_in_leftovers(folder: Path) -> None:
    """Copy into the journal what guests had left uncopied when they died."""
    notices = Notices()
    with notices.guard(f"Reading what guests left in {folder}"):
        if waiting(folder, {}) and waiting(folder, Summary.load(folder).guests):
            _take_in_guests(folder, notices)


def _take_in_guests(folder: Path, notices: Notices) -> Summary | None:
    """Copy the guests' values into a journal that nobody holds. None if somebody does."""
    try:
        writer = Writer(folder, notices, wait=0)
    except AlreadyOpenError:
        return None
    with closing(writer):
        pull_back(folder, writer.summary.offset)
        Appender(writer, Rules(), notices).take_in_guests()
    return writer.summary
