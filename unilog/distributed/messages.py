"""What the ranks tell one another."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from unilog.distributed.media import received_medium
from unilog.journal.calls import Alert, Call, End, EpochEnd, Flush, Item, PendingValues, Sample, Scope, Seek, Testimony
from unilog.journal.entries import Status
from unilog.journal.identity import Identity, Parent, Place, Progress
from unilog.loggables import KINDS, Counted
from unilog.loggables.kinds import name_of
from unilog.loggables.shares import Share


class Position(NamedTuple):
    """How far a rank has got. It only ever grows, also where the step goes back."""

    leg: float  # how often it has gone on from another step, as a checkpoint makes it
    step: float  # -1 until it has logged on this leg
    mark: int  # how many epoch ends and flushes it has passed on that step


START = Position(0, -1, 0)
END = Position(math.inf, math.inf, 0)


def advance(position: Position, item: Item) -> Position:
    if isinstance(item, Call):
        return position if item.at == position.step else Position(position.leg, item.at, 0)
    if isinstance(item, End):
        return END
    if isinstance(item, Seek):
        return Position(position.leg + 1, -1, 0)
    if isinstance(item, EpochEnd | Flush):
        return Position(position.leg, item.step, position.mark + 1 if item.step == position.step else 1)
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
    """Where all ranks begin. It stays the same whatever is loaded later."""
    checkpoints: int = 0
    """How many it has loaded. Each may have made it another run."""
    resumed_at: Place | None = None
    """Where the last of them has put it."""
    parent: Parent | None = None
    borrowed: bool = False


class SentCall(NamedTuple):
    """A call's numbers. A named tuple travels as a JSON list, which keeps messages small."""

    leg: float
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
    shares: Mapping[str, Share] | None
    counted: dict[str, tuple[str, str]] | None = None
    """Each matrix's or curve's kind, and its tally in base64."""
    media: dict[str, tuple[str, str]] | None = None
    """Each medium's kind, and its fields as JSON."""

    @classmethod
    def of(cls, call: Call, position: Position) -> SentCall:
        shares = call.pending.shares if call.pending is not None else None
        return cls(
            position.leg, position.mark, call.step, call.at, call.epoch, call.time, call.scope, call.weight,
            call.numbers, call.samples, call.pass_number, shares,
        )  # fmt: skip

    @property
    def position(self) -> Position:
        return Position(self.leg, self.at, self.mark)

    @property
    def media_bytes(self) -> int:
        return sum(len(fields) for _, fields in self.media.values()) if self.media else 0

    def call(self) -> Call:
        pending = None
        if self.shares:
            pending = PendingValues(shares={key: Share(*share) for key, share in self.shares.items()})
        if self.counted:
            pending = pending or PendingValues()
            pending.objects = {key: _received(*sent) for key, sent in self.counted.items()}
        if self.media:
            pending = pending or PendingValues()
            pending.objects |= {key: received_medium(*sent) for key, sent in self.media.items()}
        return Call(
            self.step, self.at, self.epoch, self.time, self.scope, self.weight, self.numbers, pending, self.samples,
            self.pass_number,
        )  # fmt: skip


def sendable(value: Counted) -> tuple[str, str]:
    return name_of(type(value)), base64.b64encode(value.tally().to_bytes()).decode()


def _received(kind: str, tally: str) -> Counted:
    return cast(type[Counted], KINDS[kind]).loading(lambda: base64.b64decode(tally))


@dataclass(frozen=True)
class Report:
    """A rank's calls since its last report, and how far it has got. `status` is set once it has closed the run."""

    calls: list[SentCall]
    position: Position
    status: Status | None = None
    targets: list[int] = field(default_factory=list)
    """The step that it has gone on from, for each leg that it has begun since its last report."""
    answered: int = 0
    """The last of rank 0's checkpoints for which it has sent all that it had."""
    notes: list[Sample | Alert | Testimony] = field(default_factory=list)
