"""Turns journal lines into what one backend gets. Pure: the same lines and settings give the same points."""

from __future__ import annotations

from dataclasses import dataclass, field

from unilog.journal import lines
from unilog.journal.blocks import Block
from unilog.journal.curves.accumulator import Accumulator
from unilog.journal.curves.assembler import Receiver, StepAssembler
from unilog.journal.curves.axes import Axes, axis_for
from unilog.journal.curves.windows import Due, MediaWindow, ScalarWindows
from unilog.journal.entries import Entry, Media, Scalars
from unilog.journal.lines import EVALUATION, Moment
from unilog.loggables.hparams import Leaf
from unilog.util.cadences import Cadences

_HPARAMS_AT_ONCE = 20_000
_HPARAMS_A_LINE = 20


@dataclass
class _HParams:
    """A backend gets all of them with each change. So that thousands of changes stay cheap, later ones are bundled."""

    values: dict[str, Leaf] = field(default_factory=dict)
    changed: Moment | None = None
    """When they last did, if that is still to be sent."""
    allowance: int = _HPARAMS_AT_ONCE

    def send(self, due: list[Due], now: bool) -> None:
        self.allowance = min(self.allowance + _HPARAMS_A_LINE, _HPARAMS_AT_ONCE)
        if self.changed is not None and (now or self.allowance > 0):
            due.append(Due(self.changed, hparams=dict(self.values)))
            self.allowance = max(self.allowance, 0) - len(self.values)
            self.changed = None


@dataclass
class Throttle(Receiver):
    """A fold that passes the assembler's complete steps through a backend's windows."""

    scalars: ScalarWindows
    media: MediaWindow
    aside_media: MediaWindow
    axes: Axes
    assembler: StepAssembler = field(default_factory=StepAssembler)
    hparams: _HParams = field(default_factory=_HParams)
    total_steps: int | None = None
    due: list[Due] = field(default_factory=list)

    @classmethod
    def of(cls, cadences: Cadences) -> Throttle:
        scalars = ScalarWindows.of(cadences.every, cadences.span)
        media, aside_media = MediaWindow.of(cadences.media_every), MediaWindow.of(cadences.media_every)
        return cls(scalars, media, aside_media, Axes(axis_for(cadences.x), cadences.own_axes))

    def take_due(self) -> list[Due]:
        due = self.due
        self.due = []
        return due

    def feed(self, line: Entry) -> None:
        if self.axes or line["t"] != "scalars":
            self.axes.see(line)
        self.assembler.feed(line, self)
        if line["t"] != "scalars" or lines.is_done(line):
            self._follow_event(line)
        if self.hparams.changed is not None:
            self.hparams.send(self.due, now=line["t"] in ("flush", "end", "start"))
        if self.axes:
            self.due = self.axes.placeable(self.due, is_last=line["t"] in ("end", "start"))

    def feed_block(self, block: Block) -> bool:
        return not self.axes and self.hparams.changed is None and self.assembler.feed_block(block, self)

    def compact(self) -> None:
        self.assembler.compact()
        self.scalars.compact()

    def pass_over(self, line: Entry, step: int) -> None:
        self.assembler.pass_over(line, self)
        self.scalars.own.reach(step, self._reducers, self.due)
        if self.axes:
            for axis in self.axes.all():
                axis.pass_over()
            self.due = self.axes.placeable(self.due, is_last=False)

    def _follow_event(self, line: Entry) -> None:
        if line["t"] == "scalars":
            if lines.stream_of(line) != EVALUATION:  # a guest has no other way to flush
                self.scalars.flush_late(self._reducers, self.due)
                self.aside_media.flush(self.due)
        elif line["t"] == "hparams" and not lines.tags_of(line):
            self.hparams.values.update(line["values"])
            self.hparams.changed = lines.moment_of(line)
        elif line["t"] == "plan":
            self.total_steps = line["count"]
        elif line["t"] == "flush" and lines.is_pause(line):
            self.scalars.pause(line["time"], self._reducers, self.due)
        elif line["t"] in ("flush", "end", "start"):
            self.scalars.flush(self._reducers, self.due)
            self.media.flush(self.due)
            self.aside_media.flush(self.due)

    @property
    def _reducers(self) -> dict[str, str]:
        return self.assembler.table.reducers

    # What the assembler gives

    def add_training(self, moment: Moment, values: Accumulator, on_axis: bool) -> None:
        reducers = self.assembler.table.reducers
        if self.axes:
            self.axes.note_among(moment.step, values.result(reducers))
        if on_axis:
            self.scalars.add(moment, values, reducers, self.due)
        else:
            self.scalars.add_late(moment, values, reducers, self.due)

    def takes_block(self, block: Block) -> bool:
        return self.scalars.takes_block(block) and not self.media.held

    def add_block(self, block: Block) -> None:
        for due in self.due:  # the block's first line has completed it
            due.offset = block.offsets[0]
        self.scalars.add_block(block, self._reducers, self.due)
        for row in range(len(block)) if self.media.cadence is not None else ():
            self.media.add(block.moment(row), [], self.due)

    def add_given(self, moment: Moment, values: dict[str, float]) -> None:
        if self.axes:
            self.axes.note_among(moment.step, values)
        self.scalars.add_given(moment, values, self._reducers, self.due)

    def add_points(self, moment: Moment, values: dict[str, float]) -> None:
        if self.axes:
            self.axes.note_among(moment.step, values)
        self.due.append(Due(moment, values))

    def add_media(self, moment: Moment, media: list[Media], on_axis: bool) -> None:
        throttled = []
        for line in media:
            if line["value"].get("kind") == "text":
                self.due.append(Due(lines.moment_of(line), media=line))
            else:
                throttled.append(line)
        if on_axis:
            self.media.add(moment, throttled, self.due)
        elif throttled:
            self.aside_media.add(moment, throttled, self.due)

    def add_beside(self, line: Scalars | Media) -> None:
        moment = lines.moment_of(line)
        self.due.append(Due(moment, line["values"]) if line["t"] == "scalars" else Due(moment, media=line))

    def end_epoch(self) -> None:
        self.scalars.end_epoch(self._reducers, self.due)
        self.media.end_epoch(self.due)
        self.aside_media.end_epoch(self.due)
