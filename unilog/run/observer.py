"""What the clock brings to an open run, also when nothing is logged: the system's samples, and stalls."""

from __future__ import annotations

import logging
import socket
import time
from collections.abc import Callable

from unilog.capture import stalls
from unilog.capture.system import Feed
from unilog.journal.calls import Alert, Note, Sample
from unilog.recording.recorder import Recorder
from unilog.run.ending.outcome import Outcome
from unilog.run.options import Options
from unilog.util.masking import mask_text
from unilog.util.notices import Notices, describe

_LOOKS = 10  # at what the threads do, within the time that makes a stall


class Observer:
    """Gives the collector notes in each round. They bypass the inbox, where a device that hangs would hold them up."""

    def __init__(self, recorder: Recorder, outcome: Callable[[], Outcome], options: Options, notices: Notices) -> None:
        capture = options.capture
        self._recorder = recorder
        self._outcome = outcome
        self._notices = notices
        self._feed = Feed(capture.period, options.root, notices) if "system" in capture.words else None
        self._pace = stalls.Pace(capture.stall, time.monotonic())
        self._credit = 0
        self._busy_places: list[str] = []
        self._stalled = False
        self._closed = False

    def notes(self, leads: bool) -> list[Note]:
        """The samples and alerts that are due. A process `leads` if it is rank 0, or the only one."""
        if self._closed:
            return []
        try:
            return [*self._samples(), *self._stall(leads)]
        except Exception as error:
            self._notices.problem("observer", f"Watching the system failed, and training goes on: {describe(error)}")
            return []

    def _samples(self) -> list[Sample]:
        if self._feed is None:
            return []
        readings = self._feed.take()
        if self._outcome().is_superseded:  # they describe a later run
            return []
        clock = self._recorder.clock
        return [
            Sample(clock.completed, clock.epoch, one.time, one.values, socket.gethostname(), self._feed.period)
            for one in readings
        ]

    def _stall(self, leads: bool) -> list[Alert]:
        recorder = self._recorder
        pace = self._pace
        evaluating = recorder.evaluating_threads()
        credit = recorder.inbox.credit  # each call spends some, so `log` need not note the time
        active = credit != self._credit or (self._outcome().is_resting and not evaluating)
        self._credit = credit
        pace.tick(time.monotonic(), recorder.clock.trained, active)
        self._stalled &= not active
        if self._stalled or pace.quiet < pace.looked + pace.limit / _LOOKS:
            return []
        pace.looked = pace.quiet
        busy_places = stalls.busy_places(evaluating)
        if busy_places != self._busy_places or stalls.waits_for_a_person():
            self._busy_places = busy_places
            pace.restart()
        if pace.quiet < max(pace.limit, stalls.WHILE_BUSY if busy_places else 0):
            return []
        self._stalled = True
        return [self._alert(leads)]

    def _alert(self, leads: bool) -> Alert:
        """Other ranks only add their stacks, since all hang when one does."""
        clock = self._recorder.clock
        text = ""
        if leads:
            text = mask_text(
                f"The run has stalled: no step or evaluation for {self._pace.quiet:,.0f} s, after step "
                f"{clock.completed:,}. The main thread is {stalls.place_of_main_thread()}. "
                "Every thread's stack is saved in the series 'stacks'."
            )
            self._notices.emit(logging.WARNING, text)
        return Alert(clock.completed, clock.epoch, time.time(), text, stalls.stacks())

    def close(self) -> None:
        self._closed = True
        if self._feed is not None:
            self._feed.close()
