"""A run's records for one backend's settings, in batches. Live delivery, `sync` and `read` all go through it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from unilog.backends import Backend
from unilog.delivery.throttle import Throttle
from unilog.journal import media
from unilog.journal.reader import Reader
from unilog.journal.rewinds import Rewind, surviving
from unilog.loggables import Record
from unilog.util.notices import Notices


class RecordReader:
    """Always starts at the journal's beginning, leaving out what `cuts` took back.

    It stops at a rewind that is not among `cuts`, and adds it. A new feed must then take over.
    """

    def __init__(self, folder: Path, settings: Backend, cuts: Sequence[Rewind], notices: Notices) -> None:
        self.cuts = list(cuts)
        self.outdated = False
        self.restated = 0  # rises with each line that may have changed the run's tags or status
        self._reader = Reader(folder, notices=notices)
        self._throttle = Throttle(settings, functools.partial(media.load, folder))
        self._step = 0

    @property
    def offset(self) -> int:
        return self._reader.offset

    @property
    def total_steps(self) -> int | None:
        return self._throttle.total_steps

    def read(self, limit: int | None = None) -> list[Record] | None:
        """The records of the next lines. None when there are no more lines for now."""
        found = None if self.outdated else self._reader.read(limit)
        if found is None:
            return None
        records: list[Record] = []
        feed, cuts = self._throttle.feed, self.cuts
        for offset, entry in found:
            if entry["t"] == "scalars" and "at" not in entry:
                self._step = entry["step"]
            elif entry["t"] in ("start", "seek", "end"):
                self.restated += 1
            elif entry["t"] == "rewind" and not (cuts and offset <= cuts[-1].offset):
                cuts.append(Rewind.of(offset, entry))
                self.outdated, self._reader.offset = True, offset
                break
            if cuts:
                self._feed_surviving(offset, entry, records)
            else:
                feed(offset, entry, records)
        return records

    def _feed_surviving(self, offset: int, entry: object, records: list[Record]) -> None:
        kept = surviving(self.cuts, offset, entry)
        assert isinstance(entry, dict)
        if kept is None or (kept["t"] == "start" and surviving(self.cuts, offset, {**kept, "t": "flush"}) is None):
            if entry["t"] == "media" and "at" not in entry and entry["step"] <= self._step:
                return  # taken back by name, from a step that stands
            kept = {"t": "undone", "step": entry.get("at", entry["step"]), "epoch": 0, "time": 0.0}
        self._throttle.feed(offset, kept, records)

    def flush(self) -> list[Record]:
        """What a ``flush`` line at this offset would give. For a run that died, or is still going."""
        records: list[Record] = []
        line = {"t": "flush", "step": self._step, "epoch": 0, "time": 0.0}
        if self.cuts:
            self._feed_surviving(self.offset, line, records)
        else:
            self._throttle.feed(self.offset, line, records)
        return records

    def batches(self, limit: int, flush: bool) -> Iterator[list[Record]]:
        while (records := self.read(limit)) is not None:
            yield records
        if flush:
            yield self.flush()
