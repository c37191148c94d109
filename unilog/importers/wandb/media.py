"""Reads W&B's tables, its charts of matrices and curves, and its pictures with overlays."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from unilog.backends.wandb.media import MATRIX_COLUMNS
from unilog.importers import decoding
from unilog.importers.decoding import Fetch
from unilog.loggables import ConfusionMatrix, Counted, Image, PRCurve, ROCCurve, Table, Value
from unilog.loggables.counts.curves import POINT_COLUMNS
from unilog.util import limits

CHART_WIDTHS = (len(MATRIX_COLUMNS), len(POINT_COLUMNS) + 2)


def table(path: str, fetch: Fetch) -> Table:
    stored = json.loads(fetch(path))
    return Table(stored["data"], stored["columns"])


def chart(path: str, fetch: Fetch) -> Counted | None:
    """The matrix or curve whose chart the table serves. None for any other table, or one that cannot be read."""
    try:
        stored = json.loads(fetch(path))
        for kind in (PRCurve, ROCCurve):
            if stored["columns"] == [*POINT_COLUMNS, *kind.axes]:
                return kind.of_table(stored["data"])
        if stored["columns"] != MATRIX_COLUMNS:
            return None
        counts = {(str(truth), str(guess)): count for truth, guess, count in stored["data"]}
        names = list(dict.fromkeys(name for pair in counts for name in pair))
        limits.check(len(names), limits.CLASSES, "classes")
        rows = [[counts.get((truth, guess), 0) for guess in names] for truth in names]
        matrix = ConfusionMatrix(counts=rows, classes=dict(enumerate(names)))
        matrix.tally()
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return matrix


def picture(medium: Mapping[str, Any], path: str, fetch: Fetch) -> Value:
    """The names of a mask's classes are no part of the row, so its classes are their numbers."""
    import PIL.Image

    plain = decoding.of_file(path, fetch)
    if not isinstance(plain, Image) or not any(map(medium.get, ("caption", "masks", "boxes"))):
        return plain
    masks = {
        name: np.asarray(PIL.Image.open(io.BytesIO(fetch(mask["path"])), formats=["PNG"]))
        for name, mask in medium.get("masks", {}).items()
    }
    classes = {number: str(number) for mask in masks.values() for number in np.unique(mask).tolist() if number != 255}
    boxes = {}
    for name, file in medium.get("boxes", {}).items():
        stored = json.loads(fetch(file["path"]))
        listed = stored["box_data"]
        labels = [int(box.get("class_id", 0)) for box in listed]
        classes = {label: str(label) for label in labels} | classes
        classes |= {int(number): text for number, text in stored.get("class_labels", {}).items()}
        scores = [next(iter((box.get("scores") or {}).values()), None) for box in listed]
        corners = [_corners(box, plain) for box in listed]
        boxes[name] = {"boxes": corners, "labels": labels, "scores": None if None in scores else scores}
    caption = decoding.text(str(medium["caption"])).text if medium.get("caption") else None
    return Image(plain.data, value_range=(0, 255), caption=caption, masks=masks, boxes=boxes, classes=classes or None)


def _corners(box: Mapping[str, Any], image: Image) -> list[float]:
    place = box["position"]
    if "middle" in place:
        (x, y), width, height = place["middle"], place["width"], place["height"]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    else:
        corners = [place[key] for key in ("minX", "minY", "maxX", "maxY")]
    scales = (1, 1) if box.get("domain") == "pixel" else (image.width, image.height)
    return [corner * scale for corner, scale in zip(corners, scales * 2, strict=True)]
