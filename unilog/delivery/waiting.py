"""Waits for deliveries for as long as they make progress, and shows it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from unilog.delivery.health import Health
from unilog.delivery.workers import Worker
from unilog.util import notices
from unilog.util.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_MOMENT = 2.0
_LINE_EVERY = 10.0


def wait(
    workers: Sequence[Worker],
    size: int,
    timeout: float,
    is_over: Callable[[Health], bool],
    at_most: float | None = None,
) -> None:
    """Until each one's wait `is_over` or it has made no progress for `timeout` seconds; `at_most` seconds in all."""
    began = time.monotonic()
    progress = {worker: worker.health.progress for worker in workers}
    moved = dict.fromkeys(workers, began)
    with ExitStack() as stack:
        display = _Display(stack, size)
        while True:
            now = time.monotonic()
            for worker in workers:
                worker.check_for_stall()
                if worker.health.progress != progress[worker]:
                    progress[worker] = worker.health.progress
                    moved[worker] = now
            waiting = [one for one in workers if not is_over(one.health) and now - moved[one] < timeout]
            if not waiting or (at_most is not None and now - began >= at_most):
                return
            if now - began >= _MOMENT:
                display.update(waiting)
            time.sleep(min(0.002 + (now - began) / 50, 0.05))


def has_ended(health: Health) -> bool:
    """Whether a delivery that was told to finish has done all that it can."""
    return health.done or health.writes.lasting


class _Display:
    """Bars on a terminal, and a line now and then anywhere else."""

    def __init__(self, stack: ExitStack, size: int) -> None:
        self._stack = stack
        self._size = max(size, 1)
        self._bars: Progress | None = None
        self._tasks: dict[Worker, TaskID] = {}
        self._shown = -_LINE_EVERY

    def update(self, waiting: Sequence[Worker]) -> None:
        if sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty():
            self._update_bars(waiting)
        elif time.monotonic() - self._shown >= _LINE_EVERY:
            self._shown = time.monotonic()
            shares = (f"{worker.destination.label}: {self._share(worker.health)}" for worker in waiting)
            notices.show(f"Waiting for {', '.join(shares)}. Ctrl-C ends the wait.")

    def _share(self, health: Health) -> str:
        if health.offset >= self._size and health.uploading:
            return "files are being sent"
        return f"{min(health.offset / self._size, 1):.0%} sent"

    def _update_bars(self, waiting: Sequence[Worker]) -> None:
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
        for worker in waiting:
            if worker not in self._tasks:
                self._tasks[worker] = self._bars.add_task(printable(worker.destination.label), total=self._size)
        for worker, task in self._tasks.items():
            self._bars.update(task, completed=worker.health.offset, visible=worker in waiting)
