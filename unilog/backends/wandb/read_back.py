"""Reads a W&B run's rows and media back, for the run that replaces it. W&B's SDK does the download, in the host."""

from __future__ import annotations

import inspect
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from unilog.backends.wandb.rows import AXIS, Copied, Row
from unilog.loggables import Record
from unilog.loggables.record import Values, split

_ROWS = "rows.jsonl"
_FILES = "files"
_NONFINITE = ("NaN", "Infinity", "-Infinity")  # as the service spells them
_CONFIG = "_config"


@dataclass(frozen=True, repr=False)
class Download:
    """A request to the host: put the rows and media of the run at `path` into `folder`."""

    path: str
    folder: Path
    base_url: str
    key: str | None


def download(request: Download, advanced: Callable[[], None]) -> None:
    import wandb

    shutil.rmtree(request.folder, ignore_errors=True)
    request.folder.mkdir(parents=True)
    run = wandb.Api({"base_url": request.base_url}, api_key=request.key).run(request.path)
    has_cache = "use_cache" in inspect.signature(run.scan_history).parameters  # which may lack a run's latest rows
    paths: set[str] = set()
    count = 0
    with (request.folder / _ROWS).open("w") as file:
        for row in run.scan_history(**({"use_cache": False} if has_cache else {})):
            if not count:
                print(json.dumps({AXIS: 0, "_timestamp": row.get("_timestamp"), _CONFIG: dict(run.config)}), file=file)
            print(json.dumps(row), file=file)
            paths.update(_media_in(row))
            count += 1
            advanced()
    if count < (run.history_line_count or 0):
        raise ConnectionError(f"W&B counts {run.history_line_count:,} rows of {run.id}, and has given {count:,}")
    for stored in run.files(sorted(paths)) if paths else ():
        if stored.name in paths and stored.size:  # else its upload never ended
            stored.download(str(request.folder / _FILES), replace=True).close()
        advanced()


def _media_in(value: object) -> Iterator[str]:
    """The files that a row names."""
    if isinstance(value, str) and value.startswith("media/") and ".." not in value and "\\" not in value:
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _media_in(inner)


def records(folder: Path) -> Iterator[Record]:
    """The rows that were downloaded, with their values under W&B's own keys."""
    with (folder / _ROWS).open() as file:
        for row in map(json.loads, file):
            values = {key: one for key, one in row.items() if one is not None and (key[:1] != "_" or key == _CONFIG)}
            step = values.pop(AXIS, row.get("_step"))
            numbers = {key: float(one) for key, one in values.items() if _is_number(one)}
            cells = {key: _copied(one, folder / _FILES) for key, one in values.items() if key not in numbers}
            yield Record(int(step or 0), 0, row.get("_timestamp") or 0.0, Values(numbers, cells))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or value in _NONFINITE


def _copied(value: object, base: Path) -> Copied:
    return Copied(value, base, tuple(path for path in _media_in(value) if (base / path).is_file()))


def row_of(record: Record) -> Row:
    numbers, cells = split(record)
    config = cells[_CONFIG].value if _CONFIG in cells else {}
    assert isinstance(config, Mapping)
    others = {key: cell for key, cell in cells.items() if key != _CONFIG}
    return Row(record.step, record.time, record.position, numbers, others, dict(config))
