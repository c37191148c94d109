"""Turns calls and events into the journal's lines."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from unilog.journal import lines
from unilog.journal.calls import (
    Alert,
    AxesChange,
    BackendsChange,
    Call,
    End,
    EpochEnd,
    Event,
    Flush,
    HParamsChange,
    Monitor,
    Note,
    PassEnd,
    Plan,
    Scope,
    Seek,
    TagsChange,
)
from unilog.journal.entries import Entry, Media, Scalars, ValueLine
from unilog.journal.guests import Arrival
from unilog.journal.lines import AXIS, EVALUATION, Moment
from unilog.journal.media import kind_named, readable_by_all
from unilog.journal.names import EPOCH, VAL_BATCH
from unilog.journal.writer import Writer
from unilog.loggables import Counted
from unilog.util.notices import Notices
from unilog.writing.notes import NoteLines
from unilog.writing.replacements import Replacements
from unilog.writing.rules import Rules
from unilog.writing.series import Names
from unilog.writing.shared_steps import SharedSteps
from unilog.writing.speed import QuietWatch, Speedometer


class _Shape(NamedTuple):
    """What calls with the same scope and keys have in common."""

    names: list[str | None]
    repeated: list[str]  # the keys whose values come again after the others, for their further reducers
    has_points: bool
    only_points: bool  # none of them is throttled
    weightless: bool  # all are like learning rates: only the last value counts


class LineBuilder:
    """Lines gather until `commit` appends them."""

    def __init__(self, writer: Writer, rules: Rules, notices: Notices) -> None:
        self._writer = writer
        self._notices = notices
        self._names = Names(writer.summary.series, rules, notices)
        self._shapes: dict[tuple[Scope, tuple[str, ...]], _Shape] = {}
        self._speed = Speedometer()
        self._quiet = QuietWatch()
        self._shared_steps = SharedSteps()
        self._replacements = Replacements(writer.summary)
        self._notes = NoteLines(writer, notices)
        self._loss_was_finite = True
        self._lines: list[Entry] = []
        if not rules.axes.items() <= writer.summary.axes.items():
            self._lines.append(lines.axes(writer.now(), rules.axes))

    def commit(self) -> None:
        gathered = self._lines
        self._lines = []
        self._writer.append(gathered)

    # Values

    def add_numbers(self, call: Call) -> None:
        if call.numbers:
            self._add_scalars(call)
        if call.samples is not None:
            self._quiet.tick(call)
            if call.scope.repeats is None and self._speed.tick(call):  # steps as given may count anything
                self._read_speed()

    def _add_scalars(self, call: Call) -> None:
        shape = self._shape(call.scope, tuple(call.numbers))
        values = self._named(shape, call)
        line = lines.scalars(_moment(call), values, call.weight)
        if shape.only_points:
            self._speed.pause()
        if shape.has_points and call.pass_number:
            lines.put_in_pass(line, call.pass_number)
        if shape.only_points or call.step != call.at:
            _mark_if_off_axis(line, call)
        if self._replacements.concern(call.at):
            self._replace(values, call)
        if not (shape.weightless and self._joins_last_line(line)):
            self._lines.append(line)

    def _named(self, shape: _Shape, call: Call) -> dict[str, float]:
        numbers: Iterable[float] = call.numbers.values()
        if shape.repeated:
            numbers = [*numbers, *(call.numbers[key] for key in shape.repeated)]
        values: dict[Any, float] = dict(zip(shape.names, numbers, strict=True))
        values.pop(None, None)  # past the limit of series
        if not math.isfinite(sum(values.values())):
            for name, value in values.items():
                if not math.isfinite(value):
                    self._report_nonfinite(name, value, call)
        return values

    def _report_nonfinite(self, name: str, value: float, call: Call) -> None:
        message = f"{name!r} is {value} at step {call.step}."
        self._notices.warn(("nonfinite", name), message)
        if self._loss_was_finite and "loss" in name.lower():
            self._loss_was_finite = False
            self._lines += self._notes.of_nonfinite(Alert(call.at, call.epoch, call.time, message))

    def _joins_last_line(self, line: Scalars) -> bool:
        """Put a step's learning rates on the line of its losses, since every line costs each backend time."""
        last = self._lines[-1] if self._lines else None
        if last is None or last["t"] != "scalars" or not lines.stream_of(last) == lines.stream_of(line) == AXIS:
            return False
        same_place = last["step"] == line["step"] and last["epoch"] == line["epoch"]
        if not same_place or not last["values"].keys().isdisjoint(line["values"]):
            return False
        last["values"].update(line["values"])
        return True

    def add_media(
        self, call: Call, key: str, stored: dict[str, object], late: bool = False, grew: bool = False
    ) -> None:
        """It is `late` if its encoding took so long that later calls have been written. For `grew`, see `Sum`."""
        line = self._media_line(call, key, stored, grew)
        if line is None:
            return
        _mark_if_off_axis(line, call)
        if late:
            lines.put_late(line, call.at)
        if self._replacements.concern(call.at) and stored["kind"] != "text" and not late:
            self._replace([line["name"]], call)
        self._lines.append(line)

    def _media_line(self, call: Call, key: str, stored: dict[str, object], grew: bool) -> Media | None:
        name = self._shape(call.scope, (key,)).names[0]
        if name is None:
            return None
        line = readable_by_all(lines.media(_moment(call), name, stored))
        if issubclass(kind_named(str(stored["kind"])), Counted):
            lines.put_in_sum(line, call.pass_number, grew)
        return line

    def add_guest(self, arrival: Arrival) -> None:
        """Nothing of a guest's moves the run's step, or takes a point back. Commit before this."""
        guest = arrival.call
        summary = self._writer.summary
        if guest.tags:
            tags = lines.tags(Moment(summary.step, summary.epoch, guest.time), guest.tags)
            lines.note_copied(tags, arrival.writer, arrival.offset)
            self._lines.append(tags)
            return
        step = summary.step if guest.step is None else guest.step
        scope = guest.scope._replace(joined=True)
        call = Call(step, min(step, summary.step), summary.epoch, guest.time, scope, guest.weight, guest.numbers)
        added: list[Scalars | Media] = []
        if guest.numbers:
            values = self._named(self._shape(call.scope, tuple(call.numbers)), call)
            added.append(lines.scalars(_moment(call), values, call.weight))
        added += filter(None, (self._media_line(call, key, stored, guest.grew) for key, stored in guest.media.items()))
        if guest.sharer is not None:
            self._note_sharer(guest.sharer, step, added)
        added = added or [lines.done(_moment(call), call.at, arrival.writer)]
        for line in added:
            lines.put_off_axis(line, call.at, arrival.writer)
            lines.put_in_pass(line, guest.pass_number)
        lines.note_copied(added[-1], arrival.writer, arrival.offset)
        self._lines += added

    def _note_sharer(self, sharer: str, step: int, added: list[Scalars | Media]) -> None:
        for line in added:
            lines.put_among_shared(line)
        if added:
            self._shared_steps.note(sharer, step, time.monotonic())
        else:
            self._shared_steps.part(sharer)

    def complete_shared_steps(self, flushing: bool) -> None:
        if steps := self._shared_steps.take_complete(time.monotonic(), flushing):
            self._lines.append(lines.shared_done(self._writer.now(), steps))

    def _shape(self, scope: Scope, keys: tuple[str, ...]) -> _Shape:
        if (shape := self._shapes.get((scope, keys))) is not None:
            return shape
        if len(self._shapes) > 1_000:
            self._shapes.clear()
        copies = self._names.copies(scope, keys)
        names = self._names.of(scope, [*keys, *copies])
        self._lines += self._names.take_declared()
        series = [self._names.series(name) for name in names if name]
        shape = _Shape(
            names,
            repeated=list(copies.values()),
            has_points=any(one["role"] == "point" for one in series),
            only_points=all(one["role"] == "point" for one in series),
            weightless=all(one["role"] == "step" and one["reduce"] == "last" for one in series),
        )
        self._shapes[scope, keys] = shape
        return shape

    def _read_speed(self) -> None:
        if (reading := self._speed.read()) is not None:
            self._add_scalars(reading)

    def note_pause(self) -> None:
        """Let the backends have the last step, if no other has come for a while."""
        if (last := self._quiet.due(time.monotonic())) is not None:
            self._lines.append(lines.pause(Moment(last.at, last.epoch, time.time())))

    # Going back

    def _replace(self, names: Iterable[str], call: Call) -> None:
        if call.scope.on_axis and call.step != call.at:  # an evaluation of an earlier checkpoint only adds
            return
        here = Moment(call.at, call.epoch, call.time)
        if replaced := self._replacements.replaced(names, call.step, call.at):
            self._lines.append(lines.rewind(here, replaced))
        self._take_back(self._replacements.logged_again(names, call.step, call.at), here)

    def _take_back(self, again: dict[str, int], here: Moment) -> None:
        if again:
            self._lines.append(lines.logged_again(here, again, self._replacements.began_at))

    def _add_seek(self, seek: Seek) -> None:
        self.commit()
        self._quiet.forget()
        summary = self._writer.summary
        going_back = f"The run goes back from step {summary.position.reach:,} to step {seek.step:,}"
        if seek.inferred:
            self._notices.emit(
                logging.INFO, f"{going_back} in the series that are logged again. The others stay whole."
            )
            self._lines.append(lines.seek(_moment(seek)))
            self._take_back(self._replacements.go_back(seek.step), _moment(seek))
            return
        lacks_history = not summary.position.carried_at <= seek.step <= summary.position.reach
        if summary.position.reach > seek.step:
            self._notices.emit(logging.INFO, f"{going_back}, where its checkpoint was saved.")
        if max(summary.position.reach, summary.position.shared_reach) > seek.step:
            self._lines.append(lines.rewind(_moment(seek)))
        if seek.parent is not None or not self._lines:
            self._lines.append(lines.seek(_moment(seek), seek.parent))
        if seek.carried is not None and lacks_history:
            self._names.adopt(seek.carried["series"])
            self._lines += [*self._names.take_declared(), lines.carried(_moment(seek), seek.carried)]
        self.commit()
        self._replacements.resume(seek.step, summary.reach.run_steps)

    # Other events

    def add_event(self, event: Event) -> None:
        if isinstance(event, HParamsChange):
            self._add_hparams(event)
        elif isinstance(event, Note):
            self._lines += self._notes.of(event)
        elif isinstance(event, TagsChange):
            self._lines.append(lines.tags(_moment(event), event.tags))
        elif isinstance(event, BackendsChange):
            self._lines.append(lines.backends(_moment(event), event.added))
        elif isinstance(event, Plan):
            self._lines.append(lines.plan(_moment(event), event.last_step))
        elif isinstance(event, AxesChange):
            self._lines.append(lines.axes(_moment(event), event.axes))
        elif isinstance(event, Monitor):
            self._names.monitor(event.name, event.mode)
            self._lines += self._names.take_declared()
        elif isinstance(event, PassEnd):
            self._lines.append(lines.done(_moment(event), event.step, EVALUATION))
        else:
            self._read_speed()
            self._speed.pause()
            if isinstance(event, Seek):
                self._add_seek(event)
            elif isinstance(event, EpochEnd):
                self._add_epoch_end(event)
            elif isinstance(event, Flush | End):
                self._add_flush(event)

    def _add_epoch_end(self, end: EpochEnd) -> None:
        if self._replacements.concern(end.step):
            self._take_back(self._replacements.logged_again([EPOCH], end.step, end.step), _moment(end))
        self._lines.append(lines.epoch_end(_moment(end)))

    def _add_flush(self, event: Flush | End) -> None:
        self._quiet.forget()
        if isinstance(event, Flush):
            self._lines.append(lines.flush(_moment(event), event.status))
            return
        if event.status == "finished" and event.step:
            self._names.check_bests()
        self._lines.append(lines.end(_moment(event), event.status, event.tags))

    def _add_hparams(self, change: HParamsChange) -> None:
        self.commit()
        is_news = self._writer.summary.settings.is_news
        if values := {name: value for name, value in change.values.items() if is_news(name, value, change.auto)}:
            self._lines.append(lines.hparams(_moment(change), values, change.auto))


def _mark_if_off_axis(line: ValueLine, call: Call) -> None:
    """The coming step is on the axis, since its values may be logged in any order."""
    if call.scope.on_axis and call.step != call.at:
        lines.put_off_axis(line, min(call.step, call.at), EVALUATION)
    elif not 0 <= call.step - call.at <= 1 or f"{call.scope.phase}/" == VAL_BATCH:
        lines.put_off_axis(line, call.at)


def _moment(item: Call | Event) -> Moment:
    return Moment(item.step, item.epoch, item.time)
