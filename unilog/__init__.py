"""Log model training to any tracker: ``unilog.attach(trainer, backends=["mlflow", "wandb"])``."""

from unilog import backends
from unilog.api import Run, join, start
from unilog.backends import Backend, RunInfo
from unilog.frameworks import attach
from unilog.journal.attempts import Attempt
from unilog.loggables import (
    Artifact,
    Audio,
    File,
    Histogram,
    HParams,
    Image,
    Loggable,
    Record,
    Scalar,
    Table,
    Text,
    Video,
)
from unilog.reading.history import History, read
from unilog.reading.runs import Runs, runs

__all__ = [
    "Artifact",
    "Attempt",
    "Audio",
    "Backend",
    "File",
    "HParams",
    "Histogram",
    "History",
    "Image",
    "Loggable",
    "Record",
    "Run",
    "RunInfo",
    "Runs",
    "Scalar",
    "Table",
    "Text",
    "Video",
    "attach",
    "backends",
    "join",
    "read",
    "runs",
    "start",
]
