"""Keeps what is logged before a framework's training on disk, while a checkpoint may still name another run."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from unilog.journal.calls import Barrier, Item
from unilog.journal.folder import ARTIFACTS, AlreadyOpenError, remove_run
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.recording.collector import Collector
from unilog.recording.inbox import Inbox, shift
from unilog.run.opener import Opener
from unilog.run.sinks.journal import start_line
from unilog.util.notices import Notices, SilentNotices
from unilog.writing.appender import Appender

_UNDO_WAIT = 10.0


class Provisional:
    """A route to a journal that no backend reads. When the run opens, this is undone and its items go again.

    So only a process that dies first leaves these lines behind. The collector's thread opens the journal.
    """

    settled = True

    def __init__(self, opener: Opener, inbox: Inbox, notices: Notices) -> None:
        self._opening = opener.opening
        self._options = opener.options
        self._backends = opener.targets()
        self._inbox = inbox
        self._notices = notices
        self._items: list[Item] = []
        self._writer: Writer | None = None
        self._appender: Appender | None = None
        self._before = Summary()
        self._collector = Collector(inbox, self, notices, opener.options.timeout)
        self._collector.start()

    def search(self, has_trained: bool) -> None:
        raise AssertionError("it is always settled")

    def write(self, items: list[Item]) -> bool:
        self._items += [item for item in items if not isinstance(item, Barrier)]
        if items and self._appender is None:
            with suppress(OSError, AlreadyOpenError):  # opening the run will say so; until then they are in memory
                self._appender = self._open()
        if self._appender is None:
            for item in items:
                if isinstance(item, Barrier):
                    item.reached()
            return False
        copies = [item if isinstance(item, Barrier) else replace(item) for item in items]
        for item in copies:
            shift(item, self._before.step, self._before.epoch)
        self._appender.write(copies)
        return False

    def _open(self) -> Appender:
        silent = SilentNotices()  # all that is to be said of these items is said when they go again
        self._writer = Writer(self._opening.identity.folder(self._options.root), silent)
        self._before = self._writer.summary.model_copy(deep=True)
        self._writer.append([start_line(self._opening, self._options, self._before, self._backends)])
        return Appender(self._writer, self._options.rules, silent)

    def secure(self) -> None:
        self._collector.drain(durable=True)

    def undo(self) -> None:
        """Put the items back into the inbox, and leave the folder as it was found."""
        self._collector.stop(wait=_UNDO_WAIT)
        self._inbox.put_back(self._items)
        if self._writer is None or self._appender is None:
            return
        with self._notices.guard("Moving the values from before training"):
            self._appender.close()
            self._writer.cut_back(self._before)
            self._writer.close()
            if self._before.start is None:
                remove_run(self._writer.folder, spared=[ARTIFACTS])  # the items still need those
                self._writer.folder.mkdir(exist_ok=True)
