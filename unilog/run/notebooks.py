"""A run in a notebook: its live curves, and its end when its cell is run again."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unilog.run.ending import exits
from unilog.run.ending.outcome import Ending
from unilog.util.threads import start_thread

if TYPE_CHECKING:
    from unilog.run.lifecycle import Lifecycle

_REDRAW = 2.0  # seconds
_SHARE = 0.05  # of the time, at most, that drawing takes


@dataclass
class _Cell:
    """One execution of a cell."""

    id: str | None
    source: str
    number: int
    ending: Ending

    def is_repeated_by(self, later: _Cell) -> bool:
        return self.number != later.number and (self.id == later.id if self.id else self.source == later.source)


_cells: weakref.WeakKeyDictionary[Lifecycle, _Cell] = weakref.WeakKeyDictionary()


def _shell() -> Any:
    ipython: Any = sys.modules.get("IPython")
    return ipython.get_ipython() if hasattr(ipython, "get_ipython") else None


def take_over(run: Lifecycle, folder: Path) -> None:
    """Close the runs that earlier executions of this cell have left open, and any earlier cell's run in `folder`."""
    if (shell := _shell()) is None:
        return
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    sources = shell.history_manager.input_hist_raw
    here = _Cell(request.get("metadata", {}).get("cellId"), sources[-1], len(sources), Ending())
    for earlier, cell in list(_cells.items()):
        if earlier.is_active and (
            cell.is_repeated_by(here) or (cell.number != here.number and earlier.folder == folder)
        ):
            exits.close_quietly(earlier, cell.ending, None)
    _cells[run] = here
    if _note_error not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _note_error)


def _note_error(result: Any) -> None:
    number = len(_shell().history_manager.input_hist_raw)
    for cell in list(_cells.values()):
        if cell.number == number and result is not None and result.error_in_exec is not None:
            cell.ending = Ending.of(result.error_in_exec)


class LiveCurves:
    """An output of the current cell, which is drawn again while the run grows, also from later cells."""

    def __init__(self, run: Lifecycle, names: Sequence[str]) -> None:
        self._run = run
        self._names = names
        self._drawn = ""
        self._lock = threading.Lock()
        self._output: Any = None
        if _shell() is None:
            run.notices.warn("show", "run.show() draws in a notebook. In a terminal, run: unilog show --follow <run>")
        elif not run.options.disabled:
            run.open()
            run.secure()
            self._draw()
            if run.is_active:
                run.after_close(self._draw)
                start_thread("curves", self._follow)

    def _follow(self) -> None:
        pause = _REDRAW
        while self._run.is_active:
            time.sleep(pause)
            began = time.monotonic()
            self._draw()
            pause = max(_REDRAW, (time.monotonic() - began) / _SHARE)

    def _draw(self) -> None:
        from IPython.display import display

        with self._lock, self._run.notices.guard("Drawing the curves"):
            if (page := self._page()) != self._drawn:
                self._drawn = page
                shown = {"text/html": page, "text/plain": f"The curves of {self._run.identity.name}"}
                if self._output is None:
                    self._output = display(shown, raw=True, display_id=True)
                else:
                    self._output.update(shown, raw=True)

    def _page(self) -> str:
        from unilog.journal.names import matches
        from unilog.reading import notebook
        from unilog.reading.history import History

        with suppress(FileNotFoundError):  # a checkpoint is making it another run
            history = History(self._run.folder)
            known = history.contents.curves()
            chosen = [name for name in known if any(matches(name, word) for word in self._names)]
            return notebook.curves(history, chosen if self._names else notebook.results_of(known))
        return self._drawn or escape(self._run.identity.name)
