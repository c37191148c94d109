"""Turns journal lines into one backend's records. Pure: the same lines and settings give the same records."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from unilog.backends import Backend
from unilog.backends.base import traits_of
from unilog.delivery.windows import MediaWindow, Place, ScalarWindow
from unilog.journal.accumulator import NONFINITE, Accumulator
from unilog.loggables import HParams, Record, Value
from unilog.loggables.record import Values
from unilog.util.text import selects

_RECORDS_PER_LINE = 1024  # a record's position is its line's offset times this, plus its number


class _Step:
    """A step that is not complete yet."""

    __slots__ = ("epoch", "media", "points", "time", "training")

    def __init__(self, epoch: int, time: float) -> None:
        self.epoch, self.time = epoch, time
        self.training: Accumulator | None = None
        self.points: Accumulator | None = None
        self.media: list[tuple[str, Any]] = []


class Throttle:
    def __init__(self, settings: Backend, load: Callable[[dict[str, Any]], Value]) -> None:
        self.total_steps: int | None = None
        self._load = load
        self._wanted = _filter(settings)
        self._windows_only = traits_of(settings).windows_only
        self._reducers: dict[str, str] = {}
        self._roles: dict[str, str] = {}
        self._epoch_names: dict[str, str] = {}
        self._routes: dict[tuple[str, ...], frozenset[str]] = {}
        self._steps: dict[int, _Step] = {}
        self._aside: dict[int, _Step] = {}  # steps of some other count, which complete no training step
        self._scalars = ScalarWindow(settings.every, settings.span, self._reducers, self._emit_window)
        self._media = MediaWindow(settings.media_every, self._emit_object)
        self._aside_media = MediaWindow(settings.media_every, self._emit_object)
        self._epoch = Accumulator(self._reducers)
        self._given: set[str] = set()  # epoch values that the framework supplied itself
        self._hparams: dict[str, Any] = {}
        self._due: list[tuple[Place, dict[str, float], dict[str, Any]]] = []
        self._window_steps: set[int] = set()

    def feed(self, offset: int, entry: Any, records: list[Record]) -> None:
        """Take the line at `offset`, and append the records that it makes due."""
        kind = entry["t"]
        if kind == "scalars":
            self._add_scalars(entry)
        elif kind == "media":
            self._add_media(entry)
        elif kind == "series":
            self._declare(entry)
        else:
            self._event(kind, entry, (entry["step"], entry["epoch"], entry["time"]))
        if self._due:
            for number, ((step, epoch, time), numbers, objects) in enumerate(self._due):
                if not self._windows_only or step in self._window_steps:
                    position = offset * _RECORDS_PER_LINE + min(number, _RECORDS_PER_LINE - 1)
                    records.append(Record(step, epoch, time, Values(numbers, objects), position))
            self._due.clear()
            self._window_steps.clear()

    def _declare(self, series: Any) -> None:
        name = series["name"]
        self._reducers[name], self._roles[name] = series["reduce"], series["role"]
        if series["role"] == "train":
            self._epoch_names[name] = series.get("epoch_name", f"train_epoch/{name}")
        self._routes.clear()

    def _event(self, kind: str, entry: Any, place: Place) -> None:
        if kind == "hparams":
            self._hparams.update(entry["values"])
            if not self._windows_only:
                self._due.append((place, {}, {"hparams": HParams(values=self._hparams)}))
        elif kind == "plan":
            self.total_steps = entry["count"]
        elif kind == "undone":  # a line that a rewind took back had still completed the steps before it
            self._complete(self._steps, None)
            self._scalars.reach(entry["step"])
        elif kind in ("epoch", "flush", "end", "start"):
            self._complete(self._steps, None)
            if kind == "epoch":
                self._end_epoch(place)
            else:
                self._scalars.flush()
                self._media.flush()
                self._aside_media.flush()

    def _step_of(self, entry: Any) -> _Step:
        steps = self._aside if "at" in entry else self._steps
        found = steps.get(entry["step"])
        if found is None:
            self._complete(steps, entry["step"])
            found = steps[entry["step"]] = _Step(entry["epoch"], entry["time"])
        return found

    def _add_scalars(self, entry: Any) -> None:
        step, values, weight = self._step_of(entry), entry["values"], entry.get("weight", 1.0)
        names = tuple(values)
        points = self._routes.get(names)
        if points is None:
            points = self._route(names)
        if points:
            step.points = step.points or Accumulator(self._reducers)
            step.points.add({name: value for name, value in values.items() if name in points}, weight)
            self._given |= points
            values = {name: value for name, value in values.items() if name not in points}
        if values:
            if step.training is None:
                step.training, step.epoch, step.time = Accumulator(self._reducers), entry["epoch"], entry["time"]
            step.training.add(values, weight)

    def _route(self, names: tuple[str, ...]) -> frozenset[str]:
        """Which of `names` are never throttled."""
        for name in names:
            if name not in self._roles:  # its declaration was damaged
                role, bare = ("train", name[6:]) if name.startswith("train/") else ("point", name)
                self._declare({"name": name, "role": role, "reduce": "mean", "epoch_name": f"train_epoch/{bare}"})
        if len(self._routes) > 1_000:
            self._routes.clear()
        self._routes[names] = frozenset(name for name in names if self._roles[name] == "point")
        return self._routes[names]

    def _add_media(self, entry: Any) -> None:
        name, step = entry["name"], self._step_of(entry)
        if self._reducers.get(name) == "last":
            step.media = [pair for pair in step.media if pair[0] != name]
        step.media.append((name, entry))

    def _complete(self, steps: dict[int, _Step], before: int | None) -> None:
        if self._aside and steps is self._steps:
            self._complete(self._aside, None)
        for number in sorted(steps):
            if before is not None and number >= before:
                return
            step = steps.pop(number)
            place = (number, step.epoch, step.time)
            if step.training is not None:
                self._epoch.merge(step.training)
                self._scalars.add(place, step.training)
            if step.points is not None:
                self._emit(place, step.points.result())
            throttled = []
            for name, entry in step.media:
                if entry["value"].get("kind") == "text":
                    self._emit_object((number, entry["epoch"], entry["time"]), name, entry)
                else:
                    throttled.append((name, entry))
            if steps is self._steps:
                self._media.add(place, throttled)
            elif throttled:
                self._aside_media.add(place, throttled)

    def _end_epoch(self, place: Place) -> None:
        self._scalars.end_epoch()
        self._media.end_epoch()
        self._aside_media.end_epoch()
        values = {}
        for name, value in self._epoch.result().items():
            series = name if name in self._roles else name.removeprefix(NONFINITE)
            if series in self._epoch_names and self._epoch_names[series] not in self._given:
                values[name.removesuffix(series) + self._epoch_names[series]] = value
        if "epoch" not in self._roles:
            values["epoch"] = float(place[1] + 1)
        self._emit(place, values)
        self._epoch, self._given = Accumulator(self._reducers), set()

    def _emit_window(self, place: Place, numbers: dict[str, float]) -> None:
        self._window_steps.add(place[0])
        self._emit(place, numbers)

    def _emit_object(self, place: Place, name: str, entry: Any) -> None:
        if self._wanted is None or self._wanted(name):
            self._join(place, {}, {name: self._load(entry["value"])})

    def _emit(self, place: Place, numbers: dict[str, float]) -> None:
        if self._wanted is not None:
            numbers = {name: value for name, value in numbers.items() if self._wanted(name)}
        if numbers:
            self._join(place, numbers, {})

    def _join(self, place: Place, numbers: dict[str, float], objects: dict[str, Any]) -> None:
        """What falls due together for one step is one record, unless a name would occur twice."""
        for due_place, due_numbers, due_objects in self._due[-2:]:
            if due_place[0] == place[0] and not any(n in due_numbers or n in due_objects for n in numbers or objects):
                due_numbers.update(numbers)
                due_objects.update(objects)
                return
        self._due.append((place, numbers, objects))


def _filter(settings: Backend) -> Callable[[str], bool] | None:
    include, exclude = settings.include, settings.exclude or ()
    if include is None and not exclude:
        return None

    @functools.cache
    def wanted(name: str) -> bool:
        names = {name, name.removeprefix(NONFINITE)}  # a count follows its series
        if any(selects(one, glob) for one in names for glob in exclude):
            return False
        return include is None or any(selects(one, glob) for one in names for glob in include)

    return wanted
