"""Writes calls and events as journal lines."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from unilog.journal.calls import Call, Event, Item, Scope
from unilog.journal.entries import Reducer
from unilog.journal.writer import Writer
from unilog.loggables import HParams
from unilog.loggables.hparams import flatten
from unilog.run.names import Names
from unilog.run.speed import Speedometer
from unilog.util.notices import Notices


def _is_aside(step: int, at: int, scope: Scope) -> bool:
    """Whether `step` is off the run's own axis. The coming step is on it: its values may be logged in any order."""
    return not 0 <= step - at <= 1 or scope.phase == "val_batch"


class _Plan(NamedTuple):
    names: list[str | None]
    points: bool  # none of them is throttled
    weightless: bool  # all are like learning rates: only the last value counts


class Scribe:
    def __init__(self, writer: Writer, rules: Mapping[str, Reducer], notices: Notices) -> None:
        self._writer, self._notices = writer, notices
        self._names = Names(writer.summary.series, rules, notices)
        self._plans: dict[tuple[Scope, tuple[str, ...]], _Plan] = {}
        self._speed = Speedometer()
        self._lines: list[Any] = []
        self._began_at = writer.summary.offset
        self._resumed_at = -1
        self._replaceable: set[str] = set()  # what the journal had at the step that was resumed from

    def write(self, items: Iterable[Item]) -> None:
        for item in items:
            if type(item) is tuple:
                self._call(item)
            elif isinstance(item, dict):
                self._event(item)
            elif callable(item):
                self._commit()
                item()
        self._commit()

    def _commit(self) -> None:
        lines, self._lines = self._lines, []
        self._writer.append(lines)

    def _call(self, call: Call) -> None:
        step, at, epoch, time, scope, weight, numbers, objects, samples = call
        if numbers:
            names, points, weightless = self._plan(scope, tuple(numbers))
            values: dict[Any, float] = dict(zip(names, numbers.values(), strict=True))
            values.pop(None, None)
            if not math.isfinite(sum(values.values())):
                self._report_nonfinite(values, step)
            line = {"t": "scalars", "step": step, "epoch": epoch, "time": time, "values": values}
            if weight != 1:
                line["weight"] = weight
            if points:
                self._speed.pause()
            if (points or step != at) and _is_aside(step, at, scope):
                line["at"] = at
            if at == self._resumed_at:
                self._replace(line, values)
            if not (weightless and self._join(line)):
                self._lines.append(line)
        if objects:
            self._objects(call)
        if samples is not None and self._speed.tick(at, epoch, time, samples):
            self._read_speed()

    def _join(self, line: Event) -> bool:
        """Put a step's learning rates on the line of its losses, since every line costs each backend time."""
        last = self._lines[-1] if self._lines else None
        if last is None or last["t"] != "scalars" or "at" in last or "at" in line:
            return False
        same = last["step"] == line["step"] and last["epoch"] == line["epoch"]
        if not same or not last["values"].keys().isdisjoint(line["values"]):
            return False
        last["values"].update(line["values"])
        return True

    def _plan(self, scope: Scope, keys: tuple[str, ...]) -> _Plan:
        if (plan := self._plans.get((scope, keys))) is not None:
            return plan
        if len(self._plans) > 1_000:
            self._plans.clear()
        names = self._names.of(scope, keys)
        self._lines += self._names.declared
        self._names.declared = []
        series = [self._names.series(name) for name in names if name]
        plan = self._plans[scope, keys] = _Plan(
            names,
            all(one["role"] == "point" for one in series),
            all(one["role"] == "step" and one["reduce"] == "last" for one in series),
        )
        return plan

    def _objects(self, call: Call) -> None:
        step, at, epoch, time, scope, _, _, objects, _ = call
        place = {"step": step, "epoch": epoch, "time": time}
        for key, value in objects.items():
            if isinstance(value, HParams):
                self._event({"t": "hparams", **place, "values": flatten(value)})
            elif (name := self._plan(scope, (key,)).names[0]) and (stored := self._writer.store(value)):
                line = {
                    "t": "media",
                    **place,
                    "name": name,
                    "value": stored,
                    **({"at": at} if _is_aside(step, at, scope) else {}),
                }
                if at == self._resumed_at and value.kind != "text":
                    self._replace(line, [name])
                self._lines.append(line)

    def _replace(self, line: Event, names: Iterable[str]) -> None:
        """A resumed job often validates its checkpoint again. The new values take the place of the old."""
        if line["step"] == self._resumed_at and (again := self._replaceable.intersection(names)):
            self._replaceable -= again
            place = {field: line[field] for field in ("step", "epoch", "time")}
            self._lines.append({"t": "rewind", **place, "names": sorted(again)})

    def _report_nonfinite(self, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                self._notices.warn(("nonfinite", name), f"{name!r} is {value} at step {step}.")

    def _read_speed(self) -> None:
        if (reading := self._speed.read()) is not None:
            self._call(reading)

    def _event(self, event: Event) -> None:
        if event["t"] == "hparams":
            self._hparams(event)
            return
        if event["t"] != "plan":
            self._read_speed()
            self._speed.pause()
        if event["t"] == "seek":
            self._seek(event)
        else:
            self._lines.append(event)

    def _seek(self, event: Event) -> None:
        self._commit()
        step, reach = event["step"], self._writer.summary.reach
        line = {field: event[field] for field in ("t", "step", "epoch", "time")}
        if reach > step:  # an inferred rewind is noticed late, and must spare what this process has logged
            line |= {"t": "rewind", **({"before": self._began_at} if event["inferred"] else {})}
            self._notices.emit(logging.INFO, f"The run goes back from step {reach:,} to step {max(step, 0):,}.")
        self._lines.append(line)
        self._commit()
        self._resumed_at, self._replaceable = step, self._writer.summary.names_at(step)

    def _hparams(self, event: Event) -> None:
        self._commit()
        summary, auto = self._writer.summary, event.get("auto", False)
        changed = {
            name: value
            for name, value in event["values"].items()
            if not (auto and name in summary.chosen)
            and (repr(summary.hparams.get(name, ...)) != repr(value) or not (auto or name in summary.chosen))
        }
        if changed:
            self._lines.append({**event, "values": changed})
