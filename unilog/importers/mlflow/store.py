"""Opens an MLflow store without changing it. MLflow's client would create one that is missing, or set it up."""

from __future__ import annotations

import importlib.util
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlparse

from unilog.backends.mlflow import target
from unilog.util.masking import without_credentials
from unilog.util.notices import describe

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
}


def connect(uri: str, stack: ExitStack) -> MlflowClient:
    """The client works until `stack` is closed."""
    if importlib.util.find_spec("mlflow") is None:
        raise ImportError("Importing from MLflow needs its package. Run: pip install mlflow")
    for variable in _DEFAULTS.keys() - os.environ.keys():
        os.environ[variable] = _DEFAULTS[variable]
        stack.callback(os.environ.pop, variable, None)
    if (database := target.sqlite_file(uri)) is not None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return _open_copy(database, Path(folder, "mlflow.db"))
    if uri.startswith("file:"):
        _check_folder(uri)
    return _client(uri, without_credentials(uri))


def _check_folder(uri: str) -> None:
    from urllib.request import url2pathname

    folder = Path(url2pathname(urlparse(uri).path))
    if not any(folder.glob("*/meta.yaml")):
        raise FileNotFoundError(f"There is no MLflow store in {folder}. Name its mlruns folder, or its database.")


def _open_copy(database: Path, copy: Path) -> MlflowClient:
    if not database.is_file():
        raise FileNotFoundError(f"There is no MLflow database {database}.")
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as source:
            source.execute("SELECT run_uuid FROM runs LIMIT 1")
            with closing(sqlite3.connect(copy)) as backup:
                source.backup(backup)
    except sqlite3.Error as error:
        raise ValueError(f"{database} cannot be read as an MLflow database ({error}).") from None
    uri = target.absolute(copy)
    try:
        return _client(uri, str(database))
    except OSError as error:
        if "out-of-date database schema" not in str(error):
            raise
    subprocess.run([sys.executable, "-m", "mlflow", "db", "upgrade", uri], capture_output=True, check=False)
    return _client(uri, str(database))


def _client(uri: str, label: str) -> MlflowClient:
    from mlflow import MlflowClient

    try:
        return MlflowClient(uri)
    except Exception as error:
        raise OSError(f"Cannot open MLflow at {label} ({describe(error)}).") from None
