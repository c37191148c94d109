"""Packs a run's pictures, tables and texts, which the page shows a step at a time."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Generic, TypeVar

from unilog.loggables import Counted, Image, Table, Text, Value
from unilog.report.data import Cell, Passage, Picture, Sheet
from unilog.report.pools import BASE64, Files, text_cost
from unilog.util.text import shorten

Logged = TypeVar("Logged")
Frame = TypeVar("Frame")

_USUAL = 300  # pictures of one series, which should fit before any is kept at its full size
_ENTRY_BYTES = 130
_TEXT_LENGTH = 4_000
_SMALL_PICTURE = 24_000  # bytes, up to which none is reduced
_AMPLE = 300_000  # bytes for a series, from which on reduced pictures get the longer side
_SHORT_SIDE = 384
_LONG_SIDE = 768
_CELL_SIDE = 160
_ROWS = 100
_CELL_LENGTH = 1_000


@dataclass
class Packed(Generic[Frame]):
    series: dict[str, list[Frame]]
    size: float = 0
    unreadable: Counter[str] = field(default_factory=Counter)


def pack_pictures(
    logged: Mapping[str, Sequence[tuple[int, Image | Counted]]], room: float, files: Files
) -> Packed[Picture]:
    """Overlays, matrices and curves are drawn. A large picture is reduced, unless there is room for all at its size."""
    count = sum(min(len(pictures), _USUAL) for pictures in logged.values())
    whole_up_to = max(_SMALL_PICTURE, room / BASE64 / max(count, 1))
    side = _LONG_SIDE if room >= _AMPLE * len(logged) else _SHORT_SIDE

    def pack(step: int, value: Image | Counted, left: float) -> tuple[Picture, float] | None:
        image = value.drawn()
        caption = shorten(image.caption or "", _CELL_LENGTH)
        reduced = len(image.data) > whole_up_to
        data = _reduced(image, side) if reduced else image.data
        if (size := files.cost(data) + _ENTRY_BYTES + text_cost(caption)) > left:
            return None
        return Picture(step, files.add(data), len(data), reduced, caption), size

    return _pack(logged, room, pack)


def pack_texts(logged: Mapping[str, Sequence[tuple[int, Text]]], room: float) -> Packed[Passage]:
    def pack(step: int, value: Text, left: float) -> tuple[Passage, float] | None:
        text = shorten(value.text, _TEXT_LENGTH)
        size = text_cost(text) + _ENTRY_BYTES
        return (Passage(step, text, is_cut=text != value.text), size) if size <= left else None

    return _pack(logged, room, pack)


def pack_tables(logged: Mapping[str, Sequence[tuple[int, Table]]], room: float, files: Files) -> Packed[Sheet]:
    """Of a long table, its first rows. Fewer, if one table alone would not fit."""

    def pack(step: int, table: Table, left: float) -> tuple[Sheet, float] | None:
        rows = []
        size = _ENTRY_BYTES + sum(text_cost(name) + 1.0 for name in table.columns)
        for row in table.rows[:_ROWS]:
            cells = [_reduced(one.drawn(), _CELL_SIDE) if isinstance(one, Image) else _cell(one) for one in row]
            cost = sum(
                files.cost(one) + _ENTRY_BYTES if isinstance(one, bytes) else text_cost(one) + 1 for one in cells
            )
            if size + cost > left:
                break
            size += cost
            rows.append(
                [
                    Picture(step, files.add(cell), len(cell), True, getattr(given, "caption", None) or "")
                    if isinstance(cell, bytes)
                    else cell
                    for given, cell in zip(row, cells, strict=True)
                ]
            )
        is_enough = size <= left and (rows or not table.rows)
        return (Sheet(step, list(table.columns), rows, len(table.rows)), size) if is_enough else None

    return _pack(logged, room, pack)


def _cell(value: object) -> Cell:
    if isinstance(value, Value):
        return f"({type(value).__name__.lower()})"
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
        return value
    return shorten(str(value), _CELL_LENGTH)


def _pack(
    logged: Mapping[str, Sequence[tuple[int, Logged]]],
    room: float,
    pack: Callable[[int, Logged, float], tuple[Frame, float] | None],
) -> Packed[Frame]:
    """Until `pack` finds that what is left of the room is too little."""
    packed: Packed[Frame] = Packed({})
    chosen: dict[str, dict[int, Frame]] = {name: {} for name in logged}
    for name, index in _in_turn(logged):
        try:
            found = pack(*logged[name][index], room - packed.size)
        except (OSError, ValueError):
            packed.unreadable[name] += 1
            continue
        if found is None:
            break
        chosen[name][index], size = found
        packed.size += size
    packed.series = {name: [frames[index] for index in sorted(frames)] for name, frames in chosen.items()}
    return packed


def _in_turn(logged: Mapping[str, Sequence[object]]) -> Iterator[tuple[str, int]]:
    """Every series' last value, then every series' first, then those between."""
    for indices in zip_longest(*(_evenly(len(values)) for values in logged.values())):
        yield from ((name, index) for name, index in zip(logged, indices, strict=True) if index is not None)


def _evenly(length: int) -> list[int]:
    """Any beginning of this order covers the whole, and holds the same steps for runs of different lengths."""
    return sorted(range(length), key=lambda index: (index != length - 1, f"{index:032b}"[::-1]))


def _reduced(image: Image, side: int) -> bytes:
    picture = image.to_pil()
    picture.thumbnail((side, side))
    picture.save(buffer := io.BytesIO(), "WEBP", quality=80, method=2)
    return buffer.getvalue()
