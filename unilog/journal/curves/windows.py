"""Summarises complete steps at a cadence. Pure: it takes steps, and appends what is due to a list."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from unilog.journal.blocks import Block
from unilog.journal.curves.accumulator import Accumulator, Reducers
from unilog.journal.curves.cadence import Cadence
from unilog.journal.entries import Media
from unilog.journal.lines import Moment
from unilog.journal.names import NONFINITE
from unilog.loggables.hparams import Leaf


@dataclass(slots=True)
class Due:
    """What a backend is to get for one step: numbers, one other value, or the run's hyperparameters."""

    moment: Moment
    numbers: dict[str, float] = field(default_factory=dict)
    is_window: bool = False
    media: Media | None = None
    hparams: dict[str, Leaf] | None = None
    block: Block | None = None
    """Steps that are a window each. The rest then describes only the last."""
    offset: int | None = None
    """Of the line that made it due, if that lies in a block."""
    axis: str | None = None
    """The word that names its series' own axis, if they have one."""
    turn: int = 0
    """Where it has waited for its place on an axis, this is the same for all that fell due with one line."""


@dataclass
class ScalarWindow:
    """The steps since a backend's last point."""

    cadence: Cadence
    so_far: Accumulator | None
    """The epoch's, if each point covers that."""
    peers: int = 0
    """If it is one of several windows that hold a series each, its cadence counts a point for each of them."""
    last: Moment = Moment(0, 0, 0.0)  # noqa: RUF009 (it is immutable)
    held: Accumulator | None = None
    new_epoch: bool = False

    @classmethod
    def of(cls, every: int | str, span: str) -> ScalarWindow:
        return cls(Cadence.of(every), Accumulator() if span == "epoch" else None)

    def add(self, moment: Moment, values: Accumulator, reducers: Reducers, due: list[Due]) -> None:
        if moment.step < self.last.step:
            self.flush(reducers, due)
        self.reach(moment.step, reducers, due)
        if self.so_far is not None:
            if self.new_epoch:
                self.so_far = Accumulator()
                self.new_epoch = False
            self.so_far.merge(values)
        if self.held is None:
            self.held = values
        else:
            self.held.merge(values)
        self.last = moment
        if self.cadence.ends_with(moment.step, moment.time):
            self.flush(reducers, due)

    def add_block(self, block: Block, reducers: Reducers, due: list[Due]) -> None:
        """As `add` for each of its steps, which come after the last. Not for a window that covers its epoch."""
        cadence = self.cadence
        if cadence.steps == 1:
            self.last = block.moment(-1)
            due.append(Due(self.last, is_window=True, block=block, offset=block.offsets[-1]))
            return
        start = 0
        before = self.last.step
        for row, (step, time) in enumerate(zip(block.steps, block.times, strict=True)):
            if (row > start or self.held is not None) and cadence.ends_between(before, step):
                start = self._hold(block, start, row)
                self.flush(reducers, due, block.offsets[row + 1])
            if cadence.ends_with(step, time):
                start = self._hold(block, start, row + 1)
                self.flush(reducers, due, block.offsets[row + 1])
            before = step
        self._hold(block, start, len(block))

    def _hold(self, block: Block, start: int, stop: int) -> int:
        if stop > start:
            self.held = self.held or Accumulator()
            self.held.add_block(block.part(start, stop))
            self.last = block.moment(stop - 1)
        return stop

    def reach(self, step: int, reducers: Reducers, due: list[Due]) -> None:
        if self.held is not None and self.cadence.ends_between(self.last.step, step):
            self.flush(reducers, due)

    def flush(self, reducers: Reducers, due: list[Due], offset: int | None = None) -> None:
        if self.held is None:
            return
        values = self.held.result(reducers)
        self.held = None
        if self.so_far is not None:
            so_far = self.so_far.result(reducers)
            names = [*values, *(NONFINITE + name for name in values if NONFINITE + name in so_far)]
            values = {name: so_far[name] if name in so_far else values[name] for name in names}
        self.cadence.count(self.peers or len(values))
        due.append(Due(self.last, values, True, offset=offset))


@dataclass
class ScalarWindows:
    """The run's own window, and one for each series whose steps lag behind the run's or count something else.

    Such a series' window ends at its own steps' boundaries, or once the run has gone a whole window without it.
    """

    every: int | str
    span: str
    own: ScalarWindow
    step: int = 0
    """The run's."""
    late: dict[str, ScalarWindow] = field(default_factory=dict)
    heard_at: dict[str, int] = field(default_factory=dict)
    """The run's step at each waiting late series' last value."""

    @classmethod
    def of(cls, every: int | str, span: str) -> ScalarWindows:
        return cls(every, span, ScalarWindow.of(every, span))

    def add(self, moment: Moment, values: Accumulator, reducers: Reducers, due: list[Due]) -> None:
        if moment.step < self.own.last.step or (self.heard_at and moment.step == self.own.last.step):
            self.add_late(moment, values, reducers, due)
            return
        self.own.add(moment, values, reducers, due)
        self.step = moment.step
        if self.heard_at:
            self._flush_outlasted(moment, reducers, due)

    def takes_block(self, block: Block) -> bool:
        return not self.heard_at and self.own.so_far is None and block.steps[0] > self.own.last.step

    def add_block(self, block: Block, reducers: Reducers, due: list[Due]) -> None:
        self.own.add_block(block, reducers, due)
        self.step = block.steps[-1]

    def compact(self) -> None:
        for window in self._all():
            for values in filter(None, (window.held, window.so_far)):
                values.fold()

    def add_late(self, moment: Moment, values: Accumulator, reducers: Reducers, due: list[Due]) -> None:
        self._add_apart(moment, values.split(), reducers, due)

    def add_given(self, moment: Moment, values: Mapping[str, float], reducers: Reducers, due: list[Due]) -> None:
        """For series whose steps are taken as given, so that each point lies on a step which its series has had."""
        is_new_step = moment.step > self.step
        self.step = max(self.step, moment.step)
        apart = {name: Accumulator([({name: value}, 1.0)]) for name, value in values.items()}
        self._add_apart(moment, apart, reducers, due)
        if is_new_step:
            self._flush_outlasted(moment, reducers, due)

    def _add_apart(self, moment: Moment, apart: Mapping[str, Accumulator], reducers: Reducers, due: list[Due]) -> None:
        # All windows first, so that series which are logged together count as many peers, and keep the same windows.
        self.late.update({name: ScalarWindow.of(self.every, self.span) for name in apart if name not in self.late})
        for name, values in apart.items():
            self._window_of(name).add(moment, values, reducers, due)
            self.heard_at[name] = self.step

    def _window_of(self, name: str) -> ScalarWindow:
        window = self.late[name]
        window.peers = len(self.late)
        return window

    def _flush_outlasted(self, now: Moment, reducers: Reducers, due: list[Due]) -> None:
        for name, step in list(self.heard_at.items()):
            window = self._window_of(name)
            if window.cadence.is_outlasted(now.step - step, window.last.time, now.time):
                window.flush(reducers, due)
                del self.heard_at[name]

    def pause(self, time: float, reducers: Reducers, due: list[Due]) -> None:
        for window in self._all():
            if window.held is not None and window.cadence.ends_in_pause(time):
                window.flush(reducers, due)

    def end_epoch(self, reducers: Reducers, due: list[Due]) -> None:
        for window in self._all():
            window.new_epoch = True
            if window.cadence.per_epoch:
                window.flush(reducers, due)

    def flush(self, reducers: Reducers, due: list[Due]) -> None:
        self.own.flush(reducers, due)
        self.flush_late(reducers, due)

    def flush_late(self, reducers: Reducers, due: list[Due]) -> None:
        for name in self.heard_at:
            self._window_of(name).flush(reducers, due)
        self.heard_at.clear()

    def _all(self) -> Iterable[ScalarWindow]:
        return [self.own, *map(self._window_of, self.late)]


@dataclass
class MediaWindow:
    """Keeps each series' latest value in the window, with the step that it was logged at."""

    cadence: Cadence | None
    """None if the backend gets all."""
    held: dict[str, Due] = field(default_factory=dict)
    last: int = 0

    @classmethod
    def of(cls, every: int | str) -> MediaWindow:
        return cls(None if every == 1 else Cadence.of(every))

    def add(self, moment: Moment, media: list[Media], due: list[Due]) -> None:
        """Called for every step, with or without media, since steps are what ends a window."""
        if self.cadence is None:
            for line in media:
                due.append(Due(moment, media=line))
            return
        if self.cadence.ends_between(self.last, moment.step):
            self.flush(due)
        self.last = max(self.last, moment.step)
        self.held.update({line["name"]: Due(moment, media=line) for line in media})
        if self.cadence.ends_with(moment.step, moment.time):
            self.flush(due)

    def end_epoch(self, due: list[Due]) -> None:
        if self.cadence is not None and self.cadence.per_epoch:
            self.flush(due)

    def flush(self, due: list[Due]) -> None:
        due += sorted(self.held.values(), key=lambda held: held.moment)
        self.held.clear()
