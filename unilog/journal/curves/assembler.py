"""Says when a step is complete, and what its value is. Curves, last values and best values all stand on this. Pure."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from unilog.journal import lines
from unilog.journal.blocks import Block
from unilog.journal.curves.accumulator import Accumulator
from unilog.journal.curves.running import Bests, Total, added_up, added_up_block
from unilog.journal.entries import Entry, EpochLine, Media, Repeats, Role, Scalars, Series, is_total
from unilog.journal.lines import ASIDE, AXIS, BESIDE, SHARED, Moment
from unilog.journal.names import EPOCH, NONFINITE, epoch_name_of

_AT_ONCE = 0.5  # seconds, within which values count as logged together


class Receiver:
    """What an assembler gives its results to. A receiver may keep what it is given."""

    def add_training(self, moment: Moment, values: Accumulator, on_axis: bool) -> None:
        """The throttled values of a complete step, with their weights."""

    def takes_block(self, block: Block) -> bool:
        """Whether `add_block` can have these steps next. If not, they come one by one."""
        return True

    def add_block(self, block: Block) -> None:
        """Complete steps of the axis that have nothing but throttled values."""

    def add_given(self, moment: Moment, values: dict[str, float]) -> None:
        """Values of series whose steps are taken as given."""

    def add_points(self, moment: Moment, values: dict[str, float]) -> None:
        """The result of a pass or of an epoch, or best values of these."""

    def add_media(self, moment: Moment, media: list[Media], on_axis: bool) -> None:
        """A complete step's media. Each step of the axis comes, also one that has none."""

    def add_beside(self, line: Scalars | Media) -> None:
        """What was recorded beside the training."""

    def end_epoch(self) -> None:
        """An epoch's last step has come, and its values come next."""


@dataclass
class SeriesTable:
    """What the journal has declared of its series."""

    reducers: dict[str, str] = field(default_factory=dict)
    roles: dict[str, Role] = field(default_factory=dict)
    epoch_names: dict[str, str] = field(default_factory=dict)
    repeats: dict[str, Repeats] = field(default_factory=dict)
    """Of the series whose steps are taken as given."""
    plain: set[str] = field(default_factory=set)
    """The series that are throttled, and merge by step."""

    def declare(self, series: Series) -> None:
        name = series["name"]
        self.reducers[name] = "last" if is_total(series) else series["reduce"]
        self.roles[name] = series["role"]
        if series["role"] == "train":
            self.epoch_names[name] = series.get("epoch_name", epoch_name_of(name))
        if "repeats" in series:
            self.repeats[name] = series["repeats"]
        if series["role"] == "point" or name in self.repeats:
            self.plain.discard(name)
        else:
            self.plain.add(name)

    def role_of(self, name: str) -> Role:
        if name not in self.roles:  # its declaration was damaged
            role: Role = "train" if name.startswith("train/") else "point"
            self.declare({"t": "series", "name": name, "key": "", "role": role, "reduce": "mean"})
        return self.roles[name]


@dataclass
class EpochValues:
    """The training values of the epoch in progress."""

    so_far: Accumulator = field(default_factory=Accumulator)
    given: set[str] = field(default_factory=set)
    """Points of this epoch. Among them are the epoch values that a framework has supplied itself."""

    def end(self, line: EpochLine, table: SeriesTable) -> dict[str, float]:
        """The values of the epoch that ends. It goes on for the series in which a rewind has taken this end back."""
        skips = set(line.get("skips", ()))
        ended = self.so_far
        self.so_far = Accumulator()
        if skips:
            ended.fold()
            for name, values in ended.split().items():
                if name in skips:
                    self.so_far.merge(values)
        results = {}
        for name, value in ended.result(table.reducers).items():
            series = name if name in table.roles else name.removeprefix(NONFINITE)
            epoch_name = table.epoch_names.get(series)
            if epoch_name is not None and epoch_name not in self.given and series not in skips:
                results[name.removesuffix(series) + epoch_name] = value
        if EPOCH not in table.roles and EPOCH not in skips:
            results[EPOCH] = float(line["epoch"] + 1)
        self.given = set()
        return results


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


@dataclass(slots=True)
class _OpenStep:
    """A step that is not complete yet."""

    moment: Moment
    training: Accumulator | None = None
    given: _Given | None = None
    passes: dict[int, _Pass] = field(default_factory=dict)
    media: dict[int, Media] = field(default_factory=dict)
    """By rising numbers."""
    latest_media: dict[str, int] = field(default_factory=dict)
    """The number of each series' last."""
    amounts: dict[str, float] = field(default_factory=dict)
    """What sharers have added to each total."""
    has_come: bool = False
    """Whether a pause has given it to the receiver already."""


@dataclass
class StepAssembler:
    """Holds a step's lines until the step is complete, and then gives its values to a receiver.

    A later step of the same stream completes it, and so do the lines that `lines.completes` names.
    """

    table: SeriesTable = field(default_factory=SeriesTable)
    totals: dict[str, Total] = field(default_factory=dict)
    bests: Bests = field(default_factory=Bests)
    epoch: EpochValues = field(default_factory=EpochValues)
    open: dict[str, dict[int, _OpenStep]] = field(default_factory=lambda: {AXIS: {}, ASIDE: {}})
    """By stream, and then by step."""

    def feed(self, line: Entry, receiver: Receiver) -> None:
        if line["t"] == "scalars" and not lines.is_done(line):
            self._add_scalars(line, receiver)
        elif line["t"] == "media":
            self._add_media(line, receiver)
        elif line["t"] == "series":
            self.table.declare(line)
            self.bests.declare(line)
            if is_total(line):
                self.totals.setdefault(line["name"], Total())
            else:
                self.totals.pop(line["name"], None)
        elif line["t"] == "carried":
            self.bests.carry_on(line)
            self.totals.update({name: Total(so_far) for name, so_far in line["totals"].items() if name in self.totals})
        elif lines.is_pause(line):
            self._pause(line["step"], receiver)
            self._correct_totals(receiver)
        else:
            self._complete_by(line, receiver)
            self._correct_totals(receiver)
            if line["t"] == "epoch":
                receiver.end_epoch()
                self._send_points(lines.moment_of(line), self.epoch.end(line, self.table), receiver)

    def feed_block(self, block: Block, receiver: Receiver) -> bool:
        """The short way for steps that have one plain line each, and which the line after them completes.

        It gives what `feed` would. False if these steps need more than that, and must be fed one by one.
        """
        is_plain = self.table.plain.issuperset(block.names) and self.bests.series.keys().isdisjoint(block.names)
        is_late = any(self.totals[name].is_past(block.steps[0]) for name in self.totals.keys() & block.names)
        if not is_plain or is_late or max(self.open[AXIS], default=-1) >= block.steps[0]:
            return False
        self._complete(AXIS, receiver)
        if not receiver.takes_block(block):
            return False
        block = added_up_block(self.totals, block)
        self.epoch.so_far.add_block(block)
        self.bests.note(block)
        receiver.add_block(block)
        return True

    def compact(self) -> None:
        """Do the arithmetic that is queued, so that the state is small. It changes no result."""
        self.epoch.so_far.fold()
        self.bests.see_all()

    def pass_over(self, line: Entry, receiver: Receiver) -> None:
        """Take a line that a rewind took back. It had still completed the steps before it."""
        self._complete(AXIS, receiver)
        self._complete_by(line, receiver)

    # Taking lines

    def _step_of(self, line: Scalars | Media, stream: str, receiver: Receiver) -> _OpenStep:
        steps = self.open.get(stream)
        if steps is None:
            steps = self.open[stream] = {}
        number = line["step"]
        if (step := steps.get(number)) is None:
            if stream != SHARED:
                self._complete(stream, receiver, before=number)
            step = steps[number] = _OpenStep(Moment(number, line["epoch"], line["time"]))
        return step

    def _add_scalars(self, line: Scalars, receiver: Receiver) -> None:
        stream = lines.stream_of(line)
        if stream == BESIDE:
            receiver.add_beside(line)
            return
        step = self._step_of(line, stream, receiver)
        if stream == SHARED and not self.totals.keys().isdisjoint(line["values"]):
            line = self._without_amounts(step, line)
        self._add_values(step, line, receiver)

    def _without_amounts(self, step: _OpenStep, line: Scalars) -> Scalars:
        """What sharers add to totals waits until its step is complete, so that the steps are added up in order."""
        values = dict(line["values"])
        for name in self.totals.keys() & values.keys():
            amount = values.pop(name)
            step.amounts[name] = step.amounts.get(name, 0.0) + (amount if math.isfinite(amount) else 0.0)
        return {**line, "values": values}

    def _add_values(self, step: _OpenStep, line: Scalars, receiver: Receiver) -> None:
        values = added_up(self.totals, line) if self.totals else line["values"]
        if not self.table.plain.issuperset(values):
            values = self._without_others(step, line, values, receiver)
        if not values:
            return
        weight = line.get("weight", 1.0)
        if step.training is not None:
            step.training.add(values, weight)
            return
        step.training = Accumulator([(values, weight)])
        if step.moment.time != line["time"]:
            step.moment = lines.moment_of(line)

    def _without_others(
        self, step: _OpenStep, line: Scalars, values: dict[str, float], receiver: Receiver
    ) -> dict[str, float]:
        """Add a line's points and given values to its step. Returns the rest."""
        table = self.table
        if points := {name: value for name, value in values.items() if table.role_of(name) == "point"}:
            number = lines.pass_of(line)
            if number not in step.passes:
                step.passes[number] = _Pass(lines.moment_of(line), Accumulator())
            step.passes[number].values.add(points, line.get("weight", 1.0))
            self.epoch.given.update(points)
        if given := {name: value for name, value in values.items() if name in table.repeats and name not in points}:
            self._add_given(step, _Given(lines.moment_of(line), given), receiver)
        return {name: value for name, value in values.items() if name in table.plain}

    def _add_given(self, step: _OpenStep, new: _Given, receiver: Receiver) -> None:
        if (held := step.given) is not None:
            replaces = all(self.table.repeats[name] == "replaced" for name in new.values)
            belongs = abs(new.moment.time - held.moment.time) < _AT_ONCE and held.values.keys().isdisjoint(new.values)
            if replaces or belongs:
                held.values.update(new.values)
                return
            self._send_given(held, receiver)
        step.given = new

    def _add_media(self, line: Media, receiver: Receiver) -> None:
        stream = lines.stream_of(line)
        if stream == BESIDE:
            receiver.add_beside(line)
        elif lines.is_late(line):
            receiver.add_media(lines.moment_of(line), [line], on_axis=False)
        else:
            step = self._step_of(line, stream, receiver)
            name = line["name"]
            number = next(reversed(step.media), 0) + 1
            usual = "replaced" if self.table.reducers.get(name) == "last" else "kept"
            if name in step.latest_media and self.table.repeats.get(name, usual) == "replaced":
                step.media.pop(step.latest_media[name], None)
            elif lines.is_sum(line):
                step.media.pop(max((n for n, one in step.media.items() if lines.grew_from(line, one)), default=0), None)
            step.media[number] = line
            step.latest_media[name] = number

    # Completing steps

    def _complete_by(self, event: Entry, receiver: Receiver) -> None:
        for stream in [stream for stream in self.open if lines.completes(event, stream)]:
            if (steps := lines.steps_done(event)) is not None:
                for number in filter(self.open[stream].__contains__, steps):
                    self._send_step(self.open[stream].pop(number), stream, receiver)
                continue
            self._complete(stream, receiver)
            if stream not in (AXIS, ASIDE):
                del self.open[stream]

    def _complete(self, stream: str, receiver: Receiver, before: float = math.inf) -> None:
        if stream == AXIS and self.open[ASIDE]:
            self._complete(ASIDE, receiver)
        steps = self.open[stream]
        for number in sorted(steps):
            if number >= before:
                return
            self._send_step(steps.pop(number), stream, receiver)

    def _send_step(self, step: _OpenStep, stream: str, receiver: Receiver) -> None:
        if step.amounts:
            self._add_values(step, lines.scalars(step.moment, step.amounts), receiver)
        self._send_training(step, stream, receiver)
        for one in step.passes.values():
            self._send_points(one.moment, one.values.result(self.table.reducers), receiver)
        self._send_media(step, stream, receiver)

    def _pause(self, last_step: int, receiver: Receiver) -> None:
        """Training has gone quiet after a step. An evaluation may be under way, so points and sums stay."""
        for stream in (ASIDE, AXIS):
            for number, step in sorted(self.open[stream].items()):
                if number <= last_step:
                    self._send_training(step, stream, receiver)
                    sums = {place: line for place, line in step.media.items() if lines.is_sum(line)}
                    step.media = {place: line for place, line in step.media.items() if place not in sums}
                    self._send_media(step, stream, receiver)
                    step.media = sums

    def _correct_totals(self, receiver: Receiver) -> None:
        """Send the points that late amounts have changed, and again once the steps that are open have sent theirs."""
        for name, total in self.totals.items():
            if total.heard is not None and (total.late or total.stale_from is not None):
                for step, value in total.corrections(min(self._steps_with_values(), default=None)):
                    self._send_given(_Given(total.heard._replace(step=step), {name: value}), receiver)

    def _steps_with_values(self) -> list[int]:
        waiting = (step for stream, steps in self.open.items() if stream != SHARED for step in steps.values())
        return [step.moment.step for step in waiting if step.training or step.given or step.passes]

    def _send_training(self, step: _OpenStep, stream: str, receiver: Receiver) -> None:
        if step.given is not None:
            self._send_given(step.given, receiver)
            step.given = None
        if (training := step.training) is None:
            return
        step.training = None
        merged = training.result(self.table.reducers)
        if stream in (AXIS, ASIDE):
            self.epoch.so_far.merge(training)
        if improved := self.bests.observe(step.moment.step, merged):
            training.add(self._bests(improved), 1.0)
        receiver.add_training(step.moment, training, stream == AXIS)

    def _send_given(self, given: _Given, receiver: Receiver) -> None:
        improved = self.bests.observe(given.moment.step, given.values)
        receiver.add_given(given.moment, given.values | self._bests(improved))

    def _bests(self, followed: list[str]) -> dict[str, float]:
        return {name: best for series in followed for name, best in self.bests.best(series).items()}

    def _send_points(self, moment: Moment, values: dict[str, float], receiver: Receiver) -> None:
        """A best value that is found late goes on the series' furthest step, where a tracker looks for the last."""
        improved = self.bests.observe(moment.step, values)
        receiver.add_points(moment, values)
        for name in improved:
            receiver.add_points(moment._replace(step=self.bests.extremes[name].step), self.bests.best(name))

    def _send_media(self, step: _OpenStep, stream: str, receiver: Receiver) -> None:
        if step.media:
            receiver.add_media(step.moment, list(step.media.values()), stream == AXIS)
            step.media = {}
            step.latest_media = {}
        elif stream == AXIS and not step.has_come:
            receiver.add_media(step.moment, [], True)
        step.has_come = True
