"""Puts items into a journal in their order, except for media that are slow to encode."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence

from unilog.journal import guests
from unilog.journal.calls import Barrier, Call, End, Event, Flush, HParamsChange, Item, Seek
from unilog.journal.writer import Writer
from unilog.loggables import HParams
from unilog.loggables.hparams import flatten
from unilog.util.notices import Notices, describe
from unilog.writing.encoder import Encoder, Encoding
from unilog.writing.line_builder import LineBuilder
from unilog.writing.rules import Rules
from unilog.writing.sums import Sum, Sums

_PATIENCE = 0.2  # seconds for which one round's lines wait for media, in order to stay in order
_PATIENCE_AT_BARRIER = 1.0


class Appender:
    """Only the collector's thread writes through it.

    Media that take longer are written when they are done. Only the run's end, and barriers that ask for it, wait
    behind them.
    """

    def __init__(self, writer: Writer, rules: Rules, notices: Notices) -> None:
        self.progress = 0
        """Rises with each late value that is written."""
        self._writer = writer
        self._builder = LineBuilder(writer, rules, notices)
        self._encoder = Encoder(writer.folder, notices)
        self._sums = Sums(notices)
        self._late: deque[Encoding | End | Barrier] = deque()

    @property
    def backlog(self) -> int:
        """The bytes of media that are waiting to be encoded."""
        return sum(one.nbytes for one in self._late.copy() if isinstance(one, Encoding))

    def write(self, given: Sequence[Item]) -> None:
        items = self._sums.among(given)
        encodings = self._begin_encodings(items)
        awaited = bool(encodings) and any(isinstance(item, Barrier | End) for item in items)
        deadline = time.monotonic() + (_PATIENCE_AT_BARRIER if awaited else _PATIENCE)
        for index, item in enumerate(items):
            try:
                if isinstance(item, Call):
                    self._builder.add_numbers(item)
                    if item.pending is not None:
                        self._add_objects(item, encodings.get(index, ()), deadline)
                elif isinstance(item, Sum):
                    self._add_encoded(self._encoder.begin(item.call, item.key, item.value), late=False, grew=item.grew)
                else:
                    self._add_other(item)
            except Exception as error:  # it must not take the items around it along
                count = item.size if isinstance(item, Call) else 0
                self._writer.lose(count, f"A call could not be written to the journal: {describe(error)}")
        self._catch_up()
        self._builder.note_pause()
        self._builder.commit()

    def _begin_encodings(self, items: Sequence[Item | Sum]) -> dict[int, list[Encoding]]:
        """By the index of their call."""
        return {
            index: [
                self._encoder.begin(item, key, value)
                for key, value in item.pending.objects.items()
                if not isinstance(value, HParams)
            ]
            for index, item in enumerate(items)
            if type(item) is Call and item.pending is not None and item.pending.objects
        }

    def _add_objects(self, call: Call, encodings: Sequence[Encoding], deadline: float) -> None:
        for encoding in encodings:
            if self._late:
                deadline = 0.0
            if encoding.done.wait(max(deadline - time.monotonic(), 0)):
                self._add_encoded(encoding, late=False)
            else:
                self._late.append(encoding)
        for value in call.pending.objects.values() if call.pending else ():
            if isinstance(value, HParams):
                self._builder.add_event(HParamsChange(call.step, call.epoch, call.time, flatten(value), auto=False))

    def _add_encoded(self, encoding: Encoding, late: bool, grew: bool = False) -> None:
        if encoding.stored is not None:
            self._builder.add_media(encoding.call, encoding.key, encoding.stored, late, grew)
        elif encoding.disk_error is not None:
            self._writer.fail(encoding.disk_error, 1)

    def _add_other(self, item: Event | Barrier) -> None:
        if isinstance(item, Seek) and not item.inferred:  # the media of abandoned steps must not outlive the rewind
            self._late = deque(one for one in self._late if not isinstance(one, Encoding) or one.call.at <= item.step)
        if self._late and isinstance(item, End):
            self._builder.add_event(Flush(item.step, item.epoch, item.time, item.status))
            self._late.append(item)
        elif self._late and isinstance(item, Barrier) and item.media:
            self._late.append(item)
        else:
            self._pass(item)

    def _pass(self, item: Event | Barrier) -> None:
        if isinstance(item, Event):
            self._builder.add_event(item)
            return
        try:
            self._builder.commit()
            if item.durable:
                self._writer.make_durable()
        finally:
            item.reached()

    def _catch_up(self) -> None:
        while self._late:
            first = self._late[0]
            if isinstance(first, Encoding) and not first.done.is_set():
                return
            self._late.popleft()
            self.progress += 1
            if isinstance(first, Encoding):
                self._add_encoded(first, late=True)
            else:
                self._pass(first)

    def take_in_guests(self, flushing: bool = False, patience: float = math.inf) -> None:
        """Copy what guests and sharers have added since the last time, for up to `patience` seconds."""
        self._copy_arrivals(time.monotonic() + patience)
        self._builder.complete_shared_steps(flushing)
        self._builder.commit()

    def _copy_arrivals(self, deadline: float) -> None:
        writer = self._writer
        while time.monotonic() < deadline and (arrivals := list(guests.arrivals(writer.folder, writer.summary.guests))):
            copied = dict(writer.summary.guests)
            self._builder.commit()
            for arrival in arrivals:
                self._builder.add_guest(arrival)
            self._builder.commit()
            if writer.summary.guests == copied:  # the disk is full
                return

    def close(self) -> None:
        """Give up the media that are still not encoded."""
        self._encoder.stop()
        unfinished = [one for one in self._late if isinstance(one, Encoding) and not one.done.is_set()]
        if unfinished:
            first = unfinished[0]
            message = (
                f"Gave up waiting for {len(unfinished):,} media to be encoded, from {first.key!r} at step "
                f"{first.call.step:,} on. They are lost. A longer timeout= would keep them."
            )
            self._writer.lose(len(unfinished), message)
            self._late = deque(one for one in self._late if not isinstance(one, Encoding) or one.done.is_set())
        self._catch_up()
        self._builder.commit()
