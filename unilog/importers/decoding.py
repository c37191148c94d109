"""Makes Loggables of the bytes that other trackers store."""

from __future__ import annotations

import io
import wave
from pathlib import PurePosixPath

from unilog.loggables import Audio, File, Image, Text, Value, Video
from unilog.util import limits
from unilog.util.masking import mask_text
from unilog.util.text import shorten

_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp")
_VIDEOS = (".mp4", ".webm")
_DOCUMENTS = (".txt", ".md", ".json", ".yaml", ".yml", ".csv", ".tsv", ".log")
MEDIA_SUFFIXES = (*_PICTURES, *_VIDEOS, *_DOCUMENTS, ".wav", ".mp3", ".html", ".svg", ".pdf")


def picture(data: bytes) -> Value:
    """A GIF is how trackers store a video."""
    return Video(data=data) if data.startswith(b"GIF8") else Image(data)


def sound(data: bytes) -> Value:
    with wave.open(io.BytesIO(data)) as reader:
        return Audio(data=data, sample_rate=reader.getframerate())


def text(given: str | bytes) -> Text:
    decoded = given if isinstance(given, str) else given.decode(errors="replace")
    return Text(shorten(mask_text(decoded), limits.TEXT_LENGTH))


def by_suffix(name: str, data: bytes) -> Value:
    """The file `name` as the kind that its suffix says."""
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in _PICTURES:
        return picture(data)
    if suffix in _VIDEOS:
        return Video(data=data, suffix=suffix)
    if suffix == ".wav":
        return sound(data)
    if suffix in _DOCUMENTS:
        data = mask_text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    return File(data, name)
