"""Writes calls and events as journal lines."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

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


class Scribe:
    def __init__(self, writer: Writer, rules: Mapping[str, Reducer], notices: Notices) -> None:
        self._writer, self._notices = writer, notices
        self._names = Names(writer.summary.series, rules, notices)
        self._plans: dict[tuple[Scope, tuple[str, ...]], tuple[list[str | None], bool]] = {}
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
            names, points = self._plans.get((scope, keys := tuple(numbers))) or self._plan(scope, keys)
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
            self._lines.append(line)
        if objects:
            self._objects(call)
        if samples is not None and self._speed.tick(at, epoch, time, samples):
            self._read_speed()

    def _plan(self, scope: Scope, keys: tuple[str, ...]) -> tuple[list[str | None], bool]:
        if len(self._plans) > 1_000:
            self._plans.clear()
        names = self._names.of(scope, keys)
        self._lines += self._names.declared
        self._names.declared = []
        plan = self._plans[scope, keys] = (names, all(self._names.is_point(name) for name in names if name))
        return plan

    def _objects(self, call: Call) -> None:
        step, at, epoch, time, scope, _, _, objects, _ = call
        place = {"step": step, "epoch": epoch, "time": time}
        for key, value in objects.items():
            if isinstance(value, HParams):
                self._event({"t": "hparams", **place, "values": flatten(value)})
            elif (name := (self._plans.get((scope, (key,))) or self._plan(scope, (key,)))[0][0]) and (
                stored := self._writer.store(value)
            ):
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
