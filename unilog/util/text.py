"""Keeps users' text as text in a terminal, a spreadsheet, a path or a tracker's key."""

from __future__ import annotations

import csv
import difflib
import hashlib
import heapq
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

_Word = TypeVar("_Word")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COMPARED = 100  # characters of a name; difflib's work grows with their square, or faster
_CANDIDATES = 50


def encodable(text: str) -> str:
    """Spell out lone surrogates, which file names and broken decoders produce and UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def for_stdout(text: str) -> str:
    """As `printable`, and also spell out what the encoding of standard output lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.replace("\0", r"\x00")  # Python 3.10 cannot write a NUL, and pandas cuts a cell off at one
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """CSV in which no spreadsheet takes a cell for a formula."""
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows(map(_cell, row) for row in rows)
    return "".join(line[:-2] + "\n" for line in lines)  # given "\n" as its terminator, it would not quote a "\r"


def rename(name: str, forbidden: str, length: int, filler: str = "_") -> str:
    """Fit `name` to stricter rules. A changed name ends in a hash of the original, so two names stay two."""
    cleaned = re.sub(forbidden, filler, name)
    if cleaned == name and 0 < len(name) <= length:
        return name
    return with_hash(cleaned[: length - 9], name)


def with_hash(changed: str, original: str) -> str:
    return f"{changed}-{hashlib.sha256(encodable(original).encode()).hexdigest()[:8]}"


def folder_name(name: str) -> str:
    """`name` as one part of a path. Stored files and tags are found by it, so its rule must not change."""
    return rename(name, r'[\x00-\x1f\x7f/\\:*?"<>|]|^\.|[. ]$', 120 if name.isascii() else 60)


def shorten(text: str, length: int) -> str:
    mark = f"... [cut from {len(text):,} characters]"
    return text if len(text) <= length else text[: length - len(mark)] + mark


def likeness(word: str, name: str) -> float:
    """How alike two names are, from 0 to 1, in any letter case."""
    return difflib.SequenceMatcher(None, name[-_COMPARED:].lower(), word[-_COMPARED:].lower()).ratio()


def candidates(word: str, known: Iterable[str]) -> list[str]:
    """The few names whose `likeness` to `word` is worth working out: those that share most pairs of letters with it."""

    def pairs(text: str) -> set[tuple[str, str]]:
        return set(itertools.pairwise(f" {text[-_COMPARED:].lower()} "))

    wanted = pairs(word)
    return heapq.nsmallest(_CANDIDATES, known, key=lambda name: (-len(wanted & pairs(name)), len(name), name))


def nearest(word: str, known: Iterable[str], count: int) -> list[str]:
    """Up to `count` names that `word` may be a mistake for, the likeliest first."""
    scores = {name: likeness(word, name) for name in candidates(word, known)}
    return heapq.nlargest(count, (name for name in scores if scores[name] >= 0.6), key=scores.__getitem__)


def suggest(word: str, known: Iterable[str]) -> str:
    close = nearest(word, known, 1)
    return f" Did you mean {close[0]!r}?" if close else ""


def lowered(value: Any) -> Any:
    """A word as it is compared, and anything else as it is."""
    return value.strip().lower() if isinstance(value, str) else value


def one_of(what: str, given: object, choices: Sequence[_Word]) -> _Word:
    """The choice that `given` spells in any letter case. `what` names the option for the error."""
    if lowered(given) not in choices:
        raise ValueError(f"{what} is {given!r}. Use one of: {', '.join(map(str, choices))}.")
    return choices[choices.index(lowered(given))]
