"""What passes between the trainer and its helper process: pickled requests one way, and lines of JSON back."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from unilog.backends import RunInfo
from unilog.delivery.connection import FinishOrder
from unilog.delivery.health import Health

# MLflow's own retries can block one call for twenty minutes. In our own process, we can turn them off.
OWN_PROCESS_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "OPENBLAS_NUM_THREADS": "1",
}


@dataclass(frozen=True, repr=False)
class Surroundings:
    """What a backend would have found in the trainer's process when its run began."""

    environment: dict[str, str]
    folder: str | None
    """The working folder, unless it has been deleted."""
    path: list[str]

    @classmethod
    def here(cls) -> Surroundings:
        folder = None
        with suppress(OSError):
            folder = os.getcwd()
        return cls({**OWN_PROCESS_DEFAULTS, **os.environ}, folder, [str(path) for path in sys.path])

    def enter(self) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)
        sys.path[:] = self.path
        if self.folder is not None:
            with suppress(OSError):
                os.chdir(self.folder)


@dataclass(frozen=True, repr=False)
class Begin:
    """Deliver one run to one destination. It goes by pipe, as the backend may hold credentials."""

    job: int
    destination: bytes
    """Pickled apart, so that the helper can report a class that it cannot import."""
    info: RunInfo
    surroundings: Surroundings


@dataclass(frozen=True)
class Wake:
    job: int


@dataclass(frozen=True)
class Finish:
    job: int
    order: FinishOrder


@dataclass(frozen=True)
class Stop:
    job: int


Request = Begin | Wake | Finish | Stop


class News(BaseModel):
    """One line from the helper process."""

    model_config = ConfigDict(extra="forbid")

    job: int | None = None
    health: Health | None = None
    text: str | None = None
    level: int | None = None
    """Of the `text`, unless that is a job's problem."""
    cause: tuple[str, ...] | None = None
    unable: str | None = None
    """Why the backend cannot be built there."""
