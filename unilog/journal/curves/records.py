"""A run's records for one backend's settings, in batches. Live delivery, `sync` and `read` all go through it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from unilog.journal import lines, media
from unilog.journal.blocks import Block
from unilog.journal.curves.axes import Axes, Axis
from unilog.journal.curves.replay import Replay
from unilog.journal.curves.throttle import Throttle
from unilog.journal.curves.windows import Due
from unilog.journal.entries import Entry
from unilog.journal.marks import digest
from unilog.journal.names import NONFINITE, selects
from unilog.journal.rewinds import Rewind
from unilog.loggables import HParams, Record
from unilog.loggables.record import OnAxis, Values
from unilog.util.cadences import Cadences
from unilog.util.notices import Notices

RECORDS_PER_LINE = 1024
"""A record's position is its line's offset times this, plus its number. More borrow from the line's further bytes."""
_LAST_NUMBER = 16 * RECORDS_PER_LINE - 1
_LAST_STEP = 2**63 - 1  # that trackers can store
_TELLING_STEPS = 3  # after this many steps of an attempt, its first training step is in the journal

LoadMedia = Callable[[dict[str, object]], object]
_Joined = tuple[Due, dict[str, float], dict[str, object]]


class RecordReader(Replay[Throttle]):
    """A replay of a throttle. If it is `marked`, the next one with its settings need not read the journal again."""

    def __init__(
        self,
        folder: Path,
        cadences: Cadences,
        rewinds: Sequence[Rewind],
        notices: Notices,
        load: LoadMedia | None = None,
        marked: bool = True,
    ) -> None:
        name = "windows-" + digest((cadences.every, cadences.span, cadences.media_every, cadences.x))
        super().__init__(folder, Throttle.of(cadences), rewinds, notices, name if marked else None)
        self.restated = 0
        """Rises with each line that may have changed the run's tags or status."""
        self._outbox = Outbox(cadences, load or functools.partial(media.load, folder))
        self._notices = notices
        self._steps_to_tell = _TELLING_STEPS
        self._told_step = 0

    @property
    def total_steps(self) -> int | None:
        return self.state.fold.total_steps

    @property
    def axes(self) -> Axes:
        """What takes the step's place, as far as the journal has been read."""
        return self.state.fold.axes

    def read(self, limit: int | None = None) -> list[Record] | None:
        """The records of the next lines. None when there are no more lines for now."""
        found = self.read_whole(limit)
        return None if found is None else one_by_one(found)

    def read_whole(self, limit: int | None = None) -> list[Record | Block] | None:
        """As `read`, but steps that are a record each may come as a block."""
        return self._records() if self.advance(limit, self._gather) else None

    def flush(self) -> list[Record]:
        """What an ``end`` line at this offset would give."""
        self.end()
        self._outbox.add(self.state.fold, self.offset)
        return one_by_one(self._records())

    def batches(self, limit: int, flush: bool) -> Iterator[list[Record]]:
        while (records := self.read(limit)) is not None:
            yield records
        if flush:
            yield self.flush()

    def _gather(self, offset: int, line: Entry) -> None:
        if line["t"] in ("start", "seek", "rewind", "end") or lines.tags_of(line):
            self._steps_to_tell = _TELLING_STEPS
            self.restated += 1
        elif self._steps_to_tell and self.state.step != self._told_step:
            self._steps_to_tell -= 1
            self._told_step = self.state.step
            self.restated += 1
        if self.state.fold.due:
            self._outbox.add(self.state.fold, offset)

    def _records(self) -> list[Record | Block]:
        for axis in self.axes.all():
            if axis.problem is not None:
                self._notices.warn(("x", axis.name), axis.problem)
        return self._outbox.take()


class Outbox:
    """Makes records of what falls due with each line, as far as the backend wants it."""

    def __init__(self, cadences: Cadences, load: LoadMedia) -> None:
        self._load = load
        self._wanted = _Filter(cadences) if cadences.include is not None or cadences.exclude else None
        self._windows_only = cadences.windows_only
        self._records: list[Record | Block] = []

    def add(self, throttle: Throttle, offset: int) -> None:
        """Take what the line at `offset` has made due."""
        for at, together in itertools.groupby(throttle.take_due(), lambda due: due.offset):
            self._add_due(list(together), at or offset, throttle.axes)

    def _wanted_of(self, block: Block) -> Block | None:
        if self._wanted is None:
            return block
        columns = [column for column, name in enumerate(block.names) if name in self._wanted]
        names = tuple(block.names[column] for column in columns)
        return replace(block, names=names, values=block.values[:, columns]) if names else None

    def _add_due(self, all_due: list[Due], offset: int, axes: Axes) -> None:
        if (block := all_due[0].block) is not None:
            self._records += filter(None, [self._wanted_of(block)])
            return
        joined: list[_Joined] = []
        for due in all_due:
            self._join(joined, due)
        for number, (first, numbers, objects) in enumerate(joined):
            step, epoch, time = first.moment
            if not self._windows_only or any(due.is_window and due.moment.step == step for due in all_due):
                position = offset * RECORDS_PER_LINE + min(number, _LAST_NUMBER)
                record = Record(step, epoch, time, Values(numbers, objects), position)
                axis = axes.named(first.axis)
                self._records.append(record if axis is None else _placed(record, axis))

    def take(self) -> list[Record | Block]:
        records = self._records
        self._records = []
        return records

    def _join(self, joined: list[_Joined], due: Due) -> None:
        """What falls due together for one step is one record, unless a name would occur twice."""
        if due.hparams is not None:
            if not self._windows_only:
                joined.append((due, {}, {"hparams": HParams(values=due.hparams)}))
            return
        wanted = self._wanted
        numbers = dict(due.numbers) if wanted is None else {k: v for k, v in due.numbers.items() if k in wanted}
        objects = {}
        if due.media is not None and (wanted is None or due.media["name"] in wanted):
            objects[due.media["name"]] = self._load(lines.stored_value(due.media))
        if not (names := numbers or objects):
            return
        into = None
        for earlier in reversed(joined[-2:]):
            if (earlier[0].moment.step, earlier[0].turn, earlier[0].axis) == (due.moment.step, due.turn, due.axis):
                if any(name in earlier[1] or name in earlier[2] for name in names):
                    break  # the later value must come later
                into = earlier
        if into is None:
            joined.append((due, numbers, objects))
        else:
            into[1].update(numbers)
            into[2].update(objects)


def one_by_one(found: Sequence[Record | Block]) -> list[Record]:
    records = []
    for one in found:
        if not isinstance(one, Block):
            records.append(one)
            continue
        rows = zip(one.steps, one.epochs, one.times, one.values.tolist(), one.offsets[1:], strict=True)
        records += [
            Record(step, epoch, time, Values(dict(zip(one.names, row, strict=True)), {}), offset * RECORDS_PER_LINE)
            for step, epoch, time, row, offset in rows
        ]
    return records


def _placed(record: Record, axis: Axis) -> Record:
    value = axis.place(record.values, record.step)
    step = min(max(round(value), 0), _LAST_STEP)
    if step != round(value):
        axis.tell(
            f"is {value:g} at step {record.step:,}, but where it stands in for the step, it stops at 0 and at "
            f"{_LAST_STEP:.1e}. Log it in another unit."
        )
    return replace(record, step=step, x=OnAxis(axis.name, value, record.step))


class _Filter:
    """A backend's `include` and `exclude`."""

    def __init__(self, cadences: Cadences) -> None:
        self._include = cadences.include
        self._exclude = cadences.exclude or ()
        self._answers: dict[str, bool] = {}

    def __contains__(self, name: str) -> bool:
        if name not in self._answers:
            included = self._include is None or _any_selects(self._include, name)
            self._answers[name] = included and not _any_selects(self._exclude, name)
        return self._answers[name]


def _any_selects(globs: Sequence[str], name: str) -> bool:
    """A count of values that are not finite follows its series."""
    return any(selects(one, glob) for one in (name, name.removeprefix(NONFINITE)) for glob in globs)
