"""The runs of an MLflow store or server."""

from __future__ import annotations

import ast
import functools
import math
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unilog.backends.mlflow import target
from unilog.backends.mlflow.files import aim_at_server
from unilog.importers import decoding
from unilog.importers.items import Config, Ending, Item, Launch, Medium, Numbers, Remarks, SourceRun
from unilog.importers.mlflow import store
from unilog.journal.entries import SYSTEM, Status
from unilog.loggables import Value
from unilog.loggables.hparams import Leaf, flatten
from unilog.util import limits
from unilog.util.masking import without_credentials
from unilog.util.notices import describe

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import FileInfo, Run

_STATUSES: dict[str, Status] = {"FINISHED": "finished", "FAILED": "failed"}
_TAGS = {
    "mlflow.source.git.commit": "git_commit",
    "mlflow.source.name": "command",
    "mlflow.note.content": "notes",
    "mlflow.user": "user",
    "mlflow.parentRunId": "group",
}
_IMAGE = re.compile(r"images/(?P<key>.+?)[+%]step[+%](?P<step>-?\d+)[+%]timestamp[+%](?P<time>\d+)[+%].*")
_LITERAL = re.compile(r"True|False|None|-?\d[\d.e+-]{0,30}")


def find_runs(given: str, stack: ExitStack) -> list[SourceRun]:
    """Those that are not deleted, of all experiments. They can be read until `stack` is closed."""
    uri = target.absolute(given.strip() or target.configured_uri() or target.default_uri())
    public = without_credentials(uri)
    client = store.connect(uri, stack)
    try:
        return [
            _run(client, uri, run, experiment.name)
            for experiment in _pages(client.search_experiments)
            for run in _pages(client.search_runs, [experiment.experiment_id], order_by=["attributes.start_time ASC"])
        ]
    except Exception as error:
        raise OSError(f"Cannot list the runs of MLflow at {public} ({describe(error)}).") from None


def _pages(search: Callable[..., Any], *arguments: object, **options: object) -> Iterator[Any]:
    page = search(*arguments, **options)
    yield from page
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        yield from page


def _run(client: MlflowClient, uri: str, run: Run, experiment: str) -> SourceRun:
    tags = {
        _TAGS.get(name, name): value
        for name, value in sorted(run.data.tags.items(), key=lambda tag: tag[0] not in _TAGS)  # the user's own win
        if name in _TAGS or not name.startswith(("mlflow.", "unilog."))
    }
    id = run.info.run_id
    read = functools.partial(_read, client, uri, id)
    address = f"mlflow:{without_credentials(uri)}"
    return SourceRun("mlflow", address, run.info.run_name or id, read, id=id, project=experiment, tags=tags)


def _read(client: MlflowClient, uri: str, id: str, remarks: Remarks) -> Iterator[Item]:
    run = client.get_run(id)
    began = (run.info.start_time or 0) / 1000
    ended = (run.info.end_time or 0) / 1000
    yield Launch(began)
    yield Config({name: _typed(value) for name, value in flatten(run.data.params).items()})
    yield from _points(client, run)
    try:
        aim_at_server(run, uri)
        files = list(_files(client, id, None, remarks))
    except Exception as error:  # the files may lie in a store that this machine cannot reach
        remarks.faults.append(f"Its artifacts could not be listed ({describe(error)}).")
        files = []
    yield from sorted(_media(client, run, files, max(began, ended), remarks), key=lambda one: (one.step, one.time))
    if models := getattr(getattr(run, "outputs", None), "model_outputs", None):
        remarks.left_out["models"] += len(models)
    yield Ending(ended, _STATUSES.get(run.info.status, "killed"))


def _typed(param: Leaf) -> object:
    """MLflow keeps params as text. One becomes a number again if that prints as the same text."""
    if isinstance(param, str) and _LITERAL.fullmatch(param):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(param)
            return value if str(value) == param else param
    return param


def _points(client: MlflowClient, run: Run) -> Iterator[Numbers]:
    """In the order of their times. MLflow gives one series at a time, so they are sorted on the disk."""
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE points (time INTEGER, step INTEGER, name TEXT, value)")
        for name in run.data.metrics:
            history = client.get_metric_history(run.info.run_id, name)
            rows = ((point.timestamp, point.step, name, point.value) for point in history)
            database.executemany("INSERT INTO points VALUES (?, ?, ?, ?)", rows)
        for time, step, name, value in database.execute("SELECT * FROM points ORDER BY time, step, rowid"):
            number = math.nan if value is None else float(value)  # SQLite stores NaN as NULL
            yield Numbers(step, time / 1000, {name: number}, system=name.startswith(SYSTEM))


def _files(client: MlflowClient, id: str, folder: str | None, remarks: Remarks) -> Iterator[FileInfo]:
    entries = client.list_artifacts(id, folder)
    if any(Path(entry.path).name == "MLmodel" for entry in entries):
        remarks.leave_out("models")
        return
    for entry in entries:
        yield from _files(client, id, entry.path, remarks) if entry.is_dir else [entry]


def _media(client: MlflowClient, run: Run, files: list[FileInfo], time: float, remarks: Remarks) -> Iterator[Medium]:
    """A file that was logged with no step lies on step 0, under its path."""
    for file in files:
        load = functools.partial(_download, client, run, file.path)
        if not file.path.lower().endswith(decoding.MEDIA_SUFFIXES) or (file.file_size or 0) > limits.VALUE_BYTES // 8:
            remarks.leave_out("files that are large or no media")
        elif (image := _IMAGE.fullmatch(file.path)) is None:
            yield Medium(0, time, file.path, load)
        elif file.path.endswith(".png"):  # beside it lies a thumbnail
            yield Medium(int(image["step"]), int(image["time"]) / 1000, re.sub("[~#]", "/", image["key"]), load)


def _download(client: MlflowClient, run: Run, path: str) -> Value:
    """A local file is read where it lies. MLflow refuses names with ``#``, though its release 2 gave pictures those."""
    from mlflow.utils.file_utils import local_file_uri_to_path
    from mlflow.utils.uri import is_local_uri

    root = run.info.artifact_uri
    if is_local_uri(root, is_tracking_or_registry_uri=False):
        return decoding.by_suffix(path, Path(local_file_uri_to_path(root), path).read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        return decoding.by_suffix(path, Path(client.download_artifacts(run.info.run_id, path, folder)).read_bytes())
