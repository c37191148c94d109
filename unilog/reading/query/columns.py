"""What runs can be chosen, sorted and listed by: fields, hyperparameters, last values and tags."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from unilog.journal.destinations import unsent
from unilog.journal.names import matches
from unilog.journal.removal import size_of
from unilog.loggables.hparams import Leaf
from unilog.reading.history import History
from unilog.reading.names import find_in_runs, near_names
from unilog.util.addresses import shown
from unilog.util.text import shorten

Kind = Literal["fields", "hparams", "metrics", "tags"]

_FIELDS: dict[str, Callable[[History], Leaf]] = {
    "id": lambda run: run.id,
    "name": lambda run: run.name,
    "project": lambda run: project_of(run),
    "status": lambda run: run.status,
    "step": lambda run: run.step,
    "created": lambda run: run.contents.summary.created,
    "duration": lambda run: sum(one.end_time - one.start_time for one in run.contents.summary.attempts),
    "dir": lambda run: shown(run.dir),
}
_OWN_TAGS = ("group", "parent", "pruned")  # unilog sets these, so they are no wrong names where no run has them


def project_of(history: History) -> str:
    start = history.contents.summary.start
    return start["project"] if start else history.dir.parent.name


@dataclass(frozen=True)
class Column:
    kind: Kind
    key: str

    def __str__(self) -> str:
        return f"{self.kind}.{self.key}"


NAME = Column("fields", "name")
STEP = Column("fields", "step")
CREATED = Column("fields", "created")
DURATION = Column("fields", "duration")
STATUS = Column("fields", "status")
AGE = Column("fields", "age")
SIZE = Column("fields", "size")
UNSENT = Column("fields", "unsent")
GROUP = Column("tags", "group")
_HEADERS_OF_LS = {"run": NAME, "steps": STEP, "age": AGE}
_ON_DEMAND = {name: column for column in (SIZE, UNSENT) for name in (column.key, str(column))}
"""These take a look at the folder, so they are no part of every table. A setting or series of that name wins."""


class Row:
    """One run's values, all from its summary."""

    def __init__(self, history: History) -> None:
        self.history = history

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """Each series' last value."""
        return self.history.contents.summary.last_values(self.history.dir)

    @functools.cached_property
    def _fields(self) -> dict[str, Leaf]:
        return {name: read(self.history) for name, read in _FIELDS.items()}

    @functools.cached_property
    def size(self) -> int:
        """The bytes in its folder."""
        return size_of(self.history.dir)

    @functools.cached_property
    def unsent(self) -> list[str]:
        """The types of its backends that `unilog sync` would still send something."""
        return unsent(self.history.dir, self.history.contents.summary, self.history.status)

    def values(self, kind: Kind) -> Mapping[str, Leaf]:
        if kind == "fields":
            return self._fields
        if kind == "metrics":
            return self.metrics
        return self.history.hparams if kind == "hparams" else self.history.tags

    def has(self, column: Column) -> bool:
        return column in (AGE, SIZE, UNSENT) or column.key in self.values(column.kind)

    def get(self, column: Column) -> Leaf:
        """The run's value in a column, or None if it has none."""
        if column == AGE:
            return time.time() - self.history.contents.summary.created
        if column == SIZE:
            return self.size
        if column == UNSENT:
            return ",".join(self.unsent) or None
        return self.values(column.kind).get(column.key)


class Catalogue:
    """The columns of some runs, and the names that users call them by."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows

    @functools.cached_property
    def _by_header(self) -> dict[str, Column]:
        """Each column by its header. That is its key, or like ``tags.key`` if an earlier column has taken that."""
        found = {name: Column("fields", name) for name in _FIELDS}
        kinds: tuple[Kind, ...] = ("hparams", "metrics", "tags")
        for kind in kinds:
            keys = dict.fromkeys(key for row in self.rows for key in row.values(kind))
            for key in sorted(keys) if kind == "metrics" else keys:
                column = Column(kind, key)
                found[str(column) if key in found else key] = column
        return found

    @property
    def columns(self) -> list[Column]:
        return list(self._by_header.values())

    def header(self, column: Column) -> str:
        """The shortest name that means this column."""
        return column.key if self._by_header.get(column.key, column) == column else str(column)

    def find(self, name: str, exact: bool = False) -> Column:
        """The column that `name` means. Another letter case will do if there is no other, unless it must be `exact`.

        Raises ValueError, with near names, if no run has such a value.
        """
        column = self._by_header.get(name) or self._guess(name.strip(), _dashless)
        if column is None and not exact:
            column = self._guess(name.strip(), lambda text: _dashless(text.lower()))
        if column is None:
            raise ValueError(
                f"No run has a hyperparameter, series, tag or field {shorten(name, 200)!r}."
                + near_names(name, [*self._by_header, SIZE.key, UNSENT.key])
            )
        return column

    def select(self, patterns: Iterable[str]) -> list[Column]:
        """The columns that names and globs stand for."""
        chosen: list[Column] = []
        for pattern in patterns:
            is_glob = "*" in pattern or "?" in pattern
            found = [column for column in self.columns if is_glob and _fits(column, pattern)]
            chosen += found or [self.find(pattern)]
        return list(dict.fromkeys(chosen))

    def _guess(self, name: str, plain: Callable[[str], str]) -> Column | None:
        """The column that `name` stands for, where spellings that `plain` makes equal count as one."""
        wanted = plain(name)
        found = [one for one in self.columns if wanted in (plain(one.key), plain(str(one)))]
        if not found and wanted in _HEADERS_OF_LS:
            return _HEADERS_OF_LS[wanted]
        if not found and wanted.removeprefix("tags.") in _OWN_TAGS:
            return Column("tags", wanted.removeprefix("tags."))
        found = found or [
            one for one in self.columns if one.kind == "hparams" and plain(one.key).endswith(f".{wanted}")
        ]
        if not found:
            series = self._series(name.removeprefix("metrics."))
            return _ON_DEMAND.get(wanted) if series is None or _differ_in_case(wanted, plain(series.key)) else series
        keys = list(dict.fromkeys(one.key for one in found if one.kind == found[0].kind))
        if len(keys) > 1:
            raise ValueError(f"{name!r} can mean {' or '.join(keys[:8])}. Give the whole name, as it is spelled.")
        return found[0]

    def _series(self, name: str) -> Column | None:
        histories = [row.history for row in self.rows]
        known = {column.key for column in self.columns if column.kind == "metrics"}
        if series := find_in_runs(name, known, histories):
            return Column("metrics", series)
        if name[:5].lower() in ("best/", "best_"):
            followed = {series.removeprefix("best/") for series in known if series.startswith("best/")}
            if series := find_in_runs(name[5:], followed, histories):
                return Column("metrics", f"best/{series}")
        return None


def _dashless(name: str) -> str:
    return name.replace("-", "_")


def _differ_in_case(first: str, second: str) -> bool:
    """Whether a word of `first` occurs in `second` only in another letter case."""
    words = set(re.split(r"[\W_]", second))
    lowered = set(map(str.lower, words))
    return any(word not in words and word.lower() in lowered for word in re.split(r"[\W_]", first))


def _fits(column: Column, glob: str) -> bool:
    glob = glob.removeprefix(f"{column.kind}.")
    return matches(column.key, glob) if column.kind == "metrics" else fnmatchcase(column.key.lower(), glob.lower())
