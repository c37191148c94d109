"""Says when a step is complete, and what its value is. Curves, last values and best values all stand on this. Pure."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from unilog.journal import lines
from unilog.journal.blocks import Block, Part, alike, stacked
from unilog.journal.curves.accumulator import Accumulator
from unilog.journal.entries import CarriedLine, Entry, EpochLine, Media, Repeats, Role, Scalars, Series, reductions_of
from unilog.journal.lines import ASIDE, AXIS, BESIDE, Moment
from unilog.journal.names import EPOCH, NONFINITE, epoch_name_of

_AT_ONCE = 0.5  # seconds, within which values count as logged together
_MOST_UNSEEN = 256  # steps or blocks, whose extremes are found together
_LARGE = 2**14  # numbers in a block, which are not worth holding on to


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
        self.reducers[name] = "last" if reductions_of(series)[0] == "total" else series["reduce"]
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


@dataclass(slots=True)
class Extremes:
    lowest: float
    highest: float
    step: int
    """The furthest that the series has got."""


@dataclass
class TotalsAndBests:
    """Running totals and best values. The journal holds neither, so that a rewind has only lines to take back."""

    totals: dict[str, float] = field(default_factory=dict)
    bests: dict[str, Series] = field(default_factory=dict)
    """Each series of best values, by the series that it follows."""
    extremes: dict[str, Extremes] = field(default_factory=dict)
    """Of every series, since its best value may be asked for later."""
    unseen: list[Part | Block] = field(default_factory=list)
    """Steps that `extremes` lacks, except in the series that have a best value."""

    def declare(self, series: Series) -> None:
        if "best_of" in series:
            self.see_all()
            self.bests[series["best_of"]] = series
        if reductions_of(series)[0] == "total":
            self.totals.setdefault(series["name"], 0.0)
        else:
            self.totals.pop(series["name"], None)

    def add_up(self, values: dict[str, float]) -> dict[str, float]:
        """A line's values, with each amount replaced by its total."""
        values = dict(values)
        for name in self.totals.keys() & values.keys():
            values[name] = self.totals[name] = _plus(self.totals[name], values[name])
        return values

    def add_up_block(self, block: Block) -> Block:
        values = block.values.copy()
        for column, name in enumerate(block.names):
            if name in self.totals:
                _, *totals = itertools.accumulate(values[:, column].tolist(), _plus, initial=self.totals[name])
                values[:, column] = totals
                self.totals[name] = totals[-1]
        return replace(block, values=values)

    def carry_on(self, line: CarriedLine) -> None:
        self.totals.update({name: total for name, total in line["totals"].items() if name in self.totals})
        for name, (lowest, highest) in line["extremes"].items():
            self._see(name, line["step"], lowest, highest)

    def observe(self, step: int, values: dict[str, float]) -> list[str]:
        """Take the merged values of a step or pass. Returns the series that have a best value to report."""
        self.note((values, step))
        due = []
        if self.bests and not self.bests.keys().isdisjoint(values):
            for name in filter(self.bests.__contains__, values):
                before = self.best(name)
                self._see(name, step, values[name], values[name])
                if (best := self.best(name)) and (step == self.extremes[name].step or best != before):
                    due.append(name)
        return due

    def note(self, merged: Part | Block) -> None:
        """Take values that nobody needs the extremes of yet."""
        self.unseen.append(merged)
        if len(self.unseen) >= _MOST_UNSEEN or (isinstance(merged, Block) and merged.values.size >= _LARGE):
            self.see_all()

    def best(self, name: str) -> dict[str, float]:
        """The best value of a series, under its own name. Empty if there is none."""
        if (known := self.extremes.get(name)) is None or known.lowest > known.highest:
            return {}
        series = self.bests[name]
        return {series["name"]: known.lowest if series["reduce"] == "min" else known.highest}

    def see_all(self) -> None:
        for names, group in alike(self.unseen):
            step = int(max(part.steps[-1] if isinstance(part, Block) else part[1] for part in group))
            values = stacked(group)
            found = zip(names, np.fmin.reduce(values).tolist(), np.fmax.reduce(values).tolist(), strict=True)
            for name, lowest, highest in found:
                self._see(name, step, lowest, highest)
        self.unseen = []

    def _see(self, name: str, step: int, lowest: float, highest: float) -> None:
        if (known := self.extremes.get(name)) is None:
            known = self.extremes[name] = Extremes(math.inf, -math.inf, step)
        known.lowest = min(known.lowest, lowest)  # in this order, NaN never wins
        known.highest = max(known.highest, highest)
        known.step = max(known.step, step)


def _plus(total: float, amount: float) -> float:
    """An amount that is not finite adds nothing."""
    return total + amount if math.isfinite(total + amount) else total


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
    has_come: bool = False
    """Whether a pause has given it to the receiver already."""


@dataclass
class StepAssembler:
    """Holds a step's lines until the step is complete, and then gives its values to a receiver.

    A later step of the same stream completes it, and so do the lines that `lines.completes` names.
    """

    table: SeriesTable = field(default_factory=SeriesTable)
    running: TotalsAndBests = field(default_factory=TotalsAndBests)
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
            self.running.declare(line)
        elif line["t"] == "carried":
            self.running.carry_on(line)
        elif lines.is_pause(line):
            self._pause(line["step"], receiver)
        else:
            self._complete_by(line, receiver)
            if line["t"] == "epoch":
                receiver.end_epoch()
                self._send_points(lines.moment_of(line), self.epoch.end(line, self.table), receiver)

    def feed_block(self, block: Block, receiver: Receiver) -> bool:
        """The short way for steps that have one plain line each, and which the line after them completes.

        It gives what `feed` would. False if these steps need more than that, and must be fed one by one.
        """
        is_plain = self.table.plain.issuperset(block.names) and self.running.bests.keys().isdisjoint(block.names)
        if not is_plain or max(self.open[AXIS], default=-1) >= block.steps[0]:
            return False
        self._complete(AXIS, receiver)
        if not receiver.takes_block(block):
            return False
        if not self.running.totals.keys().isdisjoint(block.names):
            block = self.running.add_up_block(block)
        self.epoch.so_far.add_block(block)
        self.running.note(block)
        receiver.add_block(block)
        return True

    def compact(self) -> None:
        """Do the arithmetic that is queued, so that the state is small. It changes no result."""
        self.epoch.so_far.fold()
        self.running.see_all()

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
            self._complete(stream, receiver, before=number)
            step = steps[number] = _OpenStep(Moment(number, line["epoch"], line["time"]))
        return step

    def _add_scalars(self, line: Scalars, receiver: Receiver) -> None:
        stream = lines.stream_of(line)
        if stream == BESIDE:
            receiver.add_beside(line)
            return
        step = self._step_of(line, stream, receiver)
        values = self.running.add_up(line["values"]) if self.running.totals else line["values"]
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
                del step.media[step.latest_media[name]]
            step.media[number] = line
            step.latest_media[name] = number

    # Completing steps

    def _complete_by(self, event: Entry, receiver: Receiver) -> None:
        for stream in [stream for stream in self.open if lines.completes(event, stream)]:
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
            step = steps.pop(number)
            self._send_training(step, stream, receiver)
            for one in step.passes.values():
                self._send_points(one.moment, one.values.result(self.table.reducers), receiver)
            self._send_media(step, stream, receiver)

    def _pause(self, last_step: int, receiver: Receiver) -> None:
        """Training has gone quiet after a step. An evaluation may be under way, so points stay where they are."""
        for stream in (ASIDE, AXIS):
            for number, step in sorted(self.open[stream].items()):
                if number <= last_step:
                    self._send_training(step, stream, receiver)
                    self._send_media(step, stream, receiver)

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
        if improved := self.running.observe(step.moment.step, merged):
            training.add(self._bests(improved), 1.0)
        receiver.add_training(step.moment, training, stream == AXIS)

    def _send_given(self, given: _Given, receiver: Receiver) -> None:
        improved = self.running.observe(given.moment.step, given.values)
        receiver.add_given(given.moment, given.values | self._bests(improved))

    def _bests(self, followed: list[str]) -> dict[str, float]:
        return {name: best for series in followed for name, best in self.running.best(series).items()}

    def _send_points(self, moment: Moment, values: dict[str, float], receiver: Receiver) -> None:
        """A best value that is found late goes on the series' furthest step, where a tracker looks for the last."""
        improved = self.running.observe(moment.step, values)
        receiver.add_points(moment, values)
        for name in improved:
            receiver.add_points(moment._replace(step=self.running.extremes[name].step), self.running.best(name))

    def _send_media(self, step: _OpenStep, stream: str, receiver: Receiver) -> None:
        if step.media:
            receiver.add_media(step.moment, list(step.media.values()), stream == AXIS)
            step.media = {}
            step.latest_media = {}
        elif stream == AXIS and not step.has_come:
            receiver.add_media(step.moment, [], True)
        step.has_come = True
