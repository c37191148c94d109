"""Reads a run back from its folder."""

from __future__ import annotations

import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.backends import Backend
from unilog.delivery.records import RecordReader
from unilog.journal.folder import find_runs, is_run
from unilog.journal.summary import Summary
from unilog.loggables import HParams, Loggable, Record
from unilog.loggables.record import split
from unilog.run.options import root_folder
from unilog.util.notices import Notices
from unilog.util.text import spellings, suggest


class _Cadence(Backend):
    def write(self, records: Sequence[Record]) -> None:
        raise NotImplementedError("it only carries settings")


class _Curve:
    __slots__ = ("epochs", "steps", "times", "values")

    def __init__(self) -> None:
        self.steps, self.epochs, self.times, self.values = array("q"), array("q"), array("d"), array("d")

    def rows(self) -> list[tuple[int, int, float, float]]:
        return sorted(zip(self.steps, self.epochs, self.times, self.values, strict=True), key=lambda row: row[0])


class History:
    """A run as it stood when it was read. What a rewind took back is left out.

    `status` is ``running``, ``finished``, ``failed`` or ``killed``; a run whose process has died is ``killed``.
    """

    def __init__(self, folder: Path) -> None:
        summary = self._summary = Summary.load(folder)
        start = summary.start
        self.dir = folder
        self.id: str = start["id"] if start else folder.name
        self.name: str = start["name"] if start else folder.name
        self.tags: dict[str, str] = start["tags"] if start else {}
        self.hparams: dict[str, Any] = summary.hparams
        self.status: str = summary.status(folder)
        self.step: int = summary.step
        self._notices = Notices()
        self._curves: dict[int | str, dict[str, _Curve]] = {}
        self._media: dict[str, list[tuple[int, Loggable]]] = {}

    def __repr__(self) -> str:
        return f"<unilog.History of {self.name}: {self.status} at step {self.step}>"

    @property
    def names(self) -> list[str]:
        """All series, scalars and media."""
        return sorted({*self._read(next(iter(self._curves), 1)), *self._media})

    def scalars(self, name: str, every: int | str = 1) -> list[tuple[int, float]]:
        """A curve as ``[(step, value), ...]``, summarised as a backend with this `every` would get it."""
        curves = self._read(every)
        found = self._find(name, curves)
        return [(row[0], row[3]) for row in curves[found].rows()] if found else []

    def media(self, name: str) -> list[tuple[int, Loggable]]:
        """A series of images, histograms, text or other media, as ``[(step, value), ...]``."""
        self._read(next(iter(self._curves), 1))
        found = self._find(name, self._media)
        return sorted(self._media[found], key=lambda pair: pair[0]) if found else []

    def dataframe(self, every: int | str = 1, wide: bool = False) -> Any:
        """All scalars in pandas: one row for each point, or with `wide` one for each step and a column per series."""
        try:
            import pandas as pd
        except ImportError:
            raise ImportError("History.dataframe needs pandas. Run: pip install pandas") from None
        if wide:
            columns, rows = self._wide(every)
            return pd.DataFrame(rows, columns=columns, dtype=float).astype({"step": int}).set_index("step")
        points = [(*row[:3], name, row[3]) for name, curve in self._read(every).items() for row in curve.rows()]
        frame = pd.DataFrame(points, columns=["step", "epoch", "time", "name", "value"])
        return frame.sort_values("step", kind="stable", ignore_index=True)

    def _wide(self, every: int | str) -> tuple[list[str], list[list[Any]]]:
        """Where a series has two points on one step, that step has two rows."""
        curves = self._read(every)
        names = sorted(curves)
        rows: dict[tuple[int, int], list[Any]] = {}
        for column, name in enumerate(names, 1):
            last, repeat = None, 0
            for step, _, _, value in curves[name].rows():
                last, repeat = step, repeat + 1 if step == last else 0
                if (step, repeat) not in rows:
                    rows[step, repeat] = [step] + [None] * len(names)
                rows[step, repeat][column] = value
        return ["step", *("step_" if name == "step" else name for name in names)], [rows[key] for key in sorted(rows)]

    def _find(self, name: str, known: dict[str, Any]) -> str | None:
        if name in known:
            return name
        lowered = name.strip().lower()
        for spelling in range(3):
            found = [series for series in known if spellings(series)[spelling] == lowered]
            if found:
                return min(found, key=lambda series: (not series.startswith("train/"), series))
        self._notices.warn(name, f"The run {self.name} has no such series as {name!r}.{suggest(name, known)}")
        return None

    def _records(self, settings: Backend) -> Iterator[Record]:
        feed = RecordReader(self.dir, settings, self._summary.rewinds, self._notices)
        for records in feed.batches(self._summary.offset, flush=True):
            yield from records

    def _read(self, every: int | str) -> dict[str, _Curve]:
        settings = _Cadence(every=every)
        if settings.every not in self._curves:
            curves: dict[str, _Curve] = defaultdict(_Curve)
            media = defaultdict(list)
            for record in self._records(settings):
                numbers, objects = split(record)
                for name, number in numbers.items():
                    curve = curves[name]
                    curve.steps.append(record.step)
                    curve.epochs.append(record.epoch)
                    curve.times.append(record.time)
                    curve.values.append(number)
                for name, value in objects.items():
                    if not isinstance(value, HParams):
                        media[name].append((record.step, value))
            self._curves[settings.every], self._media = dict(curves), dict(media)
        return self._curves[settings.every]


def read(run_dir: str | os.PathLike[str]) -> History:
    """Read a run, finished or still going. It can be named by its folder, or by its id or name under ``runs``."""
    return History(locate(run_dir))


def locate(run: str | os.PathLike[str], root: Path | None = None) -> Path:
    path, root = Path(run).expanduser(), root_folder(root)
    if is_run(path):
        return path.absolute()
    if not (found := list(find_runs(path))):
        named = list(_named(root))
        found = [folder for folder, names in named if str(run) in names]
        found = found or [folder for folder, names in named if str(run).lower() in map(str.lower, names)]
    if len(found) > 1:
        raise ValueError(f"{run} names {len(found)} runs. Give the folder of one, such as {found[-1]}")
    if not found:
        raise FileNotFoundError(f"There is no run in the folder {run}, and none with that id or name under {root}.")
    return found[0].absolute()


def _named(root: Path) -> Iterator[tuple[Path, list[str]]]:
    for folder in find_runs(root):
        names = [folder.name, f"{folder.parent.name}/{folder.name}"]
        with suppress(OSError, ValueError):
            if start := Summary.load(folder).start:
                names += [start["id"], start["name"]]
        yield folder, names
