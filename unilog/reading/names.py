"""Finds the series that a user means, and near names when there is none."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence

from unilog.run.keys import split_key
from unilog.util.text import matches, spellings

_MAX_NEAR = 3
_MAX_LISTED = 8


def find_series(name: str, known: Collection[str]) -> str | None:
    """``val_loss`` and ``Loss/val`` find ``val/loss``. A bare ``loss`` finds the training series if there is one."""
    if name in known:
        return name
    lowered = name.strip().lower()
    for spelling in range(3):
        if found := [series for series in known if spellings(series)[spelling] == lowered]:
            return min(found, key=lambda series: (not series.startswith("train/"), series))
    as_key = str(split_key("train", lowered))
    return next((series for series in known if series.lower() == as_key), None)


def choose_series(patterns: Sequence[str], known: Collection[str]) -> list[str]:
    """The series that names or globs select, in every phase unless they name one. Each must select some."""
    chosen: list[str] = []
    for pattern in patterns:
        found = sorted(series for series in known if series == pattern or matches(series, pattern.strip()))
        if not found:
            if (series := find_series(pattern, known)) is None:
                raise ValueError(f"No series matches {pattern!r}.{near_names(pattern, known)}")
            found = [series]
        chosen += found
    return list(dict.fromkeys(chosen))


def near_names(word: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that lists the names like `word`, or else some of all."""
    names = sorted(set(known))
    lowered = word.strip().lower()
    likeness = {name: _likeness(lowered, name) for name in names}
    near = sorted((name for name in names if likeness[name] >= 0.6), key=lambda name: -likeness[name])
    if near:
        return f" Near names: {', '.join(near[:_MAX_NEAR])}."
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return f" There are: {', '.join(names[:_MAX_LISTED])}{more}." if names else ""


def _likeness(word: str, name: str) -> float:
    forms = {*spellings(name), name.lower().rsplit(".", 1)[-1]}
    return max(difflib.SequenceMatcher(None, word, form).ratio() for form in forms)
