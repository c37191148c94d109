"""What the ranks tell one another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from unilog.journal.calls import Call, End, EpochEnd, Flush, Item, Scope, Seek
from unilog.journal.entries import Status
from unilog.journal.identity import Identity, Progress


class Position(NamedTuple):
    """A rank's step, and how many epoch ends, flushes and seeks it has passed on that step."""

    step: float
    mark: int


START = Position(-1, 0)
END = Position(math.inf, 0)


def advance(position: Position, item: Item) -> Position:
    if isinstance(item, Call):
        return position if item.at == position.step else Position(item.at, 0)
    if isinstance(item, End):
        return END
    if isinstance(item, EpochEnd | Flush | Seek):
        return Position(item.step, position.mark + 1 if item.step == position.step else 1)
    return position


@dataclass(frozen=True)
class Wish:
    """The `id` and `name` that a rank's user gave, by which ranks find the same run."""

    id: str | None
    name: str | None


@dataclass(frozen=True)
class Hello:
    """Rank 0 says which run this is."""

    wish: Wish
    identity: Identity
    progress: Progress
    checkpoints: int = 0
    """How many it has loaded. Each may have made it another run."""


class SentCall(NamedTuple):
    """A call's numbers. A named tuple travels as a JSON list, which keeps messages small."""

    mark: int
    step: int
    at: int
    epoch: int
    time: float
    scope: Scope
    weight: float
    numbers: dict[str, float]
    samples: float | None
    pass_number: int

    @classmethod
    def of(cls, call: Call, mark: int) -> SentCall:
        return cls(
            mark, call.step, call.at, call.epoch, call.time, call.scope, call.weight, call.numbers, call.samples,
            call.pass_number,
        )  # fmt: skip

    @property
    def position(self) -> Position:
        return Position(self.at, self.mark)

    def call(self) -> Call:
        return Call(
            self.step, self.at, self.epoch, self.time, self.scope, self.weight, self.numbers, None, self.samples,
            self.pass_number,
        )  # fmt: skip


@dataclass(frozen=True)
class Report:
    """A rank's calls since its last report, and how far it has got. `status` is set once it has closed the run."""

    calls: list[SentCall]
    position: Position
    status: Status | None = None
