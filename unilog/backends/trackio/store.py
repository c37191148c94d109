"""One run in Trackio's store: rows in a project's SQLite file, and media files beside that."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from unilog.backends.base import RunInfo
from unilog.backends.fallbacks import as_code, as_text, distinct
from unilog.loggables import Audio, Blob, Histogram, HParams, Image, Record, Table, Text, Value, Video
from unilog.loggables.record import split
from unilog.util.alerts import ALERTS
from unilog.util.paths import write_whole
from unilog.util.text import rename

_RESERVED = frozenset({"project", "run", "timestamp", "step", "time", "metrics"})
_SYSTEM = "system/"


def usual_folder() -> Path:
    """Where Trackio keeps its store without ``TRACKIO_DIR``. Asking it would take a second's import."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    return Path(os.path.expandvars(home), "trackio").expanduser().absolute()


@functools.cache
def storage_in(folder: Path) -> Any:
    """Trackio's `SQLiteStorage`, for one folder. ``trackio.init`` is no use here: it asks the Hub who the user is.

    The module fixes its folder when it is imported. So each folder gets a copy of the module, and the program's own
    use of Trackio is not touched.
    """
    spec = importlib.util.find_spec("trackio.sqlite_storage")
    assert spec is not None and spec.loader is not None
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.TRACKIO_DIR = folder
    module.SQLiteStorage.load_from_dataset = lambda: None  # some variables would make it download from the Hub
    return module.SQLiteStorage


@dataclass(frozen=True)
class _Row:
    key: str
    """Trackio drops a row whose key any run of the project has had."""
    step: int
    time: str
    values: dict[str, object]


class StoredRun:
    """Reads and writes one run. Its id on Trackio is a hash of the run's id, and then one of its start."""

    def __init__(self, folder: Path, info: RunInfo) -> None:
        self._storage = storage_in(folder)
        self._media = folder / "media"
        self._start = info.start_time
        self._state = info.state
        self.project = self._valid(rename(info.project, r"[^\w-]", 60))
        self._own_id = _digest(info.id) + _digest(f"{info.start_time:.3f}")
        self._id: str = info.state.get("id", self._own_id)
        self._name: str = info.state.get("name", info.name)

    def _valid(self, project: str) -> str:
        try:
            self._storage.validate_project_name(project)
        except ValueError:  # it keeps some beginnings and endings for itself
            return f"_{project}_"
        return project

    def exists(self) -> bool:
        return self._storage.get_last_step(self.project, run_id=self._id) is not None

    def adopt(self) -> None:
        """Continue the latest other run of the same id, if there is one."""
        if self._id != self._own_id:
            return
        runs = self._storage.get_run_records(self.project)
        prefix = self._own_id[: len(self._own_id) // 2]
        earlier = [run for run in runs if run["id"].startswith(prefix) and run["id"] != self._own_id]
        if earlier:
            latest = max(earlier, key=lambda run: run["created_at"])
            config = self._config()
            self.clear()
            self._id = latest["id"]
            self._name = latest["name"]
            self._configure(config)

    def clear(self) -> None:
        """An adopted run stays, since the journal lacks its beginning."""
        if self._id != self._own_id:
            return
        self._storage.delete_run(self.project, self._name, run_id=self._id)
        if self.exists():
            raise OSError("Trackio's database is busy, or cannot be written.")
        shutil.rmtree(self._media / self.project / self._id, ignore_errors=True)

    def describe(self, tags: Mapping[str, str], status: str) -> None:
        """Trackio has neither tags nor a status, so they go into the config."""
        labels = {f"tags.{name}": value for name, value in tags.items()}
        self._configure({**labels, "_Group": tags.get("group"), "_Status": status})

    def _config(self) -> dict[str, object]:
        return self._storage.get_run_config(self.project, self._name, run_id=self._id) or {}

    def _configure(self, changes: Mapping[str, object]) -> None:
        """A config is stored only whole, and only with a row. That row is empty, and is kept just once."""
        config = {"_Created": _iso(self._start), **self._config(), **changes}
        self._storage.bulk_log(
            self.project, self._name, [{}], [0], [_iso(self._start)], config, log_ids=[self._own_id], run_id=self._id
        )
        self._state.update(id=self._id, name=self._name)

    def append(self, records: Sequence[Record]) -> None:
        """A record that comes again is stored once."""
        rows = []
        samples = []
        for record in records:
            numbers, objects = split(record)
            key = f"{self._own_id}-{record.position}-{record.step}-{_digest(repr([*numbers, *objects]))}"
            time = _iso(record.time)
            values: dict[str, object] = {}
            system: dict[str, object] = {}
            for name, number in numbers.items():
                if name.startswith(_SYSTEM):
                    system[_key(name.removeprefix(_SYSTEM))] = number
                else:
                    values[_key(name)] = number
            for name, value in objects.items():
                if isinstance(value, HParams):
                    self._configure(value.values)
                elif name == ALERTS and isinstance(value, Text):
                    self._alert(value.text, _Row(key, record.step, time, {}))
                else:
                    values[_key(name)] = self._translated(value)
            if values:
                rows.append(_Row(key, record.step, time, values))
            if system:
                samples.append(_Row(key, record.step, time, system))
        self._log(self._storage.bulk_log, rows, steps=[row.step for row in rows])
        self._log(self._storage.bulk_log_system, samples)

    def _log(self, method: Callable[..., None], rows: Sequence[_Row], **further: object) -> None:
        method(
            self.project,
            self._name,
            [row.values for row in rows],
            timestamps=[row.time for row in rows],
            log_ids=[row.key for row in rows],
            run_id=self._id,
            **further,
        )

    def _alert(self, text: str, row: _Row) -> None:
        self._storage.bulk_alert(
            self.project, self._name, [text], [None], ["warn"], [row.step], [row.time], [row.key], run_id=self._id
        )

    def _translated(self, value: Value) -> dict[str, object]:
        if isinstance(value, Histogram):
            return {"_type": "trackio.histogram", "bins": value.edges, "values": value.counts}
        if isinstance(value, Table):
            columns = distinct(value.columns)
            rows = ([self._translated(one) if isinstance(one, Blob) else one for one in row] for row in value.rows)
            return {"_type": "trackio.table", "_value": [dict(zip(columns, row, strict=True)) for row in rows]}
        if isinstance(value, Image):
            return {"_type": "trackio.image", "file_path": self._save(value.drawn()), "caption": value.caption}
        if isinstance(value, Audio | Video):
            return {"_type": f"trackio.{value.kind}", "file_path": self._save(value), "caption": None}
        return {"_type": "trackio.markdown", "_value": as_code(as_text(value))}

    def _save(self, value: Blob) -> str:
        """Under the name of its contents, so that a retry leaves no second copy."""
        relative = Path(self.project, self._id, Path(value.path).name)
        path = self._media / relative
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, value.data)
        return relative.as_posix()


def _key(name: str) -> str:
    """Trackio's own rule for the names that it needs for itself."""
    return f"__{name}" if name in _RESERVED or name.startswith("__") else name


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _iso(time: float) -> str:
    return datetime.fromtimestamp(time, timezone.utc).isoformat(timespec="microseconds")
