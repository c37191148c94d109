"""Waits for deliveries for as long as they make progress, and shows it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from unilog.delivery.health import Health
from unilog.util import notices
from unilog.util.text import printable

_MOMENT = 2.0
_LINE_EVERY = 10.0


def wait(
    healths: Sequence[Health],
    size: int,
    timeout: float,
    arrived: Callable[[Health], bool],
    at_most: float | None = None,
) -> list[Health]:
    """Returns those that have not arrived after `timeout` seconds without progress, or `at_most` seconds in all."""
    began = time.monotonic()
    seen = {health: (health.progress, began) for health in healths}
    with ExitStack() as stack:
        display = _Display(stack, size)
        while True:
            now, waiting = time.monotonic(), []
            for health, (progress, since) in seen.items():
                health.check_for_stall()
                if health.progress != progress:
                    seen[health], since = (health.progress, now), now
                if not arrived(health) and not health.hopeless and now - since < timeout:
                    waiting.append(health)
            if not waiting or (at_most is not None and now - began >= at_most):
                return [health for health in healths if not arrived(health)]
            if now - began >= _MOMENT:
                display.update(waiting)
            time.sleep(0.005 if now - began < 0.2 else 0.05)


class _Display:
    """Bars on a terminal, and a line now and then anywhere else."""

    def __init__(self, stack: ExitStack, size: int) -> None:
        self._stack, self._size = stack, max(size, 1)
        self._bars: Any = None
        self._tasks: dict[Health, Any] = {}
        self._shown = -_LINE_EVERY

    def update(self, waiting: Sequence[Health]) -> None:
        if sys.stderr is not None and sys.stderr.isatty():
            self._update_bars(waiting)
        elif time.monotonic() - self._shown >= _LINE_EVERY:
            self._shown = time.monotonic()
            shares = (f"{health.label}: {min(health.offset / self._size, 1):.0%} sent" for health in waiting)
            notices.show(f"Waiting for {', '.join(shares)}. Ctrl-C ends the wait.")

    def _update_bars(self, waiting: Sequence[Health]) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        if self._bars is None:
            columns = (
                TextColumn("unilog: sending to {task.description}", markup=False),
                BarColumn(),
                TaskProgressColumn(),
            )
            bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bars = self._stack.enter_context(bars)
        for health in waiting:
            if health not in self._tasks:
                self._tasks[health] = self._bars.add_task(printable(health.label), total=self._size)
        for health, task in self._tasks.items():
            self._bars.update(task, completed=health.offset, visible=health in waiting)
