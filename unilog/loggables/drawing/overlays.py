"""Draws masks and boxes over a picture."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import PIL.Image
import PIL.ImageDraw

from unilog.loggables.classes import Classes
from unilog.loggables.device import Array
from unilog.loggables.drawing import basics
from unilog.loggables.drawing.basics import LINE, MARGIN, PAPER, colour_of, label, sheet, write
from unilog.loggables.overlays import Boxes, Mask

_LEAST_SIDE = 256  # to which a small picture is enlarged, so that labels fit
_COLUMNS = 3
_LABELLED = 30  # boxes in a panel; more labels would hide the picture
_BACKGROUNDS = ("background", "__background__", "bg")


def panels(
    base: PIL.Image.Image, masks: Mapping[str, Mask], boxes: Mapping[str, Boxes], classes: Classes
) -> PIL.Image.Image:
    """The picture once for each name, under that name, and a key of the classes that occur."""
    scale = math.ceil(_LEAST_SIDE / max(base.size))
    width, height = base.width * scale, base.height * scale
    base = base.convert("RGB").resize((width, height), PIL.Image.Resampling.NEAREST)
    names = list(dict.fromkeys([*masks, *boxes]))
    across, down = max(width, 80) + MARGIN, height + LINE + MARGIN
    whole, pen = sheet(MARGIN + across * min(len(names), _COLUMNS), 4 + down * math.ceil(len(names) / _COLUMNS))
    met: set[int] = set()
    for index, name in enumerate(names):
        panel = base.copy()
        if name in masks:
            met |= _tint(panel, masks[name].to_numpy(), classes)
        if name in boxes:
            _frame(panel, boxes[name], scale, classes)
            met.update(boxes[name].labels or ())
        left, top = MARGIN + index % _COLUMNS * across, 4 + index // _COLUMNS * down
        write(pen, left, top + LINE / 2, label(name, across // 8))
        whole.paste(panel, (left, top + LINE))
    return basics.with_key(whole, [(number, _name(number, classes)) for number in sorted(met)], 4 + LINE)


def _name(number: int, classes: Classes) -> str:
    return label(classes.get(number, str(number)))


def _tint(panel: PIL.Image.Image, numbers: Array, classes: Classes) -> set[int]:
    """Returns the classes that it has coloured. Class 0 stays clear, unless it is named as something else."""
    first = 1 if classes.get(0, "0").lower() in ("0", *_BACKGROUNDS) else 0
    met = [number for number in np.unique(numbers).tolist() if number >= first]
    colours = np.zeros((numbers.max() + 2, 4), np.uint8)  # the last is for -1
    for number in met:
        colours[number] = (*colour_of(number), 140)
    layer = PIL.Image.fromarray(colours[numbers]).resize(panel.size, PIL.Image.Resampling.NEAREST)
    panel.paste(layer, mask=layer)
    return set(met)


def _frame(panel: PIL.Image.Image, boxes: Boxes, scale: int, classes: Classes) -> None:
    pen = PIL.ImageDraw.Draw(panel)
    thickness = max(2, max(panel.size) // 300)
    for index, box in enumerate(boxes.boxes):
        left, top, right, bottom = (corner * scale for corner in box)
        colour = colour_of(boxes.labels[index] if boxes.labels else 0)
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour, width=thickness)
        words = [_name(boxes.labels[index], classes)] if boxes.labels else []
        words += [f"{boxes.scores[index]:.2f}"] if boxes.scores else []
        if words and len(boxes.boxes) <= _LABELLED:
            width = basics.width_of([" ".join(words)]) + 6
            left, top = max(min(left, panel.width - width), 0), max(top - 16, 0)
            pen.rectangle((left, top, left + width, top + 16), colour)
            write(pen, left + 3, top + 8, " ".join(words), colour=PAPER)
