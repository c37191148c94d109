"""Log model training to any tracker: ``unilog.attach(trainer, backends=["mlflow", "wandb"])``."""

from unilog import backends
from unilog.api import Run, start
from unilog.backends import Backend, RunInfo
from unilog.frameworks import attach
from unilog.history import History, read
from unilog.loggables import Audio, File, Histogram, HParams, Image, Loggable, Record, Scalar, Table, Text, Video

__all__ = [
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
    "Scalar",
    "Table",
    "Text",
    "Video",
    "attach",
    "backends",
    "read",
    "start",
]
