import itertools
import logging
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

for variable in list(os.environ):
    if variable.startswith(("MLFLOW_", "WANDB_", "TRACKIO_", "UNILOG_", "SLURM_", "AWS_")) or variable in (
        "RANK",
        "WORLD_SIZE",
    ):
        del os.environ[variable]
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_HTTP_REQUEST_MAX_RETRIES="0",
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    NETRC=os.devnull,
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RERUN_ANALYTICS="0",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo" if os.path.exists("/sys/class/net/lo") else "lo0",
    OMP_NUM_THREADS="1",
)
os.environ.setdefault("KERAS_BACKEND", "torch")

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    from unilog.run.ending import exits

    monkeypatch.chdir(tmp_path)
    yield
    exits.close_all(at_most=1)


@pytest.fixture
def no_helper():
    """For a test that looks for its run's helper among this process's children."""
    from unilog.delivery.helper import pool

    pool.end_idle()


@pytest.fixture
def warnings(caplog):
    """A function that gives unilog's warnings so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "unilog" and r.levelno >= logging.WARNING]


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)  # the default experiment keeps its artifacts under the working folder
        MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def database(empty_database, tmp_path):
    """The URI of a new SQLite store, where MLflow's default would be. Copying one saves seconds of migrations."""
    shutil.copy(empty_database, tmp_path / "mlflow.db")
    return f"sqlite:///{tmp_path / 'mlflow.db'}"


@pytest.fixture(scope="session")
def mlflow_server(empty_database, tmp_path_factory):
    from support.servers import run_mlflow_server

    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_database, folder / "mlflow.db")
    with run_mlflow_server(folder) as url:
        yield url


@pytest.fixture
def proxy(mlflow_server):
    from support.servers import FaultProxy

    with FaultProxy(mlflow_server) as server:
        yield server


@pytest.fixture
def wandb_service():
    from support.servers import WandBReadable

    with WandBReadable() as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    from support.buckets import run_s3_server

    with run_s3_server() as port:
        yield port


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A function that moves this process to an empty disk, as far as runs in buckets go."""
    numbers = itertools.count()

    def move():
        monkeypatch.setenv("UNILOG_LOCAL_DIR", str(tmp_path / f"disk{next(numbers)}"))

    move()
    return move


@pytest.fixture
def bucket(s3_server, machine, monkeypatch):
    from support.buckets import Bucket

    with Bucket(s3_server) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def deferred(monkeypatch):
    """Treats CPU tensors as if they lay on an accelerator."""
    from unilog.loggables import device

    monkeypatch.setattr(device, "HOST_DEVICES", frozenset())
