"""Loggables from arrays, by the rules of torch's SummaryWriter. The arithmetic is done off the training thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unilog.loggables import Audio, Histogram, Image, PRCurve, Video, device
from unilog.loggables.base import begun
from unilog.loggables.counts.base import Tally, check_scores, class_axis
from unilog.loggables.device import Array
from unilog.loggables.histograms import binning
from unilog.loggables.histograms.kind import counted
from unilog.loggables.media import derived

_BYTES = (0, 255)
_COLUMNS = 8


def image(source: object, axes: str) -> Image:
    """A batch becomes one picture."""
    return derived(Image, source, lambda array: Image(_picture(array, axes), layout="HWC", value_range=_BYTES))


def image_with_boxes(source: object, axes: str, boxes: object, labels: Sequence[str], scale: float) -> Image:
    """Each row of `boxes` is left, top, right and bottom."""
    corners = device.copy(boxes)

    def build(array: Array) -> Image:
        import PIL.Image
        import PIL.ImageDraw

        picture = PIL.Image.fromarray(_picture(array, axes))
        pen = PIL.ImageDraw.Draw(picture)
        rows = (corners.get() if isinstance(corners, device.OnDevice) else corners).tolist()
        for number, (left, top, right, bottom) in enumerate(rows):
            pen.line([(left, top), (left, bottom), (right, bottom), (right, top), (left, top)], fill="red", width=2)
            if len(labels) == len(rows):
                pen.rectangle(pen.textbbox((left, bottom), labels[number], anchor="ld"), fill="red")
                pen.text((left, bottom), labels[number], fill="black", anchor="ld")
        size = (int(picture.width * scale), int(picture.height * scale))
        return Image(picture.resize(size, PIL.Image.Resampling.LANCZOS))

    return derived(Image, source, build)


def figures(given: Any, close: bool) -> Image:
    """One matplotlib figure, or a list of them as a batch. They are drawn now, since matplotlib is not thread-safe."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    drawn = []
    for figure in given if isinstance(given, list | tuple) else [given]:
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        drawn.append(np.array(canvas.buffer_rgba())[..., :3])
        if close:
            pyplot.close(figure)
    return image(np.stack(drawn), "NHWC")


def video(source: object, fps: float) -> Video:
    """Clips in the layout NTCHW, played side by side."""

    def build(array: Array) -> Video:
        if array.ndim != 5:
            raise ValueError(f"a video has the axes NTCHW, and this has the shape {array.shape}")
        return Video(side_by_side(_to_bytes(array)), fps=fps, layout="THWC", value_range=_BYTES)

    return derived(Video, source, build)


def side_by_side(clips: Array) -> Array:
    """From NTCHW to THWC, on a grid whose sides are powers of two."""
    cells = 1 << (len(clips) - 1).bit_length()
    rows = 1 << (len(clips).bit_length() - 1) // 2
    return np.stack([_tile(frames, rows, cells // rows) for frames in clips.transpose(1, 0, 3, 4, 2)])


def audio(source: object, sample_rate: int) -> Audio:
    def build(array: Array) -> Audio:
        return Audio((array.squeeze().clip(-1, 1) * 32767).astype(np.int16), sample_rate)

    return derived(Audio, source, build)


def histogram(source: object, bins: Any, most: int | None) -> Histogram:
    """`bins` is as for NumPy. In place of TensorFlow's 1,500 bins come the usual ones, which a device can count."""
    most = min(most or binning.MAX_BINS, binning.MAX_BINS)
    if isinstance(bins, int):
        return Histogram(source, bins=min(bins, most))
    if isinstance(bins, str) and bins == "tensorflow":
        return Histogram(source, bins=min(64, most))

    def build(array: Array) -> Histogram:
        finite = array[np.isfinite(array)].astype(float)
        counts, edges = np.histogram(finite, bins)
        stats = {"min": finite.min(), "max": finite.max(), "mean": finite.mean(), "std": finite.std()}
        return counted(edges, counts, most, nonfinite=array.size - finite.size, **stats)

    return derived(Histogram, source, build)


def _picture(array: Array, axes: str) -> Array:
    """In the layout HWC, and in colour."""
    axes = axes.upper()
    if len(axes) != array.ndim or sorted(axes) not in map(sorted, ("HW", "HWC", "NHWC")):
        raise ValueError(f"an array of shape {array.shape} does not have dataformats={axes!r}")
    missing = "".join(axis for axis in "NC" if axis not in axes)
    batch = array.reshape(array.shape + (1,) * len(missing)).transpose([(axes + missing).index(one) for one in "NHWC"])
    columns = min(len(batch), _COLUMNS)
    picture = _tile(_to_bytes(batch), math.ceil(len(batch) / columns), columns)
    return picture.repeat(3, axis=-1) if picture.shape[-1] == 1 else picture


def _to_bytes(array: Array) -> Array:
    if array.dtype == np.uint8:
        return array
    scaled: Array = np.nan_to_num(array.astype(np.float32) * 255)
    return scaled.clip(0, 255).astype(np.uint8)


def _tile(pictures: Array, rows: int, columns: int) -> Array:
    """From NHWC to HWC, with no gaps."""
    _, height, width, channels = pictures.shape
    cells = np.zeros((rows * columns, height, width, channels), pictures.dtype)
    cells[: len(pictures)] = pictures
    return cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2).reshape(-1, columns * width, channels)


def pr_curve(labels: Any, predictions: Any, count: int, weights: Any) -> PRCurve:
    """Counted at `count` even thresholds from 0 to 1, of which torch takes 127 at most."""
    thresholds = np.linspace(0, 1, min(count, 127))

    def tally(labels: Array, scores: Array, weights: Array) -> Tally:
        class_axis(labels.shape, scores.shape, channels_first=False)
        check_scores(scores)
        bins = np.floor(scores.ravel() * (len(thresholds) - 1)).clip(0, len(thresholds) - 1).astype(int)
        sides = [np.bincount(bins, side.ravel() * weights.ravel(), len(thresholds)) for side in (labels, 1.0 - labels)]
        totals = np.rint(np.array([sides])[..., ::-1].cumsum(-1)[..., ::-1])
        return PRCurve.of_totals(thresholds, *totals[0]).tally()

    arrays = (labels, predictions, 1.0 if weights is None else weights)
    return begun(PRCurve, lambda: PRCurve.counting(tally, *map(device.copy, arrays)))
