"""Log model training to any tracker: ``unilog.attach(trainer, backends=["mlflow", "wandb"])``."""

from typing import TYPE_CHECKING

from unilog import backends
from unilog.backends import Backend, RunInfo
from unilog.loggables import (
    Artifact,
    Audio,
    ConfusionMatrix,
    Dataset,
    File,
    Histogram,
    HParams,
    Html,
    Image,
    Loggable,
    Model,
    PRCurve,
    Record,
    ROCCurve,
    Scalar,
    Table,
    Text,
    Video,
)
from unilog.util import lazy

if TYPE_CHECKING:
    from unilog.frameworks import attach
    from unilog.journal.attempts import Attempt
    from unilog.journal.destinations import Link
    from unilog.journal.incidents import Incident
    from unilog.reading.history import History, read
    from unilog.reading.runs import Runs, runs
    from unilog.run.api import Run, join, start
    from unilog.run.sharing.sharer import Sharer

# A loader's workers and the helper processes use none of these, and a trainer reads no runs.
lazy.offer(
    __name__,
    {
        "Attempt": "unilog.journal.attempts",
        "History": "unilog.reading.history",
        "Incident": "unilog.journal.incidents",
        "Link": "unilog.journal.destinations",
        "Run": "unilog.run.api",
        "Runs": "unilog.reading.runs",
        "Sharer": "unilog.run.sharing.sharer",
        "attach": "unilog.frameworks",
        "join": "unilog.run.api",
        "read": "unilog.reading.history",
        "runs": "unilog.reading.runs",
        "start": "unilog.run.api",
    },
)

__all__ = [
    "Artifact",
    "Attempt",
    "Audio",
    "Backend",
    "ConfusionMatrix",
    "Dataset",
    "File",
    "HParams",
    "Histogram",
    "History",
    "Html",
    "Image",
    "Incident",
    "Link",
    "Loggable",
    "Model",
    "PRCurve",
    "ROCCurve",
    "Record",
    "Run",
    "RunInfo",
    "Runs",
    "Scalar",
    "Sharer",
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
