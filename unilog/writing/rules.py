"""What the user's `reduce=`, `best=` and `axes=` say of each key and series. Pure."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar, cast, get_args

from unilog.journal.calls import Call, Item, Scope
from unilog.journal.entries import Reducer, Reduction
from unilog.journal.names import (
    Fit,
    PhasedKey,
    ends_in_phase,
    fit,
    is_glob,
    mode_of,
    rephrased,
    spellings,
    split_key,
)
from unilog.util.text import one_of

_LAST = re.compile(r"(?i)(^|[/_.-])(lr|learning[_ -]?rate)($|[/_.\d-])|^(\w+/)?epoch$")
_COPY = re.compile(rf"(.*) \[reduce=({'|'.join(get_args(Reduction))})\]", re.DOTALL)

T = TypeVar("T")


class ByName(Generic[T]):
    """What the user has said of some series, by names or globs. The first that fits a series counts.

    A name in another letter case counts only while no series has it exactly.
    """

    def __init__(self, given: Mapping[str, T]) -> None:
        self.given = dict(given)
        self._ranks = {word: rank for rank, word in enumerate(given)}
        self._globs = list(filter(is_glob, given))
        self._by_spelling: dict[str, list[str]] = defaultdict(list)  # so that thousands of names cost no more than one
        for word in given:
            for spelling in {word.lower(), rephrased(word.lower()) or ""}:
                self._by_spelling[spelling].append(word)
        self._met_exactly: set[str] = set()

    def fitting(self, name: str, key: str) -> dict[str, Fit]:
        """The words that fit the series `name`, which is logged as `key`."""
        spelled = {*spellings(name), key, f"{name.partition('/')[0]}/{key}", f"train/{key}"} - {""}
        words = [*self._globs, *(word for one in spelled for word in self._by_spelling.get(one.lower(), ()))]
        return {word: found for word in words if (found := fit(word, name, key)) is not None}

    def meet(self, name: str, key: str) -> None:
        """Note that the run has such a series."""
        self._met_exactly.update(word for word, found in self.fitting(name, key).items() if not found.in_other_case)

    def get(self, name: str, key: str) -> T | None:
        fits = self.fitting(name, key)
        loose = {word for word, found in fits.items() if found.in_other_case and not found.is_glob}
        words = (fits.keys() - loose) or (loose - self._met_exactly)
        return self.given[min(words, key=self._ranks.__getitem__)] if words else None


class Rules:
    """A key with several reducers is copied for each further one, and from then on the copy is a key like any other."""

    def __init__(self, reduce: object = None, best: object = None, axes: object = None) -> None:
        reduce = _mapping(reduce, "reduce maps names or globs to reducers, as in {'tokens': 'total'}.")
        best = _mapping(best, "best maps names or globs to 'min' or 'max', as in {'val/acc': 'max'}.")
        advice = "axes maps names or globs to the series that is their x axis, as in {'eval/*': 'tokens'}."
        self.axes = {glob: axis.strip() for glob, axis in _mapping(axes, advice).items() if isinstance(axis, str)}
        if len(self.axes) < len(_mapping(axes, advice)) or not all(self.axes.values()):
            raise ValueError(advice)
        self.reduce = ByName({glob: _reductions(glob, given) for glob, given in reduce.items()})
        self.best = ByName({glob: mode_of(f"best[{glob!r}]", given) for glob, given in best.items()})

    def meet(self, scope: Scope, keys: Iterable[str]) -> None:
        """Note a call's keys before any is asked about, so that an exact name wins among them."""
        for key in keys:
            name = str(split_key(scope.phase, key))
            self.reduce.meet(name, key)
            self.best.meet(name, key)

    def reductions(self, scope: Scope, key: str, so_far: Sequence[Reduction] = ()) -> Sequence[Reduction]:
        """The first is that of the key's own series. `so_far` is what an earlier attempt has used."""
        if copy := _COPY.fullmatch(key):
            return [cast(Reduction, copy[2])]
        name = str(split_key(scope.phase, key))
        default = scope.reduce or ("last" if _LAST.search(name) else "mean")
        found = self._chosen(scope, key, name) or so_far or [default]
        if scope.role != "epoch":
            return found
        # A framework has reduced this value already: it has no maximum, and only sums add up.
        return [default if found[0] == "total" and scope.reduce != "sum" else found[0]]

    def _chosen(self, scope: Scope, key: str, name: str) -> Sequence[Reduction]:
        found = self.reduce.get(name, key)
        if found is None and ends_in_phase(key):  # as in "Loss/*"
            found = self.reduce.get(str(PhasedKey(scope.phase, key)), key)
        return found or ()

    def reducer(self, scope: Scope, key: str) -> Reducer:
        """How the key's values of one step merge."""
        return merging(self.reductions(scope, key)[0])

    def with_copies(self, items: list[Item]) -> list[Item]:
        """For ranks, whose values are merged before they have names."""
        if all(len(reductions) == 1 for reductions in self.reduce.given.values()):
            return items
        return [self._with_copies(item) if isinstance(item, Call) else item for item in items]

    def _with_copies(self, call: Call) -> Call:
        copies = _copies(self, call.scope, tuple(call.numbers))
        if call.pending is not None and (shares := call.pending.shares):
            shares.update({copy: shares[key] for copy, key in copies.items() if key in shares})
        return replace(call, numbers=call.numbers | {copy: call.numbers[key] for copy, key in copies.items()})


@functools.lru_cache(maxsize=1_024)
def _copies(rules: Rules, scope: Scope, keys: tuple[str, ...]) -> dict[str, str]:
    return {copy: key for key in keys for copy in copy_keys(key, rules.reductions(scope, key))}


def copy_keys(key: str, reductions: Sequence[Reduction]) -> list[str]:
    """The keys that stand for `key` under its further reducers."""
    return [f"{key} [reduce={reduction}]" for reduction in reductions[1:]]


def original_of(key: str) -> str | None:
    """The key that `key` is a copy of, if it is one."""
    copy = _COPY.fullmatch(key)
    return copy[1] if copy else None


def merging(reduction: Reduction) -> Reducer:
    """The journal holds a total as the amounts that were added to it."""
    return "sum" if reduction == "total" else reduction


def _mapping(given: object, advice: str) -> dict[str, object]:
    if given and not isinstance(given, Mapping):
        raise TypeError(advice)
    return {str(glob).strip(): value for glob, value in given.items()} if isinstance(given, Mapping) else {}


def _reductions(glob: str, given: object) -> list[Reduction]:
    choices: tuple[Reduction, ...] = get_args(Reduction)
    words: Iterable[object] = given if given and isinstance(given, Sequence) and not isinstance(given, str) else [given]
    return list(dict.fromkeys(one_of(f"reduce[{glob!r}]", word, choices) for word in words))
