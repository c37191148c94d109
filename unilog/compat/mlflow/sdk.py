"""Lets the real SDK work on the stand-in's runs: `log_model`, `autolog`, `MlflowClient` and all the rest.

They lie on its own stack of active runs. What its client writes to one of them goes to the journal, and before it
reads, MLflow is given all that has been logged. Any other run is served as ever, and so are unilog's own threads.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from unilog.compat.mlflow import models, runs
from unilog.compat.mlflow.calls import CLIENT_CALLS
from unilog.compat.mlflow.runs import ActiveRun, Wanted
from unilog.compat.sdks import loaded, real
from unilog.compat.takeover import is_insider
from unilog.run.ending import exits
from unilog.run.ending.launcher import is_launched
from unilog.util.import_hooks import when_imported
from unilog.util.threads import is_our_thread

_READS = ("list_artifacts", "download_artifacts", "search_runs", "create_model_version", "delete_run")
_AUTOLOG = "mlflow.utils.autologging_utils.client"
_Method = Callable[..., Any]


def module(name: str) -> Any:
    """The SDK, whose `name` is needed."""
    mlflow = real("mlflow", name)
    connect(mlflow)
    follow()
    return mlflow


def follow() -> None:
    """Put this thread's runs on the SDK's stack: now, or once it is imported."""
    if (mlflow := loaded("mlflow")) is None:
        _await_import()
    elif runs.current.stack and (theirs := runs.sdk_stack()) is not None:
        connect(mlflow)
        theirs += [run for run in runs.current.stack if run not in theirs]


@functools.cache
def _await_import() -> None:
    if "mlflow" not in sys.modules:
        when_imported("mlflow", lambda mlflow: None if is_our_thread() else follow())


@functools.cache
def connect(mlflow: ModuleType) -> None:
    client = mlflow.MlflowClient
    for name in CLIENT_CALLS:
        _wrap(client, name, functools.partial(_write, name))
    for name in _READS:
        _wrap(client, name, _read)
    _wrap(client, "get_run", _get_run)
    _wrap(client, "get_parent_run", _get_parent_run)
    _wrap(client, "update_run", _update_run)
    _wrap(client, "delete_tag", _delete_tag)
    _wrap(client, "get_metric_history", _get_metric_history)
    _wrap(client, "set_terminated", _set_terminated)
    _wrap(client, "create_run", _create_run)
    _wrap(client, "log_outputs", _log_outputs)
    repository = importlib.import_module("mlflow.store.artifact.runs_artifact_repo").RunsArtifactRepository
    _wrap(repository, "__init__", _read)
    for name in ("download_artifacts", "list_artifacts"):
        _wrap(importlib.import_module("mlflow.artifacts"), name, _read)
    _wrap(client, "log_model_artifacts", models.take_files)
    when_imported("mlflow.models.model", models.wrap_log)
    when_imported("mlflow.utils.autologging_utils.safety", _give_autolog_our_runs)
    if runs.current.stack:
        exits.go_first()


def _wrap(owner: type | ModuleType, name: str, wrapper: _Method) -> None:
    """`wrapper` gets the original first."""
    if (original := getattr(owner, name, None)) is None:  # an older release
        return

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        return original(*args, **kwargs) if is_our_thread() else wrapper(original, *args, **kwargs)

    setattr(owner, name, call)


def deliver_all() -> None:
    for run in {*runs.known.values(), *runs.current.stack}:
        if run.backend is not None:
            run.calls.last_driver.deliver()


def _read(original: _Method, *args: object, **kwargs: object) -> object:
    deliver_all()
    return original(*args, **kwargs)


def _write(name: str, original: _Method, client: object, run_id: str, *args: Any, **kwargs: Any) -> object:
    """The journal has no place for a metric's tie to a model or a dataset's schema, so MLflow gets those directly."""
    if (run := runs.known.get(run_id)) is None:
        return original(client, run_id, *args, **kwargs)
    if name == "log_batch":
        metrics = kwargs.get("metrics", args[0] if args else ())
        if (tied := [one for one in metrics if getattr(one, "model_id", None)]) and run.info.is_on_mlflow:
            with run.calls.last_driver.notices.guard("Tying metrics to a model"):
                original(client, run_id, tied)
        if models.is_logging():  # these are the run's own metrics, once more
            return None
    elif name == "log_inputs" and run.reach_mlflow():
        with run.calls.last_driver.notices.guard("Describing a dataset"):
            original(client, run_id, *args, **kwargs)
    with run.writing():
        result = getattr(run.calls, name)(*args, **kwargs)
    return answer(kwargs.get("synchronous"), result)


def answer(synchronous: object, result: object = None) -> Any:
    """A call that was told not to wait returns something to wait for."""
    return SimpleNamespace(wait=lambda: None) if synchronous is False else result


def _get_run(original: _Method, client: object, run_id: str) -> object:
    run = runs.known.get(run_id)
    return original(client, run_id) if run is None or run.reach_mlflow() else run


def _get_parent_run(original: _Method, client: Any, run_id: str) -> object:
    if (run := runs.known.get(run_id)) is None or run.reach_mlflow():
        return original(client, run_id)
    parent = run.wanted.parent
    return parent and client.get_run(parent if isinstance(parent, str) else parent.info.run_id)


def _update_run(
    original: _Method, client: object, run_id: str, status: str | None = None, name: str | None = None
) -> None:
    if (run := runs.known.get(run_id)) is None:
        original(client, run_id, status, name)
        return
    if name is not None:
        with run.writing():
            run.calls.set_tag("mlflow.runName", name)
    if status in ("FINISHED", "FAILED", "KILLED"):
        run.end(status)


def _delete_tag(original: _Method, client: object, run_id: str, key: str) -> None:
    """The journal cannot take a tag back, so only MLflow loses it."""
    if (run := runs.known.get(run_id)) is not None:
        run.calls.tags.pop(key, None)
    if run is None or run.reach_mlflow():
        original(client, run_id, key)


def _get_metric_history(original: _Method, client: object, run_id: str, key: str, **kwargs: object) -> object:
    from mlflow.entities import Metric

    run = runs.known.get(run_id)
    if run is None or run.info.is_on_mlflow:
        return _read(original, client, run_id, key, **kwargs)
    history = run.calls.last_driver.history()
    if history is None or (curve := history.contents.curves().get(key)) is None:
        return []
    points = zip(curve.values.tolist(), curve.times.tolist(), curve.steps.tolist(), strict=True)
    return [Metric(key, value, round(time * 1000), step) for value, time, step in points]


def _log_outputs(original: _Method, client: object, run_id: str, *args: object, **kwargs: object) -> object:
    run = runs.known.get(run_id)
    return original(client, run_id, *args, **kwargs) if run is None or run.info.is_on_mlflow else None


def _set_terminated(
    original: _Method, client: object, run_id: str, status: str | None = None, end_time: object = None
) -> None:
    if (run := runs.known.get(run_id)) is None:
        original(client, run_id, status, end_time)
    else:
        run.end(status or "FINISHED")


def _create_run(
    original: _Method, client: Any, experiment_id: str, start_time: object = None, tags: dict[str, Any] | None = None,
    run_name: str | None = None,
) -> object:  # fmt: skip
    """Under ``unilog run``, a run that a script, Lightning's logger or `autolog` makes through the client is ours."""
    caller = sys._getframe(2)  # noqa: SLF001 (that of `call`)
    if not is_launched() or (is_insider(caller) and caller.f_globals["__name__"] != _AUTOLOG):
        return original(client, experiment_id, start_time, tags, run_name)
    tags = dict(tags or {})
    parent = tags.pop("mlflow.parentRunId", None)
    name = run_name or tags.pop("mlflow.runName", None)
    wanted = Wanted(None, str(experiment_id), name, None, runs.known.get(parent, parent), client.tracking_uri)
    run = ActiveRun(wanted, None, {"project": client.get_experiment(experiment_id).name})
    run.is_clients = True
    run.calls.set_tags(tags)
    return run


def _give_autolog_our_runs(safety: ModuleType) -> None:
    """Where no run is active, `autolog` starts and ends one through the name ``mlflow`` of this module."""
    vars(safety)["mlflow"] = _ForAutolog()


class _ForAutolog:
    def __getattr__(self, name: str) -> object:
        home = "unilog.compat.mlflow" if name in ("start_run", "end_run") else "mlflow"
        return getattr(importlib.import_module(home), name)
