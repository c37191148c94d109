"""Masks and boxes in W&B's form, as those of unilog's `Image`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unilog import loggables
from unilog.loggables.media import annotated


@dataclass
class Overlaid:
    """What lies over one picture. Boxes keep W&B's form until the picture's size is known."""

    masks: dict[str, object] = field(default_factory=dict)
    boxes: dict[str, list[Mapping[str, Any]]] = field(default_factory=dict)
    classes: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, masks: Any, boxes: Any, classes: Any) -> Overlaid:
        found = cls(
            classes=dict(classes) if isinstance(classes, Mapping) else {one["id"]: one["name"] for one in classes or ()}
        )
        for name, mask in (masks or {}).items():
            found.masks[name] = mask["mask_data"] if "mask_data" in mask else _read_mask(mask["path"])
            found.classes |= mask.get("class_labels") or {}
        for name, given in (boxes or {}).items():
            found.boxes[name] = list(given["box_data"])
            found.classes |= given.get("class_labels") or {}
        return found

    def over(self, picture: loggables.Image, caption: object) -> loggables.Image:
        is_relative = any(box.get("domain") != "pixel" for boxes in self.boxes.values() for box in boxes)
        size = (picture.width, picture.height) if is_relative else (1, 1)
        boxes = {name: _boxes(boxes, size) for name, boxes in self.boxes.items()}
        return annotated(picture, caption, self.masks or None, boxes or None, self._all_classes())

    def _all_classes(self) -> dict[int, str] | None:
        """W&B takes numbers that have no name."""
        if not self.classes:
            return None
        met = {int(box.get("class_id", 0)) for boxes in self.boxes.values() for box in boxes}
        met |= {
            int(number) for mask in self.masks.values() for number in np.unique(np.asarray(mask)) if 0 <= number < 255
        }
        return {number: str(number) for number in met} | {int(key): name for key, name in self.classes.items()}


def _boxes(boxes: list[Mapping[str, Any]], size: tuple[int, int]) -> dict[str, object]:
    scores = [next(iter((box.get("scores") or {}).values()), None) for box in boxes]
    return {
        "boxes": [_corners(box["position"], *((1, 1) if box.get("domain") == "pixel" else size)) for box in boxes],
        "labels": [int(box.get("class_id", 0)) for box in boxes],
        "scores": None if None in scores else scores,
    }


def _corners(position: Mapping[str, Any], width: int, height: int) -> list[float]:
    if "middle" in position:
        (x, y), across, down = position["middle"], position["width"] / 2, position["height"] / 2
        corners = [x - across, y - down, x + across, y + down]
    else:
        corners = [position[key] for key in ("minX", "minY", "maxX", "maxY")]
    return [float(one) * scale for one, scale in zip(corners, (width, height) * 2, strict=True)]


def _read_mask(path: str) -> object:
    import PIL.Image

    return np.asarray(PIL.Image.open(path))


def unwrapped(overlay: Any) -> Mapping[str, object]:
    """The dict from which the real SDK has made a mask or a set of boxes. It has no public name for that."""
    fields = vars(overlay)
    if "_class_labels" in fields:
        return {"box_data": fields["_val"], "class_labels": fields["_class_labels"]}
    return {**fields.get("_val", {}), "path": fields["_path"]}
