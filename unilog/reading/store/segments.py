"""The points that one stretch of the journal gives, as a file of NumPy columns.

A file is a sealed `Header`, and then chunks of bytes. Each chunk has a checksum, so one series can be read alone.
"""

from __future__ import annotations

import io
import itertools
import json
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unilog.journal.blocks import Block, Names
from unilog.journal.curves.replay import Replayed
from unilog.journal.curves.throttle import Throttle
from unilog.journal.folder import Stamp
from unilog.journal.marks import Mark, sealed, unsealed
from unilog.journal.packing import narrowed
from unilog.loggables import HParams, Record
from unilog.loggables.record import split

Column = Literal["steps", "epochs", "times", "values"]
TYPES: dict[Column, str] = {"steps": "<i8", "epochs": "<i8", "times": "<f8", "values": "<f8"}
_WIDTH = 8  # bytes of each of them. Values take half of that where float32 holds all of a column's

Stored = tuple[int, dict[str, object]]
"""A step, and a value that is no number as the journal has it."""


@dataclass(frozen=True, slots=True)
class Chunk:
    start: int
    """Counted from the header's end."""
    size: int
    crc32: int


@dataclass(frozen=True, slots=True)
class MediaChunk:
    """A JSON list of `Stored`."""

    chunk: int
    count: int
    kinds: set[str]


@dataclass(frozen=True)
class Stretch:
    """The lines from `start` to the offset of `mark`."""

    start: int
    mark: Mark
    is_settled: bool
    """Whether no step or window is open after them."""
    damaged: list[int]
    """The offsets of those that were skipped."""
    seen: int
    """How much of the journal its maker knew of."""
    stamp: Stamp | None


@dataclass(frozen=True)
class Header:
    """Chunks are named by their place in `chunks`. Series with the same steps, epochs or times share those."""

    stretch: Stretch
    chunks: list[Chunk]
    curves: dict[str, dict[Column, int]]
    media: dict[str, MediaChunk]
    state: int
    """The reader's, from which the next stretch goes on."""


class BrokenSegmentError(Exception):
    """Its file is damaged, or has been replaced or removed since its header was read."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment


class Segment:
    def __init__(self, source: Path | bytes) -> None:
        """Reads only the header. Raises OSError or ValueError if that is not whole."""
        self.source = source
        with self._open() as file:
            self.header = unsealed(Header, file.readline() + file.readline())
            self._base = file.tell()
        self.stretch = self.header.stretch

    def count(self, name: str) -> int:
        """How many points a curve has."""
        return self.header.chunks[self.header.curves[name]["steps"]].size // _WIDTH

    def moment_chunks(self, name: str) -> list[int]:
        """Those with a curve's steps, epochs and times."""
        return [chunk for column, chunk in self.header.curves.get(name, {}).items() if column != "values"]

    def read_into(self, name: str, column: Column, target: NDArray[Any]) -> None:
        number = self.header.curves[name][column]
        if self.header.chunks[number].size == target.nbytes:
            self._fill(number, target.data.cast("B"))
        else:
            target[:] = np.frombuffer(self._bytes(number), "<f4")

    def column(self, name: str, column: Column) -> NDArray[Any]:
        whole = np.empty(self.count(name), TYPES[column])
        self.read_into(name, column, whole)
        return whole

    def media(self, name: str) -> list[Stored]:
        return [(step, value) for step, value in json.loads(self._bytes(self.header.media[name].chunk))]

    def state(self) -> Replayed[Throttle]:
        try:
            return unsealed(Replayed[Throttle], bytes(self._bytes(self.header.state)))
        except ValueError:
            raise BrokenSegmentError(self) from None

    def _bytes(self, number: int) -> bytearray:
        data = bytearray(self.header.chunks[number].size)
        self._fill(number, memoryview(data))
        return data

    def _fill(self, number: int, target: memoryview) -> None:
        chunk = self.header.chunks[number]
        try:
            with self._open() as file:
                file.seek(self._base + chunk.start)
                size = file.readinto(target)
        except OSError:
            raise BrokenSegmentError(self) from None
        if size != chunk.size or zlib.crc32(target) != chunk.crc32:
            raise BrokenSegmentError(self)

    def _open(self) -> io.BufferedIOBase:
        return self.source.open("rb") if isinstance(self.source, Path) else io.BytesIO(self.source)


class Draft:
    """A segment in the making: the points of the one that it continues, and then those of records."""

    def __init__(self, begun: Segment | None = None) -> None:
        self._begun = begun
        self._media: dict[str, list[Stored]] = defaultdict(list)
        if begun is not None:
            self._media.update({name: begun.media(name) for name in begun.header.media})
        self._numbers: dict[str, int] = defaultdict(itertools.count().__next__)
        self._blocks: dict[Names, list[tuple[int, Block]]] = defaultdict(list)  # each after its first record's number
        # For each record:
        self._steps = array("q")
        self._epochs = array("q")
        self._times = array("d")
        self._sizes = array("q")
        # For each point:
        self._series = array("q")
        self._values = array("d")

    def add(self, records: Iterable[Record | Block]) -> None:
        """Their media must not have been loaded."""
        number_of = self._numbers.__getitem__
        for record in records:
            if isinstance(record, Block):
                self._add_block(record)
                continue
            numbers, objects = split(record)
            self._steps.append(record.step)
            self._epochs.append(record.epoch)
            self._times.append(record.time)
            self._sizes.append(len(numbers))
            self._series.fromlist(list(map(number_of, numbers)))
            self._values.fromlist(list(numbers.values()))
            for name, value in objects.items():
                if not isinstance(value, HParams):
                    self._media[name].append((record.step, value))

    def _add_block(self, block: Block) -> None:
        if block.names not in self._blocks:
            deque(map(self._numbers.__getitem__, block.names), maxlen=0)
        self._blocks[block.names].append((len(self._sizes), block))
        self._steps.fromlist(block.steps)
        self._epochs.fromlist(block.epochs)
        self._times.fromlist(block.times)
        self._sizes.fromlist([0] * len(block))

    def encoded(self, stretch: Stretch, state: Replayed[Throttle]) -> bytes:
        contents: dict[bytes, int] = defaultdict(itertools.count().__next__)
        curves = {
            name: {column: contents[data] for column, data in columns.items()} for name, columns in self._curves()
        }
        media = {
            name: MediaChunk(contents[json.dumps(values).encode()], len(values), _kinds(values))
            for name, values in self._media.items()
        }
        state_chunk = contents[sealed(Replayed[Throttle], state)]
        starts = itertools.accumulate(map(len, contents), initial=0)
        chunks = [Chunk(start, len(data), zlib.crc32(data)) for start, data in zip(starts, contents, strict=False)]
        return b"".join([sealed(Header, Header(stretch, chunks, curves, media, state_chunk)), *contents])

    def _curves(self) -> Iterator[tuple[str, dict[Column, bytes]]]:
        """Series that were logged together share the work of ordering their points, and the bytes of their places."""
        begun = self._begun.header.curves if self._begun else {}
        pieces = self._pieces()
        places: dict[Column, NDArray[Any]] = {
            "steps": np.array(self._steps, TYPES["steps"]),
            "epochs": np.array(self._epochs, TYPES["epochs"]),
            "times": np.array(self._times, TYPES["times"]),
        }
        shared: dict[object, tuple[NDArray[np.intp], dict[Column, bytes]]] = {}
        for name in {**begun, **self._numbers}:
            earlier = self._begun if name in begun else None
            key = (earlier and tuple(earlier.moment_chunks(name)), *(one.key for one in pieces[name]))
            if key not in shared:
                records = np.concatenate([np.empty(0, np.intp), *(one.records for one in pieces[name])])
                order = np.argsort(records, kind="stable")
                own = {column: _after(earlier, name, column, of[records[order]]) for column, of in places.items()}
                shared[key] = (order, {column: numbers.tobytes() for column, numbers in own.items()})
            order, columns = shared[key]
            values = np.concatenate([np.empty(0), *(one.values for one in pieces[name])])[order]
            yield name, {**columns, "values": _narrowest(_after(earlier, name, "values", values))}

    def _pieces(self) -> dict[str, list[_Piece]]:
        pieces: dict[str, list[_Piece]] = defaultdict(list)
        series = np.array(self._series, np.min_scalar_type(len(self._numbers)))
        records = np.repeat(np.arange(len(self._sizes)), self._sizes)
        values = np.array(self._values)
        by_series = np.split(np.argsort(series, kind="stable"), np.cumsum(np.bincount(series)))
        for name, points in zip(self._numbers, by_series, strict=False):
            pieces[name].append(_Piece(records[points].tobytes(), records[points], values[points]))
        for number, (names, blocks) in enumerate(self._blocks.items()):
            records = np.concatenate([np.arange(first, first + len(block)) for first, block in blocks])
            columns = np.empty((len(names), len(records)))
            np.concatenate([block.values.T for _, block in blocks], axis=1, out=columns)
            for name, column in zip(names, columns, strict=True):
                pieces[name].append(_Piece(number, records, column))
        return pieces


class _Piece(NamedTuple):
    """Some of a series' points. Pieces with the same `key` are of the same records."""

    key: object
    records: NDArray[np.intp]
    values: NDArray[np.float64]


def _after(earlier: Segment | None, name: str, column: Column, numbers: NDArray[Any]) -> NDArray[Any]:
    return numbers if earlier is None else np.concatenate([earlier.column(name, column), numbers])


def _narrowest(values: NDArray[np.float64]) -> bytes:
    narrow, is_wide = narrowed(values)
    return values.astype(TYPES["values"]).tobytes() if is_wide.any() else narrow.tobytes()


def _kinds(values: Sequence[Stored]) -> set[str]:
    return {str(value.get("kind")) for _, value in values}
