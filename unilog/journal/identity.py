"""Which run something belongs to, and where on that run's axis."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from unilog.util.text import folder_name


@dataclass(frozen=True)
class Identity:
    id: str
    project: str
    name: str

    def folder(self, root: Path) -> Path:
        return root / folder_name(self.project) / folder_name(self.id)


@dataclass(frozen=True)
class Place:
    """The numbers of completed steps and of finished epochs."""

    step: int = 0
    epoch: int = 0


@dataclass(frozen=True)
class Progress:
    """All that a process must know of a run in order to go on with it."""

    place: Place = Place()
    val_batches: int = 0
    epoch_ends: dict[int, int] = field(default_factory=dict)
    """The step on which each number of epochs was finished."""
    key_ends: dict[str, int] = field(default_factory=dict)
    """The last step of each of the user's training keys. Logging one at an earlier step is a rewind."""


class Parent(NamedTuple):
    """The run and step of the checkpoint that a new run was made from."""

    id: str
    step: int

    def tags(self) -> dict[str, str]:
        return {"parent": self.id, "parent_step": str(self.step)}
