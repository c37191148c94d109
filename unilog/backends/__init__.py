"""The trackers that a run can be sent to, and the parts to write another. Importing this imports no SDK."""

from unilog.backends.base import Backend, RunInfo, Traits
from unilog.backends.console import Console
from unilog.backends.csv import CSV
from unilog.backends.errors import CredentialsError, NotReplaceable, PermanentError, QuotaError, Resend, StartOver
from unilog.backends.mixins import (
    Addressed,
    Checkable,
    Discardable,
    Monitored,
    PerRun,
    Restorable,
    Rewritable,
    Supervised,
    Truncatable,
    Updatable,
    Uploading,
)
from unilog.backends.mlflow import MLflow
from unilog.backends.replacing import Point, Replaceable, TakenBack
from unilog.backends.rerun import Rerun
from unilog.backends.tensorboard import TensorBoard
from unilog.backends.trackio import Trackio
from unilog.backends.wandb import WandB

__all__ = [
    "CSV",
    "Addressed",
    "Backend",
    "Checkable",
    "Console",
    "CredentialsError",
    "Discardable",
    "MLflow",
    "Monitored",
    "NotReplaceable",
    "PerRun",
    "PermanentError",
    "Point",
    "QuotaError",
    "Replaceable",
    "Rerun",
    "Resend",
    "Restorable",
    "Rewritable",
    "RunInfo",
    "StartOver",
    "Supervised",
    "TakenBack",
    "TensorBoard",
    "Trackio",
    "Traits",
    "Truncatable",
    "Updatable",
    "Uploading",
    "WandB",
]
