"""Turns arrays of any layout and range into 8-bit pixels."""

from __future__ import annotations

import math

import numpy as np

from unilog.loggables.device import Array

_CHANNELS = (1, 3, 4)
_LAYOUTS = ("HW", "HWC", "CHW", "NHW", "NHWC", "NCHW")
_GAP = 2


def to_frames(array: Array, layout: str | None, value_range: tuple[float, float] | None, torch_like: bool) -> Array:
    """Pixels as uint8 in the layout NHWC."""
    layout = layout.upper().replace("T", "N").replace("B", "N") if layout else _guess(array.shape, torch_like)
    if layout not in _LAYOUTS or len(layout) != array.ndim or not array.size:
        raise ValueError(f"an array of shape {array.shape} is no picture in one of the layouts {', '.join(_LAYOUTS)}")
    for axis in "NC":
        if axis not in layout:
            array, layout = array[..., None], layout + axis
    array = array.transpose([layout.index(axis) for axis in "NHWC"])
    if array.shape[-1] not in _CHANNELS:
        raise ValueError(
            f"a picture has 1, 3 or 4 channels, not {array.shape[-1]}; say which axis is which with layout="
        )
    return _to_bytes(array, value_range)


def _guess(shape: tuple[int, ...], torch_like: bool) -> str:
    if len(shape) not in (3, 4):
        return "HW"
    first, last = shape[-3] in _CHANNELS, shape[-1] in _CHANNELS
    if len(shape) == 3 and not (first or last):
        return "NHW"
    return "N" * (len(shape) - 3) + ("CHW" if first and (torch_like or not last) else "HWC")


def _to_bytes(array: Array, value_range: tuple[float, float] | None) -> Array:
    if value_range is None and array.dtype == np.uint8 and array.max() > 1:
        return array
    array = array.astype(np.float64)
    low, high = value_range or _range_of(array[np.isfinite(array)])
    if not low < high:
        raise ValueError(f"value_range must be (low, high), not {value_range}")
    return np.asarray(np.rint(np.nan_to_num((array - low) / (high - low), nan=0.5).clip(0, 1) * 255), np.uint8)


def _range_of(finite: Array) -> tuple[float, float]:
    """The usual range that holds the values and does not leave them nearly black; else their own range."""
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    for bottom, top, visible in ((0, 1, 1 / 32), (-1, 1, -1), (0, 255, 32)):
        slack = 1e-3 * top if low < high else 0
        if bottom - slack <= low and high <= top + slack:
            if high >= visible or (low == high and top == 1):
                return bottom, top
            break
    if low == high:
        return (0, 255) if 0 <= low <= 255 else (low - abs(low), high + abs(high))
    return low, high


def grid(frames: Array) -> Array:
    """A batch as one picture, in rows of up to eight (more for batches past 64)."""
    count, height, width, channels = frames.shape
    columns = max(min(count, 8), math.ceil(math.sqrt(count)))
    rows = math.ceil(count / columns)
    canvas = np.zeros((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels), np.uint8)
    for index, frame in enumerate(frames):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        canvas[top : top + height, left : left + width] = frame
    return canvas
