"""Chooses series and axes among several runs, and lists near names when there is none."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence

from unilog.journal.curves.axes import SeriesAxis, axis_for
from unilog.journal.names import find_series, matches, spellings
from unilog.reading.history import History
from unilog.util.notices import tell
from unilog.util.text import candidates, likeness

_NEAR = 0.6
_MAX_NEAR = 3
_MAX_LISTED = 8


def find_in_runs(name: str, known: Collection[str], histories: Iterable[History]) -> str | None:
    """As `find_series`, but a series also answers to the key under which one of the runs has logged it."""
    declared = [series for history in histories for series in history.contents.summary.series.values()]
    declared.sort(key=lambda series: name.lower().endswith(series["key"].lower()))  # of a series' keys, the last counts
    return find_series(name, known, declared)


def with_axis(histories: Sequence[History], x: str | None) -> list[History]:
    """The runs that can be put on the axis `x`. It warns of the others, and raises if there are only those."""
    able = [history for history in histories if _has_axis(history, x)]
    if histories and not able:
        known = {name for history in histories for name in history.contents.summary.series}
        raise ValueError(f"No run has a training series {x!r} to use as x.{near_names(str(x), {*known, 'time'})}")
    if len(able) < len(histories):
        lacking = [history.name for history in histories if history not in able]
        tell(logging.WARNING, f"Left out the runs that have no {x!r}: {_some(lacking)}.")
    return able


def _has_axis(history: History, x: str | None) -> bool:
    axis = axis_for(x)
    if not isinstance(axis, SeriesAxis):
        return True
    for series in history.contents.summary.series.values():
        axis.see(series)
    return axis.series is not None


def choose_series(patterns: Sequence[str], known: Collection[str], histories: Sequence[History] = ()) -> list[str]:
    """The series that names or globs select, in every phase unless they name one. Each must select some."""
    chosen: list[str] = []
    for pattern in patterns:
        found = sorted(series for series in known if series == pattern or matches(series, pattern.strip()))
        if not found:
            if (series := find_series(pattern, known) or find_in_runs(pattern, known, histories)) is None:
                raise ValueError(f"No series matches {pattern!r}.{near_names(pattern, known)}")
            found = [series]
        chosen += found
    return list(dict.fromkeys(chosen))


def near_names(word: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that lists the names like `word`, or else some of all."""
    names = sorted(set(known))
    lowered = word.strip().lower()
    scores = {name: _likeness(lowered, name) for name in candidates(lowered, names)}
    near = sorted((name for name in scores if scores[name] >= _NEAR), key=lambda name: (-scores[name], len(name), name))
    if near:
        return f" Near names: {', '.join(near[:_MAX_NEAR])}."
    return f" There are: {_some(names)}." if names else ""


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more


def _likeness(word: str, name: str) -> float:
    forms = {*spellings(name), name.lower().rsplit(".", 1)[-1]}
    ratio = max(likeness(word, form) for form in forms)
    return max(ratio, _NEAR) if len(word) > 2 and word in name.lower() else ratio
