"""Says when the steps that sharers add to are complete. Pure: the time is passed in.

Nobody knows how many sharers a step will have, so it waits for those that are at work, and then a little longer.
"""

from __future__ import annotations

from dataclasses import dataclass

_QUIET = 10.0  # seconds for which a step waits for a worker that has not begun
_ABSENT = 30.0  # seconds after which a sharer that says nothing is not waited for


@dataclass
class _Sharer:
    step: int
    heard: float


class SharedSteps:
    def __init__(self) -> None:
        self._open: dict[int, float] = {}  # when each was last added to, in that order
        self._at_work: dict[str, _Sharer] = {}

    def note(self, sharer: str, step: int, now: float) -> None:
        self._open.pop(step, None)
        self._open[step] = now
        self._at_work[sharer] = _Sharer(step, now)

    def part(self, sharer: str) -> None:
        self._at_work.pop(sharer, None)

    def take_complete(self, now: float, flushing: bool) -> list[int]:
        """A flush waits for nobody."""
        self._at_work = {name: one for name, one in self._at_work.items() if now - one.heard < _ABSENT}
        first_awaited = min((one.step for one in self._at_work.values()), default=None)
        complete = []
        for step, heard in self._open.items():
            if not flushing and now - heard < _QUIET:
                break
            if flushing or first_awaited is None or step < first_awaited:
                complete.append(step)
        for step in complete:
            del self._open[step]
        return sorted(complete)
