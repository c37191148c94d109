"""Consecutive steps of the same series as one array, so that the work for each value is NumPy's. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from unilog.journal import lines
from unilog.journal.entries import Scalars
from unilog.journal.lines import Moment

if TYPE_CHECKING:
    Matrix = NDArray[np.float64]
else:
    Matrix = Annotated[Any, PlainValidator(np.array), PlainSerializer(np.ndarray.tolist, list[list[float]])]

Names = tuple[str, ...]
Part = tuple[dict[str, float], float]
"""Values, and a number that they share: their weight or their step."""


@dataclass(slots=True)
class Block:
    """A row for each step, and a column for each series. It stands for plain lines on rising steps of the axis."""

    names: Names
    values: Matrix
    steps: list[int]
    epochs: list[int]
    times: list[float]
    weights: list[float]
    offsets: list[int]
    """Where each row's line begins. A part of a block also has that of the row after it, which completes its last."""

    def __len__(self) -> int:
        return len(self.steps)

    def part(self, start: int, stop: int) -> Block:
        rows = slice(start, stop)
        places = (self.steps[rows], self.epochs[rows], self.times[rows], self.weights[rows])
        return Block(self.names, self.values[rows], *places, self.offsets[start : stop + 1])

    def moment(self, row: int) -> Moment:
        return Moment(self.steps[row], self.epochs[row], self.times[row])

    def row(self, row: int) -> dict[str, float]:
        return dict(zip(self.names, self.values[row].tolist(), strict=True))

    def line(self, row: int) -> Scalars:
        return lines.scalars(self.moment(row), self.row(row), self.weights[row])


def alike(pieces: Iterable[Part | Block]) -> Iterator[tuple[Names, list[Part | Block]]]:
    """The pieces in groups with the same names. Each name's values stay in their order."""
    groups: dict[Names, list[Part | Block]] = {}
    taken: set[str] = set()
    for piece in pieces:
        names = piece.names if isinstance(piece, Block) else tuple(piece[0])
        if (group := groups.get(names)) is None:
            if not taken.isdisjoint(names):
                yield from groups.items()
                groups, taken = {}, set()
            group = groups[names] = []
            taken.update(names)
        group.append(piece)
    yield from groups.items()


def stacked(group: Sequence[Part | Block]) -> Matrix:
    """The rows of pieces with the same names."""
    arrays: list[Any] = []
    for piece in group:
        if isinstance(piece, Block):
            arrays.append(piece.values)
        elif arrays and isinstance(arrays[-1], list):
            arrays[-1].append(list(piece[0].values()))
        else:
            arrays.append([list(piece[0].values())])
    return np.concatenate(arrays, dtype=np.float64)
