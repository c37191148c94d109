"""The trackers that a run can be sent to. Importing this imports none of their SDKs."""

from unilog.backends.base import Backend, RunInfo
from unilog.backends.console import Console
from unilog.backends.csv import CSV
from unilog.backends.mlflow import MLflow
from unilog.backends.rerun import Rerun
from unilog.backends.tensorboard import TensorBoard
from unilog.backends.wandb import WandB

__all__ = ["CSV", "Backend", "Console", "MLflow", "Rerun", "RunInfo", "TensorBoard", "WandB"]
