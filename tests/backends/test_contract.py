"""One suite against every backend, read back from its real store."""

import pytest
from support import stores

from unilog.backends import CSV, MLflow, Rerun, TensorBoard, WandB
from unilog.testing import BackendContract, Memory


class TestMemory(BackendContract):
    memory = None

    def make(self, folder, **settings):
        self.memory = self.memory or Memory(**settings)
        return self.memory

    def read_scalars(self, run):
        return {name: self.memory.scalars(name) for record in self.memory.records for name in record.values}

    def read_status(self, run):
        return self.memory.status


class TestCSV(BackendContract):
    def make(self, folder, **settings):
        return CSV(**settings)

    def read_scalars(self, run):
        return stores.csv_scalars(run.dir)


class TestTensorBoard(BackendContract):
    def make(self, folder, **settings):
        return TensorBoard(**settings)

    def read_scalars(self, run):
        return stores.tensorboard_scalars(run.dir)


class TestRerun(BackendContract):
    def make(self, folder, **settings):
        return Rerun(**settings)

    def read_scalars(self, run):
        return stores.rerun_scalars(run.dir)


class TestWandBOffline(BackendContract):
    def make(self, folder, **settings):
        return WandB(**settings)

    def read_scalars(self, run):
        return stores.wandb_scalars(run.dir)

    def read_status(self, run):
        return {0: "finished", 1: "failed"}[stores.wandb_exit_code(run.dir)]


class TestMLflowOnSQLite(BackendContract):
    @pytest.fixture(autouse=True)
    def store(self, database):
        self.uri = database

    def make(self, folder, **settings):
        return MLflow(tracking_uri=self.uri, process=False, **settings)

    def read_scalars(self, run):
        return stores.mlflow_scalars(self.uri, run.id)

    def read_status(self, run):
        return stores.mlflow_run(self.uri, run.id).info.status.lower()


@pytest.mark.xdist_group("server")
class TestMLflowServer(TestMLflowOnSQLite):
    @pytest.fixture(autouse=True)
    def store(self, mlflow_server):
        self.uri = mlflow_server
