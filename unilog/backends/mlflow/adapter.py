"""MLflow, through `MlflowClient` with an explicit run id."""

from __future__ import annotations

import importlib
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from typing_extensions import Self

from unilog.backends.base import ALL_KINDS, Backend, RunInfo, Traits
from unilog.backends.errors import PermanentError, StartOver
from unilog.backends.mixins import Addressed, Discardable, Monitored, PerRun, Restorable, Updatable, Uploading
from unilog.backends.mlflow import files, runs, target
from unilog.backends.mlflow.curves import Labels
from unilog.backends.mlflow.errors import artifact_store, translated
from unilog.backends.mlflow.writer import RunWriter, key
from unilog.backends.settings import Every
from unilog.loggables import Record
from unilog.util.masking import without_credentials
from unilog.util.paths import environment_files
from unilog.util.text import shorten
from unilog.util.threads import start_thread

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_ENVIRONMENT_WAIT = 3.0


class MLflow(Backend, PerRun, Addressed, Restorable, Monitored, Discardable, Updatable, Uploading):
    """Sends the run to MLflow, as in ``MLflow(tracking_uri="http://host:5000", every=10)``.

    Args:
        tracking_uri: The server or store. The default is the one that MLflow itself would use.
        experiment: The default is the run's ``project=``, MLflow's own variables, or else the working folder's name.
        run_id: An MLflow run to log into, which is left open. The default is your active one, or ``MLFLOW_RUN_ID``.
        workspace: The default is ``MLFLOW_WORKSPACE``.
        process: Whether to send from a helper process. False uses a thread, which slows training more.
        histogram_curves: Any of ``p05``, ``p25``, ``p50``, ``p75``, ``p95``, ``min``, ``max``, ``mean`` and ``std``.
            The default is the first seven, or only ``std`` in a run with more than 100 histograms.
    """

    every: Every = "auto"
    tracking_uri: str | Path | None = None
    experiment: str | None = None
    run_id: str | None = None
    workspace: str | None = None
    process: bool = True
    histogram_curves: Labels = None

    kinds = ALL_KINDS
    traits = Traits(sdk="mlflow", remote=True, helper_process=True)
    _info: RunInfo
    _run: Run  # as it was when it was opened
    _writer: RunWriter
    _was_adopted: bool = False

    def for_run(self, project: str | None, name: str | None) -> Self:
        resolved = super().for_run(project, name)
        usual = target.absolute(target.configured_uri() or target.default_uri())
        uri = target.absolute(self.tracking_uri) if self.tracking_uri else usual
        resolved.tracking_uri = uri
        resolved.run_id = self.run_id or (target.users_run() if uri == usual else os.environ.get("MLFLOW_RUN_ID"))
        if self.workspace is None:
            resolved.workspace = os.environ.get("MLFLOW_WORKSPACE", "").strip()
        if not self.experiment:
            by_id = os.environ.get("MLFLOW_EXPERIMENT_ID") if uri == usual else None
            by_name = project or os.environ.get("MLFLOW_EXPERIMENT_NAME")
            resolved.experiment = by_name or (by_id and target.BY_ID + by_id)
        if target.is_databricks(uri) and not resolved.run_id:
            resolved.experiment = target.databricks_experiment(resolved.experiment)
        if target.is_databricks(uri) and target.runs_on_databricks():  # a notebook's token is only in its own process
            resolved.process = False
        return resolved

    def enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        if not self.process:  # once the program is exiting, these can no longer be imported
            importlib.import_module("concurrent.futures.thread")
            importlib.import_module("concurrent.futures.process")
            importlib.import_module("mlflow")

    def destination(self) -> str:
        workspace = f", workspace {self.workspace}" if self.workspace else ""
        return self._public_uri + workspace + (f", run {self.run_id}" if self.run_id else "")

    @property
    def _public_uri(self) -> str:
        return without_credentials(str(self.tracking_uri))

    def stored(self) -> dict[str, Any]:
        return {**super().stored(), "tracking_uri": self._public_uri}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], named: bool) -> Self:
        stored = settings.get("tracking_uri")
        configured = target.configured_uri()
        if named and os.environ.get("MLFLOW_WORKSPACE"):
            settings = {**settings, "workspace": None}
        if configured and without_credentials(target.absolute(configured)) == stored:
            return cls(**{**settings, "tracking_uri": configured})  # it may hold the password that was not stored
        if stored and not (named and configured) and not target.is_foreign(stored):
            return cls(**settings)
        moved = {**settings, "tracking_uri": None, "run_id": None, "workspace": None}
        by_id = str(moved.get("experiment")).startswith(target.BY_ID)
        return cls.model_validate({**moved, "experiment": None} if by_id else moved)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(translated())
            importlib.import_module("mlflow")  # before any part of it, as another thread may be importing it
            if (self.workspace or "") != os.environ.get("MLFLOW_WORKSPACE", "").strip():
                # Unlike mlflow.set_workspace, this holds for one thread, and leaves the environment alone.
                context = importlib.import_module("mlflow.utils.workspace_context")
                stack.enter_context(context.ServerWorkspaceContext(self.workspace or "default"))
            yield

    def open(self, run_info: RunInfo) -> None:
        self._info = run_info
        self._was_adopted = run_info.adopted
        with self._calling():
            client = runs.connect(str(self.tracking_uri))
            self._run = self._find(client, run_info)
            self._writer = RunWriter(client, self._run, self.histogram_curves)
            run_info.state["run_id"] = self._writer.run_id
            self._describe(run_info)
        run_info.link = self._link()

    def _find(self, client: MlflowClient, run_info: RunInfo) -> Run:
        if self.run_id:
            run = client.get_run(self.run_id)
            if run.info.lifecycle_stage != "active":
                raise PermanentError(f"the run {self.run_id} was deleted in MLflow")
            return run
        if run_id := run_info.state.get("run_id"):
            return runs.known_run(client, run_id)
        experiment = runs.experiment_id(client, str(self.tracking_uri), self.experiment or run_info.project)
        return runs.find_or_create(client, experiment, run_info)

    def _link(self) -> str:
        query = {"workflowType": "machine_learning"}  # the web app otherwise opens in its layout for language models
        if self.workspace:
            query["workspace"] = self.workspace
        page = f"#/experiments/{self._run.info.experiment_id}/runs/{self._writer.run_id}?{urlencode(query)}"
        uri = self._public_uri
        if uri.startswith("http"):
            return f"{uri}/{page}"
        if target.is_databricks(uri) or uri.startswith(("arn:", "azureml:")):
            return f"run {self._writer.run_id} in experiment {self._run.info.experiment_id} of {uri}"
        return f"mlflow ui --backend-store-uri {shlex.quote(uri)}  and then open http://127.0.0.1:5000/{page}"

    def _describe(self, run_info: RunInfo) -> None:
        tags = {key(name): shorten(value, 5_000) for name, value in run_info.tags.items()}
        if not self.run_id:
            tags |= runs.source_tags(run_info)
            if run_info.status == "running":
                self._writer.reopen()
        self._writer.set_tags(tags)

    @property
    def _is_open(self) -> bool:
        """False in a subclass whose own `open`, `write` and `close` replace these."""
        return hasattr(self, "_writer")

    def update(self, run_info: RunInfo) -> None:
        if not self._is_open:
            return
        with self._calling():
            if run_info.adopted and not self._was_adopted and not self.run_id:
                others = runs.namesakes(self._writer.client, self._run.info.experiment_id, run_info)
                if any(other.info.start_time < self._run.info.start_time for other in others):
                    self.discard()
                    raise StartOver("a checkpoint has named the run to continue")
            self._describe(run_info)

    def write(self, records: Sequence[Record]) -> None:
        with self._calling():
            self._writer.write(records)

    def upload(self, records: Sequence[Record]) -> None:
        if self._is_open:
            with self._calling(), artifact_store():
                files.aim_at_server(self._run, str(self.tracking_uri))
                for record in records:
                    files.upload(self._writer.client, self._writer.run_id, record)

    def probe(self) -> None:
        with self._calling():
            self._writer.probe()

    def close(self, status: str) -> None:
        if not self.run_id:
            with self._calling():
                self._writer.end(status.upper(), self._info.end_time)
        # An artifact store that does not answer must not hold up the end of a run that has logged no file.
        if self._is_open and (thread := start_thread("environments", self._upload_environments)):
            thread.join(_ENVIRONMENT_WAIT)

    def _upload_environments(self) -> None:
        with suppress(Exception), self._calling():  # they stay in the run's folder, and go with the next attempt's
            sent = self._info.state.get("environments", [])
            for path in environment_files(self._info.dir):
                if (folder := path.parent.relative_to(self._info.dir).as_posix()) not in sent:
                    self._writer.client.log_artifact(self._writer.run_id, str(path), folder)
                    sent = [*sent, folder]
                    self._info.state["environments"] = sent

    def discard(self) -> None:
        if not self.run_id and runs.began_with(self._run, self._info):
            with self._calling():
                self._writer.client.delete_run(self._writer.run_id)
