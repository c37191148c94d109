"""Translates the values in TensorBoard's events, as torch, tensorboardX, TensorFlow and Keras write them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from unilog.importers import decoding
from unilog.importers.items import Config, Item, Medium, Numbers, Remarks
from unilog.loggables import Histogram, PRCurve, Table, Value
from unilog.loggables.histograms.kind import counted

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
    from tensorboard.compat.proto.tensor_pb2 import TensorProto

HPARAMS_TAG = "_hparams_/session_start_info"


class EventValues:
    """Translates one folder's values. It remembers each tag's plugin, which TensorFlow may give only once."""

    def __init__(self, remarks: Remarks) -> None:
        self._remarks = remarks
        self._plugins: dict[str, str] = {}

    def items(self, event: Event, value: Summary.Value, name: str) -> Iterator[Item]:
        """`name` is the series that the value's tag stands for."""
        payload = value.WhichOneof("value")
        if payload == "simple_value":
            yield Numbers(event.step, event.wall_time, {name: value.simple_value})
        elif value.tag == HPARAMS_TAG:
            yield Config(hparams_in(value.metadata.plugin_data.content))
        elif value.tag.startswith("_hparams_/"):
            return
        elif payload == "image":
            load = functools.partial(decoding.picture, value.image.encoded_image_string)
            yield Medium(event.step, event.wall_time, name, load)
        elif payload == "audio":
            load = functools.partial(decoding.sound, value.audio.encoded_audio_string)
            yield Medium(event.step, event.wall_time, name, load)
        elif payload == "histo":
            yield Medium(event.step, event.wall_time, name, functools.partial(_from_limits, value.histo))
        elif payload == "tensor":
            yield from self._of_tensor(event, value, name)
        else:
            self._remarks.leave_out("values with no content")

    def _of_tensor(self, event: Event, value: Summary.Value, name: str) -> Iterator[Item]:
        plugin = value.metadata.plugin_data.plugin_name or self._plugins.get(value.tag, "")
        self._plugins[value.tag] = plugin
        tensor = value.tensor
        medium = functools.partial(Medium, event.step, event.wall_time)
        if plugin == "scalars" or (not plugin and not tensor.tensor_shape.dim and not tensor.string_val):
            try:
                yield Numbers(event.step, event.wall_time, {name: float(_array(tensor).item())})
            except (TypeError, ValueError):
                self._remarks.leave_out("scalars that are not one number")
        elif plugin == "text":
            yield medium(name.removesuffix("/text_summary"), functools.partial(_text, tensor))
        elif plugin == "histograms":
            yield medium(name, functools.partial(_from_rows, tensor))
        elif plugin == "pr_curves":
            yield medium(name.removesuffix("/pr_curves"), functools.partial(_pr_curve, tensor))
        elif plugin in ("images", "audio"):
            is_picture = plugin == "images"
            files = tensor.string_val[2:] if is_picture else tensor.string_val[::2]  # sizes first; each with a label
            decode = decoding.picture if is_picture else decoding.sound
            for index, data in enumerate(files):
                yield medium(name if len(files) == 1 else f"{name}/{index}", functools.partial(decode, data))
        else:
            self._remarks.leave_out(f"values of the plugin {plugin}" if plugin else "tensors")


def _array(tensor: TensorProto) -> NDArray[np.generic]:
    from tensorboard.util.tensor_util import make_ndarray

    return np.asarray(make_ndarray(tensor))


def hparams_in(content: bytes) -> dict[str, object]:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    values = {}
    for name, value in sorted(HParamsPluginData.FromString(content).session_start_info.hparams.items()):
        kind = value.WhichOneof("kind")
        plain = getattr(value, kind) if kind in ("number_value", "string_value", "bool_value") else None
        is_whole = isinstance(plain, float) and plain.is_integer() and abs(plain) < 2**53  # all are stored as floats
        values[name] = int(value.number_value) if is_whole else plain
    return values


def _text(tensor: TensorProto) -> Value:
    texts = [decoding.text(data).text for data in tensor.string_val]
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if len(shape) == 2 and len(texts) > 1:
        return Table([texts[start : start + shape[1]] for start in range(0, len(texts), shape[1])])
    return decoding.text("\n".join(texts))


def _from_limits(histogram: HistogramProto) -> Histogram:
    """A histogram as torch writes it. Its limits are the upper edges, and may lie far beyond the values."""
    edges = np.clip([histogram.min, *histogram.bucket_limit], histogram.min, histogram.max)
    if not histogram.num:
        return counted(edges, histogram.bucket)
    mean = histogram.sum / histogram.num
    std = math.sqrt(abs(histogram.sum_squares / histogram.num - mean**2))
    return counted(edges, histogram.bucket, min=histogram.min, max=histogram.max, mean=mean, std=std)


def _from_rows(tensor: TensorProto) -> Histogram:
    """A histogram as TensorFlow 2 writes it: each row is a bin's two edges and its count."""
    rows = _array(tensor)
    return counted([*rows[:, 0], rows[-1, 1]], rows[:, 2])


def _pr_curve(tensor: TensorProto) -> PRCurve:
    """Its first two rows are the true and the false positives, at even thresholds from 0 to 1."""
    hits, misses = _array(tensor)[:2]
    return PRCurve.of_totals(np.linspace(0, 1, len(hits)), hits, misses)
