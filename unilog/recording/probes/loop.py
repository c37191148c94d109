"""Works out a plain loop's habits, which no framework is there to tell."""

from __future__ import annotations

from collections.abc import Callable

from unilog.recording.probes.subjects import is_module
from unilog.recording.probes.updates import hook_forwards


class LoopHabits:
    """A loop may log before its update or after it.

    The first update shows which: if the model has not run since the latest `log`, that call described this update.
    """

    def __init__(self) -> None:
        self.logs_first: bool | None = None
        self.repeats: bool | None = None
        """Whether it logs to one step several times, as for micro-batches."""
        self._last_step: int | None = None
        self._logged_since_forward = False
        self._unhook: Callable[[], None] | None = None

    def hear_forwards(self, model: object) -> None:
        if is_module(model) and self.logs_first is None and self._unhook is None:
            self._unhook = hook_forwards(model, self._forward)

    def stop_hearing(self) -> None:
        if self._unhook is not None:
            self._unhook()
            self._unhook = None

    def _forward(self) -> None:
        self._logged_since_forward = False

    def logged(self, step: int) -> bool:
        """Returns whether this is the step's first call."""
        self._logged_since_forward = True
        if step == self._last_step:
            self.repeats = True
            return False
        if self._last_step is not None and self.repeats is None:
            self.repeats = False
        self._last_step = step
        return True

    def updating(self) -> None:
        if self.logs_first is None:
            self.logs_first = self._logged_since_forward
            self.stop_hearing()

    def forget_step(self) -> None:
        self._last_step = None
