"""`read`, and the `History` that it returns."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from unilog.journal.attempts import Attempt
from unilog.journal.bucket.listing import Listed
from unilog.journal.destinations import Link, links
from unilog.journal.incidents import Incident
from unilog.journal.locate import locate
from unilog.journal.names import mode_of
from unilog.journal.reader import Reader
from unilog.journal.summary import Summary
from unilog.loggables import Loggable
from unilog.reading import notebook, tables
from unilog.reading.contents import Contents
from unilog.util import remote
from unilog.util.paths import ENVIRONMENT, attempt_file
from unilog.util.text import suggest

if TYPE_CHECKING:
    import pandas as pd


class History:
    """A run as it stood when it was read, or when its `attempt` ended. What a rewind took back is left out.

    `status` is ``running``, ``finished``, ``failed`` or ``killed``; a run whose process has died is ``killed``.
    `parent` is the id and step of the checkpoint that the run was made from, if it is a new run made from one.
    """

    def __init__(self, folder: Path, attempt: int | None = None, listed: Listed | None = None) -> None:
        """A run that its bucket has `listed` is fetched once its curves or media are asked for."""
        summary = Summary.load(folder) if listed is None else listed.standing_alone()
        alive = summary.is_alive(folder, at_a_glance=True) if listed is None else listed.is_alive
        if not alive and listed is None:
            summary.refresh(folder)
        if attempt is not None:
            alive = alive and attempt == len(summary.attempts)
            summary = _as_of(folder, summary, attempt)
        start = summary.start
        self.dir = folder
        self.id: str = start["id"] if start else folder.name
        self.name: str = start["name"] if start else folder.name
        self.tags: dict[str, str] = summary.tags
        self.hparams: dict[str, Any] = summary.hparams
        self.status: str = summary.marked or ("running" if alive else "killed")
        self.step: int = summary.step
        self.parent: tuple[str, int] | None = summary.label.parent
        self.attempts: list[Attempt] = summary.list_attempts(alive)
        self._described = attempt or summary.deciding_attempt
        self.contents = Contents(folder, summary)
        """For unilog's own commands. It is not public."""

    def __repr__(self) -> str:
        return f"<unilog.History of {self.name}: {self.status} at step {self.step}>"

    def _repr_html_(self) -> str:
        """A notebook shows the main curves."""
        return notebook.curves(self, notebook.results_of(self.contents.curves()))

    @property
    def environment(self) -> dict[str, Any]:
        """``python``, ``packages``, ``git``, ``hardware``, ``seed`` and ``job``. Empty if none was recorded.

        It is that of the `attempt` that was asked for, or else of the latest that trained.
        """
        try:
            remote.fetch_if_missing(path := attempt_file(self.dir, self._described, ENVIRONMENT))
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @property
    def incidents(self) -> list[Incident]:
        """What ``spikes=`` has recorded, in order of steps."""
        found = []
        self.contents.fetch()
        for offset in self.contents.summary.incidents:
            with suppress(ValueError):  # the line has been damaged since
                if (line := Reader(self.dir).line_at(offset))["t"] == "incident":
                    found.append(line["incident"])
        return sorted(found, key=lambda incident: incident.step)

    @property
    def links(self) -> dict[str, Link]:
        """The run's current run on each tracker, by the backend's type: ``links["mlflow"].id`` and ``.url``."""
        return links(self.dir, self.contents.summary)

    @property
    def names(self) -> list[str]:
        """All series, scalars and media."""
        return self.contents.names()

    @overload
    def scalars(self, name: str, every: int | str = 1, x: None = None) -> list[tuple[int, float]]: ...
    @overload
    def scalars(self, name: str, every: int | str = 1, x: str | None = None) -> list[tuple[float, float]]: ...

    def scalars(self, name: str, every: int | str = 1, x: str | None = None) -> Sequence[tuple[float, float]]:
        """A curve as ``[(step, value), ...]``, summarised as a backend with this `every` would get it.

        With `x`, a series such as ``"tokens"`` or ``"time"``, its value at each step takes the step's place. A series
        that ``axes=`` names lies on its own axis, unless `x` is ``"step"`` or another.
        """
        curves = self.contents.curves(every)
        found = self._find(name, curves)
        if found is None:
            return []
        curve = curves[found]
        places = self.contents.positions(found, x, every)
        return list(zip(places.tolist(), curve.values.tolist(), strict=True))

    def best(self, name: str, mode: str | None = None) -> tuple[int, float] | None:
        """The ``(step, value)`` at which a curve first had its ``"min"`` or ``"max"``. None if it has only NaN.

        Without `mode`, the run's ``best=`` decides, or the framework's monitor.
        """
        curves = self.contents.curves()
        modes = {one["best_of"]: one["reduce"] for one in self.contents.summary.series.values() if "best_of" in one}
        monitored = (
            self.contents.match(name, modes.keys() & curves.keys()) if mode is None and name not in curves else None
        )
        found = monitored or self._find(name, curves)
        if found is None:
            return None
        if mode is None and found not in modes:
            raise ValueError(f"The run {self.name} does not say what is best for {found!r}. Give mode='min' or 'max'.")
        pick = np.argmin if mode_of("mode", modes[found] if mode is None else mode) == "min" else np.argmax
        curve = curves[found]
        numbers = np.flatnonzero(~np.isnan(curve.values))
        if not len(numbers):
            return None
        index = numbers[pick(curve.values[numbers])]
        return int(curve.steps[index]), float(curve.values[index])

    def array(self, name: str, every: int | str = 1) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The curve that `scalars` gives, as ``(steps, values)`` in two NumPy arrays."""
        curves = self.contents.curves(every)
        found = self._find(name, curves)
        if found is None:
            return np.empty(0, np.int64), np.empty(0)
        curve = curves[found]
        return curve.steps, curve.values

    def media(self, name: str) -> list[tuple[int, Loggable]]:
        """A series of images, histograms, text or other media, as ``[(step, value), ...]``."""
        found = self._find(name, self.contents.media_counts())
        return self.contents.media(found) if found else []

    def dataframe(self, every: int | str = 1, wide: bool = False) -> pd.DataFrame:
        """All scalars in pandas: one row for each point, or with `wide` one for each step and a column per series."""
        try:
            import pandas as pd
        except ImportError:
            raise ImportError("History.dataframe needs pandas. Run: pip install pandas") from None
        curves = self.contents.curves(every)
        if wide:
            table = tables.wide(curves)
            return pd.DataFrame(table.values.T, pd.Index(table.steps, name="step"), table.names, copy=False)
        points = tables.long(curves)
        names = pd.Series(list(curves)).array.take(points.series)
        columns = {"step": points.steps, "epoch": points.epochs, "time": points.times, "name": names}
        return pd.DataFrame({**columns, "value": points.values}, copy=False)

    def _find(self, name: str, known: Collection[str]) -> str | None:
        found = self.contents.match(name, known)
        if found is None:
            message = f"The run {self.name} has no such series as {name!r}.{suggest(name, known)}"
            self.contents.notices.warn(("series", name), message)
        return found


def _as_of(folder: Path, summary: Summary, attempt: int) -> Summary:
    count = len(summary.attempts)
    if attempt not in range(1, count + 1):
        raise ValueError(f"attempt counts from 1, and the run in {folder} has had {count}. It cannot be {attempt!r}.")
    if (end := summary.attempts[attempt - 1].end_offset) is not None:
        return Summary.scan(folder, limit=end + 1)
    return summary if attempt == count else Summary.scan(folder, limit=summary.attempts[attempt].offset)


def read(run_dir: str | os.PathLike[str], attempt: int | None = None) -> History:
    """Read a run, finished or still going. It can be named by its folder, or by its id or name under ``runs``.

    With `attempt`, counted from 1, it is the run as it stood when that attempt ended.
    """
    return History(locate(run_dir), attempt)
