"""Which run something belongs to, and where on that run's axis."""

from __future__ import annotations

import functools
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from unilog.journal.reader import first_start
from unilog.util.addresses import is_mirrored
from unilog.util.text import folder_name, with_hash

_DEVICES = re.compile(r"(?i)(?:con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]) *(?:\..*)?")  # Windows has no such folders


@dataclass(frozen=True)
class Identity:
    id: str
    project: str
    name: str

    def folder(self, root: Path) -> Path:
        """``<root>/<project>/<id>``, in names that every system can make and tell apart. It is looked up once."""
        if root not in self._folders:
            plain = root / folder_name(self.project) / folder_name(self.id)
            self._folders[root] = plain if self._lies_in(plain) else _child(_child(root, self.project), self.id)
        return self._folders[root]

    @functools.cached_property
    def _folders(self) -> dict[Path, Path]:
        return {}

    def _lies_in(self, folder: Path) -> bool:
        with suppress(OSError, ValueError):
            start = first_start(folder)
            return start is not None and (start["project"], start["id"]) == (self.project, self.id)
        return False


def _child(parent: Path, name: str) -> Path:
    """The folder for `name`. It ends in a hash if Windows reserves it, or if only letter case sets it off."""
    plain = folder_name(name)
    marked = with_hash(plain.replace(".", "_"), name)
    siblings = []
    with suppress(OSError):
        siblings = [] if is_mirrored(parent) else os.listdir(parent)  # a bucket's names are the same on any machine
    if marked not in siblings and plain in siblings:
        return parent / plain
    is_taken = marked in siblings or _DEVICES.fullmatch(plain) or _folded(plain) in map(_folded, siblings)
    return parent / (marked if is_taken else plain)


def _folded(name: str) -> str:
    """`name` as macOS and Windows compare it."""
    return unicodedata.normalize("NFD", name).casefold()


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
