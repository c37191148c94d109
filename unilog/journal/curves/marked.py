"""A reader of records for a backend."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unilog.journal.curves.records import RecordReader
from unilog.journal.marks import digest as digest
from unilog.journal.rewinds import Rewind
from unilog.util.cadences import Cadences
from unilog.util.notices import Notices


class MarkedReader(RecordReader):
    def __init__(self, folder: Path, backend: Any, rewinds: Sequence[Rewind], notices: Notices) -> None:
        given = {name: getattr(backend, name) for name in ("every", "span", "media_every", "x", "include", "exclude")}
        windows_only = getattr(getattr(type(backend), "traits", None), "windows_only", False)
        super().__init__(folder, Cadences(**given, windows_only=windows_only), rewinds, notices)
