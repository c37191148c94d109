"""What ``x=`` puts in place of the step: a series' value at each step, or the time. Pure."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from unilog.journal.entries import Entry, Series, reductions_of
from unilog.journal.rewinds import EPOCH
from unilog.util.text import spellings, suggest

# Hugging Face's count, and ours where it keeps none. Each stands in for a name before it that the run lacks.
_TOKENS = ("tokens", "num_input_tokens_seen", "input_tokens_seen")


@dataclass
class AxisState:
    series: str | None
    problem: str | None
    steps: bytes
    values: bytes
    distance: float = math.inf
    holds: bool = False
    elapsed: float = 0.0
    counted_to: float = math.inf


class Axis:
    """A value for each step, which never falls. All steps are kept, since values can come late for any of them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.series: str | None = None
        """The one whose values `note` wants."""
        self.problem: str | None = None
        """The first thing that the user should hear of."""
        self._steps = array("q")
        self._values = array("d")

    def state(self) -> AxisState:
        return AxisState(self.series, self.problem, self._steps.tobytes(), self._values.tobytes())

    def restore(self, state: AxisState) -> None:
        self.series = state.series
        self.problem = state.problem
        self._steps = array("q", state.steps)
        self._values = array("d", state.values)

    def see(self, entry: Entry) -> None:
        """Called with each line."""

    def pass_over(self) -> None:
        """Called in place of `see`, for a line that a rewind took back."""

    def expect(self, step: int, names: Collection[str], trained: bool) -> None:
        """The step has points to place. `names` are the run's series."""

    def note(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        index = bisect_left(self._steps, step)
        if index and value < self._values[index - 1]:
            self.problem = self.problem or (
                f"x={self.name!r} falls from {self._values[index - 1]:g} to {value:g} at step {step:,}. An axis cannot "
                "go back, so points stay at its highest value so far. If it is an amount for each step, add it up "
                f"with reduce={{{self.name!r}: 'total'}}."
            )
            value = self._values[index - 1]
        if index < len(self._steps) and self._steps[index] == step:
            self._values[index] = value
        else:
            self._steps.insert(index, step)
            self._values.insert(index, value)

    def at(self, step: int) -> float:
        """The last value up to `step`. Before the first, the step itself."""
        index = bisect_right(self._steps, step)
        return self._values[index - 1] if index else float(step)

    def place(self, names: Iterable[str], step: int) -> float:
        """Where the series `names` have their points of `step`. Validation batches stay on their own counter."""
        return float(step) if all(name.startswith("val_batch/") for name in names) else self.at(step)

    def place_all(self, name: str, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        """What `place` gives for each of one series' steps."""
        if name.startswith("val_batch/"):
            return steps.astype(float)
        indices = np.searchsorted(self._steps, steps, side="right")
        return np.where(indices > 0, np.append(0.0, self._values)[indices], self._before_first(steps))

    def _before_first(self, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        return steps.astype(float)


class SeriesAxis(Axis):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._distance = math.inf  # between `name` and `series`
        self._holds = False  # whether a step without a value has the last one by right
        if name.lower() == EPOCH:
            self.series = EPOCH
            self._distance = 0
            self._holds = True
            self.note(0, 0.0)

    def state(self) -> AxisState:
        return replace(super().state(), distance=self._distance, holds=self._holds)

    def restore(self, state: AxisState) -> None:
        super().restore(state)
        self._distance = state.distance
        self._holds = state.holds

    def see(self, entry: Entry) -> None:
        if entry["t"] != "series":
            return
        if (distance := _distance(self.name, entry)) < self._distance:
            self._distance = distance
            self.series = entry["name"]
            del self._steps[:]
            del self._values[:]
        if entry["name"] == self.series:
            self._holds = reductions_of(entry)[0] == "total"

    def expect(self, step: int, names: Collection[str], trained: bool) -> None:
        if self.problem is not None or not step:
            return
        index = bisect_right(self._steps, step)
        if not index:
            hint = suggest(self.name, names) or suggest(f"train/{self.name}", names)
            self.problem = (
                f"x={self.name!r} has no value by step {step:,}, so points stay on their steps until it has one. "
                f"Log it in every training step.{'' if self.series else hint}"
            )
        elif trained and self._steps[index - 1] != step and not self._holds:
            self.problem = (
                f"x={self.name!r} has no value at step {step:,}, so such steps' points are placed at its last value. "
                "Log it in every training step."
            )


def _distance(wanted: str, series: Series) -> float:
    """How well a name fits a series. Without a phase, it never means an evaluation's."""
    name = series["name"]
    whole, joined, bare = spellings(name)
    lowered = wanted.lower()
    training = name.startswith("train/")
    fits = [
        wanted == name,
        lowered in (whole, joined),
        training and wanted == series["key"],
        training and lowered in (bare, series["key"].lower()),
        training and lowered.removeprefix("train/") in _TOKENS and bare in _TOKENS[1:],
    ]
    return fits.index(True) if any(fits) else math.inf


class TimeAxis(Axis):
    """Seconds from the run's start to each step's first line, without what lies between attempts or was taken back."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._elapsed = 0.0
        self._counted_to = math.inf  # the time on the wall

    def state(self) -> AxisState:
        return replace(super().state(), elapsed=self._elapsed, counted_to=self._counted_to)

    def restore(self, state: AxisState) -> None:
        super().restore(state)
        self._elapsed = state.elapsed
        self._counted_to = state.counted_to

    def see(self, entry: Entry) -> None:
        if entry["t"] == "series" or entry.get("writer"):
            return
        if entry["t"] in ("start", "seek", "rewind") or entry.get("after_gap"):
            self._counted_to = entry["time"]
            if entry["t"] == "seek" and "again" not in entry:
                self._go_back(entry["step"])
        elif entry["t"] in ("scalars", "media", "epoch"):
            self._elapsed += max(entry["time"] - self._counted_to, 0)
            if "at" not in entry or entry["time"] > self._counted_to:  # a late line may carry an old time
                self._counted_to = entry["time"]
            if "at" not in entry and (not self._steps or entry["step"] > self._steps[-1]):
                self.note(entry["step"], self._elapsed)

    def _go_back(self, step: int) -> None:
        index = bisect_right(self._steps, step)
        if index < len(self._steps):
            del self._steps[index:]
            del self._values[index:]
            self._elapsed = self.at(step)

    def pass_over(self) -> None:
        self._counted_to = math.inf

    def at(self, step: int) -> float:
        return super().at(step) if self._steps and step >= self._steps[0] else 0.0

    def _before_first(self, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.zeros(len(steps))


def axis_for(x: object) -> Axis | None:
    """None for the step. A plug-in may have a setting of its own that is called `x`."""
    if not isinstance(x, str) or x.lower() == "step":
        return None
    return TimeAxis(x) if x.lower() == "time" else SeriesAxis(x)
