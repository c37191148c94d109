"""The numbers and pictures of a report, kept outside its JSON so that they are small and quick to load."""

from __future__ import annotations

import base64
import hashlib
import zlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from pydantic_core import to_json

from unilog.reading.thinning import Floats

BASE64 = 4 / 3
"""Bytes in the file for each byte in a pool."""


def embedded(json: bytes) -> bytes:
    """JSON that cannot end the script element in which it stands."""
    return json.replace(b"<", rb"\u003c")


def text_cost(value: object) -> int:
    """The bytes that a text or a number takes in the report's JSON."""
    return len(embedded(to_json(value)))


class Numbers:
    """Numbers of one sort, as exact 64-bit floats."""

    def __init__(self) -> None:
        self._parts: list[Floats] = [np.empty(0)]
        self._length = 0

    def add(self, numbers: ArrayLike) -> int:
        """Returns their offset."""
        part = np.array(numbers, dtype=np.float64)
        self._parts.append(part)
        self._length += len(part)
        return self._length - len(part)

    def packed(self) -> bytes:
        """All first bytes, then all second bytes and so on, deflated. Bytes in the same place are much alike."""
        planes = np.concatenate(self._parts).astype("<f8").view(np.uint8).reshape(-1, 8).T
        return zlib.compress(planes.tobytes())


class Files:
    """Files end to end, each once."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def cost(self, data: bytes) -> float:
        return 0 if hashlib.sha256(data).digest() in self._offsets else len(data) * BASE64

    def add(self, data: bytes) -> int:
        """Returns its offset."""
        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = len(self.data)
            self.data += data
        return self._offsets[digest]


@dataclass
class Pools:
    x: Numbers = field(default_factory=Numbers)
    y: Numbers = field(default_factory=Numbers)
    counts: Numbers = field(default_factory=Numbers)
    files: Files = field(default_factory=Files)

    def as_text(self) -> dict[str, str]:
        packed = {"x": self.x.packed(), "y": self.y.packed(), "counts": self.counts.packed()}
        packed["files"] = bytes(self.files.data)
        return {name: base64.b64encode(data).decode() for name, data in packed.items()}
