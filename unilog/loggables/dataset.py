"""The Dataset kind."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Literal

from unilog.loggables.base import Fields, Later, Value
from unilog.util import limits
from unilog.util.masking import mask_text
from unilog.util.text import encodable


class Dataset(Value):
    """Says which data a run used, as in ``run.log({"data": Dataset("s3://bucket/digits", version="v2")})``.

    It is a reference: the data is never read or copied.

    Args:
        source: Where the data lies: a path, a URI, or its name on a hub. Secrets in it are masked.
        name: The default is the last part of `source`.
        version: Any text or number, such as a date or a commit.
    """

    kind: Literal["dataset"] = "dataset"
    source: str
    name: str
    version: str | None = None

    def __init__(self, source: object, name: object = None, version: object = None, kind: str | None = None) -> None:
        if kind is not None:
            Value.__init__(self, kind=kind, source=source, name=name, version=version)
        else:
            self._begin(lambda: _begin(source, name, version))


def _begin(source: object, name: object, version: object) -> Later:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ValueError(f"Dataset takes the path, URI or name of where the data lies, not a {type(source).__name__}")
    is_path = isinstance(source, os.PathLike) or os.path.exists(source)
    where = _text(Path(source).expanduser().absolute() if is_path else source)
    last_part = re.split(r"[/\\]", where.partition("?")[0].rstrip("/\\"))[-1]
    fields: Fields = {
        "source": where,
        "name": _text(name or last_part or "dataset"),
        "version": None if version is None else _text(version),
    }
    return Later(lambda: fields)


def _text(given: object) -> str:
    limits.check(len(str(given)), 4 * limits.NAME_LENGTH, "characters")
    return mask_text(encodable(str(given)))
