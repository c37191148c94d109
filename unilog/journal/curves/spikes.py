"""Tells a spike from a curve's ordinary noise, one value at a time. Pure."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_LEVEL_GAIN = 0.12
_TREND_GAIN = 0.01
_SPREAD_SPAN = 250  # values
_RECENT_SPAN = 40  # values; when these have become much calmer, the spread follows at once
_SPREADS = 5.6  # of the usual spread, from which on a value is a spike unless the noise has a long tail
_EVIDENCE = 0.1  # by so much for each value, noise that follows the level must explain the errors better
_ROUGH = 0.5  # of the level: with more noise than that, the level itself is too unsure to be a unit
_TAIL = 2.5  # spreads, beyond which an ordinary value tells of the tail
_FAR = 8.0  # spreads; such values do not widen the tail, or spikes that recur would soon count as ordinary
_TAIL_SPAN = 60  # such values
_TAIL_REACH = 8.4  # times their mean excess: only about one in 4,000 of them lies further out
_CALM = 10  # ordinary values in a row, which end an event
_LONGEST_EVENT = 50  # values, after which the new level counts as the usual one
_RESOLUTION = 1e-6  # of the level: smaller differences are rounding


@dataclass
class _Tail:
    """How far the furthest ordinary values on one side lie out, in spreads. It takes the tail to be exponential."""

    excess: float = 0.5
    count: int = 10  # the first guess counts as a few values
    limit: float = _TAIL + _TAIL_REACH * 0.5

    def add(self, distance: float) -> None:
        if _TAIL < distance < _FAR:
            self.count += 1
            excess = min(distance - _TAIL, 3 * self.excess)  # or one spike that was missed would hide the next
            self.excess += (excess - self.excess) / min(self.count, _TAIL_SPAN)
            self.limit = max(_SPREADS, _TAIL + _TAIL_REACH * self.excess)


@dataclass
class _Noise:
    """The size of a curve's errors in some unit, and how badly that has lately foretold them."""

    variance: float = 0.0
    recent_variance: float = 0.0
    surprise: float = 0.0

    def spread(self, unit: float) -> float:
        return max(math.sqrt(self.variance) * unit, 1e-300)

    def learn(self, error: float, unit: float, span: float) -> None:
        spread = self.spread(unit)
        self.surprise += (math.log(spread) + min(abs(error) / spread, 10) - self.surprise) / min(span, _RECENT_SPAN)
        square = min(abs(error) / unit, 1e150) ** 2
        self.variance += (square - self.variance) / min(span, _SPREAD_SPAN)
        self.recent_variance += (square - self.recent_variance) / min(span, _RECENT_SPAN)
        self.variance = min(self.variance, 3 * self.recent_variance)


@dataclass
class _Expectation:
    """A curve's level and trend, and how far its ordinary values lie from those."""

    level: float
    trend: float = 0.0
    fixed: _Noise = field(default_factory=_Noise)
    relative: _Noise = field(default_factory=_Noise)
    """In units of the level. Such noise can shrink with a falling loss faster than any average would follow."""
    last_distance: float = 0.0
    count: int = 0
    above: _Tail = field(default_factory=_Tail)
    below: _Tail = field(default_factory=_Tail)

    def spread(self) -> float:
        size = abs(self.level)
        is_relative = self.relative.surprise < self.fixed.surprise - _EVIDENCE and self.relative.spread(1) < _ROUGH
        return max(self.relative.spread(size) if is_relative else self.fixed.spread(1), _RESOLUTION * size)

    def limit(self, is_above: bool) -> float:
        """How far a value may lie from the level. The first few say little of the spread, so it is wider then."""
        doubt = 1 + (20 / self.count) ** 2 if self.count > 2 else math.inf
        return (self.above if is_above else self.below).limit * self.spread() * doubt

    def learn(self, error: float) -> None:
        self.count += 1
        distance = min(abs(error) / self.spread(), 1e3)
        if self.count > 2 * _CALM and self.last_distance < _TAIL / 2:  # a row of far values is a bend, and no noise
            (self.above if error > 0 else self.below).add(distance)
        self.last_distance = distance
        # Training begins steeply, so the spread at first forgets fast, and level and trend follow closely.
        span = min(1 + self.count / 4, self.count)
        self.fixed.learn(error, 1, span)
        self.relative.learn(error, abs(self.level) or 1e-300, span)
        self.level += max(_LEVEL_GAIN, 4 / (self.count + 3)) * error
        self.trend += max(_TREND_GAIN, 6 / ((self.count + 1) * (self.count + 2)) * (self.count > 1)) * error


@dataclass
class Detector:
    """Finds the first value of each event in one series, whatever its scale, sign, noise and trend.

    An event is a value far outside the recent range, or one that is not finite, with all that follow it closely.
    A drop in a positive `is_loss` is good news, and so no event.
    """

    is_loss: bool
    expected: _Expectation | None = None
    event_length: int = 0
    calm: int = 0
    finite_run: int = _CALM
    """How many finite values have come in a row."""

    @classmethod
    def of(cls, name: str) -> Detector:
        return cls("loss" in name.lower())

    def add(self, value: float) -> float | None:
        """The usual value, if `value` begins an event. That is NaN where there has been no finite one."""
        expected = self.expected
        if not math.isfinite(value):
            is_first, self.finite_run = self.finite_run >= _CALM, 0
            return None if not is_first else math.nan if expected is None else expected.level
        self.finite_run += 1
        if expected is None or self.event_length >= _LONGEST_EVENT:
            self.expected, self.event_length = _Expectation(value), 0
            return None
        expected.level += expected.trend
        error = value - expected.level
        if abs(error) <= (limit := expected.limit(error > 0)):
            expected.learn(error)
            self.calm += 1
            self.event_length = 0 if self.calm >= _CALM or not self.event_length else self.event_length + 1
            return None
        if self.is_loss and error < 0 < expected.level:
            expected.learn(-limit)
            expected.level += (value - expected.level) * (self.calm == 0)  # twice in a row: it has come to stay
            self.calm = 0
            return None
        self.calm = 0
        self.event_length += 1
        return expected.level if self.event_length == 1 and self.finite_run > _CALM else None


def spikes_in(name: str, values: Iterable[float]) -> Iterator[tuple[int, float]]:
    """The index of each event's first value in a whole curve, and the usual value there."""
    detector = Detector.of(name)
    return ((index, usual) for index, value in enumerate(values) if (usual := detector.add(value)) is not None)


def losses_among(names: Iterable[str]) -> list[str]:
    """The series to watch if the user names none: the training loss, or else each that is called a loss."""
    losses = [name for name in names if "loss" in name.lower()]
    return [name for name in losses if name.lower() in ("train/loss", "loss")] or losses[:8]
