"""Makes one value of what the ranks have logged under one name, step and evaluation pass. Pure."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from unilog.journal.calls import Call, PendingValues, Scope, counted_of
from unilog.journal.curves.accumulator import Accumulator
from unilog.loggables import Counted
from unilog.loggables.shares import Share

ReducerOf = Callable[[Scope, str], str]


class _Key(NamedTuple):
    scope: Scope
    step: int
    pass_number: int


class _Merged(NamedTuple):
    first: Call
    values: Accumulator
    since: float
    counted: list[dict[str, Counted]]


class _Reducers(dict[str, str]):
    """Looks each key's reducer up once."""

    def __init__(self, scope: Scope, reducer_of: ReducerOf) -> None:
        self._scope = scope
        self._reducer_of = reducer_of

    def get(self, key: str, default: object = None) -> str:
        return self[key] if key in self else self.setdefault(key, self._reducer_of(self._scope, key))


class _Passes:
    """Numbers one step's evaluation passes. Each rank counts its own, and some may be rank 0's alone.

    So a rank's second pass of some name and step is paired with the others' second of that name and step.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[int, Scope, int], list[int]] = defaultdict(list)
        self._paired: dict[tuple[Scope, int, int], int] = {}
        self._renumbered: dict[tuple[int, int], int] = {}

    def number(self, rank: int, call: Call) -> int:
        seen = self._seen[rank, call.scope, call.step]
        if call.pass_number not in seen:
            seen.append(call.pass_number)
        pair = (call.scope, call.step, seen.index(call.pass_number))
        if pair not in self._paired:
            taken = self._paired.values()
            free = max(taken) + 1 if call.pass_number in taken else call.pass_number
            self._paired[pair] = self._renumbered.get((rank, call.pass_number), free)
        self._renumbered.setdefault((rank, call.pass_number), self._paired[pair])
        return self._paired[pair]


class _Sum(NamedTuple):
    """A number that is put together from several ranks' terms."""

    key: _Key
    name: str
    first_rank: int


@dataclass
class _Step:
    """What is known of the step in hand."""

    passes: _Passes = field(default_factory=_Passes)
    terms: dict[tuple[_Sum, int], list[float]] = field(default_factory=dict)  # by how often it was logged before
    terms_given: Counter[tuple[_Sum, int]] = field(default_factory=Counter)  # by rank
    furthest: dict[Scope, dict[int, int]] = field(default_factory=dict)  # of other steps that each rank has named


class Pool:
    """Backends merge all that reaches them on the step in hand, so values on it are given out at once.

    A value on another step is complete for them as soon as a later one comes. It is held until all ranks have given it.
    """

    def __init__(self, per_rank: bool, reducer_of: ReducerOf) -> None:
        self._per_rank = per_rank
        self._reducer_of = reducer_of
        self._reducers: dict[Scope, _Reducers] = {}
        self._here: dict[_Key, _Merged] = {}
        self._elsewhere: dict[_Key, _Merged] = {}
        self._step = _Step()

    def add(self, rank: int, call: Call, now: float) -> None:
        scope = call.scope
        key = _Key(scope, call.step, call.pass_number and self._step.passes.number(rank, call))
        numbers = call.numbers
        own = numbers
        if call.pending is not None and (shares := call.pending.shares):
            own = whole_numbers(numbers, shares)
            numbers = self._join_shares(rank, key, numbers, shares)
        if call.step != call.at:
            self._step.furthest.setdefault(scope, {})[rank] = call.step
        self._merge(key, call, numbers, now)
        if self._per_rank and not scope.shared and scope.role != "epoch":
            self._merge(key._replace(scope=scope._replace(rank=rank)), call, own, now)

    def _join_shares(
        self, rank: int, key: _Key, numbers: dict[str, float], shares: Mapping[str, Share]
    ) -> dict[str, float]:
        """The numbers that count: no copy in a sum, and a sum of terms once its last term is here."""
        joined = {}
        for name, value in numbers.items():
            share = shares.get(name)
            if share is None or share.terms == 1:
                if share is None or not share.is_copy or self._reducers_of(key.scope).get(name) != "sum":
                    joined[name] = value
            elif not share.is_copy:
                wanted = _Sum(key, name, share.first)
                occurrence = (wanted, self._step.terms_given[wanted, rank])
                self._step.terms_given[wanted, rank] += 1
                terms = self._step.terms.setdefault(occurrence, [])
                terms.append(value)
                if len(terms) == share.terms:
                    joined[name] = share.whole(self._step.terms.pop(occurrence))
        return joined

    def _reducers_of(self, scope: Scope) -> _Reducers:
        if scope not in self._reducers:
            self._reducers[scope] = _Reducers(scope, self._reducer_of)
        return self._reducers[scope]

    def _merge(self, key: _Key, call: Call, numbers: dict[str, float], now: float) -> None:
        counted = counted_of(call)
        if not numbers and not counted:
            return
        merged = self._here if call.step == call.at or call.scope.shared else self._elsewhere
        if key not in merged:
            merged[key] = _Merged(call, Accumulator(), now, [])
        if numbers:
            merged[key].values.add(numbers, call.weight)
        if counted:
            merged[key].counted.append(counted)

    def take_here(self, epoch: int) -> Iterator[Call]:
        merged = self._here
        self._here = {}
        for key, one in merged.items():
            yield from self._calls(key, one, epoch)

    def take_elsewhere(self, awaited: Collection[int], before: float) -> Iterator[Call]:
        """Those that the `awaited` ranks have given or passed over, and those that are held since `before`."""
        for key in sorted(self._elsewhere, key=lambda key: key.step):
            furthest = self._step.furthest.get(key.scope._replace(rank=None), {})
            if self._elsewhere[key].since <= before or all(furthest.get(rank, -1) >= key.step for rank in awaited):
                yield from self._calls(key, self._elsewhere.pop(key), epoch=0)

    def _calls(self, key: _Key, merged: _Merged, epoch: int) -> Iterator[Call]:
        first = merged.first
        call = Call(
            key.step, first.at, max(first.epoch, epoch), first.time, key.scope, 1.0, {}, pass_number=key.pass_number
        )
        for numbers, weight in merged.values.parts(self._reducers_of(key.scope)):
            yield replace(call, numbers=numbers, weight=weight)
        for counted in merged.counted:  # they are added up on their way into the journal, as batches are
            yield replace(call, pending=PendingValues(dict(counted)))

    def end_step(self) -> set[str]:
        """Returns the names of the sums that still lack a term, and are given up."""
        lacking = {wanted.name for wanted, _ in self._step.terms}
        self._step = _Step()
        return lacking


def whole_numbers(numbers: Mapping[str, float], shares: Mapping[str, Share]) -> dict[str, float]:
    """Those that mean something without the other ranks."""
    return {name: value for name, value in numbers.items() if name not in shares or shares[name].terms == 1}
