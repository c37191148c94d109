"""Replaces a tracker's run that holds points which were taken back. The backend supplies only the tracker's calls.

The cursor says how far a replacement has got, so that the next connection finishes it. Until `hand_over`, the old run
is the current one on the tracker: a job that has lost its folder finds that, and begins again.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from unilog.backends import Backend, NotReplaceable, Point, Replaceable, RunInfo, TakenBack
from unilog.backends.replacing import counts_batches, is_system
from unilog.delivery.cursor import CursorFile
from unilog.delivery.retries import Retrier
from unilog.journal import cuts
from unilog.journal.cursors import Replacing
from unilog.journal.cuts import Cut, Gap
from unilog.journal.rewinds import Rewind
from unilog.journal.summary import Summary
from unilog.loggables import Record
from unilog.loggables.record import Values, split

_VALUES_PER_COPY = 1_000


class Replacer:
    """Keeps account of the furthest points that one tracker holds, and judges each cut of the run by them."""

    def __init__(self, backend: Replaceable, info: RunInfo, retrier: Retrier, cursor_file: CursorFile) -> None:
        assert isinstance(backend, Backend)
        self._backend = backend
        self._name = type(backend).__name__
        self._info = info
        self._retrier = retrier
        self._cursor_file = cursor_file
        self._cursor = cursor_file.cursor
        self._beginning: Iterator[Record] | None = None  # as far as it has been read to know that it can be

    def take_stock(self, summary: Summary) -> None:
        """The backend has been opened. It may hold more than the cursor knows, or have gone on to a successor."""
        cursor = self._cursor
        if cursor.current_id not in (None, self._info.tracker_id):
            cursor.replacing = None
            cursor.is_in_doubt = True
        if _has_past(summary):
            with self._retrier.calling():
                self._hold(self._backend.last_points())
            cursor.uploads.retiring = cursor.replacing is None

    def expect(self, records: Sequence[Record]) -> None:
        """Note what is about to be sent, so that no kill leaves the tracker with more than the cursor says."""
        furthest: dict[str, tuple[int, float]] = {}
        for record in sorted(records, key=_step_of):
            for names in split(record):
                furthest.update(dict.fromkeys(names, (_step_of(record), record.time)))
        furthest.pop("hparams", None)
        with self._cursor_file.lock:
            if self._hold(Point(name, *place) for name, place in furthest.items()):
                self._cursor_file.save_only("held")

    def _hold(self, points: Iterable[Point]) -> bool:
        held = self._cursor.held
        further = {
            name: (step, time)
            for name, step, time in points
            if step > held.get(name, (-1, 0.0))[0] and not is_system(name) and not counts_batches(name)
        }
        held.update(further)
        return bool(further)

    def is_waiting(self, summary: Summary) -> bool:
        """Whether the latest attempt has yet to show from which step it trains."""
        return self._cursor.attempts < len(summary.attempts) and _has_past(summary)

    def has_news(self, summary: Summary) -> bool:
        return self.is_waiting(summary) and self._cursor.attempts < _decided(summary)

    def judge(self, summary: Summary) -> Replacing | None:
        """The replacement that the cuts since the last call make necessary, if any. It is not begun yet."""
        cursor = self._cursor
        found = self._cuts(summary, cursor.rewinds, cursor.attempts) if cursor.held else []
        beside = {name for name, one in summary.series.items() if not one["key"] and "best_of" not in one}
        held = [(name, *place) for name, place in cursor.held.items() if name not in beside]
        taken = [_taken_by(cut.rewind) for cut in found if any(cut.takes(*point) for point in held)]
        if cursor.wrong is not None:
            taken.append(TakenBack(series=cursor.wrong))
        if not (taken or (found and cursor.is_in_doubt)) or self._backend.on_rewind == "overlap":
            return None
        whole = functools.reduce(operator.or_, taken, TakenBack())
        return Replacing(
            old=self._info.tracker_id or "", until=summary.offset, after=whole.after, series=whole.series,
            rewinds=cursor.rewinds, attempts=cursor.attempts,
        )  # fmt: skip

    def settle(self, summary: Summary) -> None:
        """All cuts so far have been dealt with."""
        self._cursor.rewinds = len(summary.rewinds)
        self._cursor.attempts = _decided(summary)
        self._cursor.wrong = None
        self._cursor_file.save_only("rewinds", "attempts", "wrong")

    def begin(self, replacing: Replacing, summary: Summary) -> bool:
        """Go on in a new run, with the cursor at the journal's start. False if the run has to stay."""
        retrier = self._retrier
        try:
            with retrier.calling():
                beginning = self._read_beginning(replacing, summary)
                self._beginning = itertools.chain(list(itertools.islice(beginning, 1)), beginning)
                self._backend.start_successor()
        except NotReplaceable as reason:
            message = f"{retrier.label} keeps the points that were taken back, so its curves overlap: {reason}."
            retrier.notices.warn(("overlap", retrier.label), message)
            return False
        with self._cursor_file.lock:
            self._cursor.start_again(replacing)
            self._cursor.note_link(self._info.link, self._info.tracker_id)
            self._cursor.rewinds = len(summary.rewinds)
            self._cursor.attempts = _decided(summary)
            self._cursor_file.save()
        retrier.health.link = self._info.link
        retrier.health.set_aside = 0
        message = f"{self._name} held points that were taken back, so a new run takes its place: {self._info.link}"
        retrier.notices.emit(logging.INFO, message)
        return True

    def copy_beginning(self, replacing: Replacing, summary: Summary) -> None:
        """Give the new run what only the old one has."""
        records = self._beginning or self._read_beginning(replacing, summary)
        self._beginning = None
        numbered = (replace(record, position=number) for number, record in enumerate(records))
        while batch := _next_batch(numbered):
            self.expect(batch)
            self._retrier.retry(functools.partial(self._backend.write_back, batch))

    def hand_over(self, replacing: Replacing, summary: Summary) -> None:
        taken = TakenBack(replacing.after, replacing.series)
        names = None if cuts.gaps(self._info.dir, summary) else list(summary.series)
        self._retrier.retry(lambda: self._backend.hand_over(replacing.old, taken, names))
        with self._cursor_file.lock:
            self._cursor.replacing = None
            self._cursor.uploads.retiring = True
            self._cursor_file.save_only("replacing", "uploads")

    def _cuts(self, summary: Summary, rewinds: int, attempts: int) -> list[Cut]:
        folder = self._info.dir
        return [*cuts.rewind_cuts(folder, summary, rewinds), *cuts.attempt_cuts(folder, summary, attempts)]

    def _read_beginning(self, replacing: Replacing, summary: Summary) -> Iterator[Record]:
        if gaps := cuts.gaps(self._info.dir, summary):
            found = self._cuts(summary, replacing.rewinds, replacing.attempts)
            yield from standing(self._watched(self._backend.read(replacing.old)), gaps, found)

    def _watched(self, records: Iterable[Record]) -> Iterator[Record]:
        for number, record in enumerate(records):
            if number % _VALUES_PER_COPY == 0:
                self._retrier.sleep(0)
                self._retrier.advanced()
            yield record


def retire(backend: Backend, retrier: Retrier, cursor_file: CursorFile) -> None:
    """Clear up after the runs that the open one has replaced. It has all its files by now."""
    with retrier.calling():
        for _ in backend.retire() if isinstance(backend, Replaceable) else ():
            retrier.sleep(0)
            retrier.advanced()
    with cursor_file.lock:
        retrier.sleep(0)
        cursor_file.cursor.uploads.retiring = False
        cursor_file.save_only("uploads")
    if retrier.trouble:
        retrier.succeeded()


@dataclass
class _Edge:
    """When the training passed a cut's step, as a tracker's points show it.

    That judges series whose steps count something else: they can lie beyond the step and stand, or the reverse.
    """

    cut: Cut
    last_standing: float = -math.inf
    first_taken: float = math.inf

    def see(self, step: int, time: float) -> None:
        if self.cut.spans(time) and self.cut.rewind.takes_step(step):
            self.first_taken = min(self.first_taken, time)
        elif self.cut.spans(time) and not self.cut.rewind.again:
            self.last_standing = max(self.last_standing, time)

    def takes(self, name: str, step: int, time: float) -> bool:
        if counts_batches(name):
            return self.cut.spans(time) and time >= self.first_taken
        is_early = time < min(self.last_standing, self.first_taken)
        return not is_system(name) and not is_early and self.cut.takes(name, step, time)


def standing(records: Iterable[Record], gaps: Sequence[Gap], found: Sequence[Cut]) -> Iterator[Record]:
    """What is left of a tracker's `records` that lie in the journal's `gaps`, after the cuts."""
    edges = [_Edge(cut) for cut in found]
    doubtful = []
    for record in records:
        step = _step_of(record)
        if any(name.startswith("train/") for name in record.values):
            for edge in edges:
                edge.see(step, record.time)
        if not any(gap.holds(step, record.time) for gap in gaps):
            continue
        if any(counts_batches(name) or cut.takes(name, step, record.time) for name in record.values for cut in found):
            doubtful.append(record)
        else:
            yield record
    for record in doubtful:
        numbers, objects = (
            {name: value for name, value in part.items() if not _is_taken(edges, name, record)}
            for part in split(record)
        )
        if numbers or objects:
            yield replace(record, values=Values(numbers, objects))


def _is_taken(edges: Sequence[_Edge], name: str, record: Record) -> bool:
    return any(edge.takes(name, _step_of(record), record.time) for edge in edges)


def _next_batch(records: Iterator[Record]) -> list[Record]:
    batch = []
    size = 0
    while size < _VALUES_PER_COPY and (record := next(records, None)) is not None:
        batch.append(record)
        size += len(record.values)
    return batch


def _step_of(record: Record) -> int:
    return record.step if record.x is None else record.x.step


def _taken_by(rewind: Rewind) -> TakenBack:
    if rewind.again:
        return TakenBack(series=rewind.again)
    return TakenBack(rewind.step, dict.fromkeys(rewind.names, rewind.step))


def _decided(summary: Summary) -> int:
    """How many attempts have trained, or never will."""
    return len(summary.attempts) - (bool(summary.attempts) and summary.attempts[-1].first_step is None)


def _has_past(summary: Summary) -> bool:
    """Whether another process may have written to the tracker's run."""
    return summary.adopted or len(summary.attempts) > 1
