"""Adds to an attempt's items what is gathered about that attempt unasked."""

from __future__ import annotations

import time
from collections.abc import Sequence

from unilog.capture import environment
from unilog.capture.documents import Documents
from unilog.capture.settings import Capture
from unilog.journal.calls import Document, Event, Flush, HParamsChange, Item
from unilog.journal.writer import Writer
from unilog.loggables.hparams import Leaf
from unilog.util.notices import Notices
from unilog.util.printing import Tap


class AttemptFiles:
    """An attempt's environment, output and config. It is made just after the ``start`` line, for the writing thread."""

    def __init__(self, writer: Writer, capture: Capture, printed: Tap | None, notices: Notices) -> None:
        self._summary = writer.summary
        self._documents = Documents(writer.folder, len(writer.summary.attempts), capture.words, printed, notices)
        self._config: dict[str, Leaf] = {}
        self._begun = False
        self._trained = False
        if "environment" in capture.words:
            with notices.guard("Reading Hydra's config"):
                self._config = environment.config_of_hydra()

    def additions(self, written: Sequence[Item], ending: bool) -> list[Item]:
        """What follows the items just `written`. With `ending`, the attempt's end comes next."""
        summary = self._summary
        documents = self._documents
        if not self._begun:
            self._begun = True
            documents.begin()
        events = [item for item in written if isinstance(item, Event)]
        for change in (event for event in events if isinstance(event, HParamsChange)):
            self._config = {name: value for name, value in self._config.items() if name not in change.values}
        flushing = ending or any(isinstance(event, Flush) for event in events)
        if ending:
            documents.end()
        elif flushing:
            documents.settle()
        if not self._trained and (summary.attempts[-1].first_step is not None or flushing):
            self._trained = summary.attempts[-1].first_step is not None
            documents.note_seed()

        now = time.time()
        items: list[Item] = [
            Document(summary.step, summary.epoch, now, one.name, one.file_name, one.text) for one in documents.take()
        ]
        if self._config and (self._trained or (flushing and len(summary.attempts) == 1)):  # an evaluator's is its own
            items.append(HParamsChange(summary.step, summary.epoch, now, self._config, auto=True))
            self._config = {}
        return items

    def close(self) -> None:
        self._documents.close(self._summary.ended)
