"""Lets the stand-ins that are open together in one process write one run."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from unilog.backends import TensorBoard
from unilog.journal.entries import Repeats
from unilog.journal.locate import root_folder
from unilog.journal.names import phase_of
from unilog.loggables import device
from unilog.run.api import Run, parts_of

_PHASES = ("train", "val", "test")
_companies: list[weakref.ref[Company]] = []


@dataclass(eq=False)
class Member:
    """A stand-in, as the others in its run know it."""

    kind: Literal["wandb", "mlflow", "tensorboard"]
    repeats: Repeats = "kept"
    folder: Path | None = None
    """A writer's."""
    is_open: bool = True
    last: dict[str, object] = field(default_factory=dict)
    """The latest value of each name that is its own."""
    renamed: dict[str, str] = field(default_factory=dict)

    @property
    def is_writer(self) -> bool:
        """A writer has no runs of its own: scripts often leave it open, or let it outlast their runs."""
        return self.kind == "tensorboard"


class Company:
    """A run, and the stand-ins that write it."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.members: list[Member] = []
        self._life = parts_of(run).life
        self._thread = threading.current_thread()
        self._usual_root = root_folder()
        _companies[:] = [*(weakref.ref(company) for company in _active()), weakref.ref(self)]

    @classmethod
    def open_to(cls, member: Member, root: Path | None) -> Company | None:
        """The latest run of this thread's, or else of the main thread's, if `member` can join it."""
        active = [company for company in _active() if company._is_in(root)]  # noqa: SLF001 (its own class)
        for thread in (threading.current_thread(), threading.main_thread()):
            if own := [company for company in active if company._thread is thread]:  # noqa: SLF001
                return own[-1] if own[-1]._takes(member) else None  # noqa: SLF001
        return None

    @classmethod
    def writing(cls, folder: Path) -> Company | None:
        return next((company for company in _active() if company.run.dir == folder), None)

    @property
    def is_active(self) -> bool:
        return self._life.is_active

    def _is_in(self, root: Path | None) -> bool:
        options = self._life.options
        return not options.disabled and (self._usual_root == root_folder() if root is None else options.root == root)

    def _takes(self, member: Member) -> bool:
        """A tracker's second run is another run. So is a second writer's, unless the two are phases of one."""
        alike = [other for other in self.members if other.kind == member.kind]
        if not alike or not member.is_writer:
            return not alike
        if any(other.is_open and not other.is_writer for other in self.members):
            return True
        has_own_folder = any(isinstance(backend, TensorBoard) for backend in self._life.options.backends)
        return not has_own_folder and all(_are_phases(member.folder, other.folder) for other in alike)

    def admit(self, member: Member) -> Seat:
        member.is_open = True
        self.members = [*(other for other in self.members if other is not member), member]
        return Seat(self, member)


def _active() -> list[Company]:
    return [company for reference in _companies if (company := reference()) is not None and company.is_active]


def _are_phases(one: Path | None, other: Path | None) -> bool:
    if one is None or other is None or one == other or one.parent != other.parent:
        return False
    return phase_of(one.name) in _PHASES and phase_of(other.name) in _PHASES


@dataclass(frozen=True)
class Seat:
    """One stand-in's place in a run."""

    company: Company
    member: Member

    def own(self, values: Mapping[str, Any]) -> Mapping[str, object]:
        """A name belongs to the first stand-in that logs it, since each has its own steps.

        Another's value of that name is left out while it is the same, and from then on gets the stand-in's prefix.
        """
        member = self.member
        if len(self.company.members) > 1:
            values = {kept: value for name, value in values.items() if (kept := self._name_for(name, value))}
        for name, value in values.items():
            member.last[name] = value if type(value) is float else _comparable(value)
        return values

    def _name_for(self, name: str, value: object) -> str | None:
        member = self.member
        if name in member.last or name in member.renamed:
            return member.renamed.get(name, name)
        owner = next((other for other in self.company.members if name in other.last), None)
        if owner is None:
            return name
        if owner.kind != member.kind and _is_same(owner.last[name], _comparable(value)):
            return None
        prefix = member.folder.name if owner.kind == member.kind and member.folder else member.kind
        member.renamed[name] = f"{prefix}/{name}"
        return member.renamed[name]

    def leave(self) -> bool:
        """Returns whether that ends the run."""
        self.member.is_open = False
        staying = [other for other in self.company.members if other.is_open]
        return not staying or (not self.member.is_writer and all(other.is_writer for other in staying))


def _comparable(value: Any) -> object:
    """A number as it is, without a tensor's graph. Anything else is let go."""
    if getattr(value, "shape", ()) not in ((), (1,)) or not hasattr(value, "__float__"):
        return None
    return value.detach() if device.is_torch(value) else value


def _is_same(one: Any, other: Any) -> bool:
    with suppress(TypeError, ValueError, RuntimeError):
        one, other = float(one), float(other)
        return math.isclose(one, other, rel_tol=1e-6) or (math.isnan(one) and math.isnan(other))
    return False
