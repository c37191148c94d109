"""Conditions such as ``lr<0.01``, and orders such as ``-val/acc``. They are parsed, and never run as code."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from fnmatch import fnmatchcase
from typing import get_args

from pydantic import ByteSize, TypeAdapter

from unilog.backends.registry import find, name_of
from unilog.journal.entries import Status
from unilog.loggables.hparams import Leaf
from unilog.reading.history import History
from unilog.reading.names import near_names
from unilog.reading.query.columns import AGE, CREATED, DURATION, SIZE, STATUS, UNSENT, Catalogue, Column, Row

_MAX_LENGTH = 2_000
_TERM = r"""('[^']*'|"[^"]*"|[^<>=]*?)"""
_COMPARISON = re.compile(rf"{_TERM}(?<!\s)\s*(<=|>=|==|!=|<|>|=)\s*{_TERM}")
_PRESENCE = re.compile(rf"(?i)(not\s+)?{_TERM}")
_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
_STATUSES = ("running", *get_args(Status))
_NONE = ("none", "null")
_TIMES = (CREATED, AGE, DURATION)
_LIKE_A_NUMBER = re.compile(r"[!~]?[-+\u2212]?[\s.,]*\d[\d\s.,'_eE+\u2212-]*\S?")  # 0,01 or 1 000 or 10k or 5%
_BETWEEN_VALUES = re.compile(r"""(?i)\s(?:and|or)\s|[,;|&'"`\u2018\u2019\u201c\u201d]""")
_FLOAT32 = 1e-7  # a setting that has been through float32 still equals what the user wrote


@dataclass(frozen=True)
class _Presence:
    column: Column
    wanted: bool

    def holds(self, row: Row) -> bool:
        value = row.get(self.column)
        return (value is not None and value is not False) == self.wanted


@dataclass(frozen=True)
class _Unsent:
    backend: str
    wanted: bool
    column: Column = UNSENT

    def holds(self, row: Row) -> bool:
        return (self.backend in row.unsent) == self.wanted


@dataclass(frozen=True)
class _Comparison:
    column: Column
    operator: str
    text: str
    number: float | None
    until: float | None = None
    """A date stands for all times from `number` to before this."""
    is_literal: bool = False
    """The text is some run's very name or tag, so it is no glob, and means none in another letter case."""
    keeps_case: bool = False

    def holds(self, row: Row) -> bool:
        if not row.has(self.column):
            return self.operator == "!="
        value = row.get(self.column)
        equal = self.equals(value)
        if self.operator in ("=", "==", "!="):
            return equal != (self.operator == "!=")
        if equal:
            return self.operator.endswith("=")
        number = _number(value)
        if number is None or self.number is None:
            return False
        return number < self.number if self.operator.startswith("<") else number > self.number

    def equals(self, value: Leaf) -> bool:
        if self.is_literal:
            return value == self.text
        written, wanted = str(value), self.text
        if not (self.keeps_case and isinstance(value, str)):
            written, wanted = written.lower(), wanted.lower()
        if written == wanted or (value is None and wanted in _NONE):
            return True
        if (items := _items(self.text)) is not None and items == _items(str(value)):
            return True
        number = self.number_of(value)
        if number is None or self.number is None:
            return _is_glob(wanted) and fnmatchcase(written, wanted.replace("[", "[[]"))
        if self.until is not None:
            return self.number <= number < self.until
        if self.column.kind == "fields" or number % 1 == 0:
            return number == self.number
        return math.isclose(number, self.number, rel_tol=_FLOAT32)

    def number_of(self, value: Leaf) -> float | None:
        """A run's name or id is text, even if it consists of digits."""
        return None if self.column.kind == "fields" and isinstance(value, str) else _number(value)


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
        exact: bool = False,
    ) -> Query:
        """The `histories` that meet all conditions. Later orders settle the ties of earlier ones.

        `exact` is for what deletes: no run is chosen through another letter case, or by ``!=`` with a text that no
        run has. Raises ValueError for a wrong name or condition.
        """
        rows = [Row(history) for history in histories]
        catalogue = catalogue or Catalogue(rows)
        if not catalogue.rows:
            return cls([], catalogue, [])
        conditions = [_parse(condition, catalogue, exact) for condition in where]
        orders = [_Order.parse(text, catalogue) for text in sort]
        rows = [row for row in rows if all(condition.holds(row) for condition in conditions)]
        for order in reversed(orders):
            rows = order.apply(rows)
        return cls(rows, catalogue, [one.column for one in orders] + [one.column for one in conditions])


def _parse(condition: str, catalogue: Catalogue, exact: bool) -> _Presence | _Comparison | _Unsent:
    if not isinstance(condition, str):
        raise TypeError(f"A condition is a string such as 'lr<0.01', not a {type(condition).__name__}.")
    if len(condition) > _MAX_LENGTH:
        raise ValueError(f"A condition has {len(condition):,} characters, and the limit is {_MAX_LENGTH:,}.")
    if (parts := _COMPARISON.fullmatch(condition.strip())) and parts[1]:
        column = catalogue.find(_unquoted(parts[1]), exact)
        if column == UNSENT:
            return _unsent(parts[2], _unquoted(parts[3]).lower())
        values = [value for row in catalogue.rows if (value := row.get(column)) is not None]
        comparison = _comparison(column, parts[2], _unquoted(parts[3]), values, exact)
        if (mistake := _mistake(comparison, values, exact)) is not None:
            raise ValueError(f"{catalogue.header(column)} {mistake}")
        return comparison
    if (parts := _PRESENCE.fullmatch(condition.strip())) and parts[2]:
        return _Presence(catalogue.find(_unquoted(parts[2]), exact), wanted=not parts[1])
    raise ValueError(
        f"{condition!r} is no condition. Write a name, one of = != < <= > >=, and a value, as in 'lr<0.01'. "
        "Give each condition by itself, and put quotes around a name or value that holds one of those signs."
    )


def _unsent(operator: str, text: str) -> _Presence | _Unsent:
    if (operator, text) == (">", "0"):
        return _Presence(UNSENT, wanted=True)
    if operator[0] in "<>" or not text:
        raise ValueError("Write 'unsent', 'not unsent', or a backend's name as in 'unsent=mlflow'.")
    if text in ("true", "yes", "1", "false", "no", "0", *_NONE):
        return _Presence(UNSENT, wanted=(text in ("true", "yes", "1")) == (operator != "!="))
    return _Unsent(name_of(find(text)), wanted=operator != "!=")


def _comparison(column: Column, operator: str, text: str, values: Sequence[Leaf], exact: bool) -> _Comparison:
    if column == CREATED:
        return _Comparison(column, operator, text, *_period(text))
    number = _seconds(text) if column in _TIMES else _bytes(text) if column == SIZE else _number(text)
    is_literal = column.kind in ("fields", "tags") and number is None and text in values
    keeps_case = exact and operator != "!=" and column != STATUS
    return _Comparison(column, operator, text, number, is_literal=is_literal, keeps_case=keeps_case)


def _mistake(comparison: _Comparison, values: Sequence[Leaf], exact: bool) -> str | None:
    """Why a comparison cannot mean what was typed, to follow its column's name. It would choose all runs, or none."""
    column, text, number = comparison.column, comparison.text, comparison.number
    if column == SIZE and number is None:
        return f"is compared with a number of bytes, as in 500MB or 2GiB, and {text!r} is none."
    if column in _TIMES:
        wanted = "a date such as 2025-01-31" if column == CREATED else "a number of seconds, or one with s, m, h or d"
        if number is None:
            return f"is compared with {wanted}, and {text!r} is none."
        return "is compared by < or >." if column != CREATED and comparison.operator[0] not in "<>" else None
    if comparison.operator[0] in "<>":
        if values and all(_number(value) is None for value in values):
            return f"holds text, such as {values[0]!r}, so it can only be compared by = or !=."
        return f"is compared with a number, and {text!r} is none." if number is None or number != number else None
    if column == STATUS:
        is_known = any(map(comparison.equals, _STATUSES))
        return None if is_known else f"is never {text!r}.{near_names(text, _STATUSES)}"
    if text.lower() in _NONE or any(map(comparison.equals, values)):
        return None
    return _mistake_in_unmatched(comparison, values, exact)


def _mistake_in_unmatched(comparison: _Comparison, values: Sequence[Leaf], exact: bool) -> str | None:
    """As `_mistake`, for ``=`` or ``!=`` with a value that no run has."""
    text = comparison.text
    numbers = [value for value in values if comparison.number_of(value) is not None]
    chooses_all = comparison.operator == "!="
    if not text:
        return f"needs a value after {comparison.operator}."
    if values and all(isinstance(value, bool) for value in values):
        return None if text.lower() in ("true", "false", "0", "1") else f"is true or false, and {text!r} is neither."
    if comparison.number is not None and numbers:
        return None
    needs_number = comparison.column.kind == "metrics" or (chooses_all and len(numbers) == len(values))
    if numbers and (needs_number or _LIKE_A_NUMBER.fullmatch(text)):
        return f"is compared with a number, and {text!r} is none."
    if _items(text) is None:
        if values and all(_items(str(value)) is not None for value in values) and not _is_glob(text):
            return f"is compared with a list such as {values[0]}, and {text!r} is none."
        texts = {str(value).lower() for value in values}
        parts = [part.strip() for part in _BETWEEN_VALUES.split(text)]
        if len(parts) > 1 and (part := next((part for part in parts if part.lower() in texts), None)):
            return f"is compared with one value, such as {part}, not {text!r}. Give each condition by itself."
    if exact and chooses_all:
        return f"is {text!r} in no run, so != would choose them all.{near_names(text, map(str, values))}"
    return None


def _unquoted(term: str) -> str:
    return term[1:-1] if len(term) > 1 and term[0] == term[-1] and term[0] in "'\"" else term


def _is_glob(text: str) -> bool:
    return "*" in text or "?" in text


def _period(text: str) -> tuple[float | None, float | None]:
    """The beginning and end of the local day, hour, minute or second that `text` gives."""
    with suppress(ValueError, OverflowError, OSError):
        start = datetime.fromisoformat(text)
        with suppress(ValueError):
            date.fromisoformat(text)
            return start.timestamp(), (start + timedelta(days=1)).timestamp()
        clock = re.split(r"[+Z-]", text[11:])[0]
        return start.timestamp(), start.timestamp() + (3_600, 60, 1)[min(clock.count(":"), 2)]
    return None, None


def _bytes(text: str) -> float | None:
    with suppress(ValueError):
        if re.fullmatch(r"[\d.]+\s*[a-zA-Z]*", text):
            return int(TypeAdapter(ByteSize).validate_python(text))
    return _number(text)


def _seconds(text: str) -> float | None:
    """``90``, or ``1.5m``. A capital ``M`` is no unit, since it may as well mean months."""
    unit = text[-1:].lower() if text[-1:] != "M" else ""
    count = _number(text[:-1] if unit in _SECONDS else text)
    return None if count is None or count != count else count * _SECONDS.get(unit, 1)


@functools.lru_cache(maxsize=64)
def _items(text: str) -> object:
    """What a list holds, as JSON, Python or YAML spells it. None for any other text."""
    if len(text) > _MAX_LENGTH or not text.startswith(("[", "(")) or not text.endswith(("]", ")")):
        return None
    words = [word.strip().strip("'\"") for word in re.split(r"([][(),])", text.replace("(", "[").replace(")", "]"))]
    return [word if _number(word) is None else _number(word) for word in words if word not in ("", ",")]


def _number(value: Leaf) -> float | None:
    """The number that a value is or spells. Tags are text, and so is ``1e-3`` from a YAML file."""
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
