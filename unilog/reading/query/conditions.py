"""Conditions such as ``lr<0.01``, and orders such as ``-val/acc``. They are parsed, and never run as code."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from typing import get_args

from unilog.journal.entries import Status
from unilog.loggables.hparams import Leaf
from unilog.reading.history import History
from unilog.reading.names import near_names
from unilog.reading.query.columns import AGE, CREATED, DURATION, STATUS, Catalogue, Column, Row

_MAX_LENGTH = 2_000
_TERM = r"""('[^']*'|"[^"]*"|[^<>=]*?)"""
_COMPARISON = re.compile(rf"{_TERM}(?<!\s)\s*(<=|>=|==|!=|<|>|=)\s*{_TERM}")
_PRESENCE = re.compile(rf"(?i)(not\s+)?{_TERM}")
_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
_STATUSES = ("running", *get_args(Status))
_NONE = ("none", "null")
_FLOAT32 = 1e-7  # a setting that has been through float32 still equals what the user wrote


@dataclass(frozen=True)
class _Presence:
    column: Column
    wanted: bool

    def holds(self, row: Row) -> bool:
        value = row.get(self.column)
        return (value is not None and value is not False) == self.wanted


@dataclass(frozen=True)
class _Comparison:
    column: Column
    operator: str
    text: str
    number: float | None

    def holds(self, row: Row) -> bool:
        if not row.has(self.column):
            return self.operator == "!="
        value = row.get(self.column)
        equal = self._equals(value)
        if self.operator in ("=", "==", "!="):
            return equal != (self.operator == "!=")
        if equal:
            return self.operator.endswith("=")
        number = _number(value)
        if number is None or self.number is None:
            return False
        return number < self.number if self.operator.startswith("<") else number > self.number

    def _equals(self, value: Leaf) -> bool:
        written = str(value).lower()
        wanted = self.text.lower()
        if written == wanted or (value is None and wanted in _NONE):
            return True
        number = None if self.column.kind == "fields" and isinstance(value, str) else _number(value)
        if number is None or self.number is None:
            return _is_glob(wanted) and fnmatchcase(written, wanted.replace("[", "[[]"))
        if self.column.kind == "fields" or number % 1 == 0:
            return number == self.number
        return math.isclose(number, self.number, rel_tol=_FLOAT32)


@dataclass(frozen=True)
class Query:
    """The runs that conditions have chosen, in the order that was asked for."""

    rows: list[Row]
    catalogue: Catalogue
    """Of all the runs that there were to choose from."""
    named: list[Column]
    """What the orders and conditions speak of."""

    @classmethod
    def of(
        cls,
        histories: Iterable[History],
        where: Iterable[str] = (),
        sort: Iterable[str] = (),
        catalogue: Catalogue | None = None,
    ) -> Query:
        """Later orders settle the ties of earlier ones. Raises ValueError for a wrong name or condition."""
        rows = [Row(history) for history in histories]
        catalogue = catalogue or Catalogue(rows)
        if not catalogue.rows:
            return cls([], catalogue, [])
        conditions = [_parse(condition, catalogue) for condition in where]
        orders = [_Order.parse(text, catalogue) for text in sort]
        rows = [row for row in rows if all(condition.holds(row) for condition in conditions)]
        for order in reversed(orders):
            rows = order.apply(rows)
        return cls(rows, catalogue, [one.column for one in orders] + [one.column for one in conditions])


def _parse(condition: str, catalogue: Catalogue) -> _Presence | _Comparison:
    if not isinstance(condition, str):
        raise TypeError(f"A condition is a string such as 'lr<0.01', not a {type(condition).__name__}.")
    if len(condition) > _MAX_LENGTH:
        raise ValueError(f"A condition has {len(condition):,} characters, and the limit is {_MAX_LENGTH:,}.")
    if (parts := _COMPARISON.fullmatch(condition.strip())) and parts[1]:
        column = catalogue.find(_unquoted(parts[1]))
        text = _unquoted(parts[3])
        comparison = _Comparison(column, parts[2], text, _amount(text, column))
        _check(comparison, catalogue)
        return comparison
    if (parts := _PRESENCE.fullmatch(condition.strip())) and parts[2]:
        return _Presence(catalogue.find(_unquoted(parts[2])), wanted=not parts[1])
    raise ValueError(
        f"{condition!r} is no condition. Write a name, one of = != < <= > >=, and a value, as in 'lr<0.01'. "
        "Give each condition by itself, and put quotes around a name or value that holds one of those signs."
    )


def _check(comparison: _Comparison, catalogue: Catalogue) -> None:
    """Refuse what could match no run whatever its value, since an empty answer would hide the mistake."""
    column = comparison.column
    text = comparison.text.lower()
    values = [value for row in catalogue.rows if (value := row.get(column)) is not None]
    orders = comparison.operator[0] in "<>"
    if orders and values and all(_number(value) is None for value in values):
        raise ValueError(f"{column} holds text, such as {values[0]!r}, so it can only be compared by = or !=.")
    if comparison.number is not None or (not orders and (text in _NONE or _is_glob(text))):
        return
    if column == STATUS and text not in _STATUSES:
        raise ValueError(f"There is no status {comparison.text!r}.{near_names(text, _STATUSES)}")
    if orders or column.kind == "metrics" or column in (CREATED, AGE, DURATION):
        amount = "a date such as 2025-01-31" if column == CREATED else "a number"
        raise ValueError(f"{catalogue.header(column)} is compared with {amount}, and {comparison.text!r} is none.")


def _unquoted(term: str) -> str:
    return term[1:-1] if len(term) > 1 and term[0] == term[-1] and term[0] in "'\"" else term


def _is_glob(text: str) -> bool:
    return "*" in text or "?" in text


def _amount(text: str, column: Column) -> float | None:
    if column == CREATED:
        try:
            return datetime.fromisoformat(text).timestamp()
        except ValueError:
            return None
    if column in (AGE, DURATION) and text[-1:].lower() in _SECONDS and (count := _number(text[:-1])) is not None:
        return count * _SECONDS[text[-1].lower()]
    return _number(text)


def _number(value: Leaf) -> float | None:
    """Tags are text, and so is ``1e-3`` from a YAML file."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return int(value)
    with suppress(ValueError):
        return float(value)
    return None


@dataclass(frozen=True)
class _Order:
    column: Column
    descending: bool

    @classmethod
    def parse(cls, text: str, catalogue: Catalogue) -> _Order:
        """``NAME``, or ``-NAME`` for descending."""
        text = text.strip()
        return cls(catalogue.find(_unquoted(text.removeprefix("-"))), descending=text.startswith("-"))

    def apply(self, rows: Sequence[Row]) -> list[Row]:
        """Numbers, then text, then NaN, then the runs without a value, in either direction. Ties keep their order."""
        ranks = {row: _Rank.of(row.get(self.column)) for row in rows}
        by_value = sorted(rows, key=lambda row: ranks[row], reverse=self.descending)
        return sorted(by_value, key=lambda row: ranks[row].tier)


@dataclass(frozen=True, order=True)
class _Rank:
    tier: int
    number: float = 0
    words: tuple[str | int, ...] = ()
    """Text and its whole numbers in turn, so that ``trial-9`` comes before ``trial-10``."""

    @classmethod
    def of(cls, value: Leaf) -> _Rank:
        if value is None:
            return cls(3)
        if (number := _number(value)) is not None:
            return cls(0, number) if number == number else cls(2)
        parts = re.split(r"([0-9]{1,18})", str(value).lower())
        return cls(1, words=tuple(int(part) if index % 2 else part for index, part in enumerate(parts)))
