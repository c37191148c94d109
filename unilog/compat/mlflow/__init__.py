"""Stands in for MLflow's fluent calls: ``from unilog.compat import mlflow``. They go through the journal.

Every other name is the real SDK's, and works on the same run.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from unilog.backends.mlflow import target
from unilog.compat.mlflow import runs, sdk
from unilog.compat.mlflow.calls import Location
from unilog.compat.mlflow.runs import ActiveRun, Wanted
from unilog.compat.sdks import is_installed, loaded

__all__ = [
    "ActiveRun", "active_run", "end_run", "flush_artifact_async_logging", "flush_async_logging", "get_artifact_uri",
    "get_tracking_uri", "last_active_run", "log_artifact", "log_artifacts", "log_dict", "log_figure", "log_image",
    "log_input", "log_inputs", "log_metric", "log_metrics", "log_param", "log_params", "log_table", "log_text",
    "register_model", "set_experiment", "set_tag", "set_tags", "set_tracking_uri", "start_run",
]  # fmt: skip
STANDS_IN_FOR = frozenset(__all__)
"""The names of the real package that ``unilog run`` replaces."""

_NAME, _ID, _RUN = "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID"


# Where runs go. MLflow keeps both in the environment too, where its own code and child processes find them.


def set_tracking_uri(uri: str | Path | None) -> None:
    """Say where MLflow's backend sends, unless that has a ``tracking_uri`` of its own."""
    if (mlflow := loaded("mlflow")) is not None:
        mlflow.set_tracking_uri(uri)
    elif uri is None:
        os.environ.pop("MLFLOW_TRACKING_URI", None)
    else:
        os.environ["MLFLOW_TRACKING_URI"] = uri.absolute().as_uri() if isinstance(uri, Path) else uri


def get_tracking_uri() -> str:
    """The one that has been set, or MLflow's default."""
    return target.configured_uri() or target.default_uri()


class _Experiment:
    """What `set_experiment` returns. MLflow is asked once the script wants to know more than it has said."""

    def __init__(self, name: str | None, id: str | None) -> None:
        vars(self).update({"name": name} if id is None else {"experiment_id": id})
        self._given = (name, id)

    def __getattr__(self, field: str) -> Any:
        if field.startswith("_"):
            raise AttributeError(field)
        name, id = self._given
        client = sdk.module("set_experiment").MlflowClient()
        found = client.get_experiment(id) if id is not None else client.get_experiment_by_name(name)
        return getattr(found or client.get_experiment(client.create_experiment(name)), field)


def set_experiment(experiment_name: str | None = None, experiment_id: str | None = None, **_: object) -> _Experiment:
    """Name the project of the runs to come. It waits for no server."""
    if (experiment_name is None) == (experiment_id is None):
        raise ValueError("set_experiment takes either experiment_name or experiment_id.")
    os.environ.pop(_NAME if experiment_name is None else _ID, None)
    os.environ[_ID if experiment_name is None else _NAME] = str(experiment_name or experiment_id)
    if (mlflow := loaded("mlflow")) is not None:
        vars(mlflow.tracking.fluent)["_active_experiment_id"] = None  # which would win over the environment
    return _Experiment(experiment_name, experiment_id)


# Runs


def start_run(
    run_id: str | None = None, experiment_id: str | None = None, run_name: str | None = None, nested: bool = False,
    parent_run_id: str | None = None, tags: Mapping[str, object] | None = None, description: str | None = None,
    log_system_metrics: object = None, **options: Any,
) -> ActiveRun:  # fmt: skip
    """Start a run, which becomes the thread's active one. It also takes the options of `unilog.start`.

    ``backends`` defaults to ``UNILOG_BACKENDS``, else MLflow. A nested run has the options of the one around it.
    """
    outer = active_run()
    if outer is not None and not nested:
        raise RuntimeError(
            f"The run {outer.info.run_name} is already active. Call end_run() first, or give nested=True."
        )
    run_id = run_id or os.environ.pop(_RUN, None)
    run = runs.known.get(run_id or "")
    if run is None:
        parent = runs.known.get(parent_run_id, parent_run_id) if parent_run_id else None if run_id else outer
        by_id = experiment_id or os.environ.get(_ID)
        name, id = (None, str(by_id)) if by_id else (os.environ.get(_NAME), None)
        if isinstance(parent, ActiveRun):
            options = parent.options | options
            name, id = (name, id) if experiment_id else (parent.wanted.experiment_name, parent.wanted.experiment_id)
        elif parent is not None and not isinstance(parent, str):
            parent = parent.info.run_id
        run = ActiveRun(Wanted(name, id, run_name, run_id, parent), options.pop("backends", None), options)
    run.enter()
    run.calls.set_tags({**(tags or {}), **({"mlflow.note.content": description} if description else {})})
    return run


def active_run() -> Any:
    """The thread's innermost run, or None. One that the real SDK has started counts too."""
    return next(reversed(runs.sdk_stack() or runs.current.stack), None)


def last_active_run() -> Any:
    """The active run, or else the one that this thread has ended last."""
    return active_run() or runs.current.last


def end_run(status: str = "FINISHED") -> None:
    """End the active run, if there is one, as ``FINISHED``, ``FAILED`` or ``KILLED``."""
    if isinstance(run := active_run(), ActiveRun):
        run.end(status)
    elif run is not None:
        sdk.module("end_run").end_run(status)


def _write(name: str, run_id: str | None, ours: Callable[[Any], object], *args: object, **kwargs: object) -> None:
    """A call on the run that `run_id` names, or else on the active one, which is started if there is none.

    For a run that is not a stand-in's, the real function `name` gets the arguments.
    """
    run = runs.known.get(run_id) if run_id else active_run() or start_run()
    if not isinstance(run, ActiveRun):
        getattr(sdk.module(name), name)(*args, **kwargs, **({"run_id": run_id} if run_id else {}))
    elif run.info.status == "RUNNING":
        ours(run.calls)
    else:
        with run.writing():
            ours(run.calls)


# Values


def log_metrics(
    metrics: Mapping[str, object], step: int | None = None, synchronous: object = None, run_id: str | None = None,
    timestamp: int | None = None, model_id: str | None = None, dataset: object = None,
) -> Any:  # fmt: skip
    """Log numbers on `step`, which is 0 unless it is given. A tensor's device is not waited for."""
    if model_id is not None:  # only the SDK can tie them to the model, and it passes them on
        sdk.module("log_metrics").log_metrics(metrics, step, None, run_id, timestamp, model_id, dataset)
    else:
        _write("log_metrics", run_id, lambda calls: calls.log_metrics(metrics, step, timestamp), metrics, step)
    return sdk.answer(synchronous)


def log_metric(
    key: str, value: object, step: int | None = None, synchronous: object = None, timestamp: int | None = None,
    run_id: str | None = None, model_id: str | None = None, dataset: object = None,
) -> Any:  # fmt: skip
    """Log one number."""
    return log_metrics({key: value}, step, synchronous, run_id, timestamp, model_id, dataset)


def log_params(params: Mapping[str, object], synchronous: object = None, run_id: str | None = None) -> Any:
    """Log hyperparameters. Each keeps its first value."""
    _write("log_params", run_id, lambda calls: calls.log_params(params), params)
    return sdk.answer(synchronous)


def log_param(key: str, value: object, synchronous: object = None) -> object:
    """Log one hyperparameter, and return it."""
    log_params({key: value})
    return sdk.answer(synchronous, value)


def set_tags(tags: Mapping[str, object], synchronous: object = None) -> Any:
    """Add or change tags."""
    _write("set_tags", None, lambda calls: calls.set_tags(tags), tags)
    return sdk.answer(synchronous)


def set_tag(key: str, value: object, synchronous: object = None) -> Any:
    """Add or change one tag."""
    return set_tags({key: value}, synchronous)


def log_input(dataset: object = None, context: str | None = None, tags: object = None, model: object = None) -> None:
    """Say which data the run uses. It is the series that `context` names."""
    if dataset is not None:
        _write("log_input", None, lambda calls: calls.log_dataset(dataset, context), dataset, context, tags)


def log_inputs(datasets: Iterable[object] = (), contexts: Iterable[str | None] = (), *_: object, **__: object) -> None:
    """As `log_input`, for several."""
    named = iter(contexts or ())
    for dataset in datasets or ():
        log_input(dataset, next(named, None))


# Files


def _file_call(name: str) -> Callable[..., None]:
    def call(*args: object, run_id: str | None = None, **kwargs: object) -> None:
        if name != "log_image" and len(args) == 3:
            *args, run_id = args  # type: ignore[assignment]
        _write(name, run_id, lambda calls: getattr(calls, name)(*args, **kwargs), *args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"As MLflow's `{name}`. What it is given is copied into the run's folder, and sent from there."
    return call


log_artifact = _file_call("log_artifact")
log_artifacts = _file_call("log_artifacts")
log_dict = _file_call("log_dict")
log_figure = _file_call("log_figure")
log_image = _file_call("log_image")
log_table = _file_call("log_table")
log_text = _file_call("log_text")


def get_artifact_uri(artifact_path: str | None = None) -> str:
    """Where MLflow keeps the run's files, once it has them. Without MLflow, it is a place in the run's folder."""
    run = active_run() or start_run()
    if isinstance(run, ActiveRun) and not run.reach_mlflow():
        return run.local_uri(artifact_path)
    return str(sdk.module("get_artifact_uri").get_artifact_uri(artifact_path))


def register_model(model_uri: Location, name: str, *args: object, **kwargs: object) -> object:
    """The real SDK's. A model that MLflow does not have is registered from its copy in the run's folder."""
    run_id, _, path = str(model_uri).removeprefix("runs:/").partition("/")
    if (run := runs.known.get(run_id)) is not None and not run.info.is_on_mlflow:
        model_uri = run.models.get(path.strip("/"), model_uri)
    sdk.deliver_all()
    return sdk.module("register_model").register_model(model_uri, name, *args, **kwargs)


def flush_async_logging() -> None:
    """Wait until MLflow has all that was logged."""
    sdk.deliver_all()


flush_artifact_async_logging = flush_async_logging


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return sdk.module(name).__version__ if is_installed("mlflow") else "3.0.0"
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(sdk.module(name), name)
