"""The points that one stretch of the journal gives, as a file of NumPy columns.

A file is a sealed `Header`, and then blocks of bytes. Each block has a checksum, so one series can be read alone.
"""

from __future__ import annotations

import io
import itertools
import json
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unilog.journal.curves.replay import Replayed
from unilog.journal.curves.throttle import Throttle
from unilog.journal.folder import Stamp
from unilog.journal.marks import Mark, sealed, unsealed
from unilog.loggables import HParams, Record
from unilog.loggables.record import split

Column = Literal["steps", "epochs", "times", "values"]
TYPES: dict[Column, str] = {"steps": "<i8", "epochs": "<i8", "times": "<f8", "values": "<f8"}
_WIDTH = 8  # bytes of each of them

Stored = tuple[int, dict[str, object]]
"""A step, and a value that is no number as the journal has it."""


@dataclass(frozen=True, slots=True)
class Block:
    start: int
    """Counted from the header's end."""
    size: int
    crc32: int


@dataclass(frozen=True, slots=True)
class MediaBlock:
    """A JSON list of `Stored`."""

    block: int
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
    """Blocks are named by their place in `blocks`. Series with the same steps, epochs or times share those."""

    stretch: Stretch
    blocks: list[Block]
    curves: dict[str, dict[Column, int]]
    media: dict[str, MediaBlock]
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
        return self.header.blocks[self.header.curves[name]["values"]].size // _WIDTH

    def moment_blocks(self, name: str) -> list[int]:
        """Those with a curve's steps, epochs and times."""
        return [block for column, block in self.header.curves.get(name, {}).items() if column != "values"]

    def read_into(self, name: str, column: Column, target: NDArray[Any]) -> None:
        self._fill(self.header.curves[name][column], target.data.cast("B"))

    def column(self, name: str, column: Column) -> NDArray[Any]:
        return np.frombuffer(self._bytes(self.header.curves[name][column]), TYPES[column])

    def media(self, name: str) -> list[Stored]:
        return [(step, value) for step, value in json.loads(self._bytes(self.header.media[name].block))]

    def state(self) -> Replayed[Throttle]:
        try:
            return unsealed(Replayed[Throttle], bytes(self._bytes(self.header.state)))
        except ValueError:
            raise BrokenSegmentError(self) from None

    def _bytes(self, number: int) -> bytearray:
        data = bytearray(self.header.blocks[number].size)
        self._fill(number, memoryview(data))
        return data

    def _fill(self, number: int, target: memoryview) -> None:
        block = self.header.blocks[number]
        try:
            with self._open() as file:
                file.seek(self._base + block.start)
                size = file.readinto(target)
        except OSError:
            raise BrokenSegmentError(self) from None
        if size != block.size or zlib.crc32(target) != block.crc32:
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
        # For each record:
        self._steps = array("q")
        self._epochs = array("q")
        self._times = array("d")
        self._sizes = array("q")
        # For each point:
        self._series = array("q")
        self._values = array("d")

    def add(self, records: Iterable[Record]) -> None:
        """Their media must not have been loaded."""
        number_of = self._numbers.__getitem__
        for record in records:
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

    def encoded(self, stretch: Stretch, state: Replayed[Throttle]) -> bytes:
        contents: dict[bytes, int] = defaultdict(itertools.count().__next__)
        curves = {
            name: {column: contents[data] for column, data in columns.items()}
            for name, columns in self._curves().items()
        }
        media = {
            name: MediaBlock(contents[json.dumps(values).encode()], len(values), _kinds(values))
            for name, values in self._media.items()
        }
        state_block = contents[sealed(Replayed[Throttle], state)]
        starts = itertools.accumulate(map(len, contents), initial=0)
        blocks = [Block(start, len(data), zlib.crc32(data)) for start, data in zip(starts, contents, strict=False)]
        return b"".join([sealed(Header, Header(stretch, blocks, curves, media, state_block)), *contents])

    def _curves(self) -> dict[str, dict[Column, bytes]]:
        curves: dict[str, dict[Column, bytes]] = defaultdict(lambda: dict.fromkeys(TYPES, b""))
        if (begun := self._begun) is not None:
            for name in begun.header.curves:
                curves[name] = {column: begun.column(name, column).tobytes() for column in TYPES}
        series = np.array(self._series)
        records = np.repeat(np.arange(len(self._sizes)), self._sizes)
        by_series = np.split(np.argsort(series, kind="stable"), np.cumsum(np.bincount(series)))
        columns: dict[Column, Sequence[float]] = {
            "steps": self._steps,
            "epochs": self._epochs,
            "times": self._times,
            "values": self._values,
        }
        for column, numbers in columns.items():
            whole = np.array(numbers, TYPES[column])
            of_points = whole if column == "values" else whole[records]
            for name, points in zip(self._numbers, by_series, strict=False):
                curves[name][column] += of_points[points].tobytes()
        return curves


def _kinds(values: Sequence[Stored]) -> set[str]:
    return {str(value.get("kind")) for _, value in values}
