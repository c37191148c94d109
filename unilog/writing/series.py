"""From a user's key to a series: its name, role and reducer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

from unilog.journal.calls import Scope
from unilog.journal.entries import Mode, Reduction, Role, Series, reductions_of
from unilog.journal.names import BEST, TRAIN_EPOCH, PhasedKey, epoch_name_of, is_detail, phase_of, split_key
from unilog.util import limits
from unilog.util.notices import Notices
from unilog.util.text import encodable, suggest
from unilog.writing.rules import ByName, Rules, copy_keys, merging, original_of


@functools.lru_cache(maxsize=256)
def scope_of(phase: str | None, explicit: bool) -> Scope:
    if phase is not None:
        if not isinstance(phase, str) or not 0 < len(phase.strip()) <= 100:
            raise ValueError(f"phase is a name such as 'val', or None, not {phase!r}")
        known = phase_of(phase.strip())
        phase = known if known in ("train", "val", "test") else encodable(phase.strip())
    return Scope(phase, "train" if phase in ("train", None) else "point", explicit=explicit)


def evaluation_name(name: object) -> str | None:
    if name is None:
        return None
    text = encodable(str(name)).strip("/ ")
    if not 0 < len(text) <= 100:
        raise ValueError(f"An evaluation's name has 1 to 100 characters, as in 'ood', not {text[:120]!r}.")
    return text


class Names:
    """The run's series."""

    def __init__(self, known: Mapping[str, Series], rules: Rules, notices: Notices) -> None:
        self._series = dict(known)
        self._epoch_names = {series["epoch_name"] for series in known.values() if "epoch_name" in series}
        self._rules = rules
        self._notices = notices
        self._names: dict[tuple[Scope, str], str] = {}
        self._shared: dict[str, str] = {}  # the second key of each series that the trainer and a guest spell apart
        self._checked: set[str] = set()
        self._declared: list[Series] = []
        self._monitors: ByName[Mode] = ByName({})
        self._bests = {series["best_of"]: series for series in known.values() if "best_of" in series}

    def of(self, scope: Scope, keys: Iterable[str]) -> list[str | None]:
        """Each key's series, or None for one past the limit."""
        keys = list(keys)
        new = [key for key in keys if (scope, key) not in self._names]
        self._rules.meet(scope, new)
        for key in sorted(new, key=functools.partial(_turn, scope)):
            if len(self._series) >= limits.SERIES and str(split_key(scope.phase, key)) not in self._series:
                self._notices.problem("series", f"Skipped {key!r}: a run has at most {limits.SERIES:,} series.")
            else:
                self._names[scope, key] = self._resolve(scope, key)
        return [self._names.get((scope, key)) for key in keys]

    def copies(self, scope: Scope, keys: Sequence[str]) -> dict[str, str]:
        """The keys that further reducers add to `keys`, each with the key whose value it repeats."""
        named = zip(keys, self.of(scope, keys), strict=True)
        wanted = {c: key for key, name in named if name for c in copy_keys(key, reductions_of(self._series[name]))}
        return {copy: key for copy, key in wanted.items() if copy not in keys}

    def series(self, name: str) -> Series:
        return self._series[name]

    def adopt(self, declared: Iterable[Series]) -> None:
        """Take over the series that a checkpoint describes, unless the run has them."""
        for series in declared:
            if series["name"] not in self._series:
                self._put(series)
                self._epoch_names.add(series.get("epoch_name", ""))
                if "best_of" in series:
                    self._bests[series["best_of"]] = series

    def take_declared(self) -> list[Series]:
        """The journal's lines for the series that are new or changed."""
        declared = self._declared
        self._declared = []
        return declared

    def _resolve(self, scope: Scope, key: str) -> str:
        if (original := original_of(key)) is not None and (scope, original) in self._names:
            return self._resolve_copy(self._series[self._names[scope, original]], scope, key)
        split = self._split(scope, key)
        role: Role = "point" if split.phase != scope.phase else "train" if scope.role == "epoch" else scope.role
        rank = "" if scope.rank is None else f"rank{scope.rank}/"
        evaluation = f"{scope.evaluation}/" if scope.evaluation and role == "point" else ""
        wanted = rank + str(PhasedKey(split.phase, evaluation + split.bare))
        whole = rank + str(PhasedKey(split.phase, evaluation + key))
        name = wanted if scope.unasked or self._shares(scope, key, wanted, whole) else self._free(key, wanted, whole)
        so_far = reductions_of(self._series[name]) if name in self._series else ()
        reductions = self._rules.reductions(scope._replace(role=role), key, so_far)
        if rank and role == "train":
            role = "step"
        series = self._declare(name, "" if scope.unasked else key, role, reductions, scope)
        if scope.role == "epoch" and "epoch_name" in series:
            reductions = self._rules.reductions(scope, key, so_far)
            return self._declare(series["epoch_name"], key, "point", reductions)["name"]
        return name

    def _resolve_copy(self, original: Series, scope: Scope, key: str) -> str:
        reductions = self._rules.reductions(scope, key)
        wanted = f"{original['name']}/{reductions[0]}"
        name = wanted if self._shares(scope, key, wanted, wanted) else self._free(key, wanted, wanted)
        return self._declare(name, key, original["role"], reductions, scope)["name"]

    def _split(self, scope: Scope, key: str) -> PhasedKey:
        """A run that has the key whole, as in ``train/Loss/val``, keeps it so. So do the keys that unilog makes up."""
        whole = PhasedKey(scope.phase, key)
        earlier = self._series.get(str(whole))
        if scope.unasked or (earlier is not None and earlier["key"] == key):
            return whole
        return split_key(scope.phase, key)

    def _shares(self, scope: Scope, key: str, wanted: str, whole: str) -> bool:
        """A guest is another program, and adds to the trainer's ``val_acc`` also if it calls that ``acc``."""
        series = self._series.get(wanted)
        if series is None or series.get("joined", False) == scope.joined:
            return False
        has_its_own = whole != wanted and whole in self._series and self._series[whole]["key"] == key
        return not has_its_own and self._shared.setdefault(wanted, key) == key

    def _free(self, key: str, wanted: str, whole: str) -> str:
        """Two keys never become one series."""
        candidates = itertools.chain([wanted, whole], (f"{wanted}_{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name not in self._series or self._series[name]["key"] in (key, ""))
        if name != wanted and name not in self._series:
            other = self._series[wanted]["key"]
            self._notices.warn(("name", key), f"{key!r} is logged as {name!r}, since {other!r} is {wanted!r} already.")
        return name

    def _declare(
        self, name: str, key: str, role: Role, reductions: Sequence[Reduction], scope: Scope | None = None
    ) -> Series:
        earlier = self._series.get(name)
        if earlier is None:
            series: Series = {"t": "series", "name": name, "key": key, "role": role, "reduce": "mean"}
            if role != "point":
                series["epoch_name"] = self._epoch_name(name)
            if scope is not None and scope.repeats is not None:
                series["repeats"] = scope.repeats
            if scope is not None and scope.joined:
                series["joined"] = True
        else:
            series = {**earlier, "key": earlier["key"] or key}
        if name not in self._checked:  # a run may be resumed with other reducers
            series["reduce"] = merging(reductions[0])
            series.pop("reducers", None)
            if list(reductions) != [series["reduce"]]:
                series["reducers"] = list(reductions)
            self._checked.add(name)
        self._put(series)
        self._declare_bests(series)
        return series

    def _put(self, series: Series) -> None:
        if self._series.get(series["name"]) != series:
            self._series[series["name"]] = series
            self._declared.append(series)

    def _epoch_name(self, name: str) -> str:
        epoch_name = epoch_name_of(name)
        while epoch_name in self._epoch_names:  # "loss" under phase=None, beside "train/loss"
            epoch_name += "_"
        self._epoch_names.add(epoch_name)
        return epoch_name

    # Best values

    def monitor(self, name: str, mode: Mode) -> None:
        """A framework watches the series that `name` means, now or later. The first to name one decides its mode."""
        if name not in self._monitors.given:
            self._monitors = ByName({**self._monitors.given, name: mode})
            for series in self._series.values():
                self._monitors.meet(series["name"], series["key"])
            for series in list(self._series.values()):
                self._declare_bests(series)

    def _declare_bests(self, series: Series) -> None:
        if "best_of" in series or is_detail(series["name"]):
            return
        for name in filter(None, (series["name"], series.get("epoch_name"))):
            mode = _mode_for(self._rules.best, name, series)
            if mode is None and name not in self._bests and not name.startswith("test/"):
                mode = _mode_for(self._monitors, name, series)
            if mode is not None:
                key = f"{name} [best]"
                own = self._free(key, BEST + name, BEST + name)
                best: Series = {
                    "t": "series",
                    "name": own,
                    "key": key,
                    "role": "point",
                    "reduce": mode,
                    "best_of": name,
                }
                self._bests[name] = best
                self._put(best)

    def check_bests(self) -> None:
        """Tell of each name in `best=` that no series has answered to."""
        answered = {series["key"] for series in self._series.values()}
        for name in self._bests:
            answered.update(self._rules.best.fitting(name, self._series[name]["key"] if name in self._series else ""))
        for glob in self._rules.best.given:
            if glob not in answered:
                hint = suggest(glob, self._series)
                self._notices.warn(("best", glob), f"best= names {glob!r}, but the run has no such series.{hint}")


def _turn(scope: Scope, key: str) -> int:
    """Bare keys choose their names first, and copies last."""
    return 2 if original_of(key) is not None else split_key(scope.phase, key).bare != key


def _mode_for(modes: ByName[Mode], name: str, series: Series) -> Mode | None:
    """`name` is that of `series`, or of the epoch values that unilog makes of it, which only their own name means."""
    if name == series["name"]:
        return modes.get(name, series["key"])
    words = [word for word in modes.fitting(name, "") if word.lower().startswith(TRAIN_EPOCH.rstrip("/"))]
    return modes.given[words[0]] if words else None
