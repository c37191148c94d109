"""MLflow, through `MlflowClient` with an explicit run id."""

from __future__ import annotations

import getpass
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from typing_extensions import Self

from unilog.backends import mlflow_target as target
from unilog.backends.base import Backend, RunInfo, Traits
from unilog.backends.errors import StartOver
from unilog.backends.mixins import Addressed, Discardable, Monitored, PerRun, Restorable
from unilog.backends.mlflow_writer import RunWriter, key, translated
from unilog.backends.settings import Every
from unilog.loggables import Record
from unilog.util.text import folder_name, shorten

_ID_TAG = "unilog.id"


class MLflow(Backend, PerRun, Addressed, Restorable, Monitored, Discardable):
    """Sends to the tracking URI that MLflow itself would use, from a helper process unless ``process=False``.

    A run that the user has active, or that `run_id` or ``MLFLOW_RUN_ID`` names, is joined and left open.
    """

    every: Every = "auto"
    tracking_uri: str | Path | None = None
    experiment: str | None = None
    run_id: str | None = None
    process: bool = True

    traits = Traits(sdk="mlflow", remote=True, helper_process=True)
    _writer: RunWriter

    def for_run(self, project: str | None, name: str | None) -> Self:
        resolved = super().for_run(project, name)
        resolved.tracking_uri = target.absolute(self.tracking_uri or target.configured_uri() or target.default_uri())
        elsewhere = resolved.tracking_uri != target.absolute(target.configured_uri() or target.default_uri())
        resolved.run_id = self.run_id or (os.environ.get("MLFLOW_RUN_ID") if elsewhere else target.users_run())
        if not self.experiment:
            by_id = None if elsewhere else os.environ.get("MLFLOW_EXPERIMENT_ID")
            resolved.experiment = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or (by_id and f"id:{by_id}")
        return resolved

    def destination(self) -> str:
        return target.without_credentials(str(self.tracking_uri)) + (f", run {self.run_id}" if self.run_id else "")

    def stored(self) -> dict[str, Any]:
        return {**super().stored(), "tracking_uri": target.without_credentials(str(self.tracking_uri))}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], named: bool) -> Self:
        stored, configured = settings.get("tracking_uri"), target.configured_uri()
        if configured and target.without_credentials(target.absolute(configured)) == stored:
            return cls(**{**settings, "tracking_uri": configured})  # it may hold the password that was not stored
        if stored and not (named and configured) and not target.is_foreign(stored):
            return cls(**settings)
        moved = {**settings, "tracking_uri": None, "run_id": None}
        by_id = str(moved.get("experiment")).startswith("id:")
        return cls.model_validate({**moved, "experiment": None} if by_id else moved)

    def open(self, run_info: RunInfo) -> None:
        uri = str(self.tracking_uri)
        with translated():
            client = _connect(uri)
            run = self._find(client, run_info)
            run_id = run_info.state["run_id"] = run.info.run_id
            if not self.run_id and run.info.status != "RUNNING":
                client.update_run(run_id, status="RUNNING")
            self._writer = RunWriter(client, run)
            self._writer.set_tags({key(name): shorten(value, 5_000) for name, value in run_info.tags.items()})
        if uri.startswith("http"):
            run_info.link = f"{target.without_credentials(uri)}/#/experiments/{run.info.experiment_id}/runs/{run_id}"
        else:
            run_info.link = f"mlflow ui --backend-store-uri {target.without_credentials(uri)}"

    def _find(self, client: Any, run_info: RunInfo) -> Any:
        if self.run_id:
            return client.get_run(self.run_id)
        if run_id := run_info.state.get("run_id"):
            with translated(missing=StartOver):
                run = client.get_run(run_id)
            if run.info.lifecycle_stage != "active":
                raise StartOver
            return run
        experiment = self._experiment(client, self.experiment or run_info.project)
        marker = folder_name(run_info.id).replace("'", "_")
        # Looking first also finds a run whose creation succeeded but was never answered.
        for run in client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{marker}'", max_results=1):
            return run
        tags = {_ID_TAG: marker}
        with suppress(KeyError, OSError):
            tags["mlflow.user"] = getpass.getuser()
        if commit := run_info.tags.get("git_commit"):
            tags["mlflow.source.git.commit"] = commit
        return client.create_run(experiment, round(run_info.start_time * 1000), tags, shorten(run_info.name, 250))

    def _experiment(self, client: Any, name: str) -> str:
        if name.startswith("id:"):
            return name.removeprefix("id:")
        if (found := client.get_experiment_by_name(name)) is not None:
            return str(found.experiment_id)
        database = target.sqlite_file(str(self.tracking_uri))  # artifacts would otherwise follow the working folder
        location = (database.parent / "mlruns" / folder_name(name)).as_uri() if database else None
        # Without this tag, the web app shows the experiment in its layout for language-model traces.
        return str(client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"}))

    def write(self, records: Sequence[Record]) -> None:
        with translated():
            self._writer.write(records)

    def probe(self) -> None:
        with translated():
            self._writer.probe()

    def close(self, status: str) -> None:
        if not self.run_id:
            with translated():
                self._writer.end(status.upper())

    def discard(self) -> None:
        if not self.run_id:
            self._writer.client.delete_run(self._writer.run_id)


def _connect(uri: str) -> Any:
    import filelock
    from mlflow import MlflowClient

    with ExitStack() as stack:
        if database := target.sqlite_file(uri):  # two processes creating one database would break its migrations
            digest = hashlib.sha256(json.dumps([str(database), str(Path.home())]).encode()).hexdigest()[:16]
            stack.enter_context(filelock.FileLock(Path(tempfile.gettempdir(), f"unilog-mlflow-{digest}.lock")))
        return MlflowClient(uri)
