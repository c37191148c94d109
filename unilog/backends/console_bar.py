"""Draws the progress bar in place, on a terminal or in a notebook."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


def picture(step: int, total: int | None, progress: str, metrics: str) -> RenderableType:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    line = Table.grid(padding=(0, 2))
    line.add_row(ProgressBar(total, step, width=24), Text(progress))
    whole = Table.grid()
    whole.add_row(line)
    whole.add_row(Text(metrics))
    return whole


class TerminalBar:
    def __init__(self, console: Console) -> None:
        from rich.live import Live

        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty())
        self._live.start()
        console.show_cursor(True)  # a killed process could not bring it back

    def show(self, picture: RenderableType) -> None:
        self._live.update(picture, refresh=True)

    def remove(self) -> None:
        self._live.stop()


class NotebookBar:
    """Not rich's own live display, which needs ipywidgets and takes over every later cell's `print`."""

    def __init__(self) -> None:
        self._handle = importlib.import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, picture: RenderableType) -> None:
        self._handle.update(picture)

    def remove(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)
