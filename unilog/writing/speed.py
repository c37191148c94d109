"""What the pace of the training steps tells: their speed, and that they have gone quiet. Pure."""

from __future__ import annotations

from unilog.journal.calls import Call, Scope

_SCOPE = Scope(None, "step")
_READ_EVERY = 1.0
_QUIET = 3.0
_QUIET_IF_UNSURE = 60.0
_QUIET_AGAIN = 4  # each further pause that is reported is this many times as long


class Speedometer:
    """Steps and samples per second."""

    def __init__(self) -> None:
        self._last: Call | None = None
        self._running = False
        self._steps = 0
        self._samples = 0.0
        self._seconds = 0.0

    def tick(self, call: Call) -> bool:
        """Take a call that completed a step. Returns whether a reading is due."""
        last = self._last
        if self._running and last is not None and call.at >= last.at and call.time >= last.time:
            self._steps += call.at - last.at
            self._samples += call.samples or 0
            self._seconds += call.time - last.time
        self._last = call
        self._running = True
        return self._seconds >= _READ_EVERY

    def pause(self) -> None:
        """The time until the next step is not training: validation, a checkpoint, a flush."""
        self._running = False

    def read(self) -> Call | None:
        """The rates since the last reading, weighted by their time so that any window's mean is a true rate."""
        last = self._last
        if last is None or not self._steps or not self._seconds:
            return None
        values = {"perf/steps_per_second": self._steps / self._seconds}
        if self._samples:
            values["perf/samples_per_second"] = self._samples / self._seconds
        reading = Call(last.at, last.at, last.epoch, last.time, _SCOPE, self._seconds, values)
        self._steps = 0
        self._samples = 0.0
        self._seconds = 0.0
        return reading


class QuietWatch:
    """Tells when the last step can be sent although no later one has come.

    A loop that names its steps may log to one several times, as for slow micro-batches. Such a step counts as
    complete once it has had as many calls as the step before it, or else only after a long pause.
    """

    def __init__(self) -> None:
        self._last: Call | None = None
        self._calls = 0
        self._usual_calls: int | None = None
        self._since: float | None = None
        self._reported = 0.0

    def tick(self, call: Call) -> None:
        if self._last is not None and call.at != self._last.at:
            self._usual_calls = self._calls
            self._calls = 0
        self._last = call
        self._calls += 1
        self._since = None

    def forget(self) -> None:
        """The last step has been sent."""
        self._last = None
        self._calls = 0

    def due(self, now: float) -> Call | None:
        """The last step's call, if its pause is worth a line. A longer pause is again, for timed windows."""
        last = self._last
        if last is None:
            return None
        if self._since is None:
            self._since = now
            self._reported = 0.0
        complete = not last.scope.explicit or (self._usual_calls is not None and self._calls >= self._usual_calls)
        pause = now - self._since
        if pause < max(_QUIET if complete else _QUIET_IF_UNSURE, _QUIET_AGAIN * self._reported):
            return None
        self._reported = pause
        return last
