"""Each series' last value, and how far each series has got. A fold over the journal's lines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from unilog.journal.curves.accumulator import Accumulator, Part
from unilog.journal.entries import Entry, Media, Scalars, Series, run_step
from unilog.journal.rewinds import Rewind

AXIS = "axis"
ASIDE = "aside"
_MAX_PARTS = 64


@dataclass
class OpenStep:
    """The lines of one step, by the number of their pass. More may come."""

    step: int
    passes: dict[int, list[Part]] = field(default_factory=dict)

    def add(self, number: int, values: dict[str, float], weight: float, reducers: Mapping[str, str]) -> None:
        parts = self.passes.setdefault(number, [])
        parts.append((values, weight))
        if len(parts) > _MAX_PARTS:
            parts[:] = _merged(parts, reducers).parts()[: _MAX_PARTS // 2]

    def results(self, reducers: Mapping[str, str]) -> list[dict[str, float]]:
        """Each pass's merged values."""
        return [parts[0][0] if len(parts) == 1 else _merged(parts, reducers).result() for parts in self.passes.values()]


def _merged(parts: Iterable[Part], reducers: Mapping[str, str]) -> Accumulator:
    accumulator = Accumulator(reducers)
    for values, weight in parts:
        accumulator.add(values, weight)
    return accumulator


def stream_of(line: Scalars) -> str:
    """Who logs: the run on its axis, the run off it, or a guest. Each completes only its own steps."""
    return line.get("writer", ASIDE) if "at" in line else AXIS


def completed_by(event: Entry, streams: Iterable[str]) -> list[str]:
    """Those of `streams` whose steps the line completes, as in the throttle. A guest's pass outlasts the trainer's."""
    if event["t"] in ("start", "end"):
        return list(streams)
    if event["t"] == "flush" and not event.get("quiet"):
        return [stream for stream in streams if stream in (AXIS, ASIDE, "")]
    return [stream for stream in streams if stream in (AXIS, ASIDE) and event["t"] == "epoch"]


@dataclass
class Latest:
    values: dict[str, float] = field(default_factory=dict)
    """Without those that are still in `open`."""
    steps: dict[str, int] = field(default_factory=dict)
    """The step of each series' last value."""
    reached: dict[str, int] = field(default_factory=dict)
    """The furthest step of the run on which each series, media too, can have a value."""
    unknown: set[str] = field(default_factory=set)
    """Series whose last value was taken back. Only reading the journal again finds the one before."""
    open: dict[str, OpenStep] = field(default_factory=dict)
    """By `stream_of`."""
    reducers: dict[str, str] = field(default_factory=dict)

    def declare(self, line: Series) -> None:
        self.reducers[line["name"]] = "last" if "repeats" in line else line["reduce"]

    def add_scalars(self, line: Scalars) -> None:
        values = line["values"]
        stream = stream_of(line)
        if "at" in line:
            self._reach(values, line["at"])
        else:
            self.reached.update(dict.fromkeys(values, line["step"]))
        opened = self.open.get(stream)
        if opened is None or opened.step != line["step"]:
            if stream == AXIS:
                self._complete(ASIDE)
            self._complete(stream)
            opened = OpenStep(line["step"])
            self.open[stream] = opened
        opened.add(line.get("evaluation", 0), values, line.get("weight", 1.0), self.reducers)
        if "done" in line:
            self._complete(stream)

    def add_media(self, line: Media) -> None:
        self._reach([line["name"]], run_step(line))

    def _reach(self, names: Iterable[str], step: int) -> None:
        for name in names:
            self.reached[name] = max(step, self.reached.get(name, step))

    def add_event(self, event: Entry) -> None:
        for stream in completed_by(event, self.open):
            self._complete(stream)

    def _complete(self, stream: str) -> None:
        opened = self.open.pop(stream, None)
        if opened is None:
            return
        if stream != AXIS and AXIS in self.open:  # it came earlier, so it must not win a tie
            self._keep(self.open[AXIS], self.values, self.steps)
        self._keep(opened, self.values, self.steps)
        if self.unknown and stream == AXIS:
            self.unknown -= self._names(opened)

    def _keep(self, opened: OpenStep, values: dict[str, float], steps: dict[str, int]) -> None:
        step = opened.step
        for merged in opened.results(self.reducers):
            for name, value in merged.items():
                if steps.get(name, step) <= step:
                    values[name] = value
                    steps[name] = step

    @staticmethod
    def _names(opened: OpenStep) -> set[str]:
        return {name for parts in opened.passes.values() for values, _ in parts for name in values}

    def take_back(self, rewind: Rewind) -> None:
        """The other series may be in the middle of a step or pass, which goes on."""
        taken = {name for name, step in self.reached.items() if rewind.takes(name, step)}
        for stream in [stream for stream, opened in self.open.items() if taken & self._names(opened)]:
            self._complete(stream)
        for name in taken:
            self.reached[name] = rewind.again[name] - 1 if rewind.again else rewind.step
            if name in self.values:
                self._forget(name)

    def doubt(self, names: Iterable[str], before: int) -> None:
        """Lines of steps before `before` were left out of this fold, and may have held any of `names`."""
        for stream in list(self.open):
            self._complete(stream)
        for name in names:
            if self.steps.get(name, -1) < before:
                self._reach([name], before - 1)
                self._forget(name)

    def _forget(self, name: str) -> None:
        self.values.pop(name, None)
        self.steps.pop(name, None)
        self.unknown.add(name)

    def furthest(self) -> int:
        """The last step that any series can have a value on."""
        return max((min(step, self.steps.get(name, step)) for name, step in self.reached.items()), default=0)

    def scalar_names(self) -> set[str]:
        return {*self.values, *self.unknown}.union(*map(self._names, self.open.values()))

    def ends_on_axis(self) -> dict[str, int]:
        """The last step of each scalar series, without those whose steps lag behind the run's or count other things."""
        steps = dict(self.steps)
        if (opened := self.open.get(AXIS)) is not None:
            self._keep(opened, {}, steps)
        return {name: step for name, step in steps.items() if step == self.reached.get(name)}

    def result(self) -> Mapping[str, float] | None:
        """Each series' last value, or None if one of them is unknown."""
        if self.unknown - (self._names(self.open[AXIS]) if AXIS in self.open else set()):
            return None
        values = dict(self.values)
        steps = dict(self.steps)
        for stream in sorted(self.open, key=lambda stream: stream != AXIS):
            self._keep(self.open[stream], values, steps)
        return values
