"""Where MLflow would log, worked out without importing it, which takes seconds."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from urllib.parse import quote, unquote

BY_ID = "id:"  # before an experiment that is given by its id
_SQLITE = "sqlite:///"


def configured_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None  # mlflow.set_tracking_uri sets it too


def default_uri() -> str:
    """MLflow's own default: ``./mlruns`` if that holds experiments, else ``./mlflow.db``."""
    if any(meta.parent.name.isdigit() for meta in Path("mlruns").glob("*/meta.yaml")):
        return Path("mlruns").resolve().as_uri()
    return _SQLITE + "mlflow.db"


def absolute(uri: str | Path) -> str:
    """The URI in a form that means the same from any working folder."""
    uri = str(uri)
    if (database := sqlite_file(uri)) is not None:
        return _SQLITE + re.sub(r"[%?]", lambda match: quote(match[0]), str(database)) + "".join(uri.partition("?")[1:])
    if re.match(r"[A-Za-z][\w+.-]+:", uri) or is_databricks(uri):  # one letter is a drive, and no scheme
        return uri.rstrip("/")
    path = Path(uri).expanduser().resolve()
    return absolute(_SQLITE + quote(str(path))) if path.suffix in (".db", ".sqlite") else path.as_uri()


def sqlite_file(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])).resolve() if uri.startswith(_SQLITE) else None


def is_databricks(uri: str) -> bool:
    return re.fullmatch(r"databricks(-uc)?(://.*)?", uri) is not None


def runs_on_databricks() -> bool:
    return bool(os.environ.get("DATABRICKS_RUNTIME_VERSION") or os.environ.get("DATABRICKS_ENV_VERSION"))


def databricks_experiment(wanted: str | None) -> str:
    """There, an experiment is an absolute path in the workspace, which a project's name is not."""
    by_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
    for name in (wanted, os.environ.get("MLFLOW_EXPERIMENT_NAME"), by_id and BY_ID + by_id):
        if name and name.startswith(("/", BY_ID)):
            return name
    if runs_on_databricks():
        from mlflow.tracking.default_experiment import DEFAULT_EXPERIMENT_ID, registry

        if (notebooks := registry.get_experiment_id()) not in (None, DEFAULT_EXPERIMENT_ID):
            return f"{BY_ID}{notebooks}"
    raise ValueError(
        "On Databricks, an experiment is an absolute path. "
        "Give MLflow(experiment='/Users/<you>/<name>'), or set MLFLOW_EXPERIMENT_NAME."
    )


def is_foreign(uri: str) -> bool:
    """Whether a URI read from a run's folder names a local store that is neither there already nor the default."""
    path = sqlite_file(uri) or (Path(unquote(uri.removeprefix("file://"))) if uri.startswith("file:") else None)
    return path is not None and not path.exists() and uri != absolute(default_uri())


def users_run() -> str | None:
    """The run that is active on this thread, or else the one that the environment names."""
    active = sys.modules["mlflow"].active_run() if "mlflow" in sys.modules else None
    return str(active.info.run_id) if active else os.environ.get("MLFLOW_RUN_ID") or None
