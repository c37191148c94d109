"""Adds up the matrices and curves of one step and pass, so that the journal gets the sum and not each batch."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from unilog.journal.calls import Barrier, Call, End, EpochEnd, Flush, Item, PassEnd, Scope, Seek, counted_of
from unilog.journal.names import VAL_BATCH
from unilog.loggables import Counted
from unilog.util.notices import Notices

_QUIET = 5.0  # seconds without a batch, after which a sum is written as it stands


class _Key(NamedTuple):
    scope: Scope
    step: int
    pass_number: int
    name: str


@dataclass(frozen=True)
class Sum:
    """A value that is due. If it `grew`, it takes the place of the one that was due before."""

    call: Call
    key: str
    value: Counted
    grew: bool = False


@dataclass
class _Open:
    sum: Sum
    changed: float | None
    """When it last did, unless it has been written since."""


class Sums:
    """A sum is due before anything that may complete its step, and for a checkpoint. It can still grow after that."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._open: dict[_Key, _Open] = {}

    def among(self, items: Sequence[Item]) -> list[Item | Sum]:
        """The items without their matrices and curves, and the sums that are due, each in its place."""
        now = time.monotonic()
        passed: list[Item | Sum] = []
        for item in items:
            if self._open:
                passed += self._due_before(item)
            if type(item) is Call and item.pending is not None and (counted := counted_of(item)):
                rest = {key: value for key, value in item.pending.objects.items() if key not in counted}
                passed.append(replace(item, pending=replace(item.pending, objects=rest)))
                passed += self._add(replace(item, numbers={}, pending=None), counted, now)
            else:
                passed.append(item)
        quiet = [one for one in self._open.values() if one.changed is not None and now - one.changed > _QUIET]
        return [*passed, *_written(quiet)]

    def _due_before(self, item: Item) -> list[Sum]:
        due = _written([one for one in self._open.values() if _may_complete(item, one.sum.call)])
        self._open = {key: one for key, one in self._open.items() if not _ends(item, one.sum.call)}
        return due

    def _add(self, call: Call, counted: dict[str, Counted], now: float) -> Iterator[Sum]:
        for name, value in counted.items():
            key = _Key(call.scope._replace(explicit=False), call.step, call.pass_number, name)
            try:
                value.tally()
            except Exception as error:
                self._notices.skipped(name, error)
                continue
            if call.scope.repeats is not None:  # where steps are taken as given, nothing merges
                yield Sum(call, name, value)
                continue
            earlier = self._open.get(key)
            if earlier is not None and (both := earlier.sum.value.plus(value)) is not None:
                self._open[key] = _Open(replace(earlier.sum, value=both), now)
                continue
            if earlier is not None:
                message = f"{name!r} cannot be added to the one before it, whose kind, thresholds or classes differ."
                self._notices.warn(("sum", name), f"{message} Both are kept.")
                yield from _written([earlier])
            self._open[key] = _Open(Sum(call, name, value), now)


def _runs_beside(call: Call) -> bool:
    """Whether it evaluates a named step, during which training may go on."""
    return call.scope.on_axis and call.step != call.at


def _ends(item: Item, first: Call) -> bool:
    """Whether nothing can be added any more to the sum that began with the call `first`."""
    if _runs_beside(first):
        return isinstance(item, PassEnd | Flush | Seek | End)
    return item.at > first.at if isinstance(item, Call) else isinstance(item, EpochEnd | Flush | Seek | End)


def _may_complete(item: Item, first: Call) -> bool:
    if not isinstance(item, Call):
        return _ends(item, first) or isinstance(item, Barrier | PassEnd)
    shares_steps = _runs_beside(item) == _runs_beside(first) and f"{item.scope.phase}/" != VAL_BATCH
    return _ends(item, first) or (shares_steps and item.step > first.step)


def _written(sums: list[_Open]) -> list[Sum]:
    """Those that have changed, which from now on count as written."""
    due = [one.sum for one in sums if one.changed is not None]
    for one in sums:
        one.sum, one.changed = replace(one.sum, grew=True), None
    return due
