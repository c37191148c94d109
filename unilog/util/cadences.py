"""How often something is due, as users write it, and the settings that decide what a backend gets of a run."""

from __future__ import annotations

import numbers
import re
from dataclasses import dataclass

_UNITS = {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Cadences:
    """All of a backend's settings that its records depend on. `Backend` says what each means."""

    every: int | str = 1
    span: str = "window"
    media_every: int | str = 1
    x: str | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    windows_only: bool = False
    own_axes: bool = True
    """Whether a series that has an axis of its own lies on that."""


def seconds(every: str) -> float | None:
    """The length of a cadence such as ``"5s"``, or None if it is no time."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([a-z]+)", every)
    return float(match[1]) * _UNITS[match[2]] if match and match[2] in _UNITS else None


def cadence(every: object) -> int | str:
    """A cadence in its one spelling. Raises ValueError if it is none."""
    if isinstance(every, str):
        every = every.strip().lower()
        if every in ("auto", "epoch") or seconds(every):
            return str(every)
        every = int(every) if every.isdecimal() else every
    if isinstance(every, numbers.Real) and not isinstance(every, bool) and float(every) >= 1 and every % 1 == 0:
        return int(float(every))
    raise ValueError(
        f"{every!r} is no cadence. Use a number of steps such as 100, a time such as '5s', 'epoch' or 'auto'"
    )
