"""Many values under one key: a list of pictures, or a metric's result for each class."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from unilog.loggables import device
from unilog.loggables.base import Value
from unilog.loggables.media import Image
from unilog.loggables.table import Table
from unilog.util import limits


def spread(values: Sequence[object]) -> dict[str, object] | None:
    """A list that holds Loggables, PIL images or figures as ``{"0": ..., "1": ...}``; None for any other list.

    Pictures become `Image`. Other items stay as they are, to be logged or skipped one by one.
    """
    if not any(isinstance(value, Value) or _is_picture(value) for value in values[: limits.LIST_ITEMS + 1]):
        return None
    limits.check(len(values), limits.LIST_ITEMS, "items")
    return {str(index): Image(value) if _is_picture(value) else value for index, value in enumerate(values)}


def per_class(value: object) -> object:
    """A framework's metric result as `Run.log` takes it. It waits for no device.

    A vector becomes ``{"0": ..., "1": ...}`` and a matrix a `Table`, also within a mapping. The rest is unchanged.
    """
    if isinstance(value, Mapping):
        return {key: per_class(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return _of_list(value)
    if hasattr(value, "itertuples"):  # a DataFrame, whose columns have names
        return Table(value)
    shape = getattr(value, "shape", None)
    if shape is None or math.prod(shape) == 1:
        return value
    return _of_array(device.unwrap(value, whole=True))


def _is_picture(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())) or hasattr(value, "savefig")


def _of_list(items: Sequence[object]) -> object:
    if items and all(isinstance(row, list | tuple) for row in items):
        return Table(items)
    if not all(isinstance(item, int | float | None) or hasattr(item, "shape") for item in items):
        return items
    limits.check(len(items), limits.CLASSES, "classes")
    return {str(index): per_class(item) for index, item in enumerate(items)}


def _of_array(array: Any) -> object:
    lengths = [length for length in array.shape if length != 1]
    if len(lengths) > 2:
        return array
    if not device.on_device(array):
        array = device.to_numpy(array)
    array = array.reshape(lengths)
    if len(lengths) == 2:
        return Table(array)
    limits.check(lengths[0], limits.CLASSES, "classes")
    items = array if device.on_device(array) else array.tolist()
    return {str(index): item for index, item in enumerate(items)}
