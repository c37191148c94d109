"""Finds what a framework has at hand, but does not pass to its callbacks."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping


def callers_in(*packages: str) -> Iterator[Mapping[str, object]]:
    """The local variables of the calls in progress whose code is in one of `packages`, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in packages:
            yield frame.f_locals
        frame = frame.f_back
