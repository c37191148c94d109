"""Checkpoints as plain data, and the rule that says which run one leads to. Pure."""

from __future__ import annotations

import enum
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from unilog.journal.entries import Carried
from unilog.journal.identity import Identity, Parent, Place
from unilog.run.sharing.ways import Address

STATE_FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    """What a trainer's checkpoint holds of a run."""

    identity: Identity
    place: Place
    val_batches: int | None = None
    carried: Carried | None = None
    """Its totals and best values. The state holds them as one text, which no framework's saving takes apart."""

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Checkpoint:
        if not isinstance(state, Mapping):
            raise TypeError(f"load_state_dict takes what Run.state_dict returns, not a {type(state).__name__}.")
        if state.get("format", STATE_FORMAT) > STATE_FORMAT:
            raise ValueError("This checkpoint's run state is from a newer unilog. Upgrade the unilog-ml package.")
        if missing := [key for key in ("id", "project", "name", "step", "epoch") if key not in state]:
            raise ValueError(f"This is not what Run.state_dict returns: it has no {missing[0]!r}.")
        identity = Identity(str(state["id"]), str(state["project"]), str(state["name"]))
        val_batches = int(state["val_batches"]) if "val_batches" in state else None
        place = Place(int(state["step"]), int(state["epoch"]))
        if min(place.step, place.epoch) < 0:
            raise ValueError(f"A checkpoint's step and epoch are at least 0, not {place.step} and {place.epoch}.")
        carried = _carried().validate_python(json.loads(state["carried"])) if "carried" in state else None
        return cls(identity, place, val_batches, carried)

    def precedes(self, parent: Parent | None) -> bool:
        """Whether it lies in the history that a run shares with its `parent`."""
        return parent is not None and parent.id == self.identity.id and self.place.step <= parent.step

    def state(self) -> dict[str, Any]:
        return {
            "format": STATE_FORMAT,
            "id": self.identity.id,
            "project": self.identity.project,
            "name": self.identity.name,
            "step": self.place.step,
            "epoch": self.place.epoch,
            "val_batches": self.val_batches or 0,
            **({} if self.carried is None else {"carried": json.dumps(self.carried)}),
        }


@functools.cache
def _carried() -> TypeAdapter[Carried]:
    return TypeAdapter(Carried)


@dataclass(frozen=True)
class Intent:
    """What a process is about to do with a checkpoint. With None, it trains from no checkpoint of ours."""

    checkpoint: Checkpoint | None
    purpose: Literal["train", "evaluate"]


@dataclass(frozen=True)
class Opening:
    """Which run to open, and how."""

    identity: Identity
    parent: Parent | None = None
    copies: Path | None = None
    """For a fork: its parent's folder."""
    adopted: bool = False
    """It goes on from a checkpoint whose folder is gone."""
    borrowed: bool = False
    """Only a checkpoint has named this run, and it has not been trained here yet."""
    joins: Path | None = None
    """For a guest: the run's folder. For a sharer: where its media go."""
    shares: Address | None = None

    def folder(self, root: Path) -> Path:
        return self.joins or self.identity.folder(root)

    def is_served_by(self, open_now: Opening) -> bool:
        """Whether the sink that is open can stay."""
        same_run = self.identity.id == open_now.identity.id and self.joins == open_now.joins
        return same_run and self.copies is None and not self.adopted


@dataclass(frozen=True)
class Found:
    """The checkpoint's run as it stands."""

    step: int
    status: str
    busy: bool = False
    """Someone else is writing it."""


@dataclass(frozen=True)
class Request:
    """What the user has said of the run that loads the checkpoint."""

    id: str | None = None
    name: str | None = None
    fork: bool | None = None
    own_id: str | None = None
    """The run that this very `Run` has made or trained."""


class Decision(enum.Enum):
    CONTINUE = enum.auto()
    REWIND = enum.auto()
    """Continue, and take back what came after the checkpoint."""
    FORK = enum.auto()
    """A new run that holds the history up to the checkpoint."""
    NEW = enum.auto()
    """A new run from the checkpoint's step, with no earlier points."""


def decide(checkpoint: Checkpoint, found: Found | None, request: Request) -> Decision:
    """What training from `checkpoint` does. A finished run is only ever cut back if the user names it.

    `found` is None if the checkpoint's run is gone.
    """
    further = found is not None and found.step > checkpoint.place.step
    going_on = Decision.REWIND if further else Decision.CONTINUE
    if request.fork:
        return Decision.NEW if found is None else Decision.FORK
    if checkpoint.identity.id in (request.id, request.own_id):
        return going_on
    if request.id is not None or request.name not in (None, checkpoint.identity.name):
        return Decision.NEW
    if found is None:
        return Decision.CONTINUE
    if found.busy:
        return Decision.FORK if request.fork is None else Decision.NEW
    if further and found.status == "finished" and request.fork is None:
        return Decision.FORK
    return going_on
