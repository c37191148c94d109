"""Counts the artifacts that W&B's SDK is saving. With about 32, it stops sending rows until one is done."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import wandb

_AT_ONCE = 16


class Saves:
    """Sees every artifact that `run` logs from now on, also the one that the SDK makes for each table."""

    def __init__(self, run: wandb.Run) -> None:
        self._waiters: list[threading.Thread] = []
        log_artifact = run.log_artifact

        def log_and_count(*args: object, **kwargs: object) -> wandb.Artifact:
            artifact = log_artifact(*args, **kwargs)
            waiter = threading.Thread(target=wait_until_saved, args=(artifact,), daemon=True)
            waiter.start()
            self._waiters.append(waiter)
            return artifact

        run.log_artifact = log_and_count

    def has_room(self) -> bool:
        """Whether another artifact would hold nothing up."""
        self._waiters = [waiter for waiter in self._waiters if waiter.is_alive()]
        return len(self._waiters) < _AT_ONCE

    def wait_for_room(self) -> None:
        """Block until there is room."""
        while not self.has_room():
            time.sleep(0.02)


def wait_until_saved(artifact: wandb.Artifact) -> None:
    with suppress(Exception):  # the uploader's log reports a failure
        artifact.wait()
