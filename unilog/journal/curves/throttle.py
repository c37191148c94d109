"""Turns journal lines into one backend's records. Pure: the same lines and settings give the same records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from unilog.backends import Backend
from unilog.journal.curves.accumulator import Accumulator, AccumulatorState
from unilog.journal.curves.axes import AxisState, axis_for
from unilog.journal.curves.outbox import LoadMedia, Outbox
from unilog.journal.curves.series import EpochState, EpochValues, SeriesTable, TableState
from unilog.journal.curves.windows import MediaWindow, MediaWindowState, Moment, ScalarWindows, WindowsState
from unilog.journal.entries import CAPTURED, Entry, EpochLine, FlushLine, Line, Media, Scalars
from unilog.loggables import HParams, Record
from unilog.loggables.hparams import Leaf

_AT_ONCE = 0.5  # seconds, within which values count as logged together


@dataclass(slots=True)
class _Pass:
    """The points of one evaluation."""

    moment: Moment
    values: Accumulator


@dataclass(slots=True)
class _Given:
    """Values of series whose steps are taken as given. They travel together, and never merge."""

    moment: Moment
    values: dict[str, float]


@dataclass
class _StepState:
    moment: Moment
    training: AccumulatorState | None
    given: _Given | None
    passes: dict[int, tuple[Moment, AccumulatorState]]
    media: list[Media]
    counted: bool


@dataclass(slots=True)
class _Step:
    """A step that is not complete yet."""

    moment: Moment
    training: Accumulator | None = None
    given: _Given | None = None
    passes: dict[int, _Pass] = field(default_factory=dict)
    media: list[Media] = field(default_factory=list)
    media_names: set[str] = field(default_factory=set)
    counted: bool = False  # by the window of media

    def state(self) -> _StepState:
        training = None if self.training is None else self.training.state()
        passes = {number: (one.moment, one.values.state()) for number, one in self.passes.items()}
        return _StepState(self.moment, training, self.given, passes, self.media, self.counted)

    @classmethod
    def restored(cls, reducers: Mapping[str, str], state: _StepState) -> _Step:
        training = None if state.training is None else Accumulator.restored(reducers, state.training)
        passes = {
            number: _Pass(moment, Accumulator.restored(reducers, values))
            for number, (moment, values) in state.passes.items()
        }
        names = {line["name"] for line in state.media}
        return cls(state.moment, training, state.given, passes, state.media, names, state.counted)


_Steps = dict[int, _Step]


@dataclass
class ThrottleState:
    """All that a throttle keeps from one line to the next. The two share objects, so encode it at once."""

    total_steps: int | None
    x: AxisState | None
    table: TableState
    epoch: EpochState
    hparams: dict[str, Leaf]
    axis: list[_StepState]
    aside: list[_StepState]
    writers: dict[str, list[_StepState]]
    scalars: WindowsState
    media: MediaWindowState
    aside_media: MediaWindowState


class Throttle:
    """Holds a step's lines until the step is complete, and then passes it to the windows.

    Lines come in streams that complete their steps apart: the run's own axis; its values on other steps, which the
    next step of the axis completes; and each writer's, which only that writer completes.
    """

    def __init__(self, settings: Backend, load: LoadMedia) -> None:
        self.total_steps: int | None = None
        self.x = axis_for(settings.x)
        self._outbox = Outbox(settings, load, self.x)
        self._table = SeriesTable()
        self._epoch = EpochValues(self._table)
        self._hparams: dict[str, Leaf] = {}
        self._axis: _Steps = {}
        self._aside: _Steps = {}
        self._writers: dict[str, _Steps] = {}
        self._scalars = ScalarWindows(settings.every, settings.span, self._table.reducers, self._outbox.add_window)
        self._media = MediaWindow(settings.media_every, self._outbox.add_media)
        self._aside_media = MediaWindow(settings.media_every, self._outbox.add_media)

    def state(self) -> ThrottleState:
        return ThrottleState(
            total_steps=self.total_steps,
            x=None if self.x is None else self.x.state(),
            table=self._table.state(),
            epoch=self._epoch.state(),
            hparams=self._hparams,
            axis=[step.state() for step in self._axis.values()],
            aside=[step.state() for step in self._aside.values()],
            writers={writer: [step.state() for step in steps.values()] for writer, steps in self._writers.items()},
            scalars=self._scalars.state(),
            media=self._media.state(),
            aside_media=self._aside_media.state(),
        )

    def restore(self, state: ThrottleState) -> None:
        """Make a new throttle go on as another with the same settings would."""
        self.total_steps = state.total_steps
        if self.x is not None and state.x is not None:
            self.x.restore(state.x)
        self._table.restore(state.table)
        self._epoch.restore(state.epoch)
        self._hparams = state.hparams
        self._axis = self._restored_steps(state.axis)
        self._aside = self._restored_steps(state.aside)
        self._writers = {writer: self._restored_steps(steps) for writer, steps in state.writers.items()}
        self._scalars.restore(state.scalars)
        self._media.restore(state.media)
        self._aside_media.restore(state.aside_media)

    def _restored_steps(self, states: list[_StepState]) -> _Steps:
        return {state.moment.step: _Step.restored(self._table.reducers, state) for state in states}

    def feed(self, offset: int, entry: Entry, records: list[Record]) -> None:
        """Take the line at `offset`, and append the records that it makes due."""
        if self.x is not None:
            self.x.see(entry)
        if entry["t"] == "scalars":
            if entry.get("writer") == CAPTURED:
                self._outbox.add_numbers(_moment(entry), dict(entry["values"]))
            else:
                self._add_scalars(entry)
        elif entry["t"] == "media":
            if entry.get("writer") == CAPTURED:
                self._outbox.add_media(_moment(entry), entry)
            else:
                self._add_media(entry)
        elif entry["t"] == "series":
            self._table.declare(entry)
        elif entry["t"] == "hparams" and "tags" not in entry:
            self._hparams.update(entry["values"])
            self._outbox.add_hparams(_moment(entry), HParams(values=self._hparams))
        elif entry["t"] == "plan":
            self.total_steps = entry["count"]
        elif entry["t"] == "epoch":
            self._end_epoch(entry)
        elif entry["t"] == "flush" and entry.get("quiet"):
            self._pause(entry)
        elif entry["t"] in ("flush", "end", "start"):
            self._flush(guests_too=entry["t"] != "flush")
        if self._outbox.due:
            self._outbox.empty_into(records, offset)

    def pass_over(self, offset: int, step: int, records: list[Record]) -> None:
        """Take a line that a rewind took back. It had still completed the steps before it."""
        if self.x is not None:
            self.x.pass_over()
        self._complete(self._axis)
        self._scalars.reach(step)
        self._outbox.empty_into(records, offset)

    def _step_of(self, line: Scalars | Media) -> _Step:
        if "at" not in line:
            steps = self._axis
        elif "writer" in line:
            steps = self._writers.setdefault(line["writer"], {})
        else:
            steps = self._aside
        found = steps.get(line["step"])
        if found is None:
            self._complete(steps, before=line["step"])
            found = _Step(_moment(line))
            steps[line["step"]] = found
        return found

    def _add_scalars(self, line: Scalars) -> None:
        if "done" in line:
            self._complete(self._writers.pop(line.get("writer", ""), {}))
            if line.get("writer"):  # a guest has no other way to flush
                self._scalars.flush_late()
                self._aside_media.flush()
            return
        step = self._step_of(line)
        running = self._table.running
        values = running.add_up(line["values"]) if running.totals else line["values"]
        weight = line.get("weight", 1.0)
        if points := self._table.points_among(tuple(values)):
            number = line.get("evaluation", 0)
            if number not in step.passes:
                step.passes[number] = _Pass(_moment(line), Accumulator(self._table.reducers))
            step.passes[number].values.add({name: value for name, value in values.items() if name in points}, weight)
            self._epoch.given |= points
            if self.x is not None and self.x.series in points:
                self.x.note(line["step"], step.passes[number].values.result()[self.x.series])
            values = {name: value for name, value in values.items() if name not in points}
        if (repeats := self._table.repeats) and not repeats.keys().isdisjoint(values):
            self._add_given(step, _Given(_moment(line), {name: values[name] for name in values if name in repeats}))
            values = {name: value for name, value in values.items() if name not in repeats}
        if values:
            if step.training is None:
                step.training = Accumulator(self._table.reducers)
                if step.moment.time != line["time"]:
                    step.moment = _moment(line)
            step.training.add(values, weight)
            if self.x is not None and self.x.series in values:
                self.x.note(line["step"], step.training.result()[self.x.series])

    def _add_given(self, step: _Step, new: _Given) -> None:
        if self.x is not None and self.x.series in new.values:
            self.x.note(new.moment.step, new.values[self.x.series])
        if (held := step.given) is not None:
            replaces = all(self._table.repeats[name] == "replaced" for name in new.values)
            belongs = abs(new.moment.time - held.moment.time) < _AT_ONCE and held.values.keys().isdisjoint(new.values)
            if replaces or belongs:
                held.values.update(new.values)
                return
            self._send_given(held)
        step.given = new

    def _add_media(self, line: Media) -> None:
        if "late" in line:
            self._aside_media.add(_moment(line), [line])
            return
        step = self._step_of(line)
        name = line["name"]
        usual = "replaced" if self._table.reducers.get(name) == "last" else "kept"
        if name in step.media_names and self._table.repeats.get(name, usual) == "replaced":
            step.media = [earlier for earlier in step.media if earlier["name"] != name]
        step.media.append(line)
        step.media_names.add(name)

    def _complete(self, steps: _Steps, before: int | None = None) -> None:
        if self._aside and steps is self._axis:
            self._complete(self._aside)
        for number in sorted(steps):
            if before is not None and number >= before:
                return
            step = steps.pop(number)
            self._send_training(step, steps)
            if self.x is not None and step.passes and steps is self._axis:
                self.x.expect(number, self._table.roles, trained=False)
            for one in step.passes.values():
                self._send_points(one.moment, one.values.result())
            self._send_media(step, steps)

    def _send_points(self, moment: Moment, values: dict[str, float]) -> None:
        """A best value that is found late goes on the series' furthest step, where a tracker looks for the last."""
        running = self._table.running
        improved = running.observe(moment.step, values)
        self._outbox.add_numbers(moment, values)
        for name in improved:
            self._outbox.add_numbers(moment._replace(step=running.extremes[name].step), running.best(name))

    def _send_given(self, given: _Given) -> None:
        if self.x is not None:
            self.x.expect(given.moment.step, self._table.roles, trained=False)
        self._scalars.add_given(given.moment, given.values | self._bests(given.moment, given.values))

    def _bests(self, moment: Moment, values: dict[str, float]) -> dict[str, float]:
        running = self._table.running
        due = running.observe(moment.step, values)
        return {name: best for followed in due for name, best in running.best(followed).items()}

    def _send_training(self, step: _Step, steps: _Steps) -> None:
        if step.given is not None:
            self._send_given(step.given)
            step.given = None
        if step.training is None:
            return
        if steps is self._axis or steps is self._aside:
            self._epoch.so_far.merge(step.training)
        if self._table.has_training_bests:
            step.training.add(self._bests(step.moment, step.training.result()), 1.0)
        if steps is self._axis:
            if self.x is not None:
                self.x.expect(step.moment.step, self._table.roles, trained=True)
            self._scalars.add(step.moment, step.training)
        else:
            self._scalars.add_late(step.moment, step.training)
        step.training = None

    def _send_media(self, step: _Step, steps: _Steps) -> None:
        throttled = []
        for line in step.media:
            if line["value"].get("kind") == "text":
                self._outbox.add_media(_moment(line), line)
            else:
                throttled.append(line)
        if steps is self._axis and (throttled or not step.counted):
            self._media.add(step.moment, throttled)
        elif throttled:
            self._aside_media.add(step.moment, throttled)
        step.media = []
        step.media_names = set()
        step.counted = True

    def _pause(self, line: FlushLine) -> None:
        """Training has gone quiet after a step. An evaluation may be under way, so points stay where they are."""
        for steps in (self._aside, self._axis):
            for number in sorted(steps):
                if number <= line["step"]:
                    self._send_training(steps[number], steps)
                    self._send_media(steps[number], steps)
        self._scalars.pause(line["time"])

    def _flush(self, guests_too: bool) -> None:
        self._complete(self._axis)
        for writer in list(self._writers):
            if guests_too or not writer:
                self._complete(self._writers.pop(writer))
        self._scalars.flush()
        self._media.flush()
        self._aside_media.flush()

    def _end_epoch(self, line: EpochLine) -> None:
        self._complete(self._axis)
        self._scalars.end_epoch()
        self._media.end_epoch()
        self._aside_media.end_epoch()
        values = self._epoch.end(line["epoch"], line.get("skips", ()))
        if self.x is not None and self.x.series in values:
            self.x.note(line["step"], values[self.x.series])
        self._send_points(_moment(line), values)


def _moment(line: Line) -> Moment:
    return Moment(line["step"], line["epoch"], line["time"])
