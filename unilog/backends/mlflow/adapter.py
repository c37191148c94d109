"""MLflow, through `MlflowClient` with an explicit run id."""

from __future__ import annotations

import importlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from typing_extensions import Self

from unilog.backends.base import ALL_KINDS, Backend, Every, RunInfo, Traits
from unilog.backends.errors import NotReplaceable, PermanentError, StartOver
from unilog.backends.mixins import (
    Addressed,
    Checkable,
    Discardable,
    Monitored,
    PerRun,
    Restorable,
    Updatable,
    Uploading,
)
from unilog.backends.mlflow import files, runs, succession, target
from unilog.backends.mlflow.calls import artifact_store, calling
from unilog.backends.mlflow.curves import Labels
from unilog.backends.mlflow.files import RunFiles
from unilog.backends.mlflow.runs import NESTED_IN, NESTED_RUNS
from unilog.backends.mlflow.writer import RunWriter, key
from unilog.backends.replacing import Point, Replaceable, TakenBack
from unilog.loggables import Record
from unilog.util.masking import without_credentials
from unilog.util.paths import environment_files
from unilog.util.processes import command_line
from unilog.util.text import shorten
from unilog.util.threads import start_thread

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

T = TypeVar("T")
_ENVIRONMENT_WAIT = 3.0
_LARGE_FILE = 2**32  # bytes, for the time limit on a copy between runs


class MLflow(
    Backend, PerRun, Addressed, Checkable, Restorable, Monitored, Discardable, Updatable, Uploading, Replaceable
):
    """Sends the run to MLflow, as in ``MLflow(tracking_uri="http://host:5000", every=10)``.

    Args:
        tracking_uri: The server or store. The default is the one that MLflow itself would use.
        experiment: The default is the run's ``project=``, MLflow's own variables, or else the working folder's name.
        run_id: An MLflow run to log into, which is left open. The default is your active one, or ``MLFLOW_RUN_ID``,
            for the first run in it. Later runs, trials and folds become its nested runs. With ``""`` there is none.
        parent_run_id: An MLflow run to be nested in.
        ends_run: Whether to set the status of the run that `run_id` names.
        workspace: The default is ``MLFLOW_WORKSPACE``.
        process: Whether to send from a helper process. False uses a thread, which slows training more.
        histogram_curves: Any of ``p05``, ``p25``, ``p50``, ``p75``, ``p95``, ``min``, ``max``, ``mean`` and ``std``.
            The default is the first seven, or only ``std`` in a run with more than 100 histograms.
        on_rewind: With ``"overlap"``, the run is not replaced when it holds points that were taken back.
    """

    every: Every = "auto"
    tracking_uri: str | Path | None = None
    experiment: str | None = None
    run_id: str | None = None
    parent_run_id: str | None = None
    ends_run: bool = False
    workspace: str | None = None
    process: bool = True
    histogram_curves: Labels = None

    kinds = ALL_KINDS
    traits = Traits(
        sdk="mlflow",
        spared=("pandas", "pyarrow", "scipy"),
        remote=True,
        helper_process=True,
        variables=target.VARIABLES,
    )
    _info: RunInfo
    _run: Run  # as it was when it was opened
    _writer: RunWriter
    _was_adopted: bool = False
    _is_trusted: bool = True
    _is_around: bool = False  # `run_id` was not given, and is the run that the user has open

    def for_run(self, project: str | None, name: str | None) -> Self:
        resolved = super().for_run(project, name)
        usual = target.absolute(target.configured_uri() or target.default_uri())
        uri = target.absolute(self.tracking_uri) if self.tracking_uri else usual
        resolved.tracking_uri = uri
        if self.run_id is None and self.parent_run_id is None:
            resolved.run_id = target.users_run() if uri == usual else os.environ.get("MLFLOW_RUN_ID")
            resolved._is_around = bool(resolved.run_id)  # noqa: SLF001 (a copy of itself)
        if self.workspace is None:
            resolved.workspace = os.environ.get("MLFLOW_WORKSPACE", "").strip()
        if not self.experiment:
            named = target.configured_experiment() if uri == usual else os.environ.get("MLFLOW_EXPERIMENT_NAME")
            resolved.experiment = project or named
        if target.is_databricks(uri) and not resolved.run_id:
            resolved.experiment = target.databricks_experiment(resolved.experiment)
        if target.is_databricks(uri) and target.runs_on_databricks():  # a notebook's token is only in its own process
            resolved.process = False
        return resolved

    def enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        if self._is_around and self.run_id and not target.claim(self.run_id, run_info):
            self.parent_run_id, self.run_id = self.run_id, ""
        if not self.process:  # once the program is exiting, these can no longer be imported
            importlib.import_module("concurrent.futures.thread")
            importlib.import_module("concurrent.futures.process")
            importlib.import_module("mlflow")

    def destination(self) -> str:
        workspace = f", workspace {self.workspace}" if self.workspace else ""
        run = self.run_id or self.parent_run_id
        return self._public_uri + workspace + (f", run {run}" if run else "")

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
        usual = configured or target.absolute(target.default_uri())
        moved = {**settings, "tracking_uri": usual, "run_id": None, "parent_run_id": None, "workspace": None}
        by_id = str(moved.get("experiment")).startswith(target.BY_ID)
        return cls.model_validate({**moved, "experiment": None} if by_id else moved)

    def do_without_credentials(self) -> bool:
        self._is_trusted = False
        return not target.gets_credentials(str(self.tracking_uri))

    def check(self, project: str) -> str | None:
        uri = str(self.tracking_uri)
        if (database := target.sqlite_file(uri)) is not None:
            if not os.access(next(path for path in (database, *database.parents) if path.exists()), os.W_OK):
                raise PermissionError(f"{database} cannot be written")
            if not database.exists():
                return "the first run will create this database"
        with calling(self.workspace):
            return runs.check(runs.connect(uri), self.experiment or project, self.run_id or self.parent_run_id)

    def open(self, run_info: RunInfo) -> None:
        self._info = run_info
        self._was_adopted = run_info.adopted
        with calling(self.workspace):
            client = runs.connect(str(self.tracking_uri))
            self._write_to(client, self._find(client, run_info))

    def _write_to(self, client: MlflowClient, run: Run) -> None:
        info = self._info
        self._run = run
        self._writer = RunWriter(client, run, self.histogram_curves, is_shared=bool(self.run_id))
        info.state["run_id"] = info.tracker_id = self._writer.run_id
        self._describe(info)
        info.link = target.link(self._public_uri, self.workspace, run.info.experiment_id, self._writer.run_id)

    def _find(self, client: MlflowClient, run_info: RunInfo) -> Run:
        if self.run_id:
            run = client.get_run(self.run_id)
            if run.info.lifecycle_stage != "active":
                raise PermanentError(f"the run {self.run_id} was deleted in MLflow")
            return run
        if run_id := run_info.state.get("run_id"):
            return runs.known_run(client, run_id, run_info)
        if self.parent_run_id:  # the web app shows nested runs only within one experiment
            return runs.find_or_create(client, client.get_run(self.parent_run_id).info.experiment_id, run_info)
        experiment = runs.experiment_id(client, str(self.tracking_uri), self.experiment or run_info.project)
        return runs.find_or_create(client, experiment, run_info)

    def _describe(self, run_info: RunInfo) -> None:
        tags = {key(name): shorten(value, 5_000) for name, value in run_info.tags.items()}
        if not self.run_id:
            tags = runs.source_tags(run_info) | self._parent_tag(run_info) | tags
        if self._sets_status and run_info.status == "running":
            self._writer.reopen()
        if NESTED_RUNS in tags and not self._writer.has_tag(NESTED_RUNS):  # the first may have overtaken this run
            runs.gather_nested(self._writer.client, self._run, run_info)
        self._writer.set_tags(tags)

    @property
    def _sets_status(self) -> bool:
        return self.ends_run or not self.run_id

    def _parent_tag(self, run_info: RunInfo) -> dict[str, str]:
        parent = self.parent_run_id
        if parent is None and NESTED_IN in run_info.tags and not self._writer.has_tag(runs.PARENT):
            parent = runs.outer_run(self._writer.client, self._run, run_info.tags[NESTED_IN])
        return {runs.PARENT: parent} if parent else {}

    def update(self, run_info: RunInfo) -> None:
        with calling(self.workspace):
            if run_info.adopted and not self._was_adopted and not self.run_id:
                others = runs.namesakes(self._writer.client, self._run.info.experiment_id, run_info)
                if any(other.info.start_time < self._run.info.start_time for other in others):
                    self.discard()
                    raise StartOver("a checkpoint has named the run to continue")
            self._describe(run_info)

    def write(self, records: Sequence[Record]) -> None:
        with calling(self.workspace):
            self._writer.write(records)

    def upload(self, records: Sequence[Record]) -> None:
        size = sum(files.size_of(record) for record in records)
        with calling(self.workspace, upload=size), artifact_store():
            for record in records:
                self._files().upload(record)

    def _files(self) -> RunFiles:
        self._check_trust(self._run.info.artifact_uri)
        return RunFiles(self._writer.client, self._run, str(self.tracking_uri), self._check_trust)

    def _check_trust(self, location: str) -> None:
        if not self._is_trusted and target.gets_credentials(location):
            raise PermanentError(
                f"it keeps files at {without_credentials(location)}, which would get your credentials. "
                f"If you trust it, add: {command_line('--trust', self._public_uri)}"
            )

    def probe(self) -> None:
        with calling(self.workspace):
            self._writer.probe()

    def close(self, status: str) -> None:
        with calling(self.workspace):
            if NESTED_RUNS in self._info.tags:
                runs.gather_nested(self._writer.client, self._run, self._info)
            if self._sets_status:
                self._writer.end(status.upper(), self._info.end_time)
        # An artifact store that does not answer must not hold up the end of a run that has logged no file.
        if thread := start_thread("environments", self._upload_environments):
            thread.join(_ENVIRONMENT_WAIT)

    def _upload_environments(self) -> None:
        """Those that fail stay in the run's folder, and go with the next attempt's."""
        with suppress(Exception), calling(self.workspace):
            sent = self._info.state.get("environments", [])
            for path in environment_files(self._info.dir):
                if (folder := path.parent.relative_to(self._info.dir).as_posix()) not in sent:
                    self._files().store(folder, path.name, path.read_bytes())
                    sent = [*sent, folder]
                    self._info.state["environments"] = sent

    def last_points(self) -> list[Point]:
        with calling(self.workspace):
            return self._points(self._run).last()

    def _points(self, run: Run) -> succession.Points:
        return succession.Points(self._writer.client, run, self.x is not None)

    def read(self, run: str) -> Iterator[Record]:
        self._check_replaceable()
        with calling(self.workspace):
            records = self._points(self._writer.client.get_run(run)).records()
        return self._stepwise(records)

    def _stepwise(self, work: Iterator[T], upload: int | None = None) -> Iterator[T]:
        """Each stretch of `work` within `calling`, which must not stay open while the caller goes on."""
        while True:
            with calling(self.workspace, upload):
                stretch = list(itertools.islice(work, 1 if upload else 1_000))
            if not stretch:
                return
            yield from stretch

    def write_back(self, records: Sequence[Record]) -> None:
        with calling(self.workspace):
            self._writer.copy(records)

    def _check_replaceable(self) -> None:
        if self.run_id:
            raise NotReplaceable("the MLflow run is your own")

    def start_successor(self) -> None:
        self._check_replaceable()
        client = self._writer.client
        with calling(self.workspace):
            self._write_to(client, succession.create(client, self._writer.run_id))
        self._info.state.pop("environments", None)

    def hand_over(self, old: str, taken: TakenBack, names: Sequence[str] | None) -> None:
        with calling(self.workspace):
            succession.hand_over(self._writer.client, old, self._writer.run_id, taken, names, self._info)

    def retire(self) -> Iterator[None]:
        run = self._run
        retirement = succession.Retirement(self._writer.client, run.info.run_id, self.x is not None)
        with calling(self.workspace):
            waiting = [] if self.run_id else retirement.waiting(run)
            for one in [run, *(old for old, _ in waiting)] if waiting else ():
                self._check_trust(one.info.artifact_uri)
                files.aim_at_server(one, str(self.tracking_uri))
        with artifact_store():
            yield from self._stepwise(retirement.retire(waiting), upload=_LARGE_FILE)

    def discard(self) -> None:
        if not self.run_id and runs.began_with(self._run, self._info):
            with calling(self.workspace):
                self._writer.client.delete_run(self._writer.run_id)
