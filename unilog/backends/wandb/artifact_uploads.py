"""The artifacts of one W&B run: sends ours in the background, and keeps count of those that the SDK is saving."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from unilog.backends.wandb.rows import Attachment, Parcel
from unilog.loggables import Model
from unilog.loggables.artifact import Filing, is_replaced, pinned
from unilog.util import trees
from unilog.util.notices import describe
from unilog.util.text import folder_name, rename
from unilog.util.threads import Background, start_thread

if TYPE_CHECKING:
    import wandb

_CHECKPOINTS = "checkpoints/"
_SDK_FILES = re.compile(r"config\.yaml|output\.log|requirements\.txt|diff\.patch|wandb-.*")  # it writes into those
_AT_ONCE = 16  # with about 32, the SDK stops sending rows until one is done


class ArtifactUploads:
    """Sends one `Parcel` at a time, since hashing a large one would hold up the rows.

    The SDK reads our copy, and makes none of its own. Offline it reads only at a later sync, so a checkpoint that may
    yet be replaced waits for `finish`. One that was replaced while it waited is passed over.
    """

    def __init__(self, run: wandb.Run, save: Callable[[Path, Path], None]) -> None:
        """`save` makes a file below a base one of the run's own files."""
        self._save = save
        self.failure: str | None = None
        self.is_hashing = False
        self._run = run
        self._log_artifact = run.log_artifact
        self._parcels = Background("artifacts", self._send)
        self._at_finish: dict[str, Parcel] = {}
        self._saving: list[threading.Thread | None] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follow each artifact that the run logs within this, also the one that the SDK makes for a table."""

        def log_and_watch(*args: object, **kwargs: object) -> wandb.Artifact:
            artifact = self._log_artifact(*args, **kwargs)
            if not self._run.offline:
                self._saving.append(start_thread("artifact", lambda: _await(artifact)))
            return artifact

        self._run.log_artifact = log_and_watch
        try:
            yield
        finally:
            self._run.log_artifact = self._log_artifact

    def has_room(self) -> bool:
        """Whether another artifact would hold nothing up."""
        self._saving = [thread for thread in self._saving if thread and thread.is_alive()]
        return len(self._saving) < _AT_ONCE

    def attach(self, attachment: Attachment, step: int) -> None:
        import wandb

        artifact = wandb.Artifact(self._name(attachment.series), "file")
        artifact.add_file(str(attachment.path), folder_name(attachment.name))
        self._run.log_artifact(artifact, aliases=[f"step-{step}"])

    def add(self, parcel: Parcel) -> None:
        if self._run.offline and parcel.artifact.replaceable:
            self._at_finish[parcel.series] = parcel
        else:
            self._parcels.put(parcel)

    def finish(self) -> None:
        """Return once the SDK has saved all, or has failed to."""
        while self._at_finish:
            self._parcels.put(self._at_finish.popitem()[1])
        self._parcels.wait()
        for thread in filter(None, self._saving):
            thread.join()

    def _send(self, parcel: Parcel) -> None:
        try:
            if is_replaced(parcel.artifact):
                return
            if (filing := parcel.artifact.filing) is not None and filing.place is not None:
                with pinned(parcel.artifact) as path:
                    self._put_among_files(path, filing.place)
            elif self._run.offline:
                self._log(parcel, parcel.artifact.path)
            else:
                with pinned(parcel.artifact) as path:
                    _await(self._log(parcel, path))
        except Exception as error:
            if not is_replaced(parcel.artifact):
                self.failure = f"{parcel.series!r} at step {parcel.step} ({describe(error)})"

    def _put_among_files(self, source: Path, place: str) -> None:
        base = Path(self._run.dir)
        for file in filter(Path.is_file, source.rglob("*")) if source.is_dir() else [source]:
            target = base / place / file.relative_to(source)
            if target.parent == base and _SDK_FILES.fullmatch(target.name):
                target = base / "files" / target.name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            trees.share(file, target)
            self._save(target, base)

    def _log(self, parcel: Parcel, path: Path) -> wandb.Artifact:
        import wandb

        is_checkpoint = parcel.series.startswith(_CHECKPOINTS)
        series = parcel.series.replace("/", "-") if is_checkpoint else parcel.series
        model = parcel.artifact if isinstance(parcel.artifact, Model) else None
        name = _allowed(model.registered_as) if model and model.registered_as else self._name(series)
        filing = parcel.artifact.filing or Filing()
        kind = filing.type or ("model" if is_checkpoint or model else "artifact")
        artifact = wandb.Artifact(_allowed(filing.collection or name), kind, filing.description, dict(filing.metadata))
        self.is_hashing = True
        try:
            if path.is_dir():
                artifact.add_dir(str(path), skip_cache=True, policy="immutable")
            else:
                artifact.add_file(str(path), folder_name(path.name), skip_cache=True, policy="immutable")
        finally:
            self.is_hashing = False
        aliases = list(filing.aliases) if filing.collection else [f"step-{parcel.step}"]
        if parcel.artifact.replaceable:
            aliases.append(parcel.series.removeprefix(_CHECKPOINTS))
        if model and model.alias:
            aliases.append(model.alias)
        return self._log_artifact(artifact, aliases=aliases)

    def _name(self, series: str) -> str:
        return _allowed(f"{self._run.id}-{series}")


def _allowed(name: str) -> str:
    return rename(name, r"[^A-Za-z0-9_.-]", 120)


def _await(artifact: wandb.Artifact) -> None:
    """Wait until the SDK is done with it. `CoreLog` tells whether it was lost: `wait` can also fail after a save."""
    with suppress(Exception):
        artifact.wait()
