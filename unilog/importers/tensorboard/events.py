"""Reads the events of one TensorBoard file."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from unilog.importers.items import Remarks
from unilog.util import limits

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_HEAD = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_CHUNK = 2**15
_CHECKED = 2**10  # bytes; summing is slow, and longer records are media, whose decoders find damage


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith((".profile-empty", ".sagemaker-uploaded"))


def read_events(path: Path, remarks: Remarks) -> Iterator[Event]:
    """A file's events, up to the first record whose length is damaged, or that is cut short."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    except ImportError:
        raise ImportError("Reading event files needs TensorBoard. Run: pip install tensorboard") from None

    for data, checksum in _records(path, remarks):
        try:
            if len(data) <= _CHECKED and masked_crc32c(data) != checksum:
                raise DecodeError
            yield Event.FromString(data)
        except DecodeError:
            remarks.leave_out("damaged events", f"{path} holds a damaged event.")


def _records(path: Path, remarks: Remarks) -> Iterator[tuple[bytes, int]]:
    """Each record and its checksum. The file is open only for a chunk, as a run may have thousands of files."""
    offset = 0
    wanted = _HEAD.size
    while len(chunk := _read(path, offset, max(wanted, _CHUNK))) >= wanted:
        start = 0
        wanted = _HEAD.size
        while start + _HEAD.size <= len(chunk):
            length, checksum = _HEAD.unpack_from(chunk, start)
            if checksum != _checksum_of_length(length) or length > 4 * limits.VALUE_BYTES:
                remarks.cut(path, offset + start)
                return
            end = start + _HEAD.size + length
            if end + _CHECKSUM.size > len(chunk):
                wanted = end + _CHECKSUM.size - start
                break
            yield chunk[start + _HEAD.size : end], _CHECKSUM.unpack_from(chunk, end)[0]
            start = end + _CHECKSUM.size
        offset += start
    if chunk:
        remarks.cut(path, offset)


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


@functools.lru_cache(maxsize=2**12)
def _checksum_of_length(length: int) -> int:
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    return int(masked_crc32c(struct.pack("<Q", length)))
