"""What a Lightning or Fabric logger's `experiment` is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from unilog.compat.mlflow.calls import CLIENT_CALLS, Calls
from unilog.compat.summary_writer.writer import SummaryWriter
from unilog.compat.wandb.dicts import Config
from unilog.run.api import Run


class _Logger(Protocol):
    @property
    def run(self) -> Run: ...
    def log_metrics(self, metrics: Mapping[str, object], step: int | None = None) -> None: ...


class Experiment(SummaryWriter):
    """Serves code written for `TensorBoardLogger`, and the usual calls of code for `WandbLogger` or `MLFlowLogger`."""

    config: Config
    logger: _Logger
    mlflow: Calls

    @classmethod
    def of(cls, logger: _Logger) -> Experiment:
        experiment = cls.wrapping(logger.run)
        experiment.config = Config({}, logger.run.log_hparams)
        experiment.logger = logger
        experiment.mlflow = Calls(experiment.driver)
        return experiment

    def log(self, data: Mapping[str, object], step: int | None = None, commit: bool | None = None) -> None:
        """As the logger's `log_metrics`."""
        self.logger.log_metrics(data, step)

    def __getattr__(self, name: str) -> Any:
        if name not in CLIENT_CALLS:
            raise AttributeError(f"UnilogLogger's experiment has no {name!r}.")
        return lambda run_id, *args, **kwargs: getattr(self.mlflow, name)(*args, **kwargs)
