"""Keeps users' text as text in a terminal, a spreadsheet, a path or a tracker's key."""

from __future__ import annotations

import difflib
import hashlib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def encodable(text: str) -> str:
    """Spell out lone surrogates, which file names and broken decoders produce and UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def cell(value: object) -> object:
    """A CSV cell that no spreadsheet takes for a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value


def rename(name: str, forbidden: str, length: int, filler: str = "_") -> str:
    """Fit `name` to stricter rules. A changed name ends in a hash of the original, so two names stay two."""
    cleaned = re.sub(forbidden, filler, name)
    if cleaned == name and 0 < len(name) <= length:
        return name
    return f"{cleaned[: length - 9]}-{hashlib.sha256(encodable(name).encode()).hexdigest()[:8]}"


def folder_name(name: str) -> str:
    return rename(name, r'[\x00-\x1f\x7f/\\:*?"<>|]|^\.|[. ]$', 120 if name.isascii() else 60)


def shorten(text: str, length: int) -> str:
    mark = f"... [cut from {len(text):,} characters]"
    return text if len(text) <= length else text[: length - len(mark)] + mark


def spellings(series: str) -> tuple[str, str, str]:
    """The ways people write ``val/loss``: as it is, ``val_loss`` and ``loss``, in lower case."""
    series = series.lower()
    return series, series.replace("/", "_", 1), series.split("/", 1)[-1]


def matches(series: str, glob: str) -> bool:
    glob = glob.lower()
    full, joined, bare = spellings(series)
    return glob in (full, joined, bare) or fnmatchcase(full, glob) or fnmatchcase(bare, glob)


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
