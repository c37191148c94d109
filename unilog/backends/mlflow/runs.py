"""Finds or creates the MLflow run that stands for one of ours."""

from __future__ import annotations

import getpass
import hashlib
import json
import shlex
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from unilog.backends.base import RunInfo
from unilog.backends.errors import PermanentError, StartOver
from unilog.backends.mlflow import succession, target
from unilog.backends.mlflow.calls import MissingError, translated
from unilog.backends.mlflow.writer import milliseconds
from unilog.util.text import folder_name, shorten

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

NESTED_IN = "nested_in"
"""A run's tag that holds the id of the unilog run around it."""
NESTED_RUNS = "nested_runs"
"""The tag of that run, which counts them."""
PARENT = "mlflow.parentRunId"
_ID_TAG = "unilog.id"
_SOURCE_TYPE = "mlflow.source.type"
_EARLY = 2_000  # ms by which unilog 0.1, which set no source, dated a run before its journal's first line


@dataclass(frozen=True)
class _Database:
    """An SQLite file that this process has opened. It may have been deleted or replaced since."""

    uri: str
    inode: int | None


_databases: dict[str, _Database] = {}


def connect(uri: str) -> MlflowClient:
    import filelock
    from mlflow import MlflowClient

    database = target.sqlite_file(uri)
    if database is None:
        return MlflowClient(uri)
    digest = hashlib.sha256(json.dumps([str(database), str(Path.home())]).encode()).hexdigest()[:16]
    # Two processes creating one database would break its migrations.
    with filelock.FileLock(Path(tempfile.gettempdir(), f"unilog-mlflow-{digest}.lock")):
        known = _databases.get(uri, _Database(uri, _inode(database)))
        if known.inode != _inode(database):  # MLflow keeps a connection for each URI, so the new file needs a new one
            known = _Database(known.uri.replace(":///", ":////.", 1), None)
        client = MlflowClient(known.uri)
        _databases[uri] = _Database(known.uri, _inode(database))
        return client


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


def known_run(client: MlflowClient, run_id: str, info: RunInfo) -> Run:
    """The run that was written to before, or its successor. If it has been deleted since, all is sent to a new one."""
    try:
        with translated():
            run = succession.current(client, client.get_run(run_id), info)
    except MissingError:
        raise StartOver from None
    if run.info.lifecycle_stage != "active":
        raise StartOver
    return run


def find_or_create(client: MlflowClient, experiment_id: str, info: RunInfo) -> Run:
    """Looking first also finds a run whose creation succeeded but was never answered."""
    for run in namesakes(client, experiment_id, info):
        if info.adopted or began_with(run, info):
            latest = succession.current(client, succession.complete(client, run), info)
            if latest.info.lifecycle_stage == "active":
                return latest
    tags = {_ID_TAG: _marked(info.id), _SOURCE_TYPE: "LOCAL"}
    with suppress(KeyError, OSError):
        tags["mlflow.user"] = getpass.getuser()
    return client.create_run(experiment_id, milliseconds(info.start_time), tags, shorten(info.name, 250))


def namesakes(client: MlflowClient, experiment_id: str, info: RunInfo) -> list[Run]:
    """The runs that have this id, latest first."""
    return list(client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{_marked(info.id)}'", max_results=100))


def outer_run(client: MlflowClient, inner: Run, id: str) -> str | None:
    """MLflow's id for the unilog run `id`, if that has arrived."""
    found = client.search_runs([inner.info.experiment_id], f"tags.`{_ID_TAG}` = '{_marked(id)}'", max_results=1)
    return str(found[0].info.run_id) if found else None


def gather_nested(client: MlflowClient, outer: Run, info: RunInfo) -> None:
    """Nest the runs that had arrived before the one around them."""
    condition = f"tags.`{NESTED_IN}` = '{_marked(info.id)}'"
    for inner in client.search_runs([outer.info.experiment_id], condition):
        if inner.data.tags.get(PARENT) != outer.info.run_id:
            client.set_tag(inner.info.run_id, PARENT, outer.info.run_id, synchronous=True)


def began_with(run: Run, info: RunInfo) -> bool:
    """Whether `run` was made for this journal, and not for an earlier one with the same id."""
    early: int = milliseconds(info.start_time) - run.info.start_time
    return 0 <= early <= (0 if _SOURCE_TYPE in run.data.tags else _EARLY)


def source_tags(info: RunInfo) -> dict[str, str]:
    """What the web app shows as the run's source and commit."""
    tags = {}
    if command := info.tags.get("command"):
        words = shlex.shlex(command, posix=True)
        words.whitespace_split = True
        with suppress(ValueError):  # a user's own tag need not be a command line
            tags["mlflow.source.name"] = words.get_token() or "<console>"
    if commit := info.tags.get("git_commit"):
        tags["mlflow.source.git.commit"] = commit
    return tags


def experiment_id(client: MlflowClient, uri: str, name: str) -> str:
    if name.startswith(target.BY_ID):
        return name.removeprefix(target.BY_ID)
    if (found := client.get_experiment_by_name(name)) is not None:
        return str(found.experiment_id)
    database = target.sqlite_file(uri)  # artifacts would otherwise follow the working folder
    location = (database.parent / "mlruns" / folder_name(name)).as_uri() if database else None
    # Without this tag, some releases of the web app show the experiment in their layout for language-model traces.
    return str(client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"}))


def check(client: MlflowClient, experiment: str, run_id: str | None) -> str | None:
    """Read what a run would, and write to a run that cannot exist: only a server that takes writes says so."""
    from mlflow.entities import RunTag

    if run_id:
        client.get_run(run_id)
    by_id = experiment.startswith(target.BY_ID)
    found = (
        client.get_experiment(experiment.removeprefix(target.BY_ID))
        if by_id
        else client.get_experiment_by_name(experiment)
    )
    if found is not None and found.lifecycle_stage != "active":
        raise PermanentError(f"the experiment {found.name!r} was deleted. Restore it, or choose another project")
    with suppress(MissingError), translated():
        client.log_batch("0" * 32, tags=[RunTag(_ID_TAG, "")], synchronous=True)
    return None if found else f"the first run will create the experiment {experiment!r}"


def _marked(id: str) -> str:
    return folder_name(id).replace("'", "_")
