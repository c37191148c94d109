"""Keeps what is logged before a framework's training on disk, while a checkpoint may still name another run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unilog.journal.calls import Barrier, Item
from unilog.journal.entries import Target
from unilog.journal.folder import remove_run
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.run.appender import Appender
from unilog.run.inbox import shift
from unilog.run.local import start_line
from unilog.run.options import Options
from unilog.run.sinks import Opening
from unilog.util.notices import Notices


class Provisional:
    """A route to a journal that no backend reads. When the run opens, this is undone and its items go again.

    So only a process that dies first leaves these lines behind. The collector's thread opens the journal.
    """

    settled = True

    def __init__(self, opening: Opening, options: Options, backends: Sequence[Target]) -> None:
        self.items: list[Item] = []
        self._opening = opening
        self._options = options
        self._backends = backends
        self._silent = _Silent()
        self._writer: Writer | None = None
        self._appender: Appender | None = None
        self._before = Summary()

    def search(self, has_trained: bool) -> None:
        pass

    def write(self, items: list[Item]) -> bool:
        self.items += [item for item in items if not isinstance(item, Barrier)]
        if items and self._appender is None:
            self._appender = self._open()
        if self._appender is not None:
            copies = [item if isinstance(item, Barrier) else replace(item) for item in items]
            for item in copies:
                shift(item, self._before.step, self._before.epoch)
            self._appender.write(copies)
        return False

    def _open(self) -> Appender:
        self._writer = Writer(self._opening.identity.folder(self._options.root), self._silent)
        self._before = self._writer.summary.model_copy(deep=True)
        self._writer.append([start_line(self._opening, self._options, self._before, self._backends)])
        return Appender(self._writer, self._options.reduce, self._silent)

    def undo(self) -> None:
        """Leave the folder as it was found. The collector has stopped by now."""
        if self._appender is not None:
            self._appender.close()
        if self._writer is not None:
            self._writer.cut_back(self._before)
            self._writer.close()
            if self._before.start is None:
                remove_run(self._writer.folder)
                self._writer.folder.mkdir(exist_ok=True)


class _Silent(Notices):
    """All that is to be said of these items is said when they go again."""

    def emit(self, level: int, message: str) -> None:
        pass
