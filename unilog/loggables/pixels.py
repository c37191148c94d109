"""Turns arrays of any layout and range into 8-bit pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unilog.loggables.device import Array

_CHANNELS = (1, 3, 4)
_LAYOUTS = ("HW", "HWC", "CHW", "NHW", "NHWC", "NCHW")
_GAP = 2
_CHUNK = 2**16  # values that are converted at a time, so that no wide copy of the picture is made
_DARK = 32  # of 255
_IGNORED = 255  # the usual label of pixels that belong to no class


class _Range(NamedTuple):
    black: float
    white: float


def to_frames(array: Array, layout: str | None, value_range: tuple[float, float] | None, torch_like: bool) -> Array:
    """Pixels as uint8 in the layout NHWC."""
    layout = layout.upper().replace("T", "N").replace("B", "N") if layout else _guess(array, torch_like)
    if layout not in _LAYOUTS or len(layout) != array.ndim or not array.size:
        raise ValueError(f"an array of shape {array.shape} is no picture in one of the layouts {', '.join(_LAYOUTS)}")
    for axis in "NC":
        if axis not in layout:
            array = array[..., None]
            layout += axis
    array = array.transpose([layout.index(axis) for axis in "NHWC"])
    if array.shape[-1] not in _CHANNELS:
        raise ValueError(
            f"a picture has 1, 3 or 4 channels, not {array.shape[-1]}; say which axis is which with layout="
        )
    return _to_bytes(array, _Range(*value_range) if value_range else _range_of(array))


def _guess(array: Array, torch_like: bool) -> str:
    if array.ndim not in (3, 4) or not array.size:
        return "HW"
    first = array.shape[-3] in _CHANNELS
    last = array.shape[-1] in _CHANNELS
    if array.ndim == 3 and not last and (not first or _is_batch_of_masks(array)):
        return "NHW"
    return "N" * (array.ndim - 3) + ("CHW" if first and (torch_like or not last) else "HWC")


def _is_batch_of_masks(array: Array) -> bool:
    """Three or four masks have the shape of one picture in colour, but would make it black or transparent."""
    labels = _range_of_labels(array)
    return labels is not None and labels.white <= _DARK and any(mask.min() < mask.max() for mask in array)


def _chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        yield flat[start : start + _CHUNK]


def _to_bytes(array: Array, shown: _Range) -> Array:
    if not shown.black < shown.white:
        raise ValueError(f"value_range must be (low, high), not {tuple(shown)}")
    if array.dtype == np.uint8 and shown == (0, 255):
        return array
    pixels = np.empty(array.shape, np.uint8)
    for values, target in zip(_chunks(array), _chunks(pixels), strict=True):
        shares = (values.astype(np.float64) - shown.black) / (shown.white - shown.black)
        target[:] = np.rint(np.nan_to_num(shares, nan=0.5).clip(0, 1) * 255)
    return pixels


def _range_of(frames: Array) -> _Range:
    """The usual range that holds the values and does not leave them nearly black; else their own range."""
    if frames.shape[-1] == 1 and (labels := _range_of_labels(frames[..., 0])):
        return labels
    if frames.dtype == np.uint8 and frames.max() > 1:
        return _Range(0, 255)
    low, high = _extremes(frames)
    for bottom, top, visible in ((0, 1, 1 / _DARK), (-1, 1, -1), (0, 255, _DARK)):
        slack = 1e-3 * top if low < high else 0
        if bottom - slack <= low and high <= top + slack:
            if high >= visible or (low == high and top == 1):
                return _Range(bottom, top)
            break
    if low == high:
        return _Range(0, 255) if 0 <= low <= 255 else _Range(low - abs(low), high + abs(high))
    return _Range(low, high)


def _extremes(array: Array) -> _Range:
    """The lowest and highest of the finite values."""
    low = math.inf
    high = -math.inf
    for chunk in _chunks(array):
        finite = chunk[np.isfinite(chunk)]
        if finite.size:
            low = min(low, float(finite.min()))
            high = max(high, float(finite.max()))
    return _Range(low, high) if low <= high else _Range(0, 0)


def _range_of_labels(masks: Array) -> _Range | None:
    """The range that tells the classes apart, if these are class numbers in the layout NHW.

    A label for ignored pixels, 255 or one negative number, counts as the number next to the classes.
    """
    if masks.dtype.kind not in "biu":
        return None
    low = int(masks.min())
    high = int(masks.max())
    if low == high or high > _IGNORED or (low < 0 and np.any((masks < 0) & (masks != low))):
        return None
    last = int(masks.max(where=masks != _IGNORED, initial=0)) if high == _IGNORED else high
    if last >= _DARK and (last >= 128 or not _has_flat_areas(masks)):
        return None
    return _Range(-1 if low < 0 else 0, last + 1 if high == _IGNORED else last)


def _has_flat_areas(masks: Array) -> bool:
    """Whether most pixels equal their neighbour, as in a mask and not in a dim photograph."""
    return bool(np.count_nonzero(masks[..., 1:] == masks[..., :-1]) > 0.9 * masks.size)


def grid(frames: Array) -> Array:
    """A batch as one picture, in rows of up to eight (more for batches past 64)."""
    count, height, width, channels = frames.shape
    columns = max(min(count, 8), math.ceil(math.sqrt(count)))
    rows = math.ceil(count / columns)
    canvas = np.zeros((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels), frames.dtype)
    for index, frame in enumerate(frames):
        top = index // columns * (height + _GAP)
        left = index % columns * (width + _GAP)
        canvas[top : top + height, left : left + width] = frame
    return canvas
