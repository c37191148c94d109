"""Which lines a rewind has taken back."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from unilog.journal import lines
from unilog.journal.entries import Entry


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
        return min(self.again.values(), default=self.step if self.names else self.step + 1)

    def takes_step(self, step: int) -> bool:
        return step > self.step and not self.again

    def takes(self, name: str, step: int) -> bool:
        if self.again:
            return name in self.again and step >= self.again[name]
        return step > self.step or (step == self.step and name in self.names)

    def leaves(self, entry: Entry) -> Entry | None:
        """What is left of an earlier line."""
        step = lines.judged_step(entry)
        if entry["t"] == "scalars":
            if not self.takes_step(step):
                values = {name: value for name, value in entry["values"].items() if not self.takes(name, step)}
                return {**entry, "values": values}
            # It may end a pass over a step that stands, which must not merge with the next one.
            return {**entry, "step": self.step, "at": self.step} if lines.is_done(entry) else None
        if entry["t"] == "media":
            return None if self.takes(entry["name"], step) else entry
        if entry["t"] == "epoch" and self.again:
            skips = [name for name in self.again if self.takes(name, step)]
            return {**entry, "skips": [*entry.get("skips", ()), *skips]}
        return None if self.takes_step(step) and entry["t"] != "start" else entry


class Rewinds:
    """All of a journal's rewinds, in its order. Judging a line takes no longer for those that do not touch it."""

    def __init__(self, rewinds: Iterable[Rewind]) -> None:
        self.all = list(rewinds)
        self.last_offset = self.all[-1].offset if self.all else -1
        self._offsets = [rewind.offset for rewind in self.all]
        self._first_steps = [rewind.first_step for rewind in self.all]
        self._deeper = [len(self.all)] * len(self.all)  # for each, the next one that goes further back
        for index in reversed(range(len(self.all))):
            deeper = index + 1
            while deeper < len(self.all) and self._first_steps[deeper] >= self._first_steps[index]:
                deeper = self._deeper[deeper]
            self._deeper[index] = deeper

    def touching(self, offset: int, step: float) -> Iterator[Rewind]:
        """Those that reach a line of `step` at `offset`."""
        index = bisect_right(self._offsets, offset)
        while index < len(self.all):
            if self._first_steps[index] > step:
                index = self._deeper[index]
                continue
            if offset < self.all[index].before:
                yield self.all[index]
            index += 1

    def surviving(self, offset: int, entry: Entry) -> Entry | None:
        """What is left of the line at `offset`."""
        if offset > self.last_offset:
            return entry
        for rewind in self.touching(offset, lines.judged_step(entry)):
            left = rewind.leaves(entry)
            if left is None:
                return None
            entry = left
        return entry

    def first_step_touched(self, offset: int) -> float:
        """No line from `offset` on is touched if its step is an earlier one."""
        return min(self._first_steps[bisect_right(self._offsets, offset) :], default=math.inf)
