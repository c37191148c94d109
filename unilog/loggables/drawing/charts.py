"""Draws a confusion matrix, and curves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image

from unilog.loggables.device import Array
from unilog.loggables.drawing import basics
from unilog.loggables.drawing.basics import INK, LINE, MARGIN, PAPER, label, sheet, width_of, write, write_upwards

_DEEPEST = np.array([16, 66, 148])
_GRID = (226, 230, 236)
_SIDE = 400
_SMOOTH = 3  # lines are drawn this much larger, and then reduced


def matrix(classes: Sequence[str], counts: Array) -> PIL.Image.Image:
    """Cells have their counts where there is room, and classes their names."""
    size = len(classes)
    needed = width_of([str(counts.max())]) + 8
    cell = max(needed, LINE + 4, 280 // size) if size * needed <= 1_200 and size <= 40 else max(1, 1_000 // size)
    named = range(0, size, math.ceil((LINE - 4) / cell))
    names = [label(classes[index]) for index in named]
    left = MARGIN + LINE + width_of(names) + 8
    top = MARGIN + LINE + 4
    bottom = top + size * cell
    lying = width_of(names) + 4 <= cell
    total = int(counts.sum())
    title = f"{np.trace(counts) / max(total, 1):.1%} of {total:,} right"
    picture, pen = sheet(
        left + max(size * cell, width_of([title])) + MARGIN,
        bottom + (LINE if lying else width_of(names) + 8) + LINE + MARGIN,
    )

    depth = np.sqrt(counts / counts.sum(1, keepdims=True).clip(min=1))  # so that rare mistakes show
    shades = np.rint(250 + depth[..., None] * (_DEEPEST - 250)).astype(np.uint8)
    picture.paste(PIL.Image.fromarray(shades.repeat(cell, 0).repeat(cell, 1)), (left, top))
    for row, column in np.argwhere(counts).tolist() if cell >= max(needed, LINE) else ():
        ink = PAPER if depth[row, column] > 0.55 else INK
        write(pen, left + (column + 0.5) * cell, top + (row + 0.5) * cell, str(counts[row, column]), "mm", ink)
    for index, name in zip(named, names, strict=True):
        middle = index * cell + cell // 2
        write(pen, left - 6, top + middle, name, "rm")
        if lying:
            write(pen, left + middle, bottom + LINE * 0.6, name, "mm")
        else:
            write_upwards(picture, left + middle, bottom + 6, name)
    write(pen, left, MARGIN + LINE / 2, title)
    write(pen, (left + picture.width - MARGIN) / 2, picture.height - MARGIN - LINE / 3, "guess", "mm")
    write_upwards(picture, MARGIN + 4, (top + bottom - width_of(["truth"])) // 2, "truth")
    return picture


class Line(NamedTuple):
    """A class's curve."""

    number: int
    name: str
    area: float
    x: Array
    y: Array


def curves(lines: Sequence[Line], axes: tuple[str, str], area: float, has_diagonal: bool) -> PIL.Image.Image:
    """Both axes go from 0 to 1. The key begins with the worst class."""
    left = MARGIN + LINE + 32
    top = MARGIN + LINE + 4
    picture, pen = sheet(left + _SIDE + 2 * MARGIN, top + _SIDE + 2 * LINE + MARGIN + 4)
    picture.paste(_plot(lines, has_diagonal), (left - 2, top - 2))
    for tick in np.linspace(0, 1, 6):
        write(pen, left + tick * _SIDE, top + _SIDE + LINE * 0.7, f"{tick:g}", "mm")
        write(pen, left - 8, top + (1 - tick) * _SIDE, f"{tick:g}", "rm")
    title = f"{'mean ' * (len(lines) > 1)}area {area:.3f}" if lines else "no curve: it needs samples of both sides"
    write(pen, left, MARGIN + LINE / 2, title)
    write(pen, left + _SIDE / 2, picture.height - MARGIN - LINE / 3, axes[0], "mm")
    write_upwards(picture, MARGIN + 4, top + (_SIDE - width_of([axes[1]])) // 2, axes[1])
    key = [(one.number, f"{one.area:.3f}  {label(one.name)}") for one in sorted(lines, key=lambda one: one.area)]
    return basics.with_key(picture, key, top)


def _plot(lines: Sequence[Line], has_diagonal: bool) -> PIL.Image.Image:
    plot, pen = sheet((_SIDE + 4) * _SMOOTH, (_SIDE + 4) * _SMOOTH)

    def draw(x: object, y: object, colour: basics.Colour, width: int) -> None:
        points = (np.column_stack([np.asarray(x), 1 - np.asarray(y)]) * _SIDE + 2) * _SMOOTH
        pen.line(points.ravel().tolist(), colour, width * _SMOOTH)

    for tick in np.linspace(0, 1, 6):
        draw((0, 1), (tick, tick), _GRID, 1)
        draw((tick, tick), (0, 1), _GRID, 1)
    if has_diagonal:
        draw((0, 1), (0, 1), (170, 176, 186), 1)
    for line in lines:
        draw(line.x, line.y, basics.colour_of(line.number), 2 if len(lines) <= 20 else 1)
    return plot.reduce(_SMOOTH)
