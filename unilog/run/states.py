"""The states of a run in one process. Its status (finished, failed or killed) is a separate matter."""

from __future__ import annotations

import enum


class State(enum.Enum):
    PREPARED = "The arguments are checked. There is no journal yet."
    PROVISIONAL = "Values reach the journal, but no tracker hears of the run: a checkpoint may yet name another."
    SEARCHING = "This may be a rank other than 0, and looks for rank 0's run."
    OPEN = "It has a route and a collector."
    HANDED_OVER = "Worker processes have the run."
    CLOSING = "New calls are refused, and what is left is being delivered."
    CLOSED = "The lock and the threads are gone."
    INERT = "It is a copy, or could not be opened."


class Refusal(enum.Enum):
    """What a run that takes no calls says of one."""

    CLOSED = "The run is closed, so nothing more is logged to it."
    COPY = "This is a copy of the run, in a worker process or a pickle. To log from there, pass run.share()."
    UNOPENED = "The run could not be opened, so nothing is logged to it."


_OPENS = {State.SEARCHING, State.OPEN}

TRANSITIONS: dict[State, set[State]] = {
    State.PREPARED: {State.PROVISIONAL, *_OPENS, State.HANDED_OVER, State.CLOSING, State.INERT},
    State.PROVISIONAL: {State.PREPARED, State.INERT},  # it is undone on the way to any other
    State.SEARCHING: {State.OPEN, State.CLOSING, State.INERT},
    State.OPEN: {State.PREPARED, State.HANDED_OVER, State.CLOSING, State.INERT},
    State.HANDED_OVER: {*_OPENS, State.CLOSING, State.INERT},
    State.CLOSING: {State.CLOSED, State.INERT},
    State.CLOSED: set(),
    State.INERT: {State.PREPARED},
}
