"""Stores a Loggable as a journal value: its fields, with any bytes in a file beside the journal."""

from __future__ import annotations

from pathlib import Path

from unilog.journal.artifacts import Copy, Staged
from unilog.journal.entries import Media
from unilog.loggables import KINDS, Artifact, Blob, Text, Value
from unilog.loggables.artifact import pointer
from unilog.loggables.base import Fields, lazily
from unilog.util import limits
from unilog.util.paths import inside, write_whole


def store(folder: Path, value: Value) -> dict[str, object]:
    if isinstance(value, Staged):
        value.move_into(folder)
        return {"kind": "artifact", **value.described.model_dump(exclude_defaults=True)}
    if not isinstance(value, Blob):
        return value.model_dump()
    relative = value.path
    path = inside(folder, relative)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_whole(path, value.data)
    return {**value.model_dump(exclude={"data"}), "file": relative}


def readable_by_all(line: Media) -> Media:
    """Format 1 began without artifacts, so their `value` is a text that says where they lie."""
    if line["value"].get("kind") != "artifact":
        return line
    copy = Copy.model_validate(line["value"])
    text = Text(pointer(copy.name, copy.location, copy.replaceable))
    return {**line, "value": text.model_dump(), "artifact": line["value"]}


def kind_named(name: str) -> type[Value]:
    return KINDS.get(name, KINDS["file"])


def load(folder: Path, stored: dict[str, object]) -> Value:
    """The value. Its file is read, and any damage found, on first use."""
    kind = kind_named(str(stored.get("kind")))

    def read() -> Fields:
        if kind is Artifact:
            return Copy.model_validate(stored).fields(folder)
        fields = dict(stored)
        if issubclass(kind, Blob):
            path = inside(folder, str(fields.pop("file", "")))
            if not path.is_file():
                raise OSError(f"the file {path} is missing")
            limits.check(path.stat().st_size, limits.VALUE_BYTES, "bytes")
            fields["data"] = path.read_bytes()
        return fields

    return lazily(kind, read)
