"""Numbers and text."""

from __future__ import annotations

import math
import numbers
from decimal import Decimal
from typing import Any, Literal

from unilog.loggables import device
from unilog.loggables.base import Value
from unilog.util.text import encodable


def single(value: object) -> Any:
    """A float, or a 0-d array if the number lies on an accelerator. Raises if `value` is not one real number."""
    if isinstance(value, numbers.Real | Decimal):
        return float(value)
    array = device.unwrap(value, whole=True)
    shape = getattr(array, "shape", None)
    if shape is None or math.prod(shape) != 1:
        what = f"a {type(value).__name__}" if shape is None else f"an array of shape {tuple(shape)}"
        raise ValueError(f"it is {what}, not a number; wrap it in unilog.Histogram, unilog.Image or unilog.Text")
    if device.on_device(array):
        return array.reshape(()) if len(shape) else array
    return float(device.to_numpy(array).item())


class Scalar(Value):
    """One number, in `value`. To log one, give `Run.log` the bare number or tensor, which waits for no device."""

    kind: Literal["scalar"] = "scalar"
    value: float

    def __init__(self, value: object, **fields: object) -> None:
        super().__init__(**fields, value=value if isinstance(value, float | str) else float(single(value)))


class Text(Value):
    """A piece of text, in `text`. To log one, you can give `Run.log` the bare string."""

    kind: Literal["text"] = "text"
    text: str

    def __init__(self, text: object, **fields: object) -> None:
        super().__init__(**fields, text=encodable(str(text)))
