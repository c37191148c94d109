"""Summarises complete steps at a cadence. Pure: it takes steps and gives back what is due."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import NamedTuple

from unilog.journal.curves.accumulator import NONFINITE, Accumulator, AccumulatorState
from unilog.journal.curves.cadence import Cadence, CadenceState
from unilog.journal.entries import Media


class Moment(NamedTuple):
    step: int
    epoch: int
    time: float


EmitNumbers = Callable[[Moment, dict[str, float]], None]


@dataclass
class WindowState:
    cadence: CadenceState
    last: Moment
    held: AccumulatorState | None
    so_far: AccumulatorState | None
    new_epoch: bool


@dataclass
class WindowsState:
    own: WindowState
    step: int
    late: dict[str, WindowState]
    heard_at: dict[str, int]


@dataclass
class MediaWindowState:
    cadence: CadenceState | None
    held: dict[str, tuple[Moment, Media]]
    last: int


class ScalarWindow:
    """If it is one of many `peers`, which hold a series each, its cadence counts a point for each of them."""

    def __init__(
        self, every: int | str, span: str, reducers: Mapping[str, str], emit: EmitNumbers, peers: Sized = ()
    ) -> None:
        self.cadence = Cadence(every)
        self._peers = peers
        self.last = Moment(0, 0, 0.0)
        self._reducers = reducers
        self._emit = emit
        self._held: Accumulator | None = None
        self._so_far = Accumulator(reducers) if span == "epoch" else None
        self._new_epoch = False

    def state(self) -> WindowState:
        held = None if self._held is None else self._held.state()
        so_far = None if self._so_far is None else self._so_far.state()
        return WindowState(self.cadence.state(), self.last, held, so_far, self._new_epoch)

    def restore(self, state: WindowState) -> None:
        self.cadence.restore(state.cadence)
        self.last = state.last
        self._held = None if state.held is None else Accumulator.restored(self._reducers, state.held)
        self._so_far = None if state.so_far is None else Accumulator.restored(self._reducers, state.so_far)
        self._new_epoch = state.new_epoch

    def add(self, moment: Moment, values: Accumulator) -> None:
        if moment.step < self.last.step:
            self.flush()
        self.reach(moment.step)
        if self._so_far is not None:
            if self._new_epoch:
                self._so_far = Accumulator(self._reducers)
                self._new_epoch = False
            self._so_far.merge(values)
        if self._held is None:
            self._held = values
        else:
            self._held.merge(values)
        self.last = moment
        if self.cadence.ends_with(moment.step, moment.time):
            self.flush()

    def reach(self, step: int) -> None:
        if self._held is not None and self.cadence.ends_between(self.last.step, step):
            self.flush()

    def pause(self, time: float) -> None:
        if self._held is not None and self.cadence.ends_in_pause(time):
            self.flush()

    def end_epoch(self) -> None:
        self._new_epoch = True
        if self.cadence.per_epoch:
            self.flush()

    def flush(self) -> None:
        if self._held is None:
            return
        values = self._held.result()
        self._held = None
        if self._so_far is not None:
            so_far = self._so_far.result()
            names = [*values, *(NONFINITE + name for name in values if NONFINITE + name in so_far)]
            values = {name: so_far[name] if name in so_far else values[name] for name in names}
        self.cadence.count(len(self._peers) or len(values))
        self._emit(self.last, values)


class ScalarWindows:
    """The run's own window, and one for each series whose steps lag behind the run's or count something else.

    Such a series' window ends at its own steps' boundaries, or once the run has gone a whole window without it.
    """

    def __init__(self, every: int | str, span: str, reducers: Mapping[str, str], emit: EmitNumbers) -> None:
        self._new = functools.partial(ScalarWindow, every, span, reducers, emit)
        self._own = self._new()
        self._reducers = reducers
        self._step = 0  # the run's
        self._late: dict[str, ScalarWindow] = {}
        self._heard_at: dict[str, int] = {}  # the run's step at each waiting late series' last value

    def state(self) -> WindowsState:
        late = {name: window.state() for name, window in self._late.items()}
        return WindowsState(self._own.state(), self._step, late, self._heard_at)

    def restore(self, state: WindowsState) -> None:
        self._own.restore(state.own)
        self._step = state.step
        self._heard_at = state.heard_at
        self._meet(state.late)
        for name, window in state.late.items():
            self._late[name].restore(window)

    def add(self, moment: Moment, values: Accumulator) -> None:
        if moment.step < self._own.last.step or (self._heard_at and moment.step == self._own.last.step):
            self.add_late(moment, values)
            return
        self._own.add(moment, values)
        self._step = moment.step
        if self._heard_at:
            self._flush_outlasted(moment)

    def add_late(self, moment: Moment, values: Accumulator) -> None:
        apart = values.split()
        self._meet(apart)
        for name, own in apart.items():
            self._add_apart(name, moment, own)

    def add_given(self, moment: Moment, values: Mapping[str, float]) -> None:
        """For series whose steps are taken as given, so that each point lies on a step which its series has had."""
        is_new_step = moment.step > self._step
        self._step = max(self._step, moment.step)
        self._meet(values)
        for name, value in values.items():
            own = Accumulator(self._reducers)
            own.add({name: value}, 1.0)
            self._add_apart(name, moment, own)
        if is_new_step:
            self._flush_outlasted(moment)

    def _meet(self, names: Iterable[str]) -> None:
        """All at once, so that series which are logged together count as many peers, and keep the same windows."""
        for name in names:
            if name not in self._late:
                self._late[name] = self._new(peers=self._late)

    def _add_apart(self, name: str, moment: Moment, values: Accumulator) -> None:
        self._late[name].add(moment, values)
        self._heard_at[name] = self._step

    def _flush_outlasted(self, now: Moment) -> None:
        for name, step in list(self._heard_at.items()):
            window = self._late[name]
            if window.cadence.is_outlasted(now.step - step, window.last.time, now.time):
                window.flush()
                del self._heard_at[name]

    def reach(self, step: int) -> None:
        self._own.reach(step)

    def pause(self, time: float) -> None:
        for window in self._all():
            window.pause(time)

    def end_epoch(self) -> None:
        for window in self._all():
            window.end_epoch()

    def flush(self) -> None:
        self._own.flush()
        self.flush_late()

    def flush_late(self) -> None:
        for name in self._heard_at:
            self._late[name].flush()
        self._heard_at.clear()

    def _all(self) -> list[ScalarWindow]:
        return [self._own, *self._late.values()]


class MediaWindow:
    """Keeps each series' latest value in the window, with the step that it was logged at."""

    def __init__(self, every: int | str, emit: Callable[[Moment, Media], None]) -> None:
        self._cadence = None if every == 1 else Cadence(every)
        self._emit = emit
        self._held: dict[str, tuple[Moment, Media]] = {}
        self._last = 0

    def state(self) -> MediaWindowState:
        return MediaWindowState(None if self._cadence is None else self._cadence.state(), self._held, self._last)

    def restore(self, state: MediaWindowState) -> None:
        if self._cadence is not None and state.cadence is not None:
            self._cadence.restore(state.cadence)
        self._held = state.held
        self._last = state.last

    def add(self, moment: Moment, media: list[Media]) -> None:
        """Called for every step, with or without media, since steps are what ends a window."""
        if self._cadence is None:
            for line in media:
                self._emit(moment, line)
            return
        if self._cadence.ends_between(self._last, moment.step):
            self.flush()
        self._last = max(self._last, moment.step)
        self._held.update({line["name"]: (moment, line) for line in media})
        if self._cadence.ends_with(moment.step, moment.time):
            self.flush()

    def end_epoch(self) -> None:
        if self._cadence is not None and self._cadence.per_epoch:
            self.flush()

    def flush(self) -> None:
        for moment, line in sorted(self._held.values(), key=lambda held: held[0]):
            self._emit(moment, line)
        self._held.clear()
