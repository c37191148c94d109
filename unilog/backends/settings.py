"""The types of the settings that all backends share."""

from __future__ import annotations

import numbers
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, StringConstraints

_UNITS = {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def seconds(every: str) -> float | None:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([a-z]+)", every)
    return float(match[1]) * _UNITS[match[2]] if match and match[2] in _UNITS else None


def cadence(every: Any) -> int | str:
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


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _globs(value: object) -> object:
    return (value,) if isinstance(value, str) else value


Every = Annotated[int | str, BeforeValidator(cadence)]
Span = Annotated[Literal["window", "epoch"], BeforeValidator(lowered)]
Globs = Annotated[tuple[str, ...] | None, BeforeValidator(_globs)]
AxisName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None
