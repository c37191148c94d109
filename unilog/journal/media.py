"""Stores a Loggable as a journal value: its fields, with any bytes in a file beside the journal."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unilog.journal.artifacts import Copy, Staged
from unilog.journal.entries import Media
from unilog.loggables import KINDS, Artifact, Blob, Counted, Image, Table, Text, Value
from unilog.loggables.artifact import pointer
from unilog.loggables.base import Fields, lazily
from unilog.loggables.kinds import name_of
from unilog.loggables.overlays import Mask
from unilog.util import limits, remote
from unilog.util.paths import inside, write_whole

_DIGITS = 32  # of its content's hash, in the name of a file


def store(folder: Path, value: Value) -> dict[str, object]:
    """Its ``file`` is the value's own, and ``files`` are those of its parts: masks, and the media in cells."""
    if isinstance(value, Staged):
        value.move_into(folder)
        kind = "artifact" if value.described.model is None else "model"
        return {"kind": kind, **value.described.model_dump(mode="json", exclude_defaults=True)}
    if isinstance(value, Counted):
        data = value.tally().to_bytes()
        relative = f"media/{hashlib.sha256(data).hexdigest()[:32]}.npz"
        return {"kind": name_of(type(value)), "file": _write(folder, relative, data)}
    if isinstance(value, Table) and value.media():
        rows = [[store(folder, cell) if isinstance(cell, Blob) else cell for cell in row] for row in value.rows]
        files = [file for row in rows for cell in row if isinstance(cell, dict) for file in files_of(cell)]
        return {"kind": value.kind, "columns": value.columns, "rows": rows, "files": sorted(set(files))}
    if not isinstance(value, Blob):
        return value.model_dump()
    stored = value.model_dump(mode="json", exclude={"data", "masks"}, exclude_none=True)
    stored = {name: field for name, field in stored.items() if field != {}}
    if isinstance(value, Image) and value.masks:
        stored["masks"] = {name: store(folder, mask) for name, mask in value.masks.items()}
        stored["files"] = sorted({mask.path for mask in value.masks.values()})
    return {**stored, "file": _write(folder, value.path, value.data)}


def _write(folder: Path, relative: str, data: bytes) -> str:
    path = inside(folder, relative)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_whole(path, data)
    return relative


def files_of(stored: Mapping[str, Any]) -> list[str]:
    """The paths of a stored value's files, relative to the run's folder. An artifact's are not among them."""
    return [str(file) for file in (stored.get("file"), *stored.get("files", ())) if file]


def readable_by_all(line: Media) -> Media:
    """Format 1 began without artifacts, so their `value` is a text that says where they lie."""
    if line["value"].get("kind") not in ("artifact", "model"):
        return line
    copy = Copy.model_validate(line["value"])
    text = Text(pointer(copy.name, copy.location, copy.replaceable))
    return {**line, "value": text.model_dump(), "artifact": line["value"]}


def kind_named(name: str) -> type[Value]:
    return KINDS.get(name, KINDS["file"])


def load(folder: Path, stored: dict[str, object]) -> Value:
    """The value. Its files are read, and any damage found, on first use."""
    kind = kind_named(str(stored.get("kind")))
    if issubclass(kind, Counted):
        return kind.loading(lambda: _read(folder, stored))
    return lazily(kind, lambda: _fields(folder, kind, stored))


def _fields(folder: Path, kind: type[Value], stored: Mapping[str, Any]) -> Fields:
    if issubclass(kind, Artifact):
        return Copy.model_validate(stored).fields(folder)

    def part(kind: type[Value], stored: Mapping[str, Any]) -> Value:
        return kind.model_validate(_fields(folder, kind, stored))

    fields = {name: field for name, field in stored.items() if name not in ("file", "files")}
    if issubclass(kind, Blob):
        fields["data"] = _read(folder, stored)
    if "masks" in fields:
        fields["masks"] = {name: part(Mask, mask) for name, mask in fields["masks"].items()}
    if kind is Table and "files" in stored:
        fields["rows"] = [
            [part(kind_named(cell.get("kind", "")), cell) if isinstance(cell, dict) else cell for cell in row]
            for row in fields["rows"]
        ]
    return fields


def _read(folder: Path, stored: Mapping[str, object]) -> bytes:
    path = inside(folder, str(stored.get("file", "")))
    remote.fetch_if_missing(path)
    if not path.is_file():
        raise OSError(f"the file {path} is missing")
    limits.check(path.stat().st_size, limits.VALUE_BYTES, "bytes")
    data = path.read_bytes()
    if len(path.stem) == _DIGITS and not hashlib.sha256(data).hexdigest().startswith(path.stem):
        raise OSError(f"the file {path} is damaged, or only partly copied")
    return data
