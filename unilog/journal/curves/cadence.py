"""When a window of steps ends. Pure: steps and times are passed in."""

from __future__ import annotations

from dataclasses import dataclass

from unilog.backends.settings import seconds

_AUTO_EVERY_STEP = 1_000
_AUTO_SECONDS = 0.1
# A window is at least 1/7,500 of the run so far, which keeps a billion steps near W&B's advice of 100,000 points.
_AUTO_THINNING = 7_500
# MLflow on SQLite stores a few thousand points a second, so it keeps up, and is never more than seconds behind.
_AUTO_POINTS_AT_ONCE = 20_000.0
_AUTO_POINTS_A_SECOND = 1_000


@dataclass
class Allowance:
    """How many points `auto` may still send, of all series together. A window may overdraw it, and the next waits."""

    points: float = _AUTO_POINTS_AT_ONCE
    time: float = 0.0

    def left_at(self, time: float) -> float:
        earned = max(time - self.time, 0) * _AUTO_POINTS_A_SECOND
        return min(self.points + earned, _AUTO_POINTS_AT_ONCE)

    def move_to(self, time: float) -> None:
        self.points = self.left_at(time)
        self.time = time

    def spend(self, points: int) -> None:
        """A flush cannot wait, so an earlier debt is forgiven: many flushes must not hold up the steps after them."""
        self.points = max(self.points, 0) - points


@dataclass
class CadenceState:
    began: float | None
    seen: int
    held: int
    allowance: Allowance


class Cadence:
    def __init__(self, every: int | str) -> None:
        self.per_epoch = every == "epoch"
        self._steps = every if isinstance(every, int) else 0
        self._auto = every == "auto"
        self._seconds = _AUTO_SECONDS if self._auto else seconds(str(every))
        self._began: float | None = None
        self._seen = 0
        self._held = 0
        self._allowance = Allowance()

    def state(self) -> CadenceState:
        return CadenceState(self._began, self._seen, self._held, self._allowance)

    def restore(self, state: CadenceState) -> None:
        self._began = state.began
        self._seen = state.seen
        self._held = state.held
        self._allowance = state.allowance

    def ends_between(self, last: int, step: int) -> bool:
        """Whether a boundary lies on or after the window's `last` step and before `step`."""
        return self._steps > 0 and (last - 1) // self._steps < (step - 1) // self._steps

    def ends_with(self, step: int, time: float) -> bool:
        if self._steps:
            return step % self._steps == 0
        if self._seconds is None:
            return False
        self._seen += 1
        self._held += 1
        if self._began is None or time < self._began:  # the first step, or the clock was set back
            self._began = time
        due = time - self._began >= self._seconds
        if self._auto:
            self._allowance.move_to(time)
            due = self._seen <= _AUTO_EVERY_STEP or (due and self._held * _AUTO_THINNING >= self._seen)
            due = due and self._allowance.points > 0
        if due:
            self._begin(time)
        return due

    def ends_in_pause(self, time: float) -> bool:
        """Whether the window ends at `time`, although no step has come."""
        if self._seconds is None or self._began is None or time - self._began < self._seconds:
            return False
        self._begin(time)
        return True

    def is_outlasted(self, steps: int, since: float, time: float) -> bool:
        """Whether a gap of this many steps, from the time `since` to `time`, is a whole window long."""
        if self._seconds is None:
            return 0 < self._steps <= steps
        return time - since >= self._seconds and self._allowance.left_at(time) > 0

    def count(self, points: int) -> None:
        """A window has ended, and has given the backend this many points."""
        if self._auto:
            self._allowance.spend(points)

    def _begin(self, time: float) -> None:
        self._began = time
        self._held = 0
