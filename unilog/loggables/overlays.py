"""What lies over a picture: masks of class numbers, and boxes."""

from __future__ import annotations

import io
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from unilog.loggables import classes as naming
from unilog.loggables import device, pixels
from unilog.loggables.base import REMARK, Blob, Fields, Value
from unilog.loggables.classes import Classes
from unilog.loggables.device import Array, OnDevice
from unilog.util import limits
from unilog.util.text import encodable

_VOID = 255  # the usual label of pixels that belong to no class
_HIGHEST = 2**16 - 2
_BOX_KEYS = ("boxes", "labels", "scores")
_SLACK = 1  # pixel, by which a box may pass the edge unremarked


class Overlay(Value):
    """What lies over a picture. A backend that names this among its `kinds` shows overlays and captions itself."""


class Mask(Overlay, Blob):
    """A class number for each pixel. It is stored as a 16-bit PNG of the numbers plus one."""

    suffix: Literal[".png"] = ".png"

    def to_numpy(self) -> Array:
        """The class numbers, with -1 for pixels that belong to no class."""
        import PIL.Image

        return np.asarray(PIL.Image.open(io.BytesIO(self.data), formats=["PNG"])).astype(np.int32) - 1


class Boxes(Overlay):
    """Boxes as x1, y1, x2, y2 in pixels, each with a class number and a score if those were given."""

    boxes: tuple[tuple[float, float, float, float], ...]
    labels: tuple[int, ...] | None = None
    scores: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Overlays:
    """A snapshot of an `Image`'s masks and boxes. One that is bad is left out with a remark, and the picture stays."""

    masks: dict[str, Callable[[], Array]]
    boxes: dict[str, Callable[[], dict[str, Array]]]
    classes: Classes | None
    copies: list[OnDevice | Array]

    @classmethod
    def of(cls, masks: Any, boxes: Any, classes: object) -> Overlays:
        taken = cls({}, {}, naming.parse(classes), [])
        is_one_set = not isinstance(boxes, Mapping) or not isinstance(boxes.get("boxes", {}), Mapping)
        named_masks = {} if masks is None else masks if isinstance(masks, Mapping) else {"mask": masks}
        named_boxes = {} if boxes is None else {"boxes": boxes} if is_one_set else boxes
        limits.check(len({*named_masks, *named_boxes}), limits.OVERLAYS, "sets of masks and boxes")
        for name, mask in named_masks.items():
            taken.masks[encodable(str(name))] = _or_failing(taken._take_mask, mask)
        for name, given in named_boxes.items():
            taken.boxes[encodable(str(name))] = _or_failing(taken._take_boxes, given)
        return taken

    def _take_mask(self, mask: Any) -> Callable[[], Array]:
        if isinstance(mask, Mapping):
            raise ValueError("it is a dict; give the array of class numbers itself, and their names as classes=")
        limits.check(int(getattr(mask, "nbytes", 0)), limits.VALUE_BYTES, "bytes")
        self.copies.append(copied := device.copy(device.joined(mask)))
        return lambda: device.on_host(copied)

    def _take_boxes(self, given: Any) -> Callable[[], dict[str, Array]]:
        given = given if isinstance(given, Mapping) else {"boxes": given}
        if "boxes" not in given:
            raise ValueError(f"it needs the key 'boxes', and has {', '.join(map(repr, given)):.80}")
        limits.check(len(given["boxes"]), limits.BOXES, "boxes")
        copies = {key: naming.copy_labels(given[key]) for key in _BOX_KEYS if given.get(key) is not None}
        self.copies.extend(copies.values())
        return lambda: {key: device.on_host(copied) for key, copied in copies.items()}

    def fields(self, width: int, height: int) -> Fields:
        """Those of a picture of this size."""
        remarks: list[str] = []
        names = dict(self.classes or {})
        masks = {}
        boxes = {}
        for name, mask in self.masks.items():
            try:
                masks[name] = _mask(mask(), (height, width), self.classes)
            except ValueError as error:
                remarks.append(f"the mask {name!r} is left out: {error}")
        for name, arrays in self.boxes.items():
            try:
                given = arrays()
                corners = _corners(given["boxes"], width, height)
                inside = corners.clip(0, [width, height] * 2)
                boxes[name] = Boxes(boxes=inside.round(2).tolist(), **self._described(given, len(corners), names))
                if outside := int((np.abs(corners - inside) > _SLACK).any(1).sum()):
                    where = f"outside the picture of {width} by {height} pixels"
                    remarks.append(f"{outside:,} of the boxes {name!r} reach {where}, and are cut at its edge")
            except ValueError as error:
                remarks.append(f"the boxes {name!r} are left out: {error}")
        return {"masks": masks, "boxes": boxes, "classes": names, REMARK: "; ".join(remarks)}

    def _described(self, given: dict[str, Array], count: int, names: Classes) -> dict[str, Any]:
        """The labels and scores of `count` boxes. Labels that are names are added to `names`."""
        described: dict[str, Any] = {}
        for key in given.keys() - {"boxes"}:
            if given[key].size != count:
                raise ValueError(f"the lengths differ: there are {count:,} boxes and {given[key].size:,} {key}")
        if (scores := given.get("scores")) is not None:
            if not np.isfinite(scores := scores.astype(float)).all():
                raise ValueError("their scores hold NaN or an infinity")
            described["scores"] = scores.ravel().round(6).tolist()
        if (labels := given.get("labels")) is not None and self.classes:
            described["labels"] = np.array([*self.classes])[
                naming.places(labels.ravel(), self.classes, "labels")
            ].tolist()
        elif labels is not None and naming.are_names(labels):  # a name must keep its colour from picture to picture
            listed = [encodable(label) for label in labels.ravel().tolist()]
            described["labels"] = numbers = [limits.CLASSES + zlib.crc32(name.encode()) % 2**30 for name in listed]
            names.update(zip(numbers, listed, strict=True))
        elif labels is not None:
            described["labels"] = naming.whole(labels.ravel(), "labels").tolist()
        return described


def _or_failing(take: Callable[[Any], Callable[[], Any]], given: object) -> Callable[[], Any]:
    try:
        return take(given)
    except (ValueError, TypeError) as error:
        reason = str(error)

    def fail() -> None:
        raise ValueError(reason)

    return fail


def _mask(given: Array, size: tuple[int, int], classes: Classes | None) -> Mask:
    import PIL.Image

    numbers = naming.whole(given, "it")
    if numbers.ndim > 2 and numbers.shape[-1] == 1:
        numbers = numbers[..., 0]
    if numbers.ndim > 2 and numbers.size:  # of a batch, whose pictures lie on a grid
        numbers = pixels.grid(numbers.reshape(-1, *numbers.shape[-2:], 1) + 1)[..., 0] - 1
    if numbers.shape != size:
        raise ValueError(f"it has the shape {given.shape}, and the picture is {size[0]} high and {size[1]} wide")
    if classes is not None and _VOID not in classes:
        numbers = np.where(numbers == _VOID, -1, numbers)
    met = np.unique(numbers[numbers > 0])  # 0 may be a background without a name
    limits.check(len(met), limits.CLASSES, "classes")
    limits.check(int(met.max(initial=0)), _HIGHEST, "as a class number")
    if classes is not None:
        naming.places(met, classes, "it")
    PIL.Image.fromarray((numbers.clip(min=-1) + 1).astype(np.uint16)).save(
        buffer := io.BytesIO(), "PNG", compress_level=3
    )
    return Mask(data=buffer.getvalue())


def _corners(given: Array, width: int, height: int) -> Array:
    if given.size and (given.shape[-1:] != (4,) or given.size != 4 * len(np.atleast_2d(given))):
        raise ValueError(f"each box is x1, y1, x2, y2, and these have the shape {given.shape}")
    corners = given.astype(float).reshape(-1, 4)
    if not np.isfinite(corners).all():
        raise ValueError("their corners hold NaN or an infinity")
    if (corners[:, 2:] < corners[:, :2]).any():
        raise ValueError("each box is x1, y1, x2, y2, and one ends before it begins; is it x, y, width, height?")
    if corners.size and corners.max() <= 1 < min(width, height) and (corners != np.rint(corners)).any():
        raise ValueError("their corners all lie between 0 and 1; give them in pixels")
    return corners
