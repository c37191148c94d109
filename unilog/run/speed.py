"""Steps and samples per second, from the times of the training steps."""

from __future__ import annotations

from unilog.journal.calls import Call, Scope

_SCOPE = Scope(None, "step")
_SECONDS = 1.0


class Speedometer:
    def __init__(self) -> None:
        self._last: tuple[int, int, float] | None = None
        self._running = False
        self._steps, self._samples, self._seconds = 0, 0.0, 0.0

    def tick(self, step: int, epoch: int, time: float, samples: float) -> bool:
        """Whether a reading is due."""
        if self._running and self._last is not None and step >= self._last[0] and time >= self._last[2]:
            self._steps += step - self._last[0]
            self._samples += samples
            self._seconds += time - self._last[2]
        self._last, self._running = (step, epoch, time), True
        return self._seconds >= _SECONDS

    def pause(self) -> None:
        """The time until the next step is not training: validation, a checkpoint, a flush."""
        self._running = False

    def read(self) -> Call | None:
        """The rates since the last reading, weighted by their time so that any window's mean is a true rate."""
        if self._last is None or not self._steps or not self._seconds:
            return None
        values = {"perf/steps_per_second": self._steps / self._seconds}
        if self._samples:
            values["perf/samples_per_second"] = self._samples / self._seconds
        step, epoch, time = self._last
        call = (step, step, epoch, time, _SCOPE, self._seconds, values, None, None)
        self._steps, self._samples, self._seconds = 0, 0.0, 0.0
        return call
