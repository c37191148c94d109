"""A `log` call on its way to the journal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from unilog.journal.entries import Reducer


class Scope(NamedTuple):
    """How a call's keys become series."""

    phase: str | None
    role: Literal["train", "step", "point", "epoch"]  # as in the journal; "epoch" gives a training series' epoch value
    reduce: Reducer | None = None  # what the source suggests; the user's `reduce=` wins
    shared: bool = False  # the same on all ranks, so only rank 0's counts
    explicit: bool = False  # the caller gave the step
    rank: int | None = None  # for the curves of one rank
    unasked: bool = False  # a stand-in, whose series any key of the user's that gives the same name continues


TRAIN = Scope("train", "train")

Call = tuple[int, int, int, float, Scope, float, dict[str, float], Any, float | None]
"""Step, the run's own step, epoch, time, scope, weight, numbers, other values or None, and samples.

Samples is None unless the call is part of a training step's timing. A plain tuple, since `log` builds one each time.
"""

Event = dict[str, Any]
"""A journal line other than values."""

Item = Call | Event | Callable[[], None]
"""What the collector takes, in order. A function is called once all before it is in the journal."""
