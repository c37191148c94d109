"""A file or folder of any size. It is never read into memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict, JsonValue, field_validator

from unilog.loggables.base import Later, Value, settle
from unilog.util import remote, trees
from unilog.util.addresses import path_of
from unilog.util.text import encodable

REPLACED = ".replaced"
"""The suffix of the file that stands in for a copy's folder, once a later checkpoint has replaced that."""


class Filing(BaseModel):
    """Where on a tracker an artifact goes, for code that was written for that tracker and looks for it there."""

    model_config = ConfigDict(frozen=True)

    place: str | None = None
    """Its path among the run's files. A folder's contents may go to the top, whose path is empty."""
    collection: str | None = None
    """The name of which it is a version."""
    type: str | None = None
    description: str | None = None
    aliases: tuple[str, ...] = ()
    metadata: dict[str, JsonValue] = {}

    @field_validator("place")
    @classmethod
    def _stays_inside(cls, place: str | None) -> str | None:
        parts = [part for part in (place or "").replace("\\", "/").split("/") if part not in ("", ".")]
        if ".." in parts or any(":" in part for part in parts[:1] if len(part) == 2):
            raise ValueError(f"{place!r} leads out of the run's files")
        return place and encodable("/".join(parts))


class Artifact(Value):
    """A file or folder of any size, as in ``run.log({"export": Artifact("export/")})``. It may be at an address.

    `Run.log` copies it into the run's folder before it returns. In what a backend or `History.media` gets, `path` is
    that copy. Of a run in a bucket, it is fetched when `path` is first used.
    """

    kind: Literal["artifact"] = "artifact"
    path: Path
    name: str
    size: int = 0
    """Of the copy, in bytes."""
    replaceable: bool = False
    """It is a checkpoint, of which only the series' latest is kept."""
    filing: Filing | None = None
    """Given if a stand-in for another logger has logged it."""

    def __init__(self, path: object, **fields: object) -> None:
        if fields:
            super().__init__(**fields, path=path)
        else:
            self._begin(lambda: _begin_artifact(path))

    @property
    def place(self) -> Path:
        """`path`, without fetching anything."""
        settle(self)
        place: Path = vars(self)["path"]
        return place

    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            if name != "path":
                return super().__getattribute__(name)
            place = self.place
            if "size" in self.model_fields_set and not is_replaced(self):  # it is a run's copy
                remote.fetch_if_missing(place.parent, self.size)
            return place


def _begin_artifact(given: object) -> Later:
    if not isinstance(given, str | os.PathLike) or given == "":
        raise ValueError(f"Artifact takes the path of a file or folder, not {given!r:.40}")
    path = path_of(given)
    name = Path(os.path.normpath(path)).name
    return Later(lambda: {"path": path, "name": encodable(name) or "artifact"})


def location(copy: Artifact) -> str:
    """Where it lies, relative to the run's folder."""
    return "/".join(copy.place.parts[-3:])


def pointer(name: str, where: str, replaceable: bool) -> str:
    """What stands in for an artifact where only text can."""
    return f"{name} is stored as {where} in the run's folder" + ", until a later one replaces it" * replaceable


def is_replaced(value: object) -> bool:
    """Whether `value` is a checkpoint whose copy has been removed for a later one."""
    return isinstance(value, Artifact) and value.replaceable and value.place.parent.with_suffix(REPLACED).exists()


@contextmanager
def pinned(copy: Artifact) -> Iterator[Path]:
    """A path that stays whole during an upload, even if a later checkpoint replaces `copy` meanwhile."""
    if not copy.replaceable:
        yield copy.path
        return
    scratch = trees.Scratch(copy.path.parents[2])
    try:
        folder = scratch.path / "pinned"
        trees.share(copy.path.parent, folder)
        yield folder / copy.name
    finally:
        scratch.remove()
