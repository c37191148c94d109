"""Puts what a flavour's `log_model` saves into the unilog run, from where every backend gets it."""

from __future__ import annotations

import functools
import inspect
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from unilog import loggables
from unilog.backends.mlflow.models import TOKEN
from unilog.compat.mlflow import runs
from unilog.compat.mlflow.runs import ActiveRun
from unilog.journal.artifacts import Staged
from unilog.util.threads import is_our_thread

_FOR_THE_MODEL = ("metadata", "resources", "auth_policy")


@dataclass
class _Logging:
    """One call of `log_model`."""

    run: ActiveRun
    name: str
    entry: str | None
    step: int
    copy: Staged | None = None

    def take(self, folder: str | Path) -> None:
        """A name in the registry that unilog's own `Model` would refuse is left to MLflow."""
        is_plain = self.entry is not None and set(self.entry).isdisjoint("/:@'\"\\")
        self.copy = self.run.calls.driver.copy(
            self.name, loggables.Model(folder, register=self.entry if is_plain else None)
        )

    def record(self) -> str | None:
        """Returns where the copy lies."""
        if self.copy is None:
            return None
        driver = self.run.calls.driver
        driver.record({f"models/{self.name}": self.copy}, self.step)
        driver.history()  # which waits until the copy is in its place
        self.run.models[self.name] = str(self.run.run.dir.absolute() / self.copy.described.location)
        return self.run.models[self.name]


_logging: ContextVar[_Logging | None] = ContextVar("logging", default=None)


def is_logging() -> bool:
    return _logging.get() is not None


def take_files(
    original: Callable[..., object], client: object, model_id: str, local_dir: str, *args: object, **kwargs: object
) -> object:
    """Around the client's `log_model_artifacts`."""
    if (logging := _logging.get()) is not None and logging.copy is None:
        logging.take(local_dir)
    return original(client, model_id, local_dir, *args, **kwargs)


def wrap_log(module: ModuleType) -> None:
    """Every flavour's `log_model` ends in ``Model.log``."""
    original = module.Model.log.__func__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def log(cls: type, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(cls, *args, **kwargs).arguments
        run = runs.known.get(given["run_id"]) if given.get("run_id") else next(reversed(runs.current.stack), None)
        if run is None or is_our_thread():
            return original(cls, *args, **kwargs)
        name = given.get("name") or given.get("artifact_path") or "model"
        logging = _Logging(run, name, given.get("registered_model_name"), given.get("step") or 0)
        with run.writing():
            if run.info.is_on_mlflow and "mlflow" not in run.calls.driver.deliver():
                return _log_on_mlflow(logging, functools.partial(original, cls, *args, **kwargs))
            return _log_here(logging, cls, given)

    module.Model.log = classmethod(log)


def _log_on_mlflow(logging: _Logging, log: Callable[[], Any]) -> Any:
    """The script needs MLflow's answer. Its model and version get the copy's token, so the backend adds no second."""
    from mlflow import MlflowClient

    token = _logging.set(logging)
    try:
        info = log()
        if logging.copy is not None:
            client = MlflowClient()
            client.set_logged_model_tags(info.model_id, {TOKEN: logging.copy.described.token})
            if logging.entry is not None:
                client.set_model_version_tag(
                    logging.entry, info.registered_model_version, TOKEN, logging.copy.described.token
                )
        return info
    finally:
        _logging.reset(token)
        logging.record()


def _log_here(logging: _Logging, model_class: Any, given: dict[str, Any]) -> Any:
    """The answer's `model_uri` is the copy, which MLflow can load. A later ``unilog sync`` registers it."""
    model = model_class(
        logging.name, logging.run.info.run_id, **{key: given[key] for key in _FOR_THE_MODEL if given.get(key)}
    )
    options = {name: value for name, value in given.get("kwargs", {}).items() if name != "flavor_name"}
    with tempfile.TemporaryDirectory() as folder:
        given["flavor"].save_model(path=str(path := Path(folder, "model")), mlflow_model=model, **options)
        logging.take(path)
    info = model.get_model_info()
    if (location := logging.record()) is not None:
        vars(info)["_model_uri"] = location
    return info
