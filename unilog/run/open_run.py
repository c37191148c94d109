"""An open run's router and collector, and all waiting for them."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable

from unilog.backends import Backend
from unilog.distributed.merger import GRACE
from unilog.journal.calls import Barrier, End, Flush, Note
from unilog.journal.entries import Carried, Status
from unilog.recording import inbox
from unilog.recording.collector import Collector
from unilog.recording.recorder import Recorder
from unilog.run.ending.outcome import Ending, Outcome
from unilog.run.observer import Observer
from unilog.run.opener import Opener
from unilog.run.options import Options
from unilog.run.router import Router
from unilog.run.sinks.guest import GuestSink
from unilog.run.sinks.journal import JournalSink
from unilog.run.sinks.sharer import SharerSink
from unilog.util.notices import Notices


class OpenRun:
    """What works in the background from a run's opening until it ends or is handed over. It takes no lock."""

    def __init__(
        self, opener: Opener, recorder: Recorder, outcome: Callable[[], Outcome], options: Options, notices: Notices
    ) -> None:
        self.router = Router(opener, options, notices)
        self.collector = Collector(recorder.inbox, self.router, notices, options.timeout, self._notes)
        self._observer = Observer(recorder, outcome, options, notices)
        self._recorder = recorder
        self._notices = notices
        self._timeout = options.timeout
        self._stuck_at: int | None = None  # the collector's progress when waiting for it last failed

    def _notes(self) -> list[Note]:
        sink = self.router.sink
        if isinstance(sink, GuestSink | SharerSink) or self.router.is_paused:
            return []
        return self._observer.notes(leads=sink is not None)

    def abort(self) -> None:
        """The run cannot go on, and nothing more is written."""
        self._observer.close()
        self.collector.stop(wait=0)

    def subscribe(self, listener: Backend) -> None:
        """It gets what is logged from now on."""
        if (sink := self.router.sink) is not None:
            self._recorder.inbox.put(Barrier(functools.partial(sink.subscribe, listener), media=False))

    def secure(self) -> None:
        """Wait until all so far is on disk. Other ranks may be waiting for this one, so they get little time."""
        if self.router.settled:
            self._drain(GRACE if self.router.has_ranks else None, durable=True)

    def save(self) -> Carried | None:
        """`secure` the run for a checkpoint. Returns its totals and best values, if this process writes it."""
        sink = self.router.sink
        if isinstance(sink, JournalSink):
            self._recorder.inbox.put(Barrier(sink.take_stock, media=False))
        self.secure()
        if sink is not None:
            sink.back_up()
        return sink.carried if isinstance(sink, JournalSink) else None

    def flush(self, status: Status | None, at_most: float | None, patient: bool) -> None:
        if self.router.is_paused:  # that sends everything anyway
            return
        self.router.force()
        began = time.monotonic()
        self._recorder.event(functools.partial(Flush, status=status))
        self.collector.drain(at_most)
        if (sink := self.router.sink) is not None:
            sink.deliver(None if at_most is None else at_most - (time.monotonic() - began), patient)
        if patient:
            self._notices.alerts.wait(self._timeout)

    def make_room(self, has_media: bool) -> bool:
        """Speed gives way: wait for the collector. False if it gets nowhere."""
        queue = self._recorder.inbox
        media_piled_up = has_media and self.router.backlog > inbox.BUDGET * inbox.MEDIA_DISCOUNT // 2
        if self._stuck_at is None and not media_piled_up and queue.renew_credit():
            return True
        self.router.force()
        if self._drain(media=media_piled_up) and queue.renew_credit():
            return True
        if self._stuck_at is None:  # other threads have filled it again, so the next call waits as well
            return True
        cause = "Encoding media takes too long" if media_piled_up else "The disk does not answer"
        self._notices.problem(("stuck", cause), f"{cause}. Values are lost until that changes.")
        return False

    def _drain(self, at_most: float | None = None, media: bool = True, durable: bool = False) -> bool:
        """Having waited in vain, it does not wait again until the collector has got further."""
        if self._stuck_at == self.collector.progress:
            return False
        drained = self.collector.drain(at_most, media, durable)
        self._stuck_at = None if drained or at_most is not None else self.collector.progress
        return drained

    def end(self, ending: Ending, at_most: float | None = None, discard: bool = False) -> None:
        queue = self._recorder.inbox
        try:
            self._observer.close()
            self.router.force()
            self._recorder.event(functools.partial(End, status=ending.status, tags=ending.tags), last=True)
            self.collector.drain(at_most)
        finally:
            self.collector.stop()
            lost = queue.dropped + sum(call.size for call in queue.calls())
            queue.dropped = 0
            queue.take(len(queue), is_ready=lambda values: True)
            if lost:
                self._notices.emit(logging.WARNING, f"{lost:,} values in all could not be written to the journal.")
            self.router.close(at_most, discard)
            self._notices.alerts.wait(self._timeout if at_most is None else min(at_most, self._timeout))
