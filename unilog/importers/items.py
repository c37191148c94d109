"""What the reader of a source gives: runs, each a stream of items."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from unilog.journal.entries import Status
from unilog.loggables import Value
from unilog.util.text import encodable


@dataclass(slots=True)
class Numbers:
    """Points of one step. Those of the `system` count samples, and say nothing of where the run stands."""

    step: int
    time: float
    values: dict[str, float]
    epoch: int = 0
    system: bool = False


@dataclass(slots=True)
class Medium:
    """A value that is no number. It is decoded or downloaded only if the run lacks it."""

    step: int
    time: float
    name: str
    load: Callable[[], Value]


@dataclass(slots=True)
class Launch:
    """A process began to write the run."""

    time: float


@dataclass(slots=True)
class TakeBack:
    """The series lose their points so far, each from its step on."""

    time: float
    steps: dict[str, int]


@dataclass(slots=True)
class Ending:
    """How the latest launch ended. One that has no ending counts as finished."""

    time: float
    status: Status


@dataclass(slots=True)
class Config:
    """Hyperparameters, nested in any way."""

    values: Mapping[str, object]


Item = Numbers | Medium | Launch | TakeBack | Ending | Config


@dataclass
class Remarks:
    """What the user should hear about one run."""

    left_out: Counter[str] = field(default_factory=Counter)
    """By a plural that says what they are, such as ``"graphs"``."""
    faults: list[str] = field(default_factory=list)
    """What is wrong with the source, in sentences. While there is any, each import reads the source again."""
    notes: list[str] = field(default_factory=list)
    """Anything else."""

    def leave_out(self, what: str, first_cause: str | None = None) -> None:
        if first_cause is not None and what not in self.left_out:
            self.faults.append(first_cause)
        self.left_out[what] += 1

    def cut(self, path: Path, offset: int) -> None:
        rest = path.stat().st_size - offset
        self.faults.append(f"{path} is cut short or damaged: its last {rest:,} bytes could not be read.")


@dataclass(frozen=True)
class SourceRun:
    """One run of another tracker. `read` may be called again, and gives the same items as long as the source stays."""

    kind: str
    """The tracker or format."""
    address: str
    """Where it lies, without credentials."""
    name: str
    read: Callable[[Remarks], Iterator[Item]]
    id: str | None = None
    """The tracker's own. Without one it is known by its address, at which another run may take its place."""
    project: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    stamp: str | None = None
    """Changes whenever the source does. None if only reading it would tell."""


def joined(runs: Sequence[SourceRun]) -> SourceRun:
    """One run, of several logs of the same training. Each adds the series that those before it lack."""

    def read(remarks: Remarks) -> Iterator[Item]:
        firsts = [item for run in runs for item in itertools.islice(run.read(Remarks()), 1)]
        yield from sorted((item for item in firsts if isinstance(item, Launch)), key=lambda item: item.time)[:1]
        known: set[str] = set()
        for run in runs:
            own: set[str] = set()
            for item in run.read(remarks):
                if isinstance(item, Numbers):
                    item.values = {name: value for name, value in item.values.items() if name not in known}
                    own.update(item.values)
                    yield from [item] if item.values else []
                elif isinstance(item, TakeBack):
                    item.steps = {name: step for name, step in item.steps.items() if name not in known}
                    yield from [item] if item.steps else []
                elif not isinstance(item, Launch):
                    yield item
            known |= own

    return runs[0] if len(runs) == 1 else replace(runs[0], read=read, stamp=digest(*(run.stamp for run in runs)))


def digest(*parts: object) -> str:
    return hashlib.sha256(encodable(repr(parts)).encode()).hexdigest()


def stamp_of(paths: Iterable[Path]) -> str:
    found = {str(path): path.stat() for path in paths if path.exists()}
    return digest(*((path, status.st_size, status.st_mtime_ns) for path, status in found.items()))


def whole(value: object) -> int | None:
    """`value` as a step, if it is a whole number that trackers can store."""
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63 and value == int(value):
        return int(value)
    return None
