"""A live progress bar, and a line for each epoch."""

from __future__ import annotations

import importlib
import re
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar

from typing_extensions import Self

from unilog.backends.base import Backend, Every, RunInfo, Traits
from unilog.backends.mixins import Addressed, PerRun
from unilog.loggables import Record, Scalar, Text, Value
from unilog.loggables.record import split
from unilog.util.text import printable

if TYPE_CHECKING:
    import rich.console

_NOT_RESULTS = re.compile(r"(train|perf|system|gradients|nonfinite|val_batch|rank\d+)/")
_MAX_SHOWN = 12
# Output that is closed or full is not worth a retry. For a broken pipe, as under `| head`, rich raises SystemExit.
_OUTPUT_GONE = (OSError, SystemExit)


class Console(Backend, PerRun, Addressed):
    """Shows progress on stdout. `total` is the last step, for loops where no framework tells it."""

    kinds: ClassVar[tuple[type[Value], ...]] = (Scalar, Text)
    every: Every = "250ms"
    total: int | None = None

    traits = Traits(live_only=True, never_hangs=True)
    _view: _View

    def for_run(self, project: str | None, name: str | None) -> Self:
        resolved = super().for_run(project, name)
        if "every" not in self.model_fields_set and not _is_live(_console()):
            resolved.every = "10s"  # each window is a line in a log file
        return resolved

    def open(self, run_info: RunInfo) -> None:
        self._view = _View(run_info, self.total, self.span)

    def write(self, records: Sequence[Record]) -> None:
        if _is_closed():
            return
        with suppress(*_OUTPUT_GONE):
            for record in records:
                self._view.take(record)
            self._view.refresh()

    def close(self, status: str) -> None:
        if _is_closed():
            return
        with suppress(*_OUTPUT_GONE):
            self._view.close(status)


def _console() -> rich.console.Console:
    import rich.console

    return rich.console.Console(markup=False, emoji=False, highlight=False)


def _is_closed() -> bool:
    return bool(getattr(sys.stdout, "closed", False))


def _is_live(console: rich.console.Console) -> bool:
    return bool(console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal))


def _listed(values: Mapping[str, float]) -> str:
    shown = [f"{printable(name)} {value:.4g}" for name, value in values.items()]
    return "  ".join(shown[:_MAX_SHOWN] + [f"(+{len(shown) - _MAX_SHOWN} more)"] * (len(shown) > _MAX_SHOWN))


class _View:
    """What is shown of one run."""

    def __init__(self, run_info: RunInfo, total: int | None, span: str) -> None:
        self._info = run_info
        self._total = total
        self._span = span
        self._console = _console()
        self._bar: _NotebookBar | _TerminalBar | None = None
        self._recent: deque[Record] = deque(maxlen=20)
        self._window: dict[str, float] = {}
        self._results: dict[str, float] = {}  # epoch and validation values that wait for their line
        self._results_step = 0

    def take(self, record: Record) -> None:
        numbers, objects = split(record)
        window = {name.removeprefix("train/"): v for name, v in numbers.items() if _is_training(name)}
        results = {name: v for name, v in numbers.items() if not _is_training(name) and not _NOT_RESULTS.match(name)}
        if (window or results) and record.step != self._results_step:
            self._print_results()
        if window:
            self._window.update(window)
            self._recent.append(record)
            if not _is_live(self._console):
                self._print(f"{self._progress()}  |  {self._covered()}: {_listed(window)}")
        for name, value in objects.items():
            self._print(f"step {record.step}  {printable(name)}: {printable(value.text)}")
        if results:
            self._results.update(results)
            self._results_step = record.step
            # Validation may come before or after the epoch's end, so the line waits for both, or for the next step.
            if "epoch" in self._results and any(name.startswith("val/") for name in self._results):
                self._print_results()

    def _covered(self) -> str:
        """A plain line's window may be many epochs long, so its values must not pass for the latest."""
        if self._span == "epoch":
            return "this epoch"
        if len(self._recent) < 2 or (steps := self._recent[-1].step - self._recent[-2].step) < 1:
            return "so far"
        return "last step" if steps == 1 else f"last {steps:,} steps"

    def _print_results(self) -> None:
        phases: dict[str, dict[str, float]] = {"train_epoch": {}}
        epoch = self._results.pop("epoch", None)
        for name, value in self._results.items():
            phase, _, rest = name.partition("/")
            phases.setdefault(phase, {})[rest] = value
        parts = [f"{printable(phase.removesuffix('_epoch'))}: {_listed(v)}" for phase, v in phases.items() if v]
        if parts:
            head = f"step {self._results_step}" if epoch is None else f"epoch {epoch:.0f}  step {self._results_step}"
            self._print("  |  ".join([head, *parts]))
        self._results = {}

    def _print(self, line: str) -> None:
        self._console.print(
            line.encode(self._console.encoding, "replace").decode(self._console.encoding), soft_wrap=True
        )

    def _last_step(self) -> int | None:
        return self._total or self._info.total_steps

    def _progress(self) -> str:
        first = self._recent[0]
        last = self._recent[-1]
        total = self._last_step()
        text = f"epoch {last.epoch + 1}  step {last.step}" + (f"/{total}" if total else "")
        if last.time > first.time and last.step > first.step:
            rate = (last.step - first.step) / (last.time - first.time)
            text += f"  {rate:.3g} steps/s" if rate < 100 else f"  {rate:,.0f} steps/s"
            if total and total >= last.step:
                text += f"  {timedelta(seconds=round((total - last.step) / rate))} left"
        return text

    def refresh(self) -> None:
        if self._recent and _is_live(self._console):
            self._bar = self._bar or (_NotebookBar() if self._console.is_jupyter else _TerminalBar(self._console))
            self._bar.show(_picture(self._recent[-1].step, self._last_step(), self._progress(), _listed(self._window)))

    def close(self, status: str) -> None:
        self._print_results()
        if self._bar is not None:
            self._bar.remove()
        if self._recent:
            gone = f"  {_listed(self._window)}" if self._bar is not None else ""  # the bar leaves nothing behind
            self._print(f"{status} at step {self._recent[-1].step}{gone}")


def _is_training(name: str) -> bool:
    return name.startswith("train/") or ("/" not in name and name != "epoch")


def _picture(step: int, total: int | None, progress: str, metrics: str) -> rich.console.RenderableType:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    line = Table.grid(padding=(0, 2))
    line.add_row(ProgressBar(total, step, width=24), Text(progress))
    whole = Table.grid()
    whole.add_row(line)
    whole.add_row(Text(metrics))
    return whole


class _TerminalBar:
    def __init__(self, console: rich.console.Console) -> None:
        from rich.live import Live

        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty())
        self._live.start()
        console.show_cursor(True)  # a killed process could not bring it back

    def show(self, picture: rich.console.RenderableType) -> None:
        self._live.update(picture, refresh=True)

    def remove(self) -> None:
        self._live.stop()


class _NotebookBar:
    """The bar in a notebook. Rich's own live display needs ipywidgets, and takes over every later cell's `print`."""

    def __init__(self) -> None:
        self._handle = importlib.import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, picture: rich.console.RenderableType) -> None:
        self._handle.update(picture)

    def remove(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)
