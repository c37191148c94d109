"""From a user's key to a series: its name, role and reducer."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Mapping

from unilog.journal.calls import Scope
from unilog.journal.entries import Reducer, Role, Series
from unilog.util import limits
from unilog.util.notices import Notices
from unilog.util.text import encodable, matches

_PHASES = {"training": "train", "valid": "val", "validation": "val", "eval": "val", "testing": "test"}
_PREFIX = re.compile(r"(?i)(train|val|valid|validation|eval|test)[/_](.+)", re.DOTALL)
_SELECTS = ("train", "val", "eval", "test")
_LAST = re.compile(r"(?i)(^|[/_.-])(lr|learning[_ -]?rate)($|[/_.\d-])|^(\w+/)?epoch$")


@functools.lru_cache(maxsize=256)
def scope_of(phase: str | None, explicit: bool) -> Scope:
    if phase is not None:
        if not isinstance(phase, str) or not 0 < len(phase.strip()) <= 100:
            raise ValueError(f"phase is a name such as 'val', or None, not {phase!r}")
        known = _PHASES.get(phase.strip().lower(), phase.strip().lower())
        phase = known if known in ("train", "val", "test") else encodable(phase.strip())
    return Scope(phase, "train" if phase in ("train", None) else "point", explicit=explicit)


def split_key(phase: str | None, key: str) -> tuple[str | None, str]:
    """The key's phase, and its name within that."""
    if phase is None:
        return None, key
    if key.lower().startswith((f"{phase.lower()}/", f"{phase.lower()}_")) and len(key) > len(phase) + 1:
        return phase, key[len(phase) + 1 :]
    if match := _PREFIX.fullmatch(key):
        prefix = match[1].lower()
        meant = _PHASES.get(prefix, prefix)
        if meant == phase.removesuffix("_batch") or (phase == "train" and prefix in _SELECTS):
            return (meant if phase == "train" else phase), match[2]
    return phase, key


def _joined(phase: str | None, name: str) -> str:
    return name if phase is None else f"{phase}/{name}"


def reducer_of(rules: Mapping[str, Reducer], scope: Scope, key: str, so_far: Reducer | None = None) -> Reducer:
    name = _joined(*split_key(scope.phase, key))
    for glob, reducer in rules.items():
        if matches(name, glob) or glob == key:
            return reducer
    return so_far or scope.reduce or ("last" if _LAST.search(name) else "mean")


class Names:
    """The run's series. `declared` collects the journal lines for new ones."""

    def __init__(self, known: Mapping[str, Series], rules: Mapping[str, Reducer], notices: Notices) -> None:
        self.declared: list[Series] = []
        self._series = dict(known)
        self._taken = {series["epoch_name"] for series in known.values() if "epoch_name" in series}
        self._rules, self._notices = rules, notices
        self._names: dict[tuple[Scope, str], str | None] = {}
        self._checked: set[str] = set()

    def of(self, scope: Scope, keys: Iterable[str]) -> list[str | None]:
        """Each key's series, or None for one past the limit."""
        keys = list(keys)
        new = [key for key in keys if (scope, key) not in self._names]
        for key in sorted(new, key=lambda key: split_key(scope.phase, key)[1] != key):  # bare names choose first
            if len(self._series) >= limits.SERIES and not self._exists(scope, key):
                self._notices.problem("series", f"Skipped {key!r}: a run has at most {limits.SERIES:,} series.")
            else:
                self._names[scope, key] = self._resolve(scope, key)
        return [self._names.get((scope, key)) for key in keys]

    def series(self, name: str) -> Series:
        return self._series[name]

    def _exists(self, scope: Scope, key: str) -> bool:
        return _joined(*split_key(scope.phase, key)) in self._series

    def _resolve(self, scope: Scope, key: str) -> str:
        phase, bare = split_key(scope.phase, key)
        role: Role = "point" if phase != scope.phase else "train" if scope.role == "epoch" else scope.role
        rank = "" if scope.rank is None else f"rank{scope.rank}/"
        wanted = rank + _joined(phase, bare)
        candidates = itertools.chain(
            [wanted, rank + _joined(phase, key)], (f"{wanted}_{n}" for n in itertools.count(2))
        )
        if scope.unasked:
            name = wanted
        else:
            name = next(name for name in candidates if self._series.get(name, {"key": key})["key"] in (key, ""))
        if name != wanted and name not in self._series:
            other = self._series[wanted]["key"]
            self._notices.warn(("name", key), f"{key!r} is logged as {name!r}, since {other!r} is {wanted!r} already.")
        reducer = reducer_of(self._rules, scope, key, self._series[name]["reduce"] if name in self._series else None)
        series = self._declare(
            name, "" if scope.unasked else key, "step" if rank and role == "train" else role, reducer
        )
        if scope.role == "epoch" and "epoch_name" in series:
            return self._declare(series["epoch_name"], key, "point", reducer)["name"]
        return name

    def _declare(self, name: str, key: str, role: Role, reducer: Reducer) -> Series:
        series = self._series.get(name)
        if series is None:
            series = {"t": "series", "name": name, "key": key, "role": role, "reduce": reducer}
            if role != "point":
                epoch_name = f"train_epoch/{name.removeprefix('train/')}"
                while epoch_name in self._taken:  # "loss" under phase=None, beside "train/loss"
                    epoch_name += "_"
                self._taken.add(epoch_name)
                series["epoch_name"] = epoch_name
        elif key and not series["key"]:
            series = {**series, "key": key}
        elif name in self._checked or series["reduce"] == reducer:
            self._checked.add(name)
            return series
        else:  # resumed with another reducer
            series = {**series, "reduce": reducer}
        self._checked.add(name)
        self._series[name] = series
        self.declared.append(series)
        return series
