"""What ``x=`` and ``axes=`` put in place of the step: a series' value at each step, or the time. Pure."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from unilog.journal import lines
from unilog.journal.curves.windows import Due
from unilog.journal.entries import Entry, Series
from unilog.journal.lines import AXIS
from unilog.journal.marks import Floats, Integers
from unilog.journal.names import EPOCH, NONFINITE, VAL_BATCH, Fit, Form, fit, rephrased
from unilog.util.text import suggest

# Hugging Face's count, and ours where it keeps none. Each stands in for a name before it that the run lacks.
_TOKENS = ("tokens", "num_input_tokens_seen", "input_tokens_seen")
_MOST_WAITING = 10_000  # records
_WORRYING = 60.0  # seconds for which points have waited for the axis's first value


@dataclass
class Axis:
    """A value for some steps, which never falls. All are kept, since points can come late for any step.

    Between two of them the value is interpolated, and before the first it rises from 0. After the last it stays.
    """

    name: str
    may_fall: bool = False
    """A series' own axis may, since it need count nothing."""
    problem: str | None = None
    """The first thing that the user should hear of."""
    steps: Integers = field(default_factory=lambda: array("q"))
    values: Floats = field(default_factory=lambda: array("d"))

    def see(self, line: Entry) -> None:
        """Called with each line."""

    def pass_over(self) -> None:
        """Called in place of `see`, for a line that a rewind took back."""

    def note_among(self, step: int, values: Mapping[str, float]) -> None:
        """Called with the values of each complete step."""

    def placeable(self, due: list[Due], names: Collection[str], is_last: bool) -> list[Due]:
        """What can be placed now, of `due` and of what has waited. `names` are the run's series."""
        return due

    def tell(self, problem: str) -> None:
        self.problem = self.problem or f"x={self.name!r} {problem}"

    def note(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        index = bisect_left(self.steps, step)
        if index and value < self.values[index - 1] and not self.may_fall:
            self.tell(
                f"falls from {self.values[index - 1]:g} to {value:g} at step {step:,}. An axis cannot go back, so "
                "points stay at its highest value so far. If it is an amount for each step, add it up with "
                f"reduce={{{self.name!r}: 'total'}}."
            )
            value = self.values[index - 1]
        if index < len(self.steps) and self.steps[index] == step:
            self.values[index] = value
        else:
            self.steps.insert(index, step)
            self.values.insert(index, value)

    def place(self, names: Iterable[str], step: int) -> float:
        """Where the series `names` have their points of `step`."""
        if all(map(_keeps_its_steps, names)):
            return float(step)
        index = bisect_left(self.steps, step)
        if index < len(self.steps) and self.steps[index] == step:
            return self.values[index]
        return float(self._between(np.array([step]), slice(max(index - 1, 0), index + 1))[0])

    def place_all(self, name: str, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        """What `place` gives for each of one series' steps."""
        return steps.astype(float) if _keeps_its_steps(name) else self._between(steps, slice(None))

    def _between(self, steps: NDArray[np.int64], known: slice) -> NDArray[np.float64]:
        if not self.steps:
            return steps.astype(float)
        places, values = self.steps[known], self.values[known]
        if not known.start and places[0] > 0:
            places.insert(0, 0)
            values.insert(0, min(values[0], 0.0))
        return np.interp(steps, places, values)


def _keeps_its_steps(name: str) -> bool:
    """Validation batches stay on their own counter."""
    return name.startswith(VAL_BATCH)


@dataclass
class SeriesAxis(Axis):
    """The values of the series that `name` means. A step's points wait until it has one on or after that step."""

    kind: Literal["series"] = "series"
    series: str | None = None
    fit: Fit | None = None
    """How well `name` fits `series`."""
    waiting: list[Due] = field(default_factory=list)
    turn: int = 0
    waits_after: int = 0
    """The last step that could be placed when `waiting` was last gone through."""
    is_given_up: bool = False
    """Whether points have gone out on their steps, for want of any value. All others must then follow them."""

    def see(self, line: Entry) -> None:
        if line["t"] == "series" and not self.steps:
            found = _fit_as_axis(self.name, line)
            if found is not None and (self.fit is None or found < self.fit):
                self.series, self.fit = line["name"], found

    def note_among(self, step: int, values: Mapping[str, float]) -> None:
        if self.series is not None and self.series in values and not self.is_given_up:
            self.note(step, values[self.series])

    def placeable(self, due: list[Due], names: Collection[str], is_last: bool) -> list[Due]:
        if self.is_given_up:
            return due
        known = self.steps[-1] if self.steps else 0
        ready: list[Due] = []
        if known > self.waits_after:
            ready = [one for one in self.waiting if one.moment.step <= known]
            self.waiting = [one for one in self.waiting if one.moment.step > known]
            self.waits_after = known
        self.turn += 1
        for one in due:
            one.turn = self.turn
            is_ready = one.moment.step <= known or one.hparams or all(map(_keeps_its_steps, one.numbers or [""]))
            (ready if is_ready else self.waiting).append(one)
        if not self.waiting:
            return ready
        is_over = is_last or len(self.waiting) > _MOST_WAITING
        first = self.waiting[0].moment
        if not self.steps and (is_over or self.waiting[-1].moment.time - first.time > _WORRYING):
            hint = "" if self.series else suggest(self.name, names) or suggest(f"train/{self.name}", names)
            self.tell(f"has no value by step {first.step:,}. If none comes, all points go on their steps.{hint}")
        if is_over:
            self.is_given_up = not self.steps
            ready += self.waiting
            self.waiting = []
        return ready


@dataclass
class EpochAxis(Axis):
    """The number of finished epochs, which every step has by right."""

    kind: Literal["epoch"] = "epoch"

    def note_among(self, step: int, values: Mapping[str, float]) -> None:
        if EPOCH in values:
            self.note(step, values[EPOCH])

    def _between(self, steps: NDArray[np.int64], known: slice) -> NDArray[np.float64]:
        return np.append(0.0, self.values[known])[np.searchsorted(self.steps[known], steps, side="right")]


@dataclass
class TimeAxis(Axis):
    """Seconds from the run's start to each step's first line, without what lies between attempts or was taken back."""

    kind: Literal["time"] = "time"
    elapsed: float = 0.0
    counted_to: float = math.inf
    """The time on the wall."""

    def see(self, line: Entry) -> None:
        if line["t"] == "series" or not lines.is_runs_own(line):
            return
        if lines.follows_gap(line):
            self.counted_to = line["time"]
            if line["t"] == "seek" and lines.moves_run(line):
                self._go_back(line["step"])
        elif line["t"] == "scalars" or line["t"] == "media" or line["t"] == "epoch":
            on_axis = line["t"] == "epoch" or lines.stream_of(line) == AXIS
            self.elapsed += max(line["time"] - self.counted_to, 0)
            if on_axis or line["time"] > self.counted_to:  # a late line may carry an old time
                self.counted_to = line["time"]
            if on_axis and (not self.steps or line["step"] > self.steps[-1]):
                self.note(line["step"], self.elapsed)

    def _go_back(self, step: int) -> None:
        index = bisect_right(self.steps, step)
        if index < len(self.steps):
            del self.steps[index:]
            del self.values[index:]
            self.elapsed = self.values[-1] if index else 0.0

    def pass_over(self) -> None:
        self.counted_to = math.inf

    def _between(self, steps: NDArray[np.int64], known: slice) -> NDArray[np.float64]:
        return super()._between(steps, known) if self.steps else np.zeros(len(steps))


AnyAxis = SeriesAxis | EpochAxis | TimeAxis


def axis_for(x: str | None, may_fall: bool = False) -> AnyAxis | None:
    """None for the step."""
    if x is None or (x := x.strip()).lower() == "step":
        return None
    return TimeAxis(x) if x.lower() == "time" else EpochAxis(x) if x.lower() == EPOCH else SeriesAxis(x, may_fall)


def own_axis_of(rules: Mapping[str, str], name: str, declared: Mapping[str, Series]) -> str | None:
    """The axis that ``axes=`` gives a series. A name wins over a glob, and a longer glob over a shorter one.

    Best values, and counts of values that are not finite, follow their series.
    """
    name = declared[name].get("best_of", name) if name in declared else name.removeprefix(NONFINITE)
    key = declared[name]["key"] if name in declared else ""
    words = [word for word in rules if word == name or word not in declared]  # a series' name means no other
    fits = {word: found for word in words if (found := fit(word, name, key)) is not None}
    word = min(fits, key=lambda word: (fits[word].is_glob, fits[word].in_other_case, -len(word)), default=None)
    return None if word is None else rules[word]


@dataclass
class Axes:
    """A backend's `x`, and the axes that series have of their own."""

    x: AnyAxis | None
    takes_own: bool
    own: dict[str, AnyAxis | None] = field(default_factory=dict)
    """By the word that names them. None is the step."""
    rules: dict[str, str] = field(default_factory=dict)
    declared: dict[str, Series] = field(default_factory=dict)
    chosen: dict[str, str | None] = field(default_factory=dict)
    """What `rules` say of each series."""

    def __bool__(self) -> bool:
        return self.x is not None or bool(self.own)

    def all(self) -> list[AnyAxis]:
        return [axis for axis in (self.x, *self.own.values()) if axis is not None]

    def named(self, word: str | None) -> AnyAxis | None:
        return self.x if word is None else self.own[word]

    def see(self, line: Entry) -> None:
        if line["t"] == "series":
            self.declared[line["name"]] = line
        elif line["t"] == "axes" and self.takes_own:
            self.rules.update(line["axes"])
            self.chosen.clear()
            for word in line["axes"].values():
                if word not in self.own:
                    axis = self.own[word] = axis_for(word, may_fall=True)
                    if isinstance(axis, SeriesAxis):
                        series_for(axis, self.declared.values())
        for axis in self.all():
            axis.see(line)

    def note_among(self, step: int, values: Mapping[str, float]) -> None:
        for axis in self.all():
            axis.note_among(step, values)

    def placeable(self, due: list[Due], is_last: bool) -> list[Due]:
        """What can be placed now, each with the series of one axis."""
        parts = [part for one in due for part in self._by_axis(one)] if self.own else due
        ready = []
        for word in (None, *self.own):
            own = [part for part in parts if part.axis == word]
            ready += own if (axis := self.named(word)) is None else axis.placeable(own, self.declared, is_last)
        return ready

    def _by_axis(self, due: Due) -> list[Due]:
        if not due.numbers:
            return [due if due.media is None else replace(due, axis=self._word_for(due.media["name"]))]
        numbers: dict[str | None, dict[str, float]] = defaultdict(dict)
        for name, value in due.numbers.items():
            numbers[self._word_for(name)][name] = value
        return [replace(due, numbers=own, axis=word) for word, own in numbers.items()]

    def _word_for(self, name: str) -> str | None:
        if name not in self.chosen:
            self.chosen[name] = own_axis_of(self.rules, name, self.declared)
        return self.chosen[name]


def series_for(axis: SeriesAxis, declared: Iterable[Series]) -> str | None:
    """The one of a run's series that an axis means."""
    for series in declared:
        axis.see(series)
    return axis.series


def _fit_as_axis(word: str, series: Series) -> Fit | None:
    """Without a phase, a word never means an evaluation's series."""
    name = series["name"]
    is_training = name.startswith("train/")
    found = fit(word, name, series["key"])
    if found is not None and not found.is_glob and (is_training or found.form <= Form.JOINED or rephrased(word)):
        return found
    if is_training and word.lower().removeprefix("train/") in _TOKENS and name.removeprefix("train/") in _TOKENS[1:]:
        return Fit(is_glob=True, in_other_case=True, form=Form.GLOB)
    return None
