"""A run's points at one cadence: from the segments under ``cache/`` as far as they hold, and then from the journal.

A segment follows from the journal alone and is replaced in one move, so readers need no lock.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from unilog.journal import marks
from unilog.journal.curves.records import RecordReader
from unilog.journal.folder import journal_path, journal_size
from unilog.journal.marks import cache_folder, make_cache_folder
from unilog.journal.reader import tell_of_damage
from unilog.journal.summary import Summary
from unilog.reading.store.segments import TYPES, BrokenSegmentError, Column, Draft, MediaChunk, Segment, Stored, Stretch
from unilog.util.cadences import Cadences
from unilog.util.notices import Notices
from unilog.util.paths import inside, write_whole
from unilog.util.text import folder_name

T = TypeVar("T")
SEGMENT_BYTES = 2**23
"""Of the journal: some 20,000 steps of ten series. After a rewind, up to so much is read beyond what it took back."""


class Points:
    """Series are in the order of their first points, and points in the order in which a backend gets them."""

    def __init__(self, folder: Path, summary: Summary, every: int | str, notices: Notices) -> None:
        self._folder = folder
        self._summary = summary
        self._cadences = Cadences(every, own_axes=False)
        self._notices = notices
        self._name = folder_name(f"columns-{every}")
        self._rereads_files = True
        self._segments: list[Segment] = []
        self._assemble(self._stored())

    def curve_names(self) -> list[str]:
        return list({name: None for segment in self._segments for name in segment.header.curves})

    def count(self, name: str) -> int:
        return sum(segment.count(name) for segment in self._segments if name in segment.header.curves)

    def lie_together(self, name: str, other: str) -> bool:
        """Whether two curves' points have the same steps, epochs and times."""
        return all(segment.moment_chunks(name) == segment.moment_chunks(other) for segment in self._segments)

    def column(self, name: str, column: Column) -> NDArray[Any]:
        """A new array."""

        def read() -> NDArray[Any]:
            whole = np.empty(self.count(name), TYPES[column])
            rest = whole
            for segment in self._segments:
                if name in segment.header.curves:
                    segment.read_into(name, column, rest[: segment.count(name)])
                    rest = rest[segment.count(name) :]
            return whole

        return self._mending(read)

    def media_chunks(self) -> dict[str, list[MediaChunk]]:
        chunks: dict[str, list[MediaChunk]] = {}
        for segment in self._segments:
            for name, chunk in segment.header.media.items():
                chunks.setdefault(name, []).append(chunk)
        return chunks

    def media(self, name: str) -> list[Stored]:
        def read() -> list[Stored]:
            return [one for segment in self._segments if name in segment.header.media for one in segment.media(name)]

        return self._mending(read)

    def _mending(self, read: Callable[[], T]) -> T:
        """If a file fails, all are made anew, and this time kept in memory too."""
        try:
            return read()
        except BrokenSegmentError:
            self._rereads_files = False
            self._assemble([])
        return read()

    def _stored(self) -> list[Segment]:
        segments: list[Segment] = []
        offset = 0
        with suppress(OSError, ValueError):
            folder = cache_folder(self._folder, self._name)
            while offset < self._summary.offset and (not segments or _is_full(segments[-1].stretch)):
                segment = Segment(inside(folder, f"{len(segments)}.bin"))
                if self._was_edited_since(segment.stretch):
                    return []
                if segment.stretch.start != offset or not self._holds(segment.stretch):
                    break
                segments.append(segment)
                offset = segment.stretch.mark.offset
        return segments

    def _was_edited_since(self, stretch: Stretch) -> bool:
        """A journal that has changed without growing was not just appended to."""
        then = stretch.stamp
        now = self._summary.coverage.stamp
        return then is not None and now is not None and then.size == now.size and then != now

    def _holds(self, stretch: Stretch) -> bool:
        mark = stretch.mark
        return mark.offset <= self._summary.offset and mark.outlasts(self._summary.rewinds) and mark.is_in(self._folder)

    def _assemble(self, trusted: list[Segment]) -> None:
        self._segments = trusted
        while True:
            try:
                self._complete()
                break
            except BrokenSegmentError as error:
                del self._segments[self._segments.index(error.segment) :]
        for segment in self._segments:
            for offset in segment.stretch.damaged:
                tell_of_damage(journal_path(self._folder), offset, self._notices)

    def _complete(self) -> None:
        """Add the lines that the segments lack. What is still open after them comes last, and is never stored."""
        segments = self._segments
        limit = self._summary.offset
        if segments and segments[-1].stretch.mark.offset == limit and segments[-1].stretch.is_settled:
            return
        reader = RecordReader(self._folder, self._cadences, self._summary.rewinds, self._notices, dict, marked=False)
        if segments:
            reader.restore(segments[-1].stretch.mark, segments[-1].state())
        while reader.offset < limit:
            if not self._advance(reader):
                break
        if records := reader.flush():
            draft = Draft()
            draft.add(records)
            segments.append(Segment(draft.encoded(self._stretch(reader.offset, reader, []), reader.compact_state())))

    def _advance(self, reader: RecordReader) -> bool:
        """Fill the last segment, or a new one. False if the journal has been cut since the summary was taken."""
        segments = self._segments
        begun = segments[-1] if segments and not _is_full(segments[-1].stretch) else None
        began_at = reader.offset
        start = begun.stretch.start if begun else began_at
        draft = Draft(begun)
        while (records := reader.read_whole(min(start + SEGMENT_BYTES, self._summary.offset))) is not None:
            draft.add(records)
        if reader.offset == began_at:
            return False
        stretch = self._stretch(start, reader, begun.stretch.damaged if begun else [])
        data = draft.encoded(stretch, reader.compact_state())
        number = len(segments) - (begun is not None)
        has_grown = reader.offset - began_at >= marks.WORTH_STORING
        is_news = begun is None or _is_full(stretch) or stretch.is_settled or has_grown
        path = self._store(number, data) if is_news and reader.offset >= marks.WORTH_STORING else None
        segment = Segment(data)
        if path is not None and self._rereads_files and _is_full(stretch):  # the last file still changes
            segment.source = path
        segments[number:] = [segment]
        return True

    def _stretch(self, start: int, reader: RecordReader, damaged: Sequence[int]) -> Stretch:
        skipped = sorted({offset for offset in (*damaged, *reader.damaged) if offset >= start})
        coverage = self._summary.coverage
        return Stretch(start, reader.mark(), reader.state.is_settled, skipped, coverage.offset, coverage.stamp)

    def _store(self, number: int, data: bytes) -> Path | None:
        try:
            path = inside(make_cache_folder(self._folder, self._name), f"{number}.bin")
            if self._is_ahead(path):
                return None
            write_whole(path, data)
        except OSError:
            return None
        return path

    def _is_ahead(self, path: Path) -> bool:
        """Whether the file was made from more of the journal. Reading an earlier attempt must not undo it."""
        try:
            return self._summary.offset < Segment(path).stretch.seen <= journal_size(self._folder)
        except (OSError, ValueError):
            return False


def _is_full(stretch: Stretch) -> bool:
    return stretch.mark.offset - stretch.start >= SEGMENT_BYTES
