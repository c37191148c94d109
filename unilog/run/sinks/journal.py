"""One attempt at a run: this process holds the journal's lock, and feeds the backends."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from unilog.backends import Backend, RunInfo
from unilog.delivery.connection import DISCARD, FinishOrder
from unilog.delivery.cursor import pull_back
from unilog.delivery.deliveries import Deliveries
from unilog.delivery.mirror import Mirror, needs_mirror
from unilog.journal import fork, guests
from unilog.journal.calls import End, Flush, Item, Seek
from unilog.journal.entries import FORMAT, Carried, Start, StoredBackend
from unilog.journal.folder import remove_run
from unilog.journal.identity import Identity, Parent
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.run.ending import launcher
from unilog.run.options import Options, provenance
from unilog.run.resume import Opening
from unilog.run.sinks.attempt_files import AttemptFiles
from unilog.util import trees
from unilog.util.notices import Notices
from unilog.util.printing import Tap
from unilog.writing.appender import Appender

_GUESTS_TURN = 1.0  # seconds: sharers that write faster than they are copied must not hold up the run's own values
_LAST_UPLOAD = 3.0  # seconds, beyond those for the trackers, where a signal has made time short


class JournalSink:
    """Writes a run's journal, and starts and ends its deliveries."""

    def __init__(
        self, opening: Opening, options: Options, notices: Notices, flush: Callable[[], None], printed: Tap | None
    ) -> None:
        folder = opening.identity.folder(options.root)
        self.carried: Carried | None = None
        """The totals and best values at the last `take_stock`."""
        self._notices = notices
        self._flush = flush
        with ExitStack() as undo:
            self._writer = Writer(folder, notices)
            summary = self._writer.summary
            self._is_new = summary.start is None
            if self._is_new:
                undo.callback(remove_run, folder)
            undo.callback(self._writer.close)
            pull_back(folder, summary.offset)
            trees.sweep(folder)

            start = start_line(opening, options, summary)
            self.identity = Identity(start["id"], start["project"], start["name"])
            info = RunInfo(
                start["id"], start["name"], start["project"], folder, start["tags"],
                start_time=summary.created or start["time"], timeout=options.timeout,
                adopted=opening.adopted or summary.adopted, output="output" in options.capture.words,
                is_trial=options.is_trial,
            )  # fmt: skip
            self._deliveries = Deliveries(
                options.backends, notices, project=options.project, name=options.name, recorded=summary.backends
            )
            self._deliveries.enter(info, flush)
            start["backends"] = self._deliveries.targets()
            self._writer.append([start])

            if opening.parent is not None and opening.copies is not None:
                if summary.step:  # part of a copy, from an attempt that was killed
                    with closing(Appender(self._writer, options.rules, notices)) as appender:
                        appender.write([Seek(0, 0, time.time())])
                fork.copy_history(opening.copies, opening.parent.step, self._writer, notices)
            self.found = summary.progress()
            if opening.parent is not None:
                self._note_parent(opening.parent)
            self._writer.save_summary()
            self._appender = Appender(self._writer, options.rules, notices)
            self._attempt_files = AttemptFiles(self._writer, options.capture, printed, notices)
            self._deliveries.start(info)
            self._mirror = Mirror(folder, summary, notices, options.timeout) if needs_mirror(folder, summary) else None
            undo.pop_all()
        launcher.note_open(folder)

    def _note_parent(self, parent: Parent) -> None:
        epoch = self.summary.epoch
        self._writer.append([{"t": "seek", "step": parent.step, "epoch": epoch, "time": time.time(), "parent": parent}])

    @property
    def summary(self) -> Summary:
        return self._writer.summary

    @property
    def is_new(self) -> bool:
        return self._is_new

    @property
    def backlog(self) -> int:
        return self._appender.backlog

    def write(self, items: Sequence[Item]) -> bool:
        before = self._appender.progress
        if not self.summary.ended:
            ending = next((index for index, item in enumerate(items) if isinstance(item, End)), len(items))
            if flush := next((index + 1 for index, item in enumerate(items[:ending]) if isinstance(item, Flush)), 0):
                self._appender.write(items[: flush - 1])
                self._appender.take_in_guests(flushing=True, patience=10 * _GUESTS_TURN)
            self._appender.write(items[max(flush - 1, 0) : ending])
            self._appender.take_in_guests(patience=_GUESTS_TURN if ending == len(items) else math.inf)
            if additions := self._attempt_files.additions(items[:ending], ending < len(items)):
                self._appender.write(additions)
            items = items[ending:]
        if items:
            self._appender.write(items)
        self._look_after()
        if self.summary.series:  # until then a checkpoint may replace this run, and the links would lead nowhere
            self._deliveries.show_links()
        return self._appender.progress != before

    def _look_after(self) -> None:
        if self._mirror is not None:
            self._mirror.look_after()
            if self._mirror.is_overtaken:
                self._deliveries.abandon()
        self._deliveries.look_after()

    def take_stock(self) -> None:
        """A checkpoint is being saved. For the thread that writes, and also after the end."""
        with self._notices.guard("Working out the totals and best values"):
            self.carried = self._writer.carried()
        if self._mirror is not None and not self.summary.ended:
            self._writer.save_summary()

    def back_up(self) -> None:
        if self._mirror is not None:
            self._mirror.wait(self._mirror.timeout)

    def subscribe(self, listener: Backend) -> None:
        self._deliveries.subscribe(listener, self.summary.offset)

    def admit(self, backend: Backend) -> list[StoredBackend]:
        """Deliver to one more backend. The journal must be told of what this returns."""
        return self._deliveries.admit(backend, self._flush)

    def obstructed(self) -> list[Backend]:
        """The backends that are known to be down, or to refuse the run."""
        return self._deliveries.obstructed(self.summary.offset)

    def deliver(self, at_most: float | None, patient: bool) -> None:
        """The bucket comes first, as time may be short, and again at the end, for the cursors."""
        if self._mirror is not None:
            self._mirror.hurry()
        self._deliveries.wait(self.summary.offset, self.summary.step, at_most, patient)
        if self._mirror is not None:
            self._mirror.wait(at_most and min(at_most, _LAST_UPLOAD), patient)

    def await_links(self) -> None:
        """Wait until each tracker has the run that stands after this attempt's start and its rewinds."""
        summary = self.summary
        self._deliveries.await_offset(max([summary.attempts[-1].offset, *(one.offset for one in summary.rewinds)]) + 1)

    def close(self, at_most: float | None, discard: bool = False) -> None:
        summary = self.summary
        mirror = self._mirror
        launcher.note_closing(self._writer.folder)
        try:
            if mirror is not None and not discard:
                mirror.collect_guests()
                self._appender.take_in_guests()
                self._look_after()
            self._appender.close()
            guests.remove_shared(self._writer.folder, summary.guests)
        finally:
            self._attempt_files.close()
            self._writer.close()
            with ExitStack() as afterwards:
                if mirror is not None and discard:
                    afterwards.callback(mirror.discard)
                elif mirror is not None:
                    mirror.hurry()
                    afterwards.callback(mirror.close, at_most and min(at_most, _LAST_UPLOAD))
                status = DISCARD if discard else summary.marked or "killed"
                self._deliveries.finish(FinishOrder(summary.offset, status), summary.step, at_most)
        if discard:
            remove_run(self._writer.folder)


def start_line(opening: Opening, options: Options, summary: Summary, backends: Sequence[StoredBackend] = ()) -> Start:
    """The line that begins an attempt.

    Until it has trained a step, a later attempt leaves the run's command and commit, and a borrower all its tags.
    """
    identity = opening.identity
    origin = {name: value for name, value in provenance().items() if name not in options.tags}
    if summary.start is None:
        tags = {**origin, **options.tags}
    elif opening.borrowed:
        tags = summary.tags
        origin |= options.tags
    else:
        tags = {**summary.tags, **options.tags}
    line: Start = {
        "t": "start",
        "format": FORMAT,
        "id": identity.id,
        "project": identity.project,
        "name": identity.name if summary.start is None or options.name else summary.start["name"],
        "tags": tags if opening.parent is None else {**tags, **opening.parent.tags()},
        "step": summary.step,
        "epoch": summary.epoch,
        "time": time.time(),
        "host": socket.gethostname(),
        "backends": list(backends),
    }
    if summary.start is not None:
        line["origin"] = origin
    if opening.adopted:
        line["adopted"] = True
    return line
