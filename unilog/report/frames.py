"""Packs a run's pictures and texts, which the page shows a step at a time."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Generic, TypeVar

from unilog.loggables import Image, Text
from unilog.reading.thinning import coarse_to_fine
from unilog.report.data import Passage, Picture
from unilog.report.pools import BASE64, Files
from unilog.util.text import shorten

Logged = TypeVar("Logged")
Frame = TypeVar("Frame")

_MOST = 300  # of one series
_ENTRY_BYTES = 130
_TEXT_LENGTH = 4_000
_SMALL_PICTURE = 24_000  # bytes, up to which none is reduced
_AMPLE = 300_000  # bytes for a series, from which on reduced pictures get the longer side
_SHORT_SIDE = 384
_LONG_SIDE = 768


@dataclass
class Packed(Generic[Frame]):
    series: dict[str, list[Frame]]
    size: float = 0
    unreadable: Counter[str] = field(default_factory=Counter)


def pack_pictures(logged: Mapping[str, Sequence[tuple[int, Image]]], room: float, files: Files) -> Packed[Picture]:
    """A large picture is reduced, unless there is room for all at its size."""
    count = sum(min(len(pictures), _MOST) for pictures in logged.values())
    whole_up_to = max(_SMALL_PICTURE, room / BASE64 / max(count, 1))
    side = _LONG_SIDE if room >= _AMPLE * len(logged) else _SHORT_SIDE

    def pack(step: int, image: Image, left: float) -> tuple[Picture, float] | None:
        reduced = len(image.data) > whole_up_to
        data = _reduced(image, side) if reduced else image.data
        if (size := files.cost(data) + _ENTRY_BYTES) > left:
            return None
        return Picture(step, files.add(data), len(data), reduced), size

    return _pack(logged, room, pack)


def pack_texts(logged: Mapping[str, Sequence[tuple[int, Text]]], room: float) -> Packed[Passage]:
    def pack(step: int, value: Text, left: float) -> tuple[Passage, float] | None:
        text = shorten(value.text, _TEXT_LENGTH)
        size = len(text.encode()) + _ENTRY_BYTES
        return (Passage(step, text), size) if size <= left else None

    return _pack(logged, room, pack)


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
    rounds = zip_longest(*(coarse_to_fine(len(values)) for values in logged.values()))
    for indices in islice(rounds, _MOST):
        yield from ((name, index) for name, index in zip(logged, indices, strict=True) if index is not None)


def _reduced(image: Image, side: int) -> bytes:
    picture = image.to_pil()
    picture.thumbnail((side, side))
    picture.save(buffer := io.BytesIO(), "WEBP", quality=80, method=2)
    return buffer.getvalue()
