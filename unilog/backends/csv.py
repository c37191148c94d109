"""CSV files in long format, under ``<run.dir>/csv``."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from unilog.backends.base import PLAIN_KINDS, Backend, RunInfo, Traits
from unilog.backends.fallbacks import as_text
from unilog.backends.files import AppendedFiles
from unilog.backends.mixins import Addressed, PerRun, Truncatable, Updatable
from unilog.loggables import (
    Artifact,
    Blob,
    File,
    Histogram,
    HParams,
    Html,
    Image,
    MediaCell,
    Overlay,
    Record,
    Table,
    Value,
)
from unilog.loggables.artifact import location
from unilog.loggables.record import split
from unilog.util.paths import inside, write_whole
from unilog.util.text import as_csv

_PLACE = ("step", "epoch", "time", "name")
_HISTOGRAM = ("min", "max", "mean", "std", "nonfinite")
_HEADERS = {
    "metrics.csv": (*_PLACE, "value"),
    "hparams.csv": ("name", "value"),
    "histograms.csv": (*_PLACE, *_HISTOGRAM, "edges", "counts"),
    "media.csv": (*_PLACE, "kind", "path", "text"),
}


class CSV(Backend, PerRun, Addressed, Truncatable, Updatable):
    """Writes ``csv/metrics.csv`` in the run's folder, and beside it the hyperparameters, tags and media."""

    kinds = (*PLAIN_KINDS, Artifact, Html, MediaCell, Overlay)
    traits = Traits(never_hangs=True)
    _info: RunInfo
    _files: AppendedFiles

    def open(self, run_info: RunInfo) -> None:
        self._info = run_info
        self._files = AppendedFiles(run_info, "csv")
        self._files.check()
        self._files.append(
            {name: b"" if name in self._files.sizes else _lines([row]) for name, row in _HEADERS.items()}
        )
        self.update(run_info)
        run_info.link = str(self._files.folder / "metrics.csv")

    def update(self, run_info: RunInfo) -> None:
        self._files.check()
        write_whole(self._files.folder / "tags.csv", _lines([("name", "value"), *run_info.tags.items()]))

    def still_has(self, run_info: RunInfo) -> bool:
        return AppendedFiles(run_info, "csv").is_whole()

    def write(self, records: Sequence[Record]) -> None:
        self._files.check()
        hparams = self._info.state.get("hparams", {}).copy()
        self._files.append(self._render(records, hparams))
        self._info.state["hparams"] = hparams

    def replace(self, batches: Iterable[Sequence[Record]]) -> None:
        hparams: dict[str, str] = {}
        headers = {name: _lines([row]) for name, row in _HEADERS.items()}
        self._files.replace(itertools.chain([headers], (self._render(batch, hparams) for batch in batches)))
        self._info.state["hparams"] = hparams

    def truncate(self, state: Mapping[str, Any]) -> None:
        self._files.check()
        self._files.truncate(state["sizes"])
        self._info.state["hparams"] = state.get("hparams", {})

    def _render(self, records: Sequence[Record], hparams: dict[str, str]) -> dict[str, bytes]:
        metrics: list[str] = []
        rows: dict[str, list[Sequence[object]]] = defaultdict(list)
        for record in records:
            numbers, objects = split(record)
            place = f"{record.step},{record.epoch},{record.time:.6f},"
            metrics += [f"{place}{_quoted(name)},{value!r}\n" for name, value in numbers.items()]
            for name, value in objects.items():
                where = (record.step, record.epoch, f"{record.time:.6f}", name)
                if isinstance(value, HParams):
                    rows["hparams.csv"] += _changed(value, hparams)
                elif isinstance(value, Histogram):
                    stats = [getattr(value, stat) for stat in _HISTOGRAM]
                    rows["histograms.csv"].append((*where, *stats, _as_list(value.edges), _as_list(value.counts)))
                elif isinstance(value, Artifact):  # too large for a second copy
                    rows["media.csv"].append((*where, value.kind, f"../{location(value)}", as_text(value)))
                else:
                    text = value.name if isinstance(value, File) else getattr(value, "caption", None) or ""
                    path = self._save(value)
                    rows["media.csv"].append((*where, value.kind, path, text if path else as_text(value)))
        return {"metrics.csv": "".join(metrics).encode(), **{name: _lines(lines) for name, lines in rows.items()}}

    def _save(self, value: Value) -> str:
        """Put the value's file under ``csv/``, so that the folder can be handed on by itself."""
        if isinstance(value, Image):
            value = value.drawn()
        if isinstance(value, Table):
            data = value.to_csv(self._save).encode()
            relative = f"media/{hashlib.sha256(data).hexdigest()[:32]}.csv"
        elif isinstance(value, Blob):
            data = value.data
            relative = value.path
        else:
            return ""
        path = inside(self._files.folder, relative)
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            try:
                os.link(inside(self._info.dir, relative), path)
            except OSError:
                write_whole(path, data)
        return relative


def _as_list(numbers: Sequence[float]) -> str:
    """The standard encoder would take several times as long."""
    return to_json(numbers).decode().replace(",", ", ")


def _changed(hparams: HParams, written: dict[str, str]) -> list[tuple[str, object]]:
    digests = {name: hashlib.sha256(repr(value).encode()).hexdigest()[:12] for name, value in hparams.values.items()}
    rows = [(name, value) for name, value in hparams.values.items() if written.get(name) != digests[name]]
    written.update(digests)
    return [(name, "None" if value is None else value) for name, value in rows]


def _lines(rows: Iterable[Sequence[object]]) -> bytes:
    return as_csv(rows).encode()


@functools.lru_cache(maxsize=2**15)
def _quoted(name: str) -> str:
    return _lines([[name]])[:-1].decode()
