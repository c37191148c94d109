"""Makes Loggables and names of the files and JSON that other trackers store."""

from __future__ import annotations

import ast
import io
import re
import wave
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from unilog.loggables import Audio, File, Html, Image, Text, Value, Video
from unilog.util import limits
from unilog.util.masking import mask_text
from unilog.util.text import shorten

_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp")
_VIDEOS = (".mp4", ".webm")
_DOCUMENTS = (".txt", ".md", ".json", ".yaml", ".yml", ".csv", ".tsv", ".log")
_LITERAL = re.compile(r"True|False|None|-?\d[\d.e+-]{0,30}")
MEDIA_SUFFIXES = (*_PICTURES, *_VIDEOS, *_DOCUMENTS, ".wav", ".mp3", ".html", ".svg", ".pdf")

Fetch = Callable[[str], bytes]
"""Gives one of a run's files, by its path."""


def fetch(folder: Path, relative: str) -> bytes:
    """A file within `folder`. No link or ``..`` leads out of that."""
    path = folder / relative.replace("\\", "/")
    if not path.resolve().is_relative_to(folder.resolve()):
        raise OSError(f"{path} leads out of the run's files, so it is not followed")
    limits.check(path.stat().st_size, limits.VALUE_BYTES, "bytes")
    return path.read_bytes()


def leaves(values: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """The values within nested dicts and lists, with their keys and places joined by slashes."""
    for key, value in values.items():
        if isinstance(value, dict | list):
            yield from leaves(value if isinstance(value, dict) else dict(enumerate(value)), f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def picture(data: bytes) -> Value:
    """A picture, or a video if it is a GIF, which is how trackers store those."""
    if data.startswith(b"GIF8"):
        return Video(data=data)
    may_be_deep = data.startswith((b"II", b"MM")) or (data.startswith(b"\x89PNG") and data[24:25] == b"\x10")
    return Image(data, value_range=None if may_be_deep else (0, 255))  # a dark picture of 8 bits stays as it is


def sound(data: bytes) -> Value:
    with wave.open(io.BytesIO(data)) as reader:
        return Audio(data=data, sample_rate=reader.getframerate())


def text(given: str | bytes) -> Text:
    decoded = given if isinstance(given, str) else given.decode(errors="replace")
    return Text(shorten(mask_text(decoded), limits.TEXT_LENGTH))


def of_file(name: str, fetch: Fetch) -> Value:
    """The file `name` as the kind that its suffix says."""
    data = fetch(name)
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in _PICTURES:
        return picture(data)
    if suffix in _VIDEOS:
        return Video(data=data, suffix=suffix)
    if suffix == ".wav":
        return sound(data)
    if suffix == ".html":
        return Html(data)
    return File(masked(name, data), name)


def masked(name: str, data: bytes) -> bytes:
    """The bytes of the file `name`, without secrets if it is a text."""
    is_text = name.lower().endswith(_DOCUMENTS)
    return mask_text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape") if is_text else data


def typed(text: str) -> object:
    """The number, truth value or None that prints as `text`, or else the text."""
    if _LITERAL.fullmatch(text):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text)
            return value if str(value) == text else text
    return text
