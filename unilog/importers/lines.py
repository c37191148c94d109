"""Turns the items that are new into a run's lines."""

from __future__ import annotations

from unilog.importers.items import Launch, Medium, Numbers, Remarks, TakeBack
from unilog.journal import lines, media
from unilog.journal.entries import Entry, Scalars, SeekLine, Start, Status, ValueLine
from unilog.journal.lines import Moment
from unilog.journal.writer import Writer
from unilog.loggables.base import settle
from unilog.loggables.hparams import Leaf
from unilog.util import limits
from unilog.util.notices import describe

_BATCH = 20_000  # values
_TOGETHER = 0.0005  # seconds, within which the values of one step share a line and its time


class Lines:
    """Writes one run's items to its journal. Each launch is an attempt, and a later import goes on with the last.

    `start` is the line that begins an attempt, but for its step and time.
    """

    def __init__(self, writer: Writer, start: Start, remarks: Remarks) -> None:
        self.added = 0
        self._writer = writer
        self._start = start
        self._remarks = remarks
        self._lines: list[Entry] = []
        self._series = set(writer.summary.series)
        self._launch: Launch | None = None  # it is written with its first line, which tells its step
        self._is_open = False
        self._front = writer.summary.position.reach  # the furthest step of this attempt
        self._time = writer.summary.updated
        self._previous: Scalars | None = None
        self._seek: SeekLine | None = None
        self._since_seek: set[str] = set()

    def add_launch(self, launch: Launch, earlier: Status) -> None:
        """`earlier` is how the attempt so far ended."""
        self._end(earlier)
        self._launch = launch

    def add_numbers(self, numbers: Numbers) -> None:
        self._open(numbers.step, numbers.time)
        values = numbers.values
        if not self._series.issuperset(values):
            values = {name: value for name, value in values.items() if self._declare(name)}
        line = lines.scalars(Moment(numbers.step, numbers.epoch, numbers.time), dict(values))
        if numbers.system:
            lines.put_off_axis(line, self._front, lines.BESIDE)
            self._lines.append(line)
        elif not self._joins_last_line(line):
            self._keep_apart(line)
            self._place(line)
            self._lines.append(line)
            self._previous = line
        if self._seek is not None:
            self._since_seek.update(values)
        self._count(len(values))

    def _joins_last_line(self, line: Scalars) -> bool:
        last = self._previous
        if last is None or not self._lines or self._lines[-1] is not last or not _are_together(last, line):
            return False
        if not last["values"].keys().isdisjoint(line["values"]):
            return False
        last["values"].update(line["values"])
        last["epoch"] = max(last["epoch"], line["epoch"])
        return True

    def _keep_apart(self, line: Scalars) -> None:
        """Readers hold a step's values until a later step comes, and give those that follow closely the same time."""
        last = self._previous
        if last is not None and line["step"] <= last["step"] and not _are_together(last, line):
            self._lines.append(lines.pause(Moment(self._front, 0, line["time"])))

    def add_medium(self, medium: Medium) -> None:
        try:
            value = medium.load()
            settle(value)
        except Exception as error:  # decoders and SDKs raise all sorts
            cause = f"{medium.name!r} at step {medium.step:,} could not be read ({describe(error)})."
            self._remarks.leave_out("unreadable media", cause)
            return
        self._open(medium.step, medium.time)
        if not self._declare(medium.name):
            return
        line = lines.media(Moment(medium.step, 0, medium.time), medium.name, media.store(self._writer.folder, value))
        self._place(line)
        self._lines.append(line)
        self._since_seek.add(medium.name)
        self._count(1)
        self._commit()  # a text or table lies in its line, and may be large

    def add_take_back(self, taken: TakeBack) -> None:
        """A restart's series share a line where they can, since each such line slows the reading of all before it."""
        step = min(taken.steps.values())
        self._open(step, taken.time)
        seek = self._seek
        if seek is None or not self._since_seek.isdisjoint(taken.steps):
            seek = lines.logged_again(Moment(step, 0, taken.time), {})
            self._lines.append(seek)
            self._seek = seek
            self._since_seek.clear()
        seek["again"].update(taken.steps)
        self._since_seek.update(taken.steps)

    def finish(self, hparams: dict[str, Leaf], status: Status, time: float) -> None:
        """`time` is when the source's run ended, or 0 if that was at its last value."""
        self._commit()
        summary = self._writer.summary
        changed = {name: value for name, value in hparams.items() if summary.settings.is_news(name, value, auto=False)}
        is_ours = "imported" in (summary.start or ())
        ends_otherwise = is_ours and not (summary.ended and summary.attempts[-1].marked == status)
        if changed or ends_otherwise or self._launch is not None:
            self._open(summary.position.reach, self._time)
        if changed:
            self._lines.append(lines.hparams(self._at_reach(self._time), changed))
        self._time = max(self._time, time)
        if self._is_open:
            self._end(status)

    def _open(self, step: int, time: float) -> None:
        if self._is_open:
            self._time = max(self._time, time)
            return
        self._is_open = True
        summary = self._writer.summary
        if self._launch is not None or summary.start is None or "imported" not in summary.start:
            began = time if self._launch is None else self._launch.time
            start: Start = {**self._start, "step": max(step - 1, 0), "time": began}
            if summary.start is not None:
                start["name"] = summary.start["name"]
                start["tags"] = summary.tags
            self._lines.append(start)
            self._launch = None
            self._front = 0
            self._time = max(began, time)
        else:
            self._time = max(self._time, time)
            if summary.ended:  # until its next end, the run counts as unfinished
                self._lines.append(lines.flush(self._at_reach(summary.updated)))

    def _end(self, status: Status) -> None:
        self._commit()
        summary = self._writer.summary
        if "imported" in (summary.start or ()) and not summary.ended:
            self._lines.append(lines.end(self._at_reach(self._time), status))
            self._commit()
        self._is_open = False

    def _at_reach(self, time: float) -> Moment:
        return Moment(self._writer.summary.position.reach, 0, time)

    def _place(self, line: ValueLine) -> None:
        """A line behind the furthest step lies off the axis, and is taken back by its own step."""
        if line["step"] < self._front:
            lines.put_off_axis(line, line["step"])
        else:
            self._front = line["step"]

    def _declare(self, name: str) -> bool:
        """Whether the run has room for the series."""
        if name in self._series:
            return True
        if len(self._series) >= limits.SERIES or len(name) > limits.NAME_LENGTH:
            self._remarks.leave_out(
                f"values past the limits of {limits.SERIES:,} series and {limits.NAME_LENGTH:,} characters in a name"
            )
            return False
        self._series.add(name)
        follows_scalars = bool(self._lines) and self._lines[-1]["t"] == "scalars"  # which its first value may join
        self._lines.insert(len(self._lines) - follows_scalars, lines.given_series(name))
        return True

    def _count(self, values: int) -> None:
        self.added += values
        if self.added % _BATCH < values:
            self._commit(keep_last=True)

    def _commit(self, keep_last: bool = False) -> None:
        """Write the lines so far, or raise. With `keep_last`, more values can still join the last one."""
        ready = self._lines[:-1] if keep_last else self._lines
        self._lines = self._lines[len(ready) :]
        self._seek = None
        self._writer.append_or_raise(ready)


def _are_together(first: Scalars, second: Scalars) -> bool:
    return first["step"] == second["step"] and abs(second["time"] - first["time"]) < _TOGETHER
