"""Users' functions that are called every so many steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unilog.util.cadences import cadence


@dataclass(frozen=True)
class Context:
    """The step that has just been trained. What the framework does not have is None."""

    step: int
    epoch: int
    model: Any = None
    batch: Any = None
    outputs: Any = None


@dataclass(frozen=True)
class Trace:
    fn: Callable[[Context], object]
    every: int

    @classmethod
    def checked(cls, name: str, fn: object, every: object = 1) -> Trace:
        if not callable(fn):
            raise TypeError(f"The trace {name!r} needs a function that takes the step's context, not {fn!r}.")
        return cls(fn, steps(every))


def steps(every: object) -> int:
    if not isinstance(count := cadence(every), int):
        raise ValueError(f"A probe's every= is a number of steps, not {every!r}.")
    return count


def is_due(every: int, last: int, step: int) -> bool:
    """Whether a multiple of `every` lies after `last` and up to `step`; a framework may take several steps at once."""
    return step // every > min(last, step - 1) // every
