"""Tells a hung job from a busy one, and shows where it stands."""

from __future__ import annotations

import re
import statistics
import sys
import sysconfig
import threading
import traceback
from collections import deque
from collections.abc import Collection
from types import FrameType

from unilog.util.masking import mask_text
from unilog.util.threads import is_our_thread

USUAL_LIMIT = 600.0
WHILE_BUSY = 3_600.0
"""For how many seconds an evaluation or a checkpoint may stay on one line of code."""
_USUAL_STEPS = 20
_LONGEST_TICK = 2.0  # a longer gap between two looks is a process that was suspended
_BUSY = re.compile(
    r"_?(evaluate|validate|validation|(run|do)_(eval|evaluation|validation)|(on_)?save(_[a-z_]+)?|[a-z]+_save)"
)


class Pace:
    """How long nothing has been logged, and how long that may be. Pure: the time is passed in."""

    def __init__(self, limit: float | None, now: float) -> None:
        self.quiet = 0.0
        self.looked = 0.0
        """How long it had been quiet at the last look at the threads."""
        self._limit = limit
        self._now = now
        self._steps = 0
        self._stepped_at: float | None = None
        self._durations: deque[float] = deque(maxlen=15)

    def tick(self, now: float, steps: int, active: bool) -> None:
        """`steps` counts those trained so far. It is `active` if anything has been logged since the last tick."""
        self.quiet += min(now - self._now, _LONGEST_TICK)
        if active:
            self.restart()
        self._now = now
        if steps > self._steps:
            if self._stepped_at is not None:
                self._durations.append((now - self._stepped_at) / (steps - self._steps))
            self._stepped_at = now
        self._steps = steps

    def restart(self) -> None:
        self.quiet = 0.0
        self.looked = 0.0

    @property
    def limit(self) -> float:
        if self._limit is not None:
            return self._limit
        return max(USUAL_LIMIT, _USUAL_STEPS * statistics.median_low(self._durations or [0]))


def frames() -> dict[threading.Thread, list[FrameType]]:
    """The frames of the program's own threads, innermost first. Drop them soon: they hold its variables."""
    innermost = sys._current_frames()  # noqa: SLF001 (documented, despite its name)
    threads = [one for one in threading.enumerate() if one.ident in innermost and not is_our_thread(one)]
    return {one: [frame for frame, _ in traceback.walk_stack(innermost[one.ident or 0])] for one in threads}


def waits_for_a_person() -> bool:
    """At a debugger's prompt, or at a notebook's or Python's own with no code of the user's running."""
    everywhere = [frame for stack in frames().values() for frame in stack]
    if any(frame.f_globals.get("__name__") == "bdb" for frame in everywhere):
        return True
    return hasattr(sys, "ps1") and not any(frame.f_globals is vars(sys.modules["__main__"]) for frame in everywhere)


def busy_places(evaluating: Collection[int]) -> list[str]:
    """Where the threads stand that evaluate or save: those in `evaluating`, and those in a function so named."""
    return [
        f"{frame.f_code.co_filename}:{frame.f_lasti}"
        for thread, stack in frames().items()
        if thread.ident in evaluating or any(_BUSY.fullmatch(frame.f_code.co_name) for frame in stack)
        for frame in stack
    ]


def stacks() -> str:
    parts = []
    for thread, stack in frames().items():
        parts += [f"\nThread {thread.name}, most recent call last:\n", *traceback.format_stack(stack[0])]
    return mask_text("".join(parts).lstrip())


def place_of_main_thread() -> str:
    """The innermost line that is the user's own, or else a library's."""
    stack = frames().get(threading.main_thread())
    if not stack:
        return "outside Python"
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
    own = (frame for frame in stack if not frame.f_code.co_filename.startswith((*libraries, "<frozen")))
    frame = next((frame for frame in own if "site-packages" not in frame.f_code.co_filename), stack[0])
    return f"in {frame.f_code.co_name}, at {frame.f_code.co_filename}:{frame.f_lineno}"
