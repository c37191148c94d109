"""Lists the runs of an MLflow server, database or folder, and changes none of these.

MLflow's client would create a store that is missing and upgrade one that is old, so it gets a copy of a database. It
also takes a run in an ``mlruns`` folder for missing if git has dropped an empty folder of that, so those are read here.
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unilog.backends.mlflow import target
from unilog.importers import yaml_files
from unilog.importers.items import Remarks, whole
from unilog.importers.mlflow import files
from unilog.util.masking import without_credentials
from unilog.util.notices import describe, tell

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_STATUSES = {3: "FINISHED", 4: "FAILED"}  # as a folder numbers them
_DEFAULTS = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
}


Point = tuple[int, int, float]
"""A time in milliseconds, a step and a value."""


@dataclass(frozen=True)
class StoredRun:
    """One run as MLflow keeps it. Times are in milliseconds."""

    id: str
    name: str
    experiment: str
    status: str
    began: int
    ended: int
    tags: dict[str, str]
    params: dict[str, str]
    metrics: Collection[str]
    history: Callable[[str, Remarks], Iterator[Point]]
    artifacts: Callable[[Remarks], files.Artifacts | None]
    models: int = 0


def list_runs(uri: str, stack: ExitStack) -> list[StoredRun]:
    """The runs that are not deleted, of all experiments. They can be read until `stack` is closed."""
    if uri.startswith("file:"):
        return sorted(_in_folder(files.local_path(uri)), key=lambda run: run.began)
    client = _connect(uri, stack)
    try:
        return [
            _of_client(client, uri, run, experiment.name)
            for experiment in _pages(client.search_experiments)
            for run in _pages(client.search_runs, [experiment.experiment_id], order_by=["attributes.start_time ASC"])
        ]
    except Exception as error:
        raise OSError(f"Cannot list the runs of MLflow at {without_credentials(uri)} ({describe(error)}).") from None


# A folder


def _in_folder(folder: Path) -> Iterator[StoredRun]:
    """`folder` holds experiments, or is an experiment's or a run's."""
    found = [path for depth in range(3) for path in sorted(folder.glob("[!.]*/" * depth + "meta.yaml"))]
    if not found:
        raise FileNotFoundError(f"There is no MLflow store in {folder}. Name its mlruns folder, or its database.")
    described = {}
    for path in found:
        try:
            described[path.parent] = yaml_files.load(path)
        except ValueError as error:
            tell(logging.WARNING, f"{error} It is left out.")
    for home, meta in described.items():
        experiment = described.get(home.parent, {})
        is_deleted = "deleted" in (meta.get("lifecycle_stage"), experiment.get("lifecycle_stage"))
        if "start_time" in meta and not is_deleted:
            yield _of_folder(home, meta, str(experiment.get("name") or home.parent.name))


def _of_folder(home: Path, meta: dict[str, Any], experiment: str) -> StoredRun:
    tags = {name: _text(path) for name, path in files.below(home / "tags").items()}
    metrics = files.below(home / "metrics")
    return StoredRun(
        id=home.name,
        name=str(meta.get("run_name") or tags.get("mlflow.runName") or meta.get("name") or ""),
        experiment=experiment,
        status=_STATUSES.get(whole(meta.get("status")) or 0, str(meta.get("status"))),
        began=whole(meta["start_time"]) or 0,
        ended=whole(meta.get("end_time")) or 0,
        tags=tags,
        params={name: _text(path) for name, path in files.below(home / "params").items()},
        metrics=metrics,
        history=lambda name, remarks: _points_in(metrics[name], remarks),
        artifacts=functools.partial(files.of_run_folder, home, str(meta.get("artifact_uri"))),
        models=sum(path.name.startswith("m-") for path in home.glob("outputs/*")),
    )


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _points_in(path: Path, remarks: Remarks) -> Iterator[Point]:
    """A metric's points. Each line is a time, a value and, from MLflow 1.0 on, a step."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if fields := line.split():
                    time, value, step, *_ = *fields, b"0"
                    yield int(time), int(step), float(value)
            except ValueError:
                remarks.leave_out("damaged points", f"Line {number:,} of {path} is no point.")


# A server or a database


def _of_client(client: MlflowClient, uri: str, run: Run, experiment: str) -> StoredRun:
    info = run.info

    def history(name: str, remarks: Remarks) -> Iterator[Point]:
        return ((point.timestamp, point.step, point.value) for point in client.get_metric_history(info.run_id, name))

    def artifacts(remarks: Remarks) -> files.Artifacts | None:
        if (database := target.sqlite_file(uri)) is None:
            return files.of_server(client, uri, run, remarks)
        return files.of_local_store(database.parent, info.run_id, info.artifact_uri, remarks)

    return StoredRun(
        id=info.run_id,
        name=info.run_name,
        experiment=experiment,
        status=info.status,
        began=info.start_time or 0,
        ended=info.end_time or 0,
        tags=run.data.tags,
        params=run.data.params,
        metrics=run.data.metrics,
        history=history,
        artifacts=artifacts,
        models=len(getattr(getattr(run, "outputs", None), "model_outputs", None) or ()),
    )


def _pages(search: Callable[..., Any], *arguments: object, **options: object) -> Iterator[Any]:
    page = search(*arguments, **options)
    yield from page
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        yield from page


def _connect(uri: str, stack: ExitStack) -> MlflowClient:
    if importlib.util.find_spec("mlflow") is None:
        raise ImportError("Importing from MLflow needs its package. Run: pip install mlflow")
    for variable in _DEFAULTS.keys() - os.environ.keys():
        os.environ[variable] = _DEFAULTS[variable]
        stack.callback(os.environ.pop, variable, None)
    if (database := target.sqlite_file(uri)) is not None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        migrations = logging.getLogger("mlflow.store.db.utils")  # it would say that the user's database is changed
        migrations.addFilter(silence := logging.Filter("unilog"))
        stack.callback(migrations.removeFilter, silence)
        return _open_copy(database, Path(folder, "mlflow.db"))
    return _client(uri, without_credentials(uri))


def _open_copy(database: Path, copy: Path) -> MlflowClient:
    if not database.is_file():
        raise FileNotFoundError(f"There is no MLflow database {database}.")
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as source:
            source.execute("SELECT run_uuid FROM runs LIMIT 1")
            with closing(sqlite3.connect(copy)) as backup:
                source.backup(backup)
    except sqlite3.Error as error:
        raise ValueError(f"{database} cannot be read as an MLflow database ({error}).") from None
    uri = target.absolute(copy)
    try:
        return _client(uri, str(database))
    except OSError as error:
        if "out-of-date database schema" not in str(error):
            raise
    subprocess.run([sys.executable, "-m", "mlflow", "db", "upgrade", uri], capture_output=True, check=False)
    return _client(uri, str(database))


def _client(uri: str, label: str) -> MlflowClient:
    from mlflow import MlflowClient

    try:
        return MlflowClient(uri)
    except Exception as error:
        raise OSError(f"Cannot open MLflow at {label} ({describe(error)}).") from None
