"""Several runs together: `runs`, the `Runs` that it returns, and what tells runs apart."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, cast, overload

import numpy as np

from unilog.journal.locate import root_folder
from unilog.journal.names import mode_of
from unilog.reading import notebook
from unilog.reading.history import History
from unilog.reading.names import find_in_runs, near_names, with_axis
from unilog.reading.query.columns import NAME, STATUS, STEP, Catalogue, Column, Row, project_of
from unilog.reading.query.conditions import Query
from unilog.reading.query.selection import histories_in
from unilog.util.addresses import shown
from unilog.util.notices import tell

if TYPE_CHECKING:
    import pandas as pd

_NAMED_IN_REPR = 5
_ROWS_SHOWN = 60
_COLUMNS_SHOWN = 6


class Runs(Sequence[History]):
    """Several runs, as they stood when they were read: a sequence of `History`."""

    def __init__(self, histories: Iterable[History], catalogue: Catalogue | None = None) -> None:
        self._rows = [Row(history) for history in histories]
        self._catalogue = catalogue or Catalogue(self._rows)

    def _part(self, rows: Iterable[Row]) -> Runs:
        """Some of these runs, with the catalogue of all, so that names in conditions keep their meaning."""
        return Runs((row.history for row in rows), self._catalogue)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> History: ...
    @overload
    def __getitem__(self, index: slice) -> Runs: ...

    def __getitem__(self, index: int | slice) -> History | Runs:
        return self._part(self._rows[index]) if isinstance(index, slice) else self._rows[index].history

    def __repr__(self) -> str:
        names = [history.name for history in self[:_NAMED_IN_REPR]] + ["..."] * (len(self) > _NAMED_IN_REPR)
        return f"<unilog.Runs of {len(self):,}: {', '.join(names) or 'none'}>"

    def _repr_html_(self) -> str:
        """A notebook shows the last runs, with what tells them apart and their main results."""
        rows = self._rows[-_ROWS_SHOWN:]
        settings = differing([row.history.hparams for row in rows])[:_COLUMNS_SHOWN]
        results = notebook.results_of({name for row in rows for name in row.metrics})[:_COLUMNS_SHOWN]
        columns = [
            NAME,
            STATUS,
            STEP,
            *(Column("hparams", one) for one in settings),
            *(Column("metrics", one) for one in results),
        ]
        caption = f"{len(self):,} runs" + f", of which these are the last {len(rows)}" * (len(rows) < len(self))
        return notebook.table(
            [one.key for one in columns], ([row.get(one) for one in columns] for row in rows), caption
        )

    def where(self, *conditions: str) -> Runs:
        """Those that match all conditions, such as ``"lr<0.01"``, ``"status=finished"`` or ``"name=trial-*"``.

        A name is a field, a hyperparameter, a series for its last value, or a tag. One that no run has raises
        ValueError. A bare name asks for the runs that have it, and ``"not pruned"`` for the others.
        """
        return self._part(Query.of(self, conditions, catalogue=self._catalogue).rows)

    def best(self, name: str, mode: str | None = None) -> History:
        """The run whose curve reached the ``"min"`` or ``"max"`` of them all, at any step. Of equals, the first.

        Without `mode`, the runs' ``best=`` decides, or the framework's monitor. It raises ValueError if there is none.
        """
        declared = self._declared_modes()
        known = self._series()
        monitored = find_in_runs(name, declared.keys() & known, self) if mode is None and name not in known else None
        series = monitored or self._find(name, known)
        if mode is None:
            modes = declared.get(series, set())
            if len(modes) != 1:
                reason = "disagree on" if modes else "do not say"
                raise ValueError(f"The runs {reason} what is best for {series!r}. Give mode='min' or 'max'.")
            (mode,) = modes
        sign = 1 if mode_of("mode", mode) == "min" else -1
        losses = {
            history: sign * best[1]
            for history in self
            if series in history.contents.curves() and (best := history.best(series, mode)) is not None
        }
        if not losses:
            raise ValueError(f"{series!r} is NaN throughout, in every run that has it.")
        return min(losses, key=lambda history: losses[history])

    def table(self) -> pd.DataFrame:
        """A row for each run: its fields, hyperparameters, last values and tags. No curve is read for it.

        The fields are ``id``, ``name``, ``project``, ``status``, ``step``, ``created``, ``duration`` in seconds, and
        ``dir``. A column whose name is taken is called like ``hparams.name`` or ``tags.lr``.
        """
        pandas = _pandas("table")
        catalogue = Catalogue(self._rows)
        frame = pandas.DataFrame(
            {catalogue.header(column): [row.get(column) for row in self._rows] for column in catalogue.columns}
        )
        frame["created"] = pandas.to_datetime(frame["created"], unit="s", utc=True)
        return frame

    def curves(self, name: str, every: int | str = 1, x: str | None = None) -> pd.DataFrame:
        """One series of all runs that have it, in the columns ``run``, ``step`` and ``value``.

        ``run`` is the run's name, with its id if names repeat. `every` and `x` are as in `History.scalars`: with
        `x`, its values are in the column ``step``.
        """
        pandas = _pandas("curves")
        if not self:
            return pandas.DataFrame(columns=["run", "step", "value"])
        series = self._find(name, self._series(every))
        label = dict(zip(self, labels(self), strict=True))
        histories = with_axis([history for history in self if series in history.contents.curves(every)], x)
        places = []
        values = []
        for history in histories:
            curve = history.contents.curves(every)[series]
            places.append(history.contents.positions(series, x, every))
            values.append(curve.values)
        numbers = np.repeat(np.arange(len(histories)), list(map(len, values)))
        run = pandas.Categorical.from_codes(numbers, [label[history] for history in histories])
        return pandas.DataFrame({"run": run, "step": np.concatenate(places), "value": np.concatenate(values)})

    def _series(self, every: int | str = 1) -> set[str]:
        return {name for history in self for name in history.contents.curves(every)}

    def _find(self, name: str, known: Collection[str]) -> str:
        if not self:
            raise ValueError("There are no runs to choose from.")
        if (found := find_in_runs(name, known, self)) is None:
            raise ValueError(f"No run has a series {name!r}.{near_names(name, known)}")
        return found

    def _declared_modes(self) -> dict[str, set[str]]:
        """The modes that ``best=`` gives each series, and the series of its best values."""
        modes: dict[str, set[str]] = {}
        for history in self:
            for series in history.contents.summary.series.values():
                if "best_of" in series:
                    modes.setdefault(series["best_of"], set()).add(series["reduce"])
                    modes.setdefault(series["name"], set()).add(series["reduce"])
        return modes


def _pandas(method: str) -> ModuleType:
    try:
        import pandas
    except ImportError:
        raise ImportError(f"Runs.{method} needs pandas. Run: pip install pandas") from None
    return cast(ModuleType, pandas)


def runs(dir: str | os.PathLike[str] | None = None, project: str | None = None) -> Runs:
    """All runs in a folder, or those of one project, oldest first. `dir` defaults to ``UNILOG_DIR`` or ``runs``."""
    root = root_folder(dir)
    histories = histories_in(root)
    if project is None:
        return Runs(histories)
    wanted = str(project)
    chosen = [history for history in histories if project_of(history) == wanted]
    chosen = chosen or [history for history in histories if project_of(history).lower() == wanted.strip().lower()]
    if not chosen:
        hint = near_names(wanted, map(project_of, histories))
        tell(logging.WARNING, f"{shown(root)} has no runs of a project {wanted!r}.{hint}")
    return Runs(chosen)


def labels(histories: Sequence[History], names: Sequence[str] | None = None) -> list[str]:
    """A different label for each run: its name, with its id if names repeat, and else its folder."""
    chosen = list(names or (history.name for history in histories))
    with_ids = [f"{name} ({history.id})" for name, history in zip(chosen, histories, strict=True)]
    for longer in (with_ids, [shown(history.dir) for history in histories]):
        counts = Counter(chosen)
        chosen = [label if counts[label] == 1 else other for label, other in zip(chosen, longer, strict=True)]
    return chosen


def differing(settings: Sequence[Mapping[str, object]]) -> list[str]:
    """Names that two runs both have and disagree on, the user's own first; then those that only some runs have."""
    values: dict[str, list[str]] = {}
    for one in settings:
        for name, value in one.items():
            values.setdefault(name, []).append(repr(value))
    disputed = {name for name, seen in values.items() if len(set(seen)) > 1}
    found = [name for name, seen in values.items() if name in disputed or len(seen) < len(settings)]
    return sorted(found, key=lambda name: (name not in disputed, "." in name))
