"""A run's curves and media, as far as one summary of it goes."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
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
from unilog.util.notices import Notices


class _Cadence(Backend):
    def write(self, records: Sequence[Record]) -> None:
        raise NotImplementedError("it only carries settings")


class Point(NamedTuple):
    step: int
    epoch: int
    time: float
    value: float


class Curve:
    __slots__ = ("_epochs", "_steps", "_times", "_values")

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

    def points(self) -> list[Point]:
        """By step. Those of one step stay in the order in which they were logged."""
        return sorted(map(Point, self._steps, self._epochs, self._times, self._values), key=lambda point: point.step)

    def arrays(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps and values of `points`."""
        steps = np.array(self._steps, dtype=np.int64)
        order = np.argsort(steps, kind="stable")
        return steps[order], np.array(self._values, dtype=np.float64)[order]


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

    def curves(self, every: int | str = 1) -> dict[str, Curve]:
        settings = _Cadence(every=every)
        if settings.every not in self._curves:
            self._read(settings)
        return self._curves[settings.every]

    def axis(self, x: str | None, every: int | str = 1) -> Axis | None:
        """What `x` puts in place of the step, or None for the step itself. The curves of `every` are read with it."""
        settings = _Cadence(every=every, x=x)
        if settings.x not in self._axes:
            self._read(settings)
        return self._axes[settings.x]

    def media(self) -> dict[str, list[tuple[int, Loggable]]]:
        if not self._curves:
            self.curves()
        return self._media

    def names(self) -> list[str]:
        return sorted({*self.media(), *next(iter(self._curves.values()))})

    def _read(self, settings: Backend) -> None:
        curves: dict[str, Curve] = defaultdict(Curve)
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
        self._curves[settings.every] = dict(curves)
        self._media = dict(media)
        self._axes[settings.x] = reader.axis

    def wide(self, every: int | str) -> WideTable:
        """A column for each series. Where one has two points on a step, that step has two rows."""
        curves = self.curves(every)
        names = sorted(curves)
        rows: dict[tuple[int, int], list[float | None]] = {}
        for column, name in enumerate(names, 1):
            last = None
            repeat = 0
            for point in curves[name].points():
                repeat = repeat + 1 if point.step == last else 0
                last = point.step
                if (last, repeat) not in rows:
                    rows[last, repeat] = [last, *[None] * len(names)]
                rows[last, repeat][column] = point.value
        columns = ["step", *("step_" if name == "step" else name for name in names)]
        return WideTable(columns, [rows[key] for key in sorted(rows)])
