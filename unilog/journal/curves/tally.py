"""Where a run's totals and best values stand. A fold over the journal's lines, which a rewind sets back to a mark."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unilog.journal.curves.latest import ASIDE, AXIS, OpenStep, completed_by, stream_of
from unilog.journal.curves.running import Running
from unilog.journal.entries import CAPTURED, Entry, EpochLine, Scalars, Series, run_step
from unilog.journal.reader import Reader
from unilog.journal.rewinds import Rewind, surviving

_MARK_EVERY = 2**18  # bytes of the journal
_TRAINING = -1  # in place of the number of a pass


@dataclass
class _Count:
    """The fold itself. It merges only the series that have a best value."""

    running: Running = field(default_factory=Running)
    reach: int = -1
    """The furthest step of the run that it depends on."""
    open: dict[str, OpenStep] = field(default_factory=dict)
    epochs: dict[str, OpenStep] = field(default_factory=dict)
    """The epoch so far, of each series whose epoch values are watched."""
    given: set[str] = field(default_factory=set)
    """Points of this epoch. Among them are the epoch values that a framework has supplied itself."""

    def add(self, line: Scalars, series: dict[str, Series]) -> None:
        running = self.running
        stream = stream_of(line)
        opened = self.open.get(stream)
        if opened is not None and (opened.step != line["step"] or "done" in line):
            self._complete(stream, series)
        if stream == AXIS and ASIDE in self.open and line["step"] > self.reach:
            self._complete(ASIDE, series)
        self.reach = max(self.reach, run_step(line))
        weight = line.get("weight", 1.0)
        for name, value in (running.add_up(line["values"]) if running.totals else line["values"]).items():
            declared = series.get(name)
            if declared is None:
                continue
            if name in running.watched and declared.get("repeats") == "kept":
                running.observe(line["step"], {name: value})
            elif name in running.watched:
                number = line.get("evaluation", 0) if declared["role"] == "point" else _TRAINING
                opened = self.open.setdefault(stream, OpenStep(line["step"]))
                opened.add(number, {name: value}, weight, self._reducers(series))
                self.given.add(name)
            if declared["role"] == "train" and declared.get("epoch_name") in running.watched and "writer" not in line:
                self.epochs.setdefault(name, OpenStep(0)).add(0, {name: value}, weight, self._reducers(series))

    def _reducers(self, series: dict[str, Series]) -> dict[str, str]:
        merged = [series[name] for name in self.running.watched.union(self.epochs) if name in series]
        replaced = {one["name"] for one in merged if "repeats" in one or one["name"] in self.running.totals}
        return {one["name"]: "last" if one["name"] in replaced else one["reduce"] for one in merged}

    def _complete(self, stream: str, series: dict[str, Series]) -> None:
        opened = self.open.pop(stream)
        for values in opened.results(self._reducers(series)):
            self.running.observe(opened.step, values)

    def complete(self, streams: list[str], series: dict[str, Series]) -> None:
        for stream in streams:
            self._complete(stream, series)

    def end_epoch(self, line: EpochLine, series: dict[str, Series]) -> None:
        self.complete(completed_by(line, self.open), series)
        self.reach = max(self.reach, line["step"])
        reducers = self._reducers(series)
        for name in self.epochs.keys() - line.get("skips", ()):
            (values,) = self.epochs.pop(name).results(reducers)
            if series[name]["epoch_name"] not in self.given:
                self.running.observe(line["step"], {series[name]["epoch_name"]: values[name]})
        self.given.clear()


@dataclass
class Tally:
    """`series` is always the run's table of them, as the summary has it."""

    in_use: bool = False
    """Whether any total or best value has been declared. Until then, lines of values can be left out."""
    count: _Count | None = field(default_factory=_Count)
    """None while it has to be counted again, from the last mark."""
    marks: dict[int, _Count] = field(default_factory=dict)
    """The count before the line at each of a few offsets. They lie further apart the older they are."""
    marked: int = 0
    foreseen: set[str] = field(default_factory=set)
    """Series that had points before they were given a best value."""

    def declare(self, line: Series, series: dict[str, Series], has_values: bool) -> None:
        """`has_values` says so of the series that `line` follows, if it follows one."""
        self.in_use |= "best_of" in line or "total" in line.get("reducers", ())
        followed = series.get(line.get("best_of", ""))
        if has_values and followed is not None and followed["role"] == "point":
            self.foreseen.add(followed["name"])
            self.doubt()
        if self.count is not None:
            self.count.running.declare(line)

    def fold(self, offset: int, entry: Entry, series: dict[str, Series]) -> None:
        count = self.count
        if count is None:
            return
        if offset // _MARK_EVERY > self.marked // _MARK_EVERY:
            self._mark(offset, count)
        if entry["t"] == "scalars" and entry.get("writer") != CAPTURED:
            count.add(entry, series)
        elif entry["t"] == "series":
            count.running.declare(entry)
        elif entry["t"] == "epoch":
            count.end_epoch(entry, series)
        else:
            count.complete(completed_by(entry, count.open), series)

    def _mark(self, offset: int, count: _Count) -> None:
        def stays(earlier: int) -> bool:  # like the ticks of a ruler, rounder numbers last longer
            number = earlier // _MARK_EVERY
            return offset // _MARK_EVERY - number <= 2 * (number & -number)

        self.marks = {earlier: kept for earlier, kept in self.marks.items() if stays(earlier)}
        self.marks[offset] = copy.deepcopy(count)
        self.marked = offset

    def take_back(self, rewind: Rewind) -> None:
        self.marks = {offset: count for offset, count in self.marks.items() if count.reach < rewind.first_step}
        if self.count is not None and self.count.reach >= rewind.first_step:
            self.count = None

    def doubt(self) -> None:
        """Lines were left out of the fold."""
        if self.in_use:
            self.count = None
            self.marks = {}

    @property
    def counted_to(self) -> int:
        """The offset from which `recount` reads."""
        return max(self.marks, default=0)

    def recount(self, folder: Path, rewinds: Sequence[Rewind], limit: int, series: dict[str, Series]) -> None:
        """Bring the count up to the offset `limit`, if a rewind has left it in doubt."""
        if self.count is not None:
            return
        start = self.counted_to
        count = copy.deepcopy(self.marks[start]) if self.marks else _Count(Running(watched=set(self.foreseen)))
        again = Tally(count=count, marks=dict(self.marks), marked=start)
        for offset, entry in Reader(folder, start).up_to(limit):
            if (left := surviving(rewinds, offset, entry)) is not None:
                again.fold(offset, left, series)
        self.count = count
        self.marks = again.marks
        self.marked = again.marked

    def result(self, series: dict[str, Series]) -> dict[str, float]:
        """Each total and best value. Call `recount` first."""
        count = copy.deepcopy(self.count)
        assert count is not None
        count.complete(list(count.open), series)
        values = dict(count.running.totals)
        for name in count.running.bests:
            values |= count.running.best(name)
        return values
