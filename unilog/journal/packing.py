"""Packs a line's numbers, so that their series are named once and each takes four or eight bytes. Pure."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from unilog.journal import lines
from unilog.journal.blocks import Block, Matrix, Names
from unilog.journal.entries import Entry, NamesLine, Packed, Scalars, encode

Located = tuple[int, Entry | Block]
"""A line or a block of lines, and the offset at which it begins."""
Unpacking = tuple[int, Entry | Packed, Names]
"""A line as it is stored, after its offset. One of numbers comes with its names."""

FEWEST_PACKED = 4  # numbers on a line; fewer are hardly longer as text
_FEWEST_IN_BLOCK = 24  # numbers; fewer are folded sooner one line at a time
_NAMED_EVERY = 2**20  # bytes, so that a damaged line of names takes no more than that with it
_MOST_REMEMBERED = 1_000
_PACKED_FIELDS = ("names", "f4", "f8", "wide")


class Packer:
    """Encodes lines for the end of a journal. After lines were not written, a new one must take over."""

    def __init__(self, format: int) -> None:
        self._format = format  # of the attempt; what is added to an earlier release's stays in that one's format
        self._named: dict[Names, tuple[int, int]] = {}  # the offset and length of each line of names

    def pack(self, entries: Sequence[Entry], offset: int) -> Iterator[tuple[Unpacking | None, bytes]]:
        """Each line to write from `offset` on, after what it is. That is None for a line of names."""
        for names, together in itertools.groupby(entries, names_of):
            group = list(together)
            stored: Sequence[Entry | Packed] = group
            if len(names) >= FEWEST_PACKED and self._format >= 2:
                at, naming = self.name(names, offset)
                if naming:
                    yield None, naming
                    offset += len(naming)
                stored = _packed(cast(list[Scalars], group), len(names), at)
            for line in stored:
                if line["t"] == "start":
                    self._format = line["format"]
                encoded = encode(line)
                yield (offset, line, names), encoded
                offset += len(encoded)

    def name(self, names: Names, offset: int) -> tuple[int, bytes]:
        """Where the line that lists `names` lies. If that is `offset`, the line comes too, and must be written."""
        at, length = self._named.get(names, (0, 0))
        if length and offset - at < max(_NAMED_EVERY, 100 * length):
            return at, b""
        if len(self._named) >= _MOST_REMEMBERED:
            self._named.clear()
        line: NamesLine = {"t": "names", "names": names}
        encoded = encode(line)
        self._named[names] = (offset, len(encoded))
        return offset, encoded


def names_of(line: Entry) -> Names:
    return tuple(line["values"]) if line["t"] == "scalars" else ()


def _packed(group: list[Scalars], width: int, names_at: int) -> list[Packed]:
    values = _matrix(group, width)
    narrow, is_wide = narrowed(values)
    f4, f8 = narrow[~is_wide].tobytes(), values[is_wide].astype("<f8").tobytes()
    masks = np.packbits(is_wide, axis=1)
    packed: list[Any] = []
    at4 = at8 = 0
    for row, (line, wide) in enumerate(zip(group, is_wide.sum(axis=1).tolist(), strict=True)):
        one: dict[str, object] = {"t": "packed", "step": 0, "names": names_at, **line}  # a fork relies on this order
        one["t"] = "packed"
        del one["values"]
        if wide < width:
            one["f4"] = f4[at4 : (at4 := at4 + 4 * (width - wide))]
        if wide:
            one["f8"] = f8[at8 : (at8 := at8 + 8 * wide)]
        if 0 < wide < width:
            one["wide"] = masks[row].tobytes()
        packed.append(one)
    return packed


def narrowed(values: Matrix) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """The values as float32, and which of them that does not hold to the bit."""
    with np.errstate(all="ignore"):
        narrow = values.astype("<f4")
        return narrow, narrow.astype(np.float64).view(np.uint64) != values.view(np.uint64)


def _matrix(group: Sequence[Scalars], width: int) -> Matrix:
    numbers = itertools.chain.from_iterable(line["values"].values() for line in group)
    return np.fromiter(numbers, np.float64, len(group) * width).reshape(len(group), width)


def check(line: Packed, names: Names) -> None:
    """Raises ValueError unless the line has one number for each name."""
    narrow, wide = len(line.get("f4", b"")) / 4, len(line.get("f8", b"")) / 8
    is_whole = narrow + wide == len(names) and narrow % 1 == 0
    if is_whole and narrow and wide:
        mask = line.get("wide", b"")
        spare = 8 * len(mask) - len(names)
        is_whole = 0 <= spare < 8 and (int.from_bytes(mask, "big") >> spare).bit_count() == wide
    if not is_whole:
        raise ValueError("its numbers do not fit their names")


def unpack(found: Sequence[Unpacking]) -> list[Located]:
    """The lines with their numbers by name. Those of consecutive steps with the same names become a block."""
    located: list[Located] = []
    for (kind, names), together in itertools.groupby(found, lambda one: (one[1]["t"], one[2])):
        group: list[Any] = list(together)
        if kind == "packed":
            _add_numbers(located, group, _unpacked([line for _, line, _ in group], len(names)))
        elif len(group) > 2 and len(group) * len(names) >= _FEWEST_IN_BLOCK:
            _add_numbers(located, group, _matrix([line for _, line, _ in group], len(names)))
        else:
            located += [(offset, line) for offset, line, _ in group]
    return located


def _unpacked(group: Sequence[Packed], width: int) -> Matrix:
    f4 = np.frombuffer(b"".join([line.get("f4", b"") for line in group]), "<f4")
    f8 = np.frombuffer(b"".join([line.get("f8", b"") for line in group]), "<f8")
    with np.errstate(invalid="ignore"):
        if not len(f4) or not len(f8):
            return (f4 if len(f4) else f8).astype(np.float64).reshape(len(group), width)
        none, every = bytes(-(-width // 8)), b"\xff" * -(-width // 8)
        masks = [(line["wide"] if line.get("f8") else none) if line.get("f4") else every for line in group]
        bits = np.frombuffer(b"".join(masks), np.uint8).reshape(len(group), -1)
        is_wide = np.unpackbits(bits, axis=1, count=width).view(bool)
        values = np.empty(is_wide.shape)
        values[is_wide] = f8
        values[~is_wide] = f4
    return values


def _add_numbers(located: list[Located], group: Sequence[tuple[int, Any, Names]], values: Matrix) -> None:
    offsets, stored, (names, *_) = zip(*group, strict=True)
    steps = [line["step"] if lines.is_plain(line) else -1 for line in stored]
    cuts = [row for row in range(1, len(steps)) if not 0 <= steps[row - 1] < steps[row]]
    for start, stop in itertools.pairwise([0, *cuts, len(steps)]):
        rows = stored[start:stop]
        if len(rows) > 2 and len(rows) * len(names) >= _FEWEST_IN_BLOCK:
            epochs, times = [line["epoch"] for line in rows], [line["time"] for line in rows]
            weights = [line.get("weight", 1.0) for line in rows]
            places = (steps[start:stop], epochs, times, weights, list(offsets[start:stop]))
            located.append((offsets[start], Block(names, values[start:stop], *places)))
            continue
        for row, line in enumerate(rows, start):
            if line["t"] == "packed":
                line = {field: value for field, value in line.items() if field not in _PACKED_FIELDS}
                line.update(t="scalars", values=dict(zip(names, values[row].tolist(), strict=True)))
            located.append((offsets[row], line))


def each_line(located: Sequence[Located]) -> Iterator[tuple[int, Entry]]:
    """The lines, with those of a block one by one."""
    for offset, line in located:
        if isinstance(line, Block):
            yield from ((line.offsets[row], line.line(row)) for row in range(len(line)))
        else:
            yield offset, line
