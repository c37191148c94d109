"""Makes W&B artifacts of ours on a thread of its own, since hashing a large one would hold up the rows."""

from __future__ import annotations

import queue
from pathlib import Path
from typing import TYPE_CHECKING

from unilog.backends.wandb.artifacts import wait_until_saved
from unilog.backends.wandb.rows import Parcel
from unilog.loggables.artifact import is_replaced, pinned
from unilog.util.notices import describe
from unilog.util.text import folder_name, rename
from unilog.util.threads import start_thread

if TYPE_CHECKING:
    import threading

    import wandb

_CHECKPOINTS = "checkpoints/"


def artifact_name(run: wandb.Run, series: str) -> str:
    return rename(f"{run.id}-{series}", r"[^A-Za-z0-9_.-]", 120)


class ArtifactUploads:
    """Sends one at a time, and passes over a checkpoint that was replaced while it waited.

    The SDK reads our copy, and makes none of its own. Offline it reads only at a later sync, so a checkpoint that may
    yet be replaced waits for `finish`.
    """

    def __init__(self, run: wandb.Run) -> None:
        self.failure: str | None = None
        self.is_hashing = False
        self._run = run
        self._log_artifact = run.log_artifact
        self._queue: queue.SimpleQueue[Parcel | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._at_finish: dict[str, Parcel] = {}

    def add(self, parcel: Parcel) -> None:
        if self._run.offline and parcel.artifact.replaceable:
            self._at_finish[parcel.series] = parcel
            return
        self._queue.put(parcel)
        self._thread = self._thread or start_thread("artifacts", self._ship_queued)

    def finish(self) -> None:
        """Return once the SDK has saved all, or has failed to."""
        while self._at_finish:
            self._queue.put(self._at_finish.popitem()[1])
        self._queue.put(None)
        if self._thread is None:
            self._ship_queued()
        else:
            self._thread.join()
            self._thread = None

    def _ship_queued(self) -> None:
        while (parcel := self._queue.get()) is not None:
            try:
                if not is_replaced(parcel.artifact):
                    self._ship(parcel)
            except Exception as error:
                if not is_replaced(parcel.artifact):
                    self.failure = f"{parcel.series!r} at step {parcel.step} ({describe(error)})"

    def _ship(self, parcel: Parcel) -> None:
        if self._run.offline:
            self._log(parcel, parcel.artifact.path)
        else:
            with pinned(parcel.artifact) as path:
                wait_until_saved(self._log(parcel, path))

    def _log(self, parcel: Parcel, path: Path) -> wandb.Artifact:
        import wandb

        is_checkpoint = parcel.series.startswith(_CHECKPOINTS)
        series = parcel.series.replace("/", "-") if is_checkpoint else parcel.series
        artifact = wandb.Artifact(artifact_name(self._run, series), "model" if is_checkpoint else "artifact")
        self.is_hashing = True
        try:
            if path.is_dir():
                artifact.add_dir(str(path), skip_cache=True, policy="immutable")
            else:
                artifact.add_file(str(path), folder_name(path.name), skip_cache=True, policy="immutable")
        finally:
            self.is_hashing = False
        aliases = [f"step-{parcel.step}"]
        if parcel.artifact.replaceable:
            aliases.append(parcel.series.removeprefix(_CHECKPOINTS))
        return self._log_artifact(artifact, aliases=aliases)
