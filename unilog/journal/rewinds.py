"""Which lines a rewind has taken back."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from unilog.journal.entries import Entry, run_step

EPOCH = "epoch"
"""The series that counts the ends of epochs."""


@dataclass(frozen=True)
class Rewind:
    """Takes back, from the lines before the offset `before`, either all after `step` or only the series in `again`."""

    offset: int
    step: int
    before: int
    names: list[str] = field(default_factory=list)
    """Series that lose their values on `step` itself as well."""
    again: dict[str, int] = field(default_factory=dict)
    """For a rewind of some series only: the first step that each of them loses."""

    @classmethod
    def of(cls, offset: int, entry: Entry) -> Rewind | None:
        """The rewind that a line makes, if it makes one."""
        if entry["t"] == "rewind":
            return cls(offset, entry["step"], entry.get("before", offset), names=entry.get("names", []))
        if entry["t"] == "seek" and entry.get("again"):
            return cls(offset, entry["step"], entry.get("before", offset), again=entry["again"])
        return None

    @property
    def first_step(self) -> int:
        """No line of an earlier step is touched."""
        return min(self.again.values(), default=self.step)

    def takes_step(self, step: int) -> bool:
        return step > self.step and not self.again

    def takes(self, name: str, step: int) -> bool:
        if self.again:
            return name in self.again and step >= self.again[name]
        return step > self.step or (step == self.step and name in self.names)

    def leaves(self, entry: Entry) -> Entry | None:
        """What is left of an earlier line."""
        if entry["t"] == "scalars":
            step = run_step(entry)
            if step < self.first_step:
                return entry
            if self.takes_step(step):
                return None
            return {**entry, "values": {name: v for name, v in entry["values"].items() if not self.takes(name, step)}}
        if entry["t"] == "media":
            return None if self.takes(entry["name"], run_step(entry)) else entry
        if entry["t"] == "epoch" and self.again:
            skips = [name for name in self.again if self.takes(name, entry["step"])]
            return {**entry, "skips": [*entry.get("skips", ()), *skips]}
        if entry["t"] == "series" or entry["t"] in ("hparams", "start", "rewind", "lost"):
            return entry
        return None if self.takes_step(entry["step"]) else entry


def judged_step(entry: Entry) -> int:
    """No rewind whose first step lies beyond this one changes what a reader makes of the line."""
    if entry["t"] == "scalars" or entry["t"] == "media":
        return entry.get("at", entry["step"])
    if entry["t"] == "series" or entry["t"] in ("hparams", "rewind", "lost"):
        return -1
    return entry["step"]


def applying_to(rewinds: Sequence[Rewind], offset: int) -> list[Rewind]:
    """Those of a journal's rewinds that reach the line at `offset`."""
    later = rewinds[bisect_right(rewinds, offset, key=lambda rewind: rewind.offset) :]
    return [rewind for rewind in later if offset < rewind.before]


def surviving(rewinds: Sequence[Rewind], offset: int, entry: Entry) -> Entry | None:
    """What is left of the line at `offset`."""
    if not rewinds or offset > rewinds[-1].offset:
        return entry
    for rewind in applying_to(rewinds, offset):
        left = rewind.leaves(entry)
        if left is None:
            return None
        entry = left
    return entry
