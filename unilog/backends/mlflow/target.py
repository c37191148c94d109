"""Where MLflow would log, worked out without importing it, which takes seconds."""

from __future__ import annotations

import netrc
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote, urlencode, urlsplit

from unilog.backends.base import RunInfo
from unilog.util.processes import command_line, launch_folder

BY_ID = "id:"  # before an experiment that is given by its id
VARIABLES = {
    "tracking_uri": "MLFLOW_TRACKING_URI",
    "experiment": "MLFLOW_EXPERIMENT_NAME",
    "workspace": "MLFLOW_WORKSPACE",
}
_SQLITE = "sqlite:///"
_CREDENTIALS = ("TOKEN", "USERNAME", "PASSWORD", "CLIENT_CERT_PATH", "AWS_SIGV4", "AUTH")
_claims: dict[str, Path] = {}  # for each run of the user's, the folder of ours that logs into it


def configured_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None  # mlflow.set_tracking_uri sets it too


def default_uri() -> str:
    """MLflow's own default, where the program was started: ``mlruns`` if that holds experiments, else ``mlflow.db``."""
    folder = launch_folder()
    if any(meta.parent.name.isdigit() for meta in folder.glob("mlruns/*/meta.yaml")):
        return (folder / "mlruns").resolve().as_uri()
    return _SQLITE + quote(str(folder / "mlflow.db"))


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


def configured_experiment() -> str | None:
    """The id comes first: `mlflow.set_experiment` sets it, and leaves a name that the environment had."""
    by_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
    return BY_ID + by_id if by_id else os.environ.get("MLFLOW_EXPERIMENT_NAME")


def databricks_experiment(wanted: str | None) -> str:
    """The experiment on Databricks, where one is an absolute path in the workspace, which a project's name is not."""
    for name in (wanted, configured_experiment()):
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
    from urllib.request import url2pathname

    path = sqlite_file(uri) or (Path(url2pathname(uri.removeprefix("file://"))) if uri.startswith("file:") else None)
    return path is not None and not path.exists() and uri != absolute(default_uri())


def gets_credentials(uri: str) -> bool:
    """Whether MLflow might send credentials to a server of this store's or artifact location's own choosing."""
    scheme = urlsplit(uri).scheme
    if scheme in ("http", "https", "mlflow-artifacts"):
        return _has_credentials()
    is_users_own = is_databricks(uri) or scheme in ("s3", "gs")  # the user's config says where these are
    return not (len(scheme) < 2 or scheme in ("file", "sqlite") or is_users_own)


def _has_credentials() -> bool:
    """Whether there are any that MLflow would send to whichever server it is given."""
    if any(os.environ.get(f"MLFLOW_TRACKING_{name}") for name in _CREDENTIALS) or runs_on_databricks():
        return True
    for path in filter(None, (os.environ.get("NETRC"), "~/.netrc", "~/_netrc")):
        with suppress(OSError, ValueError, netrc.NetrcParseError):
            if "default" in netrc.netrc(os.path.expanduser(path)).hosts:
                return True
    return os.path.exists(os.path.expanduser("~/.mlflow/credentials"))


def users_run() -> str | None:
    """The run that is active on this thread, or else the one that the environment names."""
    active = sys.modules["mlflow"].active_run() if "mlflow" in sys.modules else None
    return str(active.info.run_id) if active else os.environ.get("MLFLOW_RUN_ID") or None


def claim(run_id: str, info: RunInfo) -> bool:
    """Whether this run is the one that logs into the user's: the first, not counting any that was never used."""
    if not info.is_trial and not _claims.setdefault(run_id, info.dir).exists():
        _claims[run_id] = info.dir
    return not info.is_trial and _claims[run_id] == info.dir


def link(uri: str, workspace: str | None, experiment_id: str, run_id: str) -> str:
    """Where a person can see the run, or how."""
    query = {"workflowType": "machine_learning"}  # the web app otherwise opens in its layout for language models
    if workspace:
        query["workspace"] = workspace
    page = f"#/experiments/{experiment_id}/runs/{run_id}?{urlencode(query)}"
    if uri.startswith("http"):
        return f"{uri}/{page}"
    if is_databricks(uri) or uri.startswith(("arn:", "azureml:")):
        return f"run {run_id} in experiment {experiment_id} of {uri}"
    return f"{command_line('mlflow', 'ui', '--backend-store-uri', uri)}  and then open http://127.0.0.1:5000/{page}"
