"""Hands a run to the workers of ``ddp_spawn`` or ``ddp_notebook``, and takes it back when they are done."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.api import Run
from unilog.frameworks.driver import patch
from unilog.run import lifetime


class Handover:
    """Travels to each worker with the callback. Rank 0 writes the run there, and leaves its state in a file."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._parent = os.getpid()
        self._file: Path | None = None
        self._launcher: Any = None
        run._handing_over = True

    def install(self, trainer: Any) -> None:
        if type(trainer.strategy.launcher).__name__ in ("_MultiProcessingLauncher", "_XLALauncher"):
            self._launcher = trainer.strategy.launcher
            patch(self.run, self._launcher, "launch", self.launch)

    def launch(self, *args: Any, **kwargs: Any) -> Any:
        run = self.run
        if run._refusal is None and (run._outlet is not None or run._items):
            run._release("finished")
        with tempfile.TemporaryDirectory() as folder:
            self._file = Path(folder, "state.json")
            try:
                return type(self._launcher).launch(self._launcher, *args, **kwargs)
            finally:
                with suppress(FileNotFoundError):
                    self._take_back(json.loads(self._file.read_bytes()))

    def _take_back(self, state: dict[str, Any]) -> None:
        run = self.run
        with suppress(OSError):
            run.dir.rmdir()  # empty, if a checkpoint named another run
        run._id, run._project, run._name = state["id"], state["project"], state["name"]
        run._step, run._at, run._epoch = state["step"], state["step"], state["epoch"]
        run._marked, run._suspended = state["marked"], True
        run._hparams = {False: {}, True: {}}

    def arrive(self) -> None:
        if os.getpid() != self._parent:
            self.run._reclaim()

    def depart(self, error: BaseException | None) -> bool:
        """In a worker, close its part of the run. False in the parent."""
        if os.getpid() == self._parent:
            return False
        run, status = self.run, lifetime.status_of(error)
        leads = run._outlet is not None and run._outlet.session is not None
        run._close(status, unused_ok=True)
        if leads and self._file is not None:
            marked = run._marked or (None if status == "finished" else status)
            self._file.write_text(json.dumps({**run.state_dict(), "marked": marked}))
        return True
