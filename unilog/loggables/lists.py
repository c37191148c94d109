"""Values that come with no wrapper: figures and DataFrames, lists of them, and a metric's result for each class."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unilog.loggables import device
from unilog.loggables.base import Value
from unilog.loggables.counts.curves import PRCurve, ROCCurve
from unilog.loggables.counts.matrix import ConfusionMatrix
from unilog.loggables.html import Html
from unilog.loggables.media import Image, is_picture
from unilog.loggables.table import Table
from unilog.util import limits

_METRICS = {"ConfusionMatrix": ConfusionMatrix, "PrecisionRecallCurve": PRCurve, "ROC": ROCCurve}


def wrapped(value: object) -> object:
    """A picture, a figure, a DataFrame, or a matrix or curve of torchmetrics as its kind. The rest is unchanged."""
    kind = _kind_for(value)
    return value if kind is None else kind(value)


def _kind_for(value: object) -> Callable[[object], Value] | None:
    if isinstance(value, int | float | str | Value) or device.is_torch(value):
        return None
    if is_picture(value):
        return Image
    if hasattr(value, "itertuples"):
        return Table
    if hasattr(value, "to_plotly_json"):
        return Html
    for kind in type(value).__mro__:  # the first says what it is: AUROC builds on the curves, and is a number
        if kind.__module__.startswith("torchmetrics."):
            return _METRICS.get(re.sub("^(Binary|Multiclass|Multilabel)", "", kind.__name__))
    return None


def spread(values: Sequence[object]) -> dict[str, object] | None:
    """A list that holds Loggables, PIL images or figures as ``{"0": ..., "1": ...}``; None for any other list.

    Pictures and figures become their kinds. Other items stay as they are, to be logged or skipped one by one.
    """
    if not any(isinstance(value, Value) or _kind_for(value) for value in values[: limits.LIST_ITEMS + 1]):
        return None
    limits.check(len(values), limits.LIST_ITEMS, "items")
    return {str(index): wrapped(value) for index, value in enumerate(values)}


def per_class(value: object) -> object:
    """A framework's metric result as `Run.log` takes it. It waits for no device.

    A vector becomes ``{"0": ..., "1": ...}`` and a matrix a `Table`, also within a mapping. The rest is unchanged.
    """
    if isinstance(value, Mapping):
        return {key: per_class(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return _of_list(value)
    if _kind_for(value) is not None:
        return wrapped(value)
    shape = getattr(value, "shape", None)
    if shape is None or math.prod(shape) == 1:
        return value
    return _of_array(device.unwrap(value, whole=True))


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
