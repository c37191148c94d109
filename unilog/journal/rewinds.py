"""Which lines a rewind has taken back."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

_KEPT = ("series", "hparams", "start", "rewind", "lost")


class Rewind(NamedTuple):
    offset: int
    step: int
    names: list[str]
    before: int  # it applies to the lines before this offset

    @classmethod
    def of(cls, offset: int, rewind: Any) -> Rewind:
        return cls(offset, rewind["step"], rewind.get("names", []), rewind.get("before", offset))


def surviving(cuts: Sequence[Rewind], offset: int, entry: Any) -> Any:
    """What is left of the line at `offset`, or None."""
    if offset > cuts[-1].offset or entry["t"] in _KEPT:
        return entry
    step = entry.get("at", entry["step"])
    for cut in cuts[bisect_right(cuts, offset, key=lambda cut: cut.offset) :]:
        if offset >= cut.before:
            continue
        if step > cut.step or (step == cut.step and entry.get("name") in cut.names):
            return None
        if step == cut.step and entry["t"] == "scalars" and cut.names:
            entry = {**entry, "values": {name: v for name, v in entry["values"].items() if name not in cut.names}}
    return entry
