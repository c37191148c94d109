"""What ``mlflow.start_run`` returns, and the stack of such runs that each thread has."""

from __future__ import annotations

import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any

from typing_extensions import Self

from unilog.backends import Backend, MLflow
from unilog.backends.mlflow.runs import NESTED_IN, NESTED_RUNS, PARENT
from unilog.backends.mlflow.target import BY_ID
from unilog.compat.mlflow.calls import Calls
from unilog.compat.sdks import backends_for, loaded
from unilog.driver import Member, StandInDriver
from unilog.journal.entries import Status

_STATUSES: dict[str, Status] = {"FAILED": "failed", "KILLED": "killed"}
_INFO = (
    "artifact_uri", "end_time", "experiment_id", "lifecycle_stage", "run_id", "run_name", "start_time", "status",
    "user_id",
)  # fmt: skip
_DEFAULT_EXPERIMENT = "0"
_BRIEF = 3.0  # seconds for which a run waits for a server that an earlier one has found to be down


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.stack: list[ActiveRun] = []
        self.last: ActiveRun | None = None


current = _PerThread()
known: dict[str, ActiveRun] = {}
"""The runs whose id a script has asked for."""
_down: set[str] = set()


@dataclass(frozen=True)
class Wanted:
    """Which MLflow run a script asks for."""

    experiment_name: str | None = None
    experiment_id: str | None = None
    name: str | None = None
    run_id: str | None = None
    parent: ActiveRun | str | None = None
    tracking_uri: str | None = None

    def told(self, backend: Backend) -> Backend:
        """MLflow's backend gets what only it has a use for. Its own settings win."""
        if not isinstance(backend, MLflow):
            return backend
        passed: dict[str, Any] = {
            "run_id": self.run_id or "",
            "ends_run": True,
            "parent_run_id": self.parent if isinstance(self.parent, str) else self.parent and self.parent.wanted.run_id,
            "experiment": self.experiment_name or BY_ID + (self.experiment_id or _DEFAULT_EXPERIMENT),
            "tracking_uri": self.tracking_uri,
        }
        return type(backend)(**passed | {name: getattr(backend, name) for name in backend.model_fields_set})


class Info:
    """``run.info``. What only MLflow knows is waited for when it is first asked for."""

    lifecycle_stage = "active"

    def __init__(self, run: ActiveRun) -> None:
        self.status = "RUNNING"
        self.start_time = round(time.time() * 1000)
        self.end_time: int | None = None
        self._run = run
        self._id: str | None = None
        self._is_on_mlflow = False

    @property
    def run_id(self) -> str:
        """MLflow's. If that is no backend, or is down, it is one that only this process knows."""
        if self._id is None:
            run = self._run
            link = run.run.links.get("mlflow") if run.backend and not run.wanted.run_id else None
            found = run.wanted.run_id if run.backend and run.wanted.run_id else link and link.id
            self._is_on_mlflow = bool(found)
            self._id = found or run.wanted.run_id or uuid.uuid5(uuid.NAMESPACE_URL, str(run.run.dir)).hex
            known[self._id] = run
        return self._id

    run_uuid = run_id

    @property
    def is_on_mlflow(self) -> bool:
        """Whether MLflow knows `run_id`."""
        return bool(self.run_id) and self._is_on_mlflow

    @property
    def run_name(self) -> str:
        run = self._run
        return run.calls.tags.get("mlflow.runName") or run.wanted.name or run.calls.last_driver.identity.name

    @property
    def experiment_id(self) -> str:
        link = self._run.run.links["mlflow"].url if self.is_on_mlflow else ""
        return link.partition("experiments/")[2].partition("/")[0] or self._stored().experiment_id

    @property
    def artifact_uri(self) -> str:
        return str(self._stored().artifact_uri)

    @property
    def user_id(self) -> str:
        return str(self._stored().user_id)

    def __iter__(self) -> Iterator[tuple[str, object]]:
        return ((name, getattr(self, name)) for name in _INFO)

    def __reduce__(self) -> tuple[object, ...]:
        return SimpleNamespace, (), dict(self)

    def __repr__(self) -> str:
        return f"<RunInfo: {', '.join(f'{name}={value!r}' for name, value in self)}>"

    def _stored(self) -> Any:
        from unilog.compat.mlflow import sdk

        if self.is_on_mlflow and (stored := sdk.module("get_run").get_run(self.run_id)) is not self._run:
            return stored.info
        experiment = self._run.wanted.experiment_id or _DEFAULT_EXPERIMENT
        return SimpleNamespace(experiment_id=experiment, artifact_uri=self._run.run.dir.absolute().as_uri(), user_id="")


class ActiveRun:
    """Stands in for an MLflow run. `run` is unilog's own."""

    def __init__(self, wanted: Wanted, backends: object, options: Mapping[str, Any]) -> None:
        chosen = [wanted.told(backend) for backend in backends_for("mlflow", backends)]
        outer = wanted.parent if isinstance(wanted.parent, ActiveRun) else None
        usual = {"project": wanted.experiment_name, "name": wanted.name} | ({"timeout": _BRIEF} if _down else {})
        tags = {} if outer is None else {NESTED_IN: outer.run.id, "group": outer.info.run_name}
        driver = StandInDriver.start(
            Member("mlflow"), chosen, usual | dict(options), tags, alone=wanted.parent is not None
        )
        self.wanted = wanted
        self.options = {
            "backends": backends,
            **{name: one for name, one in options.items() if name not in ("id", "hparams")},
        }
        """Those that its nested runs have too."""
        self.calls = Calls(driver)
        self.info: Info = Info(self)
        self._info = self.info  # some scripts read it
        self.models: dict[str, str] = {}
        """Where the copy of each logged model lies, by its name."""
        self.outputs = SimpleNamespace(model_outputs=[])
        self.inputs = SimpleNamespace(dataset_inputs=[], model_inputs=[])
        self.is_clients = False
        """Whether `MlflowClient` has made it. Lightning's logger ends its run after `fit`, and then logs on."""
        self._nested = 0
        self._reopening = threading.RLock()  # or one thread would close the run under another's call
        if wanted.name and wanted.name != driver.identity.name:
            self.calls.set_tag("mlflow.runName", wanted.name)
        if outer is not None:
            outer.count_nested_run()

    def count_nested_run(self) -> None:
        self._nested += 1
        self.calls.driver.tag({NESTED_RUNS: self._nested})

    @property
    def run(self) -> Any:
        return self.calls.last_driver.run

    @property
    def backend(self) -> MLflow | None:
        return next((one for one in self.calls.last_driver.backends if isinstance(one, MLflow)), None)

    @property
    def data(self) -> SimpleNamespace:
        """Its `metrics`, `params` and `tags` as they stand."""
        history = self.calls.last_driver.history()
        curves = {} if history is None else history.contents.curves()
        metrics = {
            name: float(one.values[-1]) for name, one in curves.items() if len(one.values) and "system/" not in name
        }
        parent = self.wanted.parent
        nesting = {} if parent is None else {PARENT: parent if isinstance(parent, str) else parent.info.run_id}
        tags = {"mlflow.runName": self.info.run_name, **nesting, **self.calls.tags}
        return SimpleNamespace(metrics=metrics, params=dict(self.calls.params), tags=tags)

    def reach_mlflow(self) -> bool:
        """Give MLflow all of this run, and of the one that it is nested in. False if that is no backend, or is down."""
        if not self.info.is_on_mlflow:
            return False
        if isinstance(outer := self.wanted.parent, ActiveRun):
            outer.calls.last_driver.deliver()
        return "mlflow" not in self.calls.last_driver.deliver()

    def local_uri(self, path: str | None) -> str:
        """The copy of the model or file that was logged at `path`, or else that place in the run's folder."""
        place = (path or "").strip("/")
        history = self.calls.last_driver.history()
        files = history.media(f"files/{place}") if history and f"files/{place}" in history.names else []
        found: Any = files[-1][1] if files else None
        return Path(self.models.get(place) or (found.path if found else self.run.dir / place)).absolute().as_uri()

    def to_dictionary(self) -> dict[str, object]:
        return {"info": dict(self.info), "data": vars(self.data)}

    def enter(self) -> None:
        """Become the thread's active run, for the real SDK too."""
        from unilog.compat.mlflow import sdk

        self.info.status = "RUNNING"
        self.calls.driver.notices.check()  # which continues a run that has ended
        current.stack.append(self)
        sdk.follow()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around calls that may come after the end. They continue the run, which keeps its status."""
        with nullcontext() if self.info.status == "RUNNING" else self._reopening:
            yield
            if self.info.status != "RUNNING" and not self.is_clients:
                self.calls.last_driver.close(_STATUSES.get(self.info.status, "finished"))

    def end(self, status: str = "FINISHED", error: BaseException | None = None) -> None:
        if self in current.stack:
            current.stack.remove(self)
            current.last = self
        if (theirs := sdk_stack()) and self in theirs:
            theirs.remove(self)
        self.info.status = status
        self.info.end_time = round(time.time() * 1000)
        driver = self.calls.last_driver
        driver.close(_STATUSES.get(status.upper(), "finished"), error)
        if self.backend is not None and not driver.is_active and not driver.is_disabled:
            (_down.discard if driver.is_delivered("mlflow") else _down.add)("mlflow")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Runs that were begun within it and left open end first."""
        for run in reversed(current.stack[current.stack.index(self) :] if self in current.stack else []):
            run.end("FINISHED" if error is None else "FAILED", error)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy only tells of the run, as MLflow's own does. Workers log through its id."""
        return SimpleNamespace, (), {"info": self.info, "data": self.data}

    def __repr__(self) -> str:
        return f"<ActiveRun: {self.info.run_name}>"


def sdk_stack() -> list[Any] | None:
    """The real SDK's active runs on this thread, if it has been imported. It has no public name for them."""
    fluent = getattr(getattr(loaded("mlflow"), "tracking", None), "fluent", None)
    stack = None if fluent is None else vars(fluent)["_active_run_stack"]
    return stack.get() if stack is not None and hasattr(stack, "get") else stack


def _forget() -> None:
    current.stack = []
    known.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
