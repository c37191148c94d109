"""What all files under a run's ``cache/`` share: their folder, and an encoding that shows damage."""

from __future__ import annotations

import functools
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter

from unilog.journal.folder import CACHE
from unilog.util.paths import inside

T = TypeVar("T")
FORMAT = 1
"""Raise it when a fold's state changes, or what the fold makes of the same lines."""


def cache_folder(folder: Path, name: str) -> Path:
    """One fold's own. Raises OSError if a link leads out of the run's."""
    return inside(inside(folder, CACHE), name)


def make_cache_folder(folder: Path, name: str) -> Path:
    """It never brings back a run that has been deleted. In a shared run's folder, the others can write to it too."""
    path = cache_folder(folder, name)
    for level in (path.parent, path):
        if not level.is_dir():
            level.mkdir(exist_ok=True)
            with suppress(OSError):
                shutil.copymode(folder, level)
    return path


def sealed(value: Any) -> bytes:
    """A dataclass as a line of JSON, after a line with its checksum."""
    data = _adapter(value.__class__).dump_json((value,)) + b"\n"
    return _seal(data) + data


def unsealed(kind: type[T], stored: bytes) -> T:
    """Raises ValueError if it is damaged, or of another format."""
    data = stored.partition(b"\n")[2]
    if not stored.startswith(_seal(data)):
        raise ValueError("its checksum is wrong")
    value: T = _adapter(kind).validate_json(data)[0]  # type: ignore[arg-type]
    return value


def _seal(data: bytes) -> bytes:
    return b'{"format":%d,"crc32":%d}\n' % (FORMAT, zlib.crc32(data))


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    exact = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")
    return TypeAdapter(tuple[kind], config=exact)  # a dataclass takes no config of its own here
