"""The kinds that are files: each is encoded here, once, for all backends."""

from __future__ import annotations

import io
import os
import re
import sys
import wave
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field

from unilog.loggables import device, pixels
from unilog.loggables.base import NO_DATA, Blob, Fields, Later, V, Value, begun, fields_of, lazily, pending
from unilog.loggables.device import Array
from unilog.loggables.overlays import Boxes, Mask, Overlays
from unilog.util import limits
from unilog.util.text import encodable

if TYPE_CHECKING:
    import PIL.Image

Range = tuple[float, float] | None
Source = str | os.PathLike[str] | bytes


class Image(Blob):
    """A picture, as in ``run.log({"sample": Image(pixels)})``. It is stored as PNG.

    Args:
        image: An array, a tensor, a PIL image, a matplotlib figure or a file. A batch becomes one grid.
        layout: The axes, if they are not guessed right: ``HW``, ``HWC``, ``CHW``, ``NHW``, ``NHWC`` or ``NCHW``.
        value_range: The values of black and white. The default is the first of 0..1, -1..1 and 0..255 that fits.
        caption: A text that goes with it.
        masks: Arrays of class numbers by name, as in ``{"truth": y, "guess": logits.argmax(0)}``.
        boxes: By name, dicts of ``boxes`` (rows of x1, y1, x2, y2 in pixels) and perhaps ``labels`` and ``scores``.
        classes: The names of the class numbers, as a list or a dict.
    """

    kind: Literal["image"] = "image"
    suffix: Literal[".png"] = ".png"
    width: int
    height: int
    caption: str | None = None
    masks: dict[str, Mask] = Field(default_factory=dict, repr=False)
    boxes: dict[str, Boxes] = Field(default_factory=dict, repr=False)
    classes: dict[int, str] = Field(default_factory=dict, repr=False)

    def __init__(
        self, image: object = NO_DATA, *, layout: str | None = None, value_range: Range = None, caption: object = None,
        masks: object = None, boxes: object = None, classes: object = None, **fields: object,
    ) -> None:  # fmt: skip
        if image is NO_DATA:
            Value.__init__(self, **fields, caption=caption, masks=masks or {}, boxes=boxes or {}, classes=classes or {})
        else:
            self._begin(
                lambda: _annotated(_begin_image(image, layout, value_range), caption, masks, boxes, classes), fields
            )

    def to_pil(self) -> PIL.Image.Image:
        """The picture as a PIL image, without its masks and boxes."""
        return _decode(self.data)

    def drawn(self) -> Image:
        """The picture with its masks and boxes drawn in: a panel for each name, and a key of the classes."""
        if not self.masks and not self.boxes:
            return self
        from unilog.loggables.drawing import overlays

        return drawing(lambda: overlays.panels(self.to_pil(), self.masks, self.boxes, self.classes), self.caption)


class Video(Blob):
    """A video, as in ``run.log({"rollout": Video(frames, fps=5)})``.

    Args:
        frames: An array or a tensor whose first axis is time, which is stored as GIF. Or a GIF, MP4 or WebM file.
        fps: The frames in a second.
        layout: The axes, if they are not guessed right: ``THW``, ``THWC`` or ``TCHW``, where T is time.
        value_range: The values of black and white, as for `Image`.
    """

    kind: Literal["video"] = "video"
    suffix: Literal[".gif", ".mp4", ".webm"] = ".gif"

    def __init__(
        self, frames: object = NO_DATA, *, fps: float = 10, layout: str | None = None, value_range: Range = None,
        **fields: object,
    ) -> None:  # fmt: skip
        if frames is NO_DATA:
            Value.__init__(self, **fields)
        elif isinstance(frames, str | os.PathLike):
            self._begin(lambda: begin_file(frames, lambda data: {"data": data, "suffix": _suffix(frames)}), fields)
        else:
            self._begin(lambda: _begin_video(device.joined(frames), fps, layout, value_range), fields)


class Audio(Blob):
    """A sound, as in ``run.log({"speech": Audio(samples, 16000)})``. It is stored as WAV.

    Args:
        samples: Floats from -1 to 1, or int16 values, in one or several channels. Or a WAV file.
        sample_rate: The samples in a second. A file has its own.
    """

    kind: Literal["audio"] = "audio"
    suffix: Literal[".wav"] = ".wav"
    sample_rate: int

    def __init__(self, samples: object = NO_DATA, sample_rate: int | None = None, **fields: object) -> None:
        if samples is NO_DATA:
            Value.__init__(self, **fields, sample_rate=sample_rate)
        elif isinstance(samples, str | os.PathLike):
            self._begin(lambda: begin_file(samples, _read_wav), fields)
        else:
            self._begin(lambda: _begin_array(samples, lambda array: _encode_wav(array, sample_rate)), fields)


class File(Blob):
    """A file of up to 256 MiB, as in ``run.log({"config": File("config.yaml")})``. For more, use `Artifact`.

    Args:
        source: Bytes, or a path, which is read at once.
        name: What the file is called. The default is the path's last part.
    """

    kind: Literal["file"] = "file"
    name: str

    def __init__(self, source: object = NO_DATA, name: str | None = None, **fields: object) -> None:
        if source is NO_DATA:
            Value.__init__(self, **fields, name=name)
        else:
            self._begin(lambda: _begin_named_file(source, name), fields)


def annotated(picture: Image, caption: object, masks: object, boxes: object, classes: object) -> Image:
    """The picture with a caption and overlays. If it is yet to be encoded, so is the result."""

    def begin() -> Later:
        later = pending(picture)
        plain = (
            Later(lambda: fields_of(picture)) if later is None else replace(later, finish=lambda: fields_of(picture))
        )
        return _annotated(plain, caption, masks, boxes, classes)

    return begun(Image, begin)


def is_picture(value: object) -> bool:
    """Whether it is a PIL image or a matplotlib figure. Imports nothing."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())) or hasattr(value, "savefig")


def derived(kind: type[V], source: object, build: Callable[[Array], V]) -> V:
    """The value that `build` will make, off the training thread, from a snapshot of the array `source`."""
    return begun(kind, lambda: _begin_array(source, lambda array: fields_of(build(array))))


def drawing(draw: Callable[[], PIL.Image.Image], caption: str | None = None) -> Image:
    """The picture that `draw` will make when it is first used."""
    return lazily(Image, lambda: {**_encode_png(draw()), "caption": caption})


def _annotated(picture: Later, caption: object, masks: object, boxes: object, classes: object) -> Later:
    if caption is None and masks is None and boxes is None:
        return picture
    text = None if caption is None else encodable(str(caption))
    limits.check(len(text or ""), limits.TEXT_LENGTH, "characters in its caption")
    overlays = Overlays.of(masks, boxes, classes)

    def finish() -> Fields:
        fields: dict[str, Any] = dict(picture.finish())
        return {**fields, "caption": text, **overlays.fields(fields["width"], fields["height"])}

    on_device = [one for one in overlays.copies if isinstance(one, device.OnDevice)]
    nbytes = picture.nbytes + sum(getattr(one, "nbytes", 0) for one in overlays.copies)
    return Later(finish, on_device[-1] if on_device else picture.waits_for, nbytes)


def _begin_named_file(source: object, name: str | None) -> Later:
    if not isinstance(source, str | os.PathLike | bytes):
        raise ValueError(f"File takes a path or bytes, not a {type(source).__name__}")
    base = Path(name or ("file" if isinstance(source, bytes) else source)).name
    return begin_file(source, lambda data: {"data": data, "name": encodable(base), "suffix": _suffix(base)})


def _suffix(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    return suffix if re.fullmatch(r"\.[a-z0-9]{1,12}", suffix) else ""


def begin_file(source: Source, finish: Callable[[bytes], Fields]) -> Later:
    """A snapshot of bytes, or of a file's."""
    if isinstance(source, bytes):
        data = source
    else:
        path = Path(source).expanduser()
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        limits.check(path.stat().st_size, limits.VALUE_BYTES, "bytes")
        data = path.read_bytes()
    return Later(lambda: finish(data), nbytes=len(data))


def _begin_array(value: object, finish: Callable[[Array], Fields]) -> Later:
    nbytes = int(getattr(value, "nbytes", 0))
    limits.check(nbytes, limits.VALUE_BYTES, "bytes")
    copied = device.copy(value)
    if isinstance(copied, device.OnDevice):
        return Later(lambda: finish(copied.get()), copied, nbytes)
    return Later(lambda: finish(copied), nbytes=nbytes)


def _begin_image(source: object, layout: str | None, value_range: Range) -> Later:
    import PIL.Image

    def from_array(array: Array, layout: str | None, torch_like: bool = False) -> Fields:
        picture = _to_pil(pixels.grid(pixels.to_frames(array, layout, value_range, torch_like)))
        return _encode_png(picture)

    def from_pil(picture: PIL.Image.Image) -> Fields:
        if picture.mode == "L" or picture.mode.startswith(("I", "F")):  # a mask perhaps, or more than eight bits
            return from_array(np.asarray(picture), "HW")
        return _encode_png(picture if picture.mode == "RGB" else _to_colour(picture))

    if hasattr(source, "savefig"):
        source.savefig(buffer := io.BytesIO(), format="png")  # matplotlib is not thread-safe
        source = buffer.getvalue()
    if isinstance(source, str | os.PathLike | bytes):
        return begin_file(source, lambda data: from_pil(_decode(data)))
    if isinstance(source, PIL.Image.Image):
        copied = source.copy()
        return Later(lambda: from_pil(copied), nbytes=4 * copied.width * copied.height)
    source = device.joined(source)
    torch_like = device.is_torch(source)
    return _begin_array(source, lambda array: from_array(array, layout, torch_like))


def _to_colour(picture: PIL.Image.Image) -> PIL.Image.Image:
    return picture.convert("RGBA" if picture.has_transparency_data else "L" if picture.mode == "1" else "RGB")


def _decode(data: bytes) -> PIL.Image.Image:
    import PIL.Image

    return PIL.Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP"))


def _to_pil(frame: Array) -> PIL.Image.Image:
    import PIL.Image

    return PIL.Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)


def _encode_png(picture: PIL.Image.Image) -> Fields:
    picture.save(buffer := io.BytesIO(), "PNG", compress_level=3)
    return {"data": buffer.getvalue(), "width": picture.width, "height": picture.height}


def _begin_video(frames: object, fps: float, layout: str | None, value_range: Range) -> Later:
    torch_like = device.is_torch(frames)

    def finish(array: Array) -> Fields:
        order = layout or ("NHW" if array.ndim == 3 else None)
        first, *rest = map(_to_pil, pixels.to_frames(array, order, value_range, torch_like))
        first.save(buffer := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
        return {"data": buffer.getvalue()}

    return _begin_array(frames, finish)


def _encode_wav(samples: Array, sample_rate: int | None) -> Fields:
    if not sample_rate:
        raise ValueError("Audio needs sample_rate=")
    if samples.ndim not in (1, 2):
        raise ValueError(f"an array of shape {samples.shape} is no sound; give samples, or channels and samples")
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.dtype != np.int16:
        samples = np.nan_to_num(samples.astype(np.float64), posinf=0, neginf=0)
        samples = np.rint(samples / max(1.0, np.abs(samples).max(initial=0)) * 32767)  # scaled down, never clipped
    with wave.open(buffer := io.BytesIO(), "wb") as writer:
        writer.setparams((samples.shape[1] if samples.ndim == 2 else 1, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return {"data": buffer.getvalue(), "sample_rate": sample_rate}


def _read_wav(data: bytes) -> Fields:
    with wave.open(io.BytesIO(data)) as reader:
        return {"data": data, "sample_rate": reader.getframerate()}
