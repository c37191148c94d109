"""When a window of steps ends. Pure: steps and times are passed in."""

from __future__ import annotations

from dataclasses import dataclass

from unilog.util.cadences import seconds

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
class Cadence:
    """One of `steps`, `seconds` and `per_epoch` says how long a window is. ``auto`` also has an `allowance`."""

    steps: int
    seconds: float | None
    per_epoch: bool
    allowance: Allowance | None
    began: float | None = None
    seen: int = 0
    """How many steps it has seen in all, and `held` in the open window."""
    held: int = 0

    @classmethod
    def of(cls, every: int | str) -> Cadence:
        if every == "auto":
            return cls(0, _AUTO_SECONDS, False, Allowance())
        return cls(every if isinstance(every, int) else 0, seconds(str(every)), every == "epoch", None)

    def ends_between(self, last: int, step: int) -> bool:
        """Whether a boundary lies on or after the window's `last` step and before `step`."""
        return self.steps > 0 and (last - 1) // self.steps < (step - 1) // self.steps

    def ends_with(self, step: int, time: float) -> bool:
        if self.steps:
            return step % self.steps == 0
        if self.seconds is None:
            return False
        self.seen += 1
        self.held += 1
        if self.began is None or time < self.began:  # the first step, or the clock was set back
            self.began = time
        due = time - self.began >= self.seconds
        if self.allowance is not None:
            self.allowance.move_to(time)
            due = self.seen <= _AUTO_EVERY_STEP or (due and self.held * _AUTO_THINNING >= self.seen)
            due = due and self.allowance.points > 0
        if due:
            self._begin(time)
        return due

    def ends_in_pause(self, time: float) -> bool:
        """Whether the window ends at `time`, although no step has come."""
        if self.seconds is None or self.began is None or time - self.began < self.seconds:
            return False
        self._begin(time)
        return True

    def is_outlasted(self, steps: int, since: float, time: float) -> bool:
        """Whether a gap of this many steps, from the time `since` to `time`, is a whole window long."""
        if self.seconds is None:
            return 0 < self.steps <= steps
        return time - since >= self.seconds and (self.allowance is None or self.allowance.left_at(time) > 0)

    def count(self, points: int) -> None:
        """A window has ended, and has given the backend this many points."""
        if self.allowance is not None:
            self.allowance.spend(points)

    def _begin(self, time: float) -> None:
        self.began = time
        self.held = 0
