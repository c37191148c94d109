"""A run's curves and media, as far as one summary of it goes."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unilog.backends import Backend
from unilog.delivery.axes import Axis
from unilog.delivery.records import RecordReader
from unilog.journal.summary import Summary
from unilog.loggables import HParams, Loggable, Record
from unilog.loggables.artifact import is_replaced
from unilog.loggables.record import split
from unilog.run.keys import split_key
from unilog.util.notices import Notices
from unilog.util.text import spellings

_OUTLINE_PARTS = 40


class _Cadence(Backend):
    def write(self, records: Sequence[Record]) -> None:
        raise NotImplementedError("it only carries settings")


@dataclass(frozen=True)
class Curve:
    """A series' points, by step. Those of one step are in the order in which they were logged."""

    steps: NDArray[np.int64]
    epochs: NDArray[np.int64]
    times: NDArray[np.float64]
    values: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.steps)


class _Points:
    def __init__(self) -> None:
        self._steps = array("q")
        self._epochs = array("q")
        self._times = array("d")
        self._values = array("d")

    def add(self, step: int, record: Record, value: float) -> None:
        self._steps.append(step)
        self._epochs.append(record.epoch)
        self._times.append(record.time)
        self._values.append(value)

    def curve(self) -> Curve:
        order = np.argsort(self._steps, kind="stable")
        return Curve(*(np.array(column)[order] for column in (self._steps, self._epochs, self._times, self._values)))


@dataclass(frozen=True)
class Outline:
    """A curve in a few numbers. `lowest` and `highest` are of its finite values."""

    last: float
    lowest: float | None
    highest: float | None
    points: int
    means: list[float]
    """Of at most 40 equal parts."""


@dataclass(frozen=True)
class MediaCount:
    kind: type[Loggable]
    """Of the series' last value."""
    count: int


class WideTable(NamedTuple):
    columns: list[str]
    rows: list[list[float | None]]


def _is_replaced(value: object) -> bool:
    try:
        return is_replaced(value)
    except (OSError, ValueError):  # it is damaged, and says so to whoever uses it
        return False


class Contents:
    def __init__(self, folder: Path, summary: Summary) -> None:
        self.folder = folder
        self.summary = summary
        self.notices = Notices()
        self._curves: dict[int | str, dict[str, Curve]] = {}
        self._media: dict[str, list[tuple[int, Loggable]]] = {}
        self._axes: dict[str | None, Axis | None] = {None: None}

    def curves(self, every: int | str = 1) -> Mapping[str, Curve]:
        settings = _Cadence(every=every)
        if settings.every not in self._curves:
            self._read(settings)
        return self._curves[settings.every]

    def _axis(self, x: str | None, every: int | str = 1) -> Axis | None:
        """What `x` puts in place of the step, or None for the step itself. The curves of `every` are read with it."""
        settings = _Cadence(every=every, x=x)
        if settings.x not in self._axes:
            self._read(settings)
        return self._axes[settings.x]

    def media(self) -> Mapping[str, list[tuple[int, Loggable]]]:
        if not self._curves:
            self.curves()
        return self._media

    def media_counts(self) -> dict[str, MediaCount]:
        return {name: MediaCount(type(values[-1][1]), len(values)) for name, values in self.media().items()}

    def positions(self, name: str, x: str | None, every: int | str = 1) -> NDArray[np.float64]:
        """Where the points of a curve lie on the axis `x`: a series, ``"time"``, or the step for None."""
        axis = self._axis(x, every)
        steps = self.curves(every)[name].steps
        return np.array(steps if axis is None else [axis.place([name], step) for step in steps.tolist()], dtype=float)

    def outline(self, name: str) -> Outline:
        values = self.curves()[name].values
        finite = values[np.isfinite(values)]
        count = min(len(values), _OUTLINE_PARTS)
        edges = len(values) * np.arange(count + 1) // count
        with np.errstate(all="ignore"):
            means = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
        lowest = float(finite.min()) if len(finite) else None
        highest = float(finite.max()) if len(finite) else None
        return Outline(float(values[-1]), lowest, highest, len(values), means.tolist())

    def match(self, name: str, known: Collection[str]) -> str | None:
        """A series answers to its name, to other spellings of that, and to the key that it was logged under."""
        if name in known:
            return name
        lowered = name.strip().lower()
        for spelling in range(3):
            if found := [series for series in known if spellings(series)[spelling] == lowered]:
                return min(found, key=lambda series: (not series.startswith("train/"), series))
        for series in self.summary.series.values():
            key = series["key"].lower()
            phase = series["name"].partition("/")[0]
            if series["name"] in known and lowered in (key, f"train/{key}", f"{phase}/{key}"):
                return series["name"]
            if series.get("epoch_name") in known and lowered == f"train_epoch/{key}":
                return series["epoch_name"]
        as_key = str(split_key("train", lowered))
        return next((series for series in known if series.lower() == as_key), None)

    def names(self) -> list[str]:
        return sorted({*self.media(), *next(iter(self._curves.values()))})

    def _read(self, settings: Backend) -> None:
        curves: dict[str, _Points] = defaultdict(_Points)
        media = defaultdict(list)
        reader = RecordReader(self.folder, settings, self.summary.rewinds, self.notices)
        for records in reader.batches(self.summary.offset, flush=True):
            for record in records:
                numbers, objects = split(record)
                step = record.step if record.x is None else record.x.step
                for name, number in numbers.items():
                    curves[name].add(step, record, number)
                for name, value in objects.items():
                    if not isinstance(value, HParams) and not _is_replaced(value):
                        media[name].append((step, value))
        self._curves[settings.every] = {name: points.curve() for name, points in curves.items()}
        self._media = {name: sorted(values, key=lambda pair: pair[0]) for name, values in media.items()}
        self._axes[settings.x] = reader.axis

    def wide(self, every: int | str) -> WideTable:
        """A column for each series. Where one has two points on a step, that step has two rows."""
        curves = self.curves(every)
        names = sorted(curves)
        rows: dict[tuple[int, int], list[float | None]] = {}
        for column, name in enumerate(names, 1):
            last = None
            repeat = 0
            for step, value in zip(curves[name].steps.tolist(), curves[name].values.tolist(), strict=True):
                repeat = repeat + 1 if step == last else 0
                last = step
                if (last, repeat) not in rows:
                    rows[last, repeat] = [last, *[None] * len(names)]
                rows[last, repeat][column] = value
        columns = ["step", *("step_" if name == "step" else name for name in names)]
        return WideTable(columns, [rows[key] for key in sorted(rows)])
