"""Summarises complete steps at a cadence. Pure: it takes steps and gives back what is due."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from unilog.delivery.cadence import Cadence
from unilog.journal.accumulator import NONFINITE, Accumulator

Place = tuple[int, int, float]
"""Step, epoch and time."""


class ScalarWindow:
    def __init__(
        self, every: int | str, span: str, reducers: Mapping[str, str], emit: Callable[[Place, dict[str, float]], None]
    ) -> None:
        self._cadence = Cadence(every)
        self._reducers, self._emit = reducers, emit
        self._tally: Accumulator | None = None
        self._last: Place = (0, 0, 0.0)
        self._so_far = Accumulator(reducers) if span == "epoch" else None
        self._new_epoch = False

    def add(self, place: Place, tally: Accumulator) -> None:
        if place[0] < self._last[0]:  # late, so it is not of this window
            self._emit(place, tally.result())
            return
        self.reach(place[0])
        if self._so_far is not None:
            if self._new_epoch:
                self._so_far, self._new_epoch = Accumulator(self._reducers), False
            self._so_far.merge(tally)
        if self._tally is None:
            self._tally = tally
        else:
            self._tally.merge(tally)
        self._last = place
        if self._cadence.ends_with(place[0], place[2]):
            self.flush()

    def reach(self, step: int) -> None:
        if self._tally is not None and self._cadence.ends_between(self._last[0], step):
            self.flush()

    def end_epoch(self) -> None:
        self._new_epoch = True
        if self._cadence.per_epoch:
            self.flush()

    def flush(self) -> None:
        if self._tally is None:
            return
        values, self._tally = self._tally.result(), None
        if self._so_far is not None:
            so_far = self._so_far.result()
            names = [*values, *(NONFINITE + name for name in values if NONFINITE + name in so_far)]
            values = {name: so_far[name] if name in so_far else values[name] for name in names}
        self._emit(self._last, values)


class MediaWindow:
    """Keeps each series' latest value in the window, with the step that it was logged at."""

    def __init__(self, every: int | str, emit: Callable[[Place, str, Any], None]) -> None:
        self._cadence = None if every == 1 else Cadence(every)
        self._emit = emit
        self._held: dict[str, tuple[Place, Any]] = {}
        self._last = 0

    def add(self, place: Place, media: list[tuple[str, Any]]) -> None:
        """Called for every step, with or without media, since steps are what ends a window."""
        if self._cadence is None:
            for name, value in media:
                self._emit(place, name, value)
            return
        if self._cadence.ends_between(self._last, place[0]):
            self.flush()
        self._last = max(self._last, place[0])
        self._held.update({name: (place, value) for name, value in media})
        if self._cadence.ends_with(place[0], place[2]):
            self.flush()

    def end_epoch(self) -> None:
        if self._cadence is not None and self._cadence.per_epoch:
            self.flush()

    def flush(self) -> None:
        for name, (place, value) in sorted(self._held.items(), key=lambda item: item[1][0]):
            self._emit(place, name, value)
        self._held.clear()
