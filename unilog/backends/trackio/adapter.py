"""Trackio's local store, which ``trackio show`` draws as a live dashboard."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Self

from unilog.backends.base import PLAIN_KINDS, Backend, RunInfo, Traits
from unilog.backends.errors import StartOver
from unilog.backends.mixins import Addressed, Discardable, PerRun, Restorable, Rewritable, Updatable
from unilog.backends.trackio.store import StoredRun, storage_in, usual_folder
from unilog.loggables import Artifact, MediaCell, Overlay, Record
from unilog.util.processes import command_line


class Trackio(Backend, PerRun, Addressed, Restorable, Rewritable, Updatable, Discardable):
    """Writes to Trackio's database on this machine. It needs no account, and opens no connection and no browser.

    `dir` is Trackio's folder: by default ``TRACKIO_DIR``, or where Trackio keeps it otherwise. With `process`, a
    helper process does the writing.
    """

    dir: Path | None = None
    process: bool = True

    kinds = (*PLAIN_KINDS, Artifact, Overlay, MediaCell)
    traits = Traits(sdk="trackio", remote=True, helper_process=True)
    _info: RunInfo
    _run: StoredRun

    @property
    def _folder(self) -> Path:
        return Path(self.dir or os.environ.get("TRACKIO_DIR") or usual_folder()).expanduser().absolute()

    def for_run(self, project: str | None, name: str | None) -> Self:
        return self.model_copy(update={"dir": self._folder})

    def enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        if not self.process:  # on a thread, the import would take the GIL from the first steps
            storage_in(self._folder)

    def destination(self) -> str:
        return str(self._folder)

    def stored(self) -> dict[str, Any]:
        """Whoever is sent the run's folder has a usual place of their own."""
        return {key: value for key, value in super().stored().items() if key != "dir" or self._folder != usual_folder()}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], named: bool) -> Self:
        redirected = named and os.environ.get("TRACKIO_DIR")
        return cls(**{**settings, "dir": None} if redirected else settings)

    def open(self, run_info: RunInfo) -> None:
        if not self.still_has(run_info):
            raise StartOver
        self._info = run_info
        self._run = StoredRun(self._folder, run_info)
        self.update(run_info)
        elsewhere = {} if self._folder == usual_folder() else {"TRACKIO_DIR": self._folder}
        run_info.link = command_line("trackio", "show", f"--project={self._run.project}", **elsewhere)

    def update(self, run_info: RunInfo) -> None:
        if run_info.adopted:
            self._run.adopt()
        self._run.describe(run_info.tags, run_info.status)

    def still_has(self, run_info: RunInfo) -> bool:
        return not run_info.state or StoredRun(self._folder, run_info).exists()

    def write(self, records: Sequence[Record]) -> None:
        if not self._run.exists():  # it was deleted in the dashboard
            raise StartOver
        self._run.append(records)

    def replace(self, batches: Iterable[Sequence[Record]]) -> None:
        self._run.clear()
        self.update(self._info)
        for records in batches:
            self._run.append(records)

    def close(self, status: str) -> None:
        self._run.describe(self._info.tags, status)

    def discard(self) -> None:
        self._run.clear()
