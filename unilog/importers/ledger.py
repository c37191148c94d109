"""Which of a source's items a run has already. The journal alone says so, so an import may be killed at any point."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from unilog.importers.items import Item, Launch, Medium, Numbers, TakeBack
from unilog.journal.entries import Entry
from unilog.journal.lines import BESIDE
from unilog.journal.reader import Reader


class Ledger:
    """A hash of each thing in a journal, whether or not it was taken back later. It takes 9 bytes for each.

    The order does not count, since a source may grow in the middle. What occurs twice is there twice.
    """

    def __init__(self, folder: Path) -> None:
        self._marks = array("q")
        self._launches: set[float] = set()
        is_imported = False
        for _, entry in Reader(folder):
            if entry["t"] == "start":
                is_imported = "imported" in entry
                self._launches.add(entry["time"])
            elif is_imported and entry.get("writer", BESIDE) == BESIDE:  # else it was added here
                self._marks.extend(_marks_of(entry))
        np.frombuffer(self._marks, dtype=np.int64).sort()
        self._ticked = bytearray(len(self._marks))
        self._repeated: dict[int, int] = {}  # the next place of each mark that has been ticked more than once
        self._taken_back: dict[str, int] = {}

    def news(self, item: Item) -> Item | None:
        """What the run lacks of `item`. Call it once with each of the source's items, in their order."""
        if not self._launches:
            return item
        if isinstance(item, Numbers):
            step = item.step
            values = {
                name: value for name, value in item.values.items() if self._lacks(name, step, _point(name, step, value))
            }
            return Numbers(step, item.time, values, item.epoch, item.system) if values else None
        if isinstance(item, Medium):
            return item if self._lacks(item.name, item.step, _medium(item.name, item.step)) else None
        if isinstance(item, Launch):
            return None if item.time in self._launches else item
        if isinstance(item, TakeBack):
            steps = {name: step for name, step in item.steps.items() if not self._tick(_taken(name, step))}
            for name, step in steps.items():
                self._taken_back[name] = min(step, self._taken_back.get(name, step))
            return TakeBack(item.time, steps) if steps else None
        return item

    def _lacks(self, name: str, step: int, mark: int) -> bool:
        """What an earlier import wrote is gone if this one has taken its series back."""
        return not self._tick(mark) or (name in self._taken_back and step >= self._taken_back[name])

    def _tick(self, mark: int) -> bool:
        place = bisect_left(self._marks, mark)
        if self._holds(place, mark) and self._ticked[place]:
            place = self._repeated.get(mark, place + 1)
            self._repeated[mark] = place + 1
        if not self._holds(place, mark):
            return False
        self._ticked[place] = 1
        return True

    def _holds(self, place: int, mark: int) -> bool:
        return place < len(self._marks) and self._marks[place] == mark

    def has_more(self) -> bool:
        """Whether the run holds anything that was not among the items."""
        place = -1
        while (place := self._ticked.find(0, place + 1)) >= 0:
            if place == 0 or self._marks[place - 1] != self._marks[place]:
                return True
        return False


def _marks_of(entry: Entry) -> Iterator[int]:
    if entry["t"] == "scalars":
        for name, value in entry["values"].items():
            yield _point(name, entry["step"], value)
    elif entry["t"] == "media":
        yield _medium(entry["name"], entry["step"])
    elif entry["t"] == "seek":
        for name, step in entry.get("again", {}).items():
            yield _taken(name, step)


# As text, since the hashes of numbers collide readily (-1 and -2), and that of NaN differs from one to the next.


def _point(name: str, step: int, value: float) -> int:
    return hash(f"point {step} {value.hex()} {name}")


def _medium(name: str, step: int) -> int:
    return hash(f"medium {step} {name}")


def _taken(name: str, step: int) -> int:
    return hash(f"taken {step} {name}")
