"""Finds what a framework has at hand, but does not pass to its callbacks."""

from __future__ import annotations

import inspect
import itertools
import traceback
from collections.abc import Iterator, Mapping


def callers_in(*packages: str) -> Iterator[Mapping[str, object]]:
    """The local variables of the calls in progress whose code is in one of `packages`, innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in packages:
            yield frame.f_locals


def calling_modules(count: int) -> list[str]:
    """The modules of the innermost `count` calls in progress."""
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), count)
    return [str(frame.f_globals.get("__name__")) for frame, _ in frames]
