"""From a user's key to a series: its name, role and reducer."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from unilog.journal.calls import Scope
from unilog.journal.entries import Reducer, Repeats, Role, Series
from unilog.util import limits
from unilog.util.notices import Notices
from unilog.util.text import encodable, matches

_PHASES = {"training": "train", "valid": "val", "validation": "val", "eval": "val", "testing": "test"}
_WORDS = "train|val|valid|validation|eval|test"
_PREFIX = re.compile(rf"(?i)({_WORDS})([/_])(.+)", re.DOTALL)
_SUFFIX = re.compile(rf"(?i)(.+)/({_WORDS})", re.DOTALL)
_ORDINARY_WORDS = ("valid", "validation")  # as in "valid_tokens"
_LAST = re.compile(r"(?i)(^|[/_.-])(lr|learning[_ -]?rate)($|[/_.\d-])|^(\w+/)?epoch$")


class PhasedKey(NamedTuple):
    phase: str | None
    bare: str
    """The name within the phase."""

    def __str__(self) -> str:
        return self.bare if self.phase is None else f"{self.phase}/{self.bare}"


@functools.lru_cache(maxsize=256)
def scope_of(phase: str | None, explicit: bool) -> Scope:
    if phase is not None:
        if not isinstance(phase, str) or not 0 < len(phase.strip()) <= 100:
            raise ValueError(f"phase is a name such as 'val', or None, not {phase!r}")
        known = _phase_of(phase.strip())
        phase = known if known in ("train", "val", "test") else encodable(phase.strip())
    return Scope(phase, "train" if phase in ("train", None) else "point", explicit=explicit)


def evaluation_name(name: object) -> str | None:
    if name is None:
        return None
    text = encodable(str(name)).strip("/ ")
    if not 0 < len(text) <= 100:
        raise ValueError(f"An evaluation's name has 1 to 100 characters, as in 'ood', not {text[:120]!r}.")
    return text


def _phase_of(word: str) -> str:
    return _PHASES.get(word.lower(), word.lower())


def split_key(phase: str | None, key: str) -> PhasedKey:
    """A key may repeat its call's phase, at its start or as its last segment. A training key may name another."""
    if phase is None:
        return PhasedKey(None, key)
    if key.lower().startswith((f"{phase.lower()}/", f"{phase.lower()}_")) and len(key) > len(phase) + 1:
        return PhasedKey(phase, key[len(phase) + 1 :])
    if match := _PREFIX.fullmatch(key):
        word, separator, bare = match.groups()
        if _phase_of(word) == phase.removesuffix("_batch"):
            return PhasedKey(phase, bare)
        if phase == "train" and (separator == "/" or word.lower() not in _ORDINARY_WORDS):
            return PhasedKey(_phase_of(word), bare)
    if match := _SUFFIX.fullmatch(key):
        bare, word = match.groups()
        if _phase_of(word) == phase.removesuffix("_batch"):
            return PhasedKey(phase, bare)
        if phase == "train":
            return PhasedKey(_phase_of(word), bare)
    return PhasedKey(phase, key)


def reducer_of(rules: Mapping[str, Reducer], scope: Scope, key: str, so_far: Reducer | None = None) -> Reducer:
    name = str(split_key(scope.phase, key))
    as_given = str(PhasedKey(scope.phase, key))
    for glob, reducer in rules.items():
        if matches(name, glob) or glob in (key, as_given) or (_SUFFIX.fullmatch(key) and matches(as_given, glob)):
            return reducer
    return so_far or scope.reduce or ("last" if _LAST.search(name) else "mean")


class KnownKeys:
    """The sets of keys that calls have had, so that the next such call needs no checks."""

    def __init__(self) -> None:
        self.training: dict[tuple[str, ...], bool] = {}
        """Whether one of the keys is a training key."""
        self.has_own_rate = False
        """Whether the user logs the learning rate."""

    def learn(self, keys: tuple[str, ...], scope: Scope) -> bool:
        training = self.training.get(keys)
        if training is None:
            split = [split_key("train", key) for key in keys]
            names = [key.bare for key in split if key.phase == "train"]
            only_a_label = names == ["epoch"] and len(split) > 1  # beside results
            training = bool(names) and not only_a_label
            if len(self.training) > 1_000:
                self.training.clear()
            self.training[keys] = training
            self.has_own_rate |= scope.role == "train" and "lr" in names
        return training


class Names:
    """The run's series."""

    def __init__(self, known: Mapping[str, Series], rules: Mapping[str, Reducer], notices: Notices) -> None:
        self._series = dict(known)
        self._epoch_names = {series["epoch_name"] for series in known.values() if "epoch_name" in series}
        self._rules = rules
        self._notices = notices
        self._names: dict[tuple[Scope, str], str] = {}
        self._checked: set[str] = set()
        self._declared: list[Series] = []

    def of(self, scope: Scope, keys: Iterable[str]) -> list[str | None]:
        """Each key's series, or None for one past the limit."""
        keys = list(keys)
        new = [key for key in keys if (scope, key) not in self._names]
        for key in sorted(new, key=lambda key: split_key(scope.phase, key).bare != key):  # bare names choose first
            if len(self._series) >= limits.SERIES and str(split_key(scope.phase, key)) not in self._series:
                self._notices.problem("series", f"Skipped {key!r}: a run has at most {limits.SERIES:,} series.")
            else:
                self._names[scope, key] = self._resolve(scope, key)
        return [self._names.get((scope, key)) for key in keys]

    def series(self, name: str) -> Series:
        return self._series[name]

    def take_declared(self) -> list[Series]:
        """The journal's lines for the series that are new or changed."""
        declared = self._declared
        self._declared = []
        return declared

    def _resolve(self, scope: Scope, key: str) -> str:
        split = self._split(scope, key)
        role: Role = "point" if split.phase != scope.phase else "train" if scope.role == "epoch" else scope.role
        rank = "" if scope.rank is None else f"rank{scope.rank}/"
        evaluation = f"{scope.evaluation}/" if scope.evaluation and role == "point" else ""
        wanted = rank + str(PhasedKey(split.phase, evaluation + split.bare))
        name = (
            wanted if scope.unasked else self._free(key, wanted, rank + str(PhasedKey(split.phase, evaluation + key)))
        )
        reducer = reducer_of(self._rules, scope, key, self._series[name]["reduce"] if name in self._series else None)
        if rank and role == "train":
            role = "step"
        series = self._declare(name, "" if scope.unasked else key, role, reducer, scope.repeats)
        if scope.role == "epoch" and "epoch_name" in series:
            return self._declare(series["epoch_name"], key, "point", reducer)["name"]
        return name

    def _split(self, scope: Scope, key: str) -> PhasedKey:
        """A run that has the key whole, as in ``train/Loss/val``, keeps it so. So do the keys that unilog makes up."""
        whole = PhasedKey(scope.phase, key)
        earlier = self._series.get(str(whole))
        if scope.unasked or (earlier is not None and earlier["key"] == key):
            return whole
        return split_key(scope.phase, key)

    def _free(self, key: str, wanted: str, whole: str) -> str:
        """Two keys never become one series."""
        candidates = itertools.chain([wanted, whole], (f"{wanted}_{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name not in self._series or self._series[name]["key"] in (key, ""))
        if name != wanted and name not in self._series:
            other = self._series[wanted]["key"]
            self._notices.warn(("name", key), f"{key!r} is logged as {name!r}, since {other!r} is {wanted!r} already.")
        return name

    def _declare(self, name: str, key: str, role: Role, reducer: Reducer, repeats: Repeats | None = None) -> Series:
        series = self._series.get(name)
        if series is None:
            series = {"t": "series", "name": name, "key": key, "role": role, "reduce": reducer}
            if role != "point":
                series["epoch_name"] = self._epoch_name(name)
            if repeats is not None:
                series["repeats"] = repeats
        elif key and not series["key"]:
            series = {**series, "key": key}
        elif name in self._checked or series["reduce"] == reducer:
            self._checked.add(name)
            return series
        else:  # resumed with another reducer
            series = {**series, "reduce": reducer}
        self._checked.add(name)
        self._series[name] = series
        self._declared.append(series)
        return series

    def _epoch_name(self, name: str) -> str:
        epoch_name = f"train_epoch/{name.removeprefix('train/')}"
        while epoch_name in self._epoch_names:  # "loss" under phase=None, beside "train/loss"
            epoch_name += "_"
        self._epoch_names.add(epoch_name)
        return epoch_name
