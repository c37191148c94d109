"""What the user's `reduce=` and `best=` say of each key and series. Pure."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, cast, get_args

from unilog.backends.settings import lowered
from unilog.journal.calls import Call, Item, Scope
from unilog.journal.entries import Mode, Reducer, Reduction
from unilog.journal.names import PhasedKey, ends_in_phase, split_key
from unilog.util.text import matches

_LAST = re.compile(r"(?i)(^|[/_.-])(lr|learning[_ -]?rate)($|[/_.\d-])|^(\w+/)?epoch$")
_COPY = re.compile(rf"(.*) \[reduce=({'|'.join(get_args(Reduction))})\]", re.DOTALL)

_Word = TypeVar("_Word")


class Rules:
    """A key with several reducers is copied for each further one, and from then on the copy is a key like any other."""

    def __init__(self, reduce: object = None, best: object = None) -> None:
        reduce = _mapping(reduce, "reduce maps names or globs to reducers, as in {'tokens': 'total'}.")
        best = _mapping(best, "best maps names or globs to 'min' or 'max', as in {'val/acc': 'max'}.")
        self.reduce = {glob: _reductions(glob, given) for glob, given in reduce.items()}
        self.best = {glob: mode_of(f"best[{glob!r}]", given) for glob, given in best.items()}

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
        as_given = str(PhasedKey(scope.phase, key))
        for glob, reductions in self.reduce.items():
            if fits(name, glob) or glob in (key, as_given) or (ends_in_phase(key) and matches(as_given, glob)):
                return reductions
        return ()

    def reducer(self, scope: Scope, key: str) -> Reducer:
        """How the key's values of one step merge."""
        return merging(self.reductions(scope, key)[0])

    def with_copies(self, items: list[Item]) -> list[Item]:
        """For ranks, whose values are merged before they have names."""
        if all(len(reductions) == 1 for reductions in self.reduce.values()):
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


def fits(name: str, glob: str) -> bool:
    """Whether `glob` means the series, also where it spells the phase as a key may: ``eval_acc``, ``Acc/val``."""
    split = split_key("train", glob)
    return matches(name, glob) or (split.bare != glob and matches(name, str(split)))


def mode_of(what: str, given: object) -> Mode:
    """``min`` or ``max``, in any letter case."""
    modes: tuple[Mode, ...] = get_args(Mode)
    return _one_of(what, given, modes)


def _mapping(given: object, advice: str) -> dict[str, object]:
    if given and not isinstance(given, Mapping):
        raise TypeError(advice)
    return {str(glob).strip(): value for glob, value in given.items()} if isinstance(given, Mapping) else {}


def _reductions(glob: str, given: object) -> list[Reduction]:
    choices: tuple[Reduction, ...] = get_args(Reduction)
    words: Iterable[object] = given if given and isinstance(given, Sequence) and not isinstance(given, str) else [given]
    return list(dict.fromkeys(_one_of(f"reduce[{glob!r}]", word, choices) for word in words))


def _one_of(what: str, given: object, choices: Sequence[_Word]) -> _Word:
    if lowered(given) not in choices:
        raise ValueError(f"{what} is {given!r}. Use one of: {', '.join(map(str, choices))}.")
    return choices[choices.index(lowered(given))]
