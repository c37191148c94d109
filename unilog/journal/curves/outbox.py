"""Gathers what falls due with one journal line into records, as far as the backend wants it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from unilog.backends import Backend
from unilog.backends.base import traits_of
from unilog.journal.curves.accumulator import NONFINITE
from unilog.journal.curves.axes import Axis
from unilog.journal.curves.windows import Moment
from unilog.journal.entries import Media
from unilog.loggables import HParams, Record
from unilog.loggables.record import OnAxis, Values
from unilog.util.text import selects

RECORDS_PER_LINE = 1024  # a record's position is its line's offset times this, plus its number
_LAST_STEP = 2**63 - 1  # that trackers can store

LoadMedia = Callable[[dict[str, object]], object]


class _Due(NamedTuple):
    moment: Moment
    numbers: dict[str, float]
    objects: dict[str, object]


class Outbox:
    def __init__(self, settings: Backend, load: LoadMedia, axis: Axis | None) -> None:
        self.due: list[_Due] = []
        self._load = load
        self._axis = axis
        self._wanted = _Filter(settings) if settings.include is not None or settings.exclude else None
        self._windows_only = traits_of(settings).windows_only
        self._window_steps: set[int] = set()

    def add_window(self, moment: Moment, numbers: dict[str, float]) -> None:
        self._window_steps.add(moment.step)
        self.add_numbers(moment, numbers)

    def add_numbers(self, moment: Moment, numbers: dict[str, float]) -> None:
        if self._wanted is not None:
            numbers = {name: value for name, value in numbers.items() if name in self._wanted}
        if numbers:
            self._join(_Due(moment, numbers, {}))

    def add_media(self, moment: Moment, line: Media) -> None:
        if self._wanted is None or line["name"] in self._wanted:
            self._join(_Due(moment, {}, {line["name"]: self._load(line.get("artifact", line["value"]))}))

    def add_hparams(self, moment: Moment, hparams: HParams) -> None:
        if not self._windows_only:
            self.due.append(_Due(moment, {}, {"hparams": hparams}))

    def _join(self, new: _Due) -> None:
        """What falls due together for one step is one record, unless a name would occur twice."""
        names = new.numbers or new.objects
        into = None
        for due in reversed(self.due[-2:]):
            if due.moment.step == new.moment.step:
                if any(name in due.numbers or name in due.objects for name in names):
                    break  # the later value must come later
                into = due
        if into is None:
            self.due.append(new)
        else:
            into.numbers.update(new.numbers)
            into.objects.update(new.objects)

    def empty_into(self, records: list[Record], offset: int) -> None:
        for number, ((step, epoch, time), numbers, objects) in enumerate(self.due):
            if not self._windows_only or step in self._window_steps:
                position = offset * RECORDS_PER_LINE + min(number, RECORDS_PER_LINE - 1)
                record = Record(step, epoch, time, Values(numbers, objects), position)
                records.append(record if self._axis is None else _placed(record, self._axis))
        self.due.clear()
        self._window_steps.clear()


def _placed(record: Record, axis: Axis) -> Record:
    value = axis.place(record.values, record.step)
    step = min(max(round(value), 0), _LAST_STEP)
    if step != round(value):
        axis.problem = axis.problem or (
            f"x={axis.name!r} is {value:g} at step {record.step:,}, but where it stands in for the step, it stops at 0 "
            f"and at {_LAST_STEP:.1e}. Log it in another unit."
        )
    return replace(record, step=step, x=OnAxis(axis.name, value, record.step))


class _Filter:
    """A backend's `include` and `exclude`."""

    def __init__(self, settings: Backend) -> None:
        self._include = settings.include
        self._exclude = settings.exclude or ()
        self._answers: dict[str, bool] = {}

    def __contains__(self, name: str) -> bool:
        if name not in self._answers:
            included = self._include is None or _any_selects(self._include, name)
            self._answers[name] = included and not _any_selects(self._exclude, name)
        return self._answers[name]


def _any_selects(globs: Sequence[str], name: str) -> bool:
    """A count of values that are not finite follows its series."""
    return any(selects(one, glob) for one in (name, name.removeprefix(NONFINITE)) for glob in globs)
