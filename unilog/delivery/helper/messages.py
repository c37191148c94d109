"""What passes between the trainer and its helper process."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from dataclasses import dataclass

from unilog.backends import Backend, RunInfo
from unilog.delivery.connection import FinishOrder
from unilog.delivery.health import Health
from unilog.util.processes import import_path, working_folder


@dataclass(frozen=True, repr=False)
class Surroundings:
    """What a backend would have found in the trainer's process when its run began."""

    environment: dict[str, str]
    folder: str | None
    path: list[str]

    @classmethod
    def of(cls, backend: Backend) -> Surroundings:
        return cls(dict(os.environ), working_folder(), import_path(type(backend).__module__))

    def enter(self) -> None:
        for name in os.environ.keys() - self.environment.keys() - {"OPENBLAS_NUM_THREADS"}:
            del os.environ[name]
        os.environ.update(self.environment)
        sys.path[:] = self.path
        with suppress(OSError):
            os.chdir(self.folder or "")


@dataclass(frozen=True, repr=False)
class Begin:
    """Deliver one run to one destination. It goes by pipe, as the backend may hold credentials."""

    job: int
    destination: bytes
    """Pickled apart, so that the helper can report a class that it cannot import."""
    info: RunInfo
    surroundings: Surroundings


@dataclass(frozen=True, repr=False)
class Renew:
    """The trainer has put new credentials into its environment."""

    job: int
    variables: dict[str, str]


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


Request = Begin | Renew | Wake | Finish | Stop


@dataclass(frozen=True)
class News:
    """One message from the helper process."""

    job: int | None = None
    health: Health | None = None
    text: str | None = None
    level: int | None = None
    """Of the `text`, unless that is a job's problem."""
    cause: tuple[str, ...] | None = None
    unable: str | None = None
    """Why the backend cannot be built there."""
