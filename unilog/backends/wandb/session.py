"""One stay with a run of W&B's SDK, from `wandb.init` to `finish`, in whichever process holds that run."""

from __future__ import annotations

import glob
import inspect
import time
from collections import deque
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from unilog.backends.errors import Resend
from unilog.backends.wandb.artifacts import Saves
from unilog.backends.wandb.core_log import CoreLog
from unilog.backends.wandb.rows import AXIS, LATEST, POSITION, START, Attachment, Cell, Mark, Media, Parcel, Row
from unilog.backends.wandb.shipper import ArtifactUploads, artifact_name
from unilog.backends.wandb.target import Labels
from unilog.loggables import Histogram, Table
from unilog.util.alerts import ALERTS
from unilog.util.text import folder_name

if TYPE_CHECKING:
    import wandb

_NEWS = 3_600.0  # seconds
_TITLE_LENGTH = 63


@dataclass(frozen=True)
class Past:
    """What earlier sessions have left."""

    mark: Mark | None = None
    """How far W&B has got. With None, the summary of the resumed run says it."""
    files: tuple[Path, ...] = ()
    """The SDK's file folders of the sessions that did not finish cleanly. Their media may be missing."""


@dataclass(frozen=True)
class _Held:
    row: Row
    key: str
    cell: Cell


class Writer(Protocol):
    """An SDK run that takes rows. Any method raises `Resend` once the SDK has lost some."""

    def write(self, rows: Sequence[Row]) -> None:
        """Hand the rows to the SDK."""

    def relabel(self, labels: Labels) -> None:
        """Replace the tags, and the notes if there are any."""

    def disown(self) -> None:
        """Leave the run free for another of ours."""

    def finish(self, exit_code: int) -> None:
        """End the run. Returns only if the service has all that was written."""


class Session:
    """Writes to `run`. With `shared`, others log to it too, and their metrics keep their own axis."""

    def __init__(self, run: wandb.Run, past: Past, shared: bool) -> None:
        self.run = run
        self.log = CoreLog(Path(run.settings.log_internal))
        self._mark = past.mark or Mark.of({key: run.summary.get(key) for key in (POSITION, LATEST, "_timestamp")})
        self._reached = self._mark
        self.shipper = ArtifactUploads(run)
        self._saves = None if shared or run.offline else Saves(run)
        self._held: deque[_Held] = deque()
        self._refused: str | None = None
        self._named: set[str] | None = set() if shared else None
        self._has_files = False
        self._files_restored = bool(past.files) and all(folder.is_dir() for folder in past.files)
        run.define_metric(AXIS)
        self._axis: str | None = None
        for folder in past.files:
            self._upload_again(folder)

    def _upload_again(self, folder: Path) -> None:
        """Rows name their media by path, so the rows that W&B has are whole once those paths are filled."""
        for path in folder.glob("media/**/*"):
            if path.is_file() and path.resolve().is_relative_to(folder.resolve()):
                self._has_files = True
                self._save(path, folder)

    def _save(self, path: Path, base: Path) -> None:
        if "glob" in inspect.signature(self.run.save).parameters:
            self.run.save(str(path), base_path=base, policy="now", glob=False)
        else:
            self.run.save(glob.escape(str(path)), base_path=glob.escape(str(base)), policy="now")

    def write(self, rows: Sequence[Row]) -> None:
        """Hand the rows to the SDK, but for those that W&B has."""
        self.check()
        for row in rows:
            if row.config:
                self.run.config.update(row.config, allow_val_change=True)
            for path in row.environments:
                self._save(path, base=path.parents[2])
            arrived = self._mark.covers(row)
            values: dict[str, object] = {} if arrived else dict(row.numbers)
            for key, cell in row.cells.items():
                if isinstance(cell, Table | Attachment) and (self._held or not self._has_room()):
                    self._held.append(_Held(row, key, cell))
                else:
                    values |= self._values(row, key, cell)
            self._log(row, values)
            self._alert(values.get(ALERTS), row)
        self._release()

    def _alert(self, text: object, row: Row) -> None:
        """An old alert that is synced, or that a fork has inherited, wakes nobody."""
        if isinstance(text, str) and time.time() - row.time < _NEWS:
            self.run.alert(" ".join(text.split())[:_TITLE_LENGTH], text, level="WARN")

    def _has_room(self) -> bool:
        return self._saves is None or self._saves.has_room()

    def _release(self) -> None:
        """Log the artifacts that were held back, each in a row of its own, while there is room."""
        while self._held and self._has_room():
            held = self._held.popleft()
            try:
                self._log(held.row, self._values(held.row, held.key, held.cell))
            except (ValueError, TypeError) as error:  # too late to be set aside, and no fault of the rows in hand
                self._refused = f"{held.key!r} at step {held.row.step} ({type(error).__name__})"

    def _values(self, row: Row, key: str, cell: Cell) -> dict[str, object]:
        """What `cell` adds to its row. If W&B has that row, only files are sent, since nothing has confirmed them."""
        if not self._mark.covers(row) or isinstance(cell, Table):
            return {key: self._convert(cell, row)}
        if isinstance(cell, Media) and not self._files_restored:
            return {key: self._convert(cell, row)}
        if isinstance(cell, Attachment | Parcel):
            self._convert(cell, row)
        return {}

    def _log(self, row: Row, values: Mapping[str, object]) -> None:
        if not values:
            return
        self._define(values.keys(), axis=next(iter(row.x), AXIS))
        reached = Mark(max(self._reached.position, row.position), max(self._reached.time, row.time))
        latest = {LATEST: reached.time} if row.time < reached.time else {}
        self.run.log({**values, **row.x, AXIS: row.step, "_timestamp": row.time, POSITION: reached.position, **latest})
        self._reached = reached

    def _define(self, names: Set[str], axis: str) -> None:
        if self._axis is None:
            self._axis = axis
            if axis != AXIS:
                self.run.define_metric(axis)
            if self._named is None:
                self.run.define_metric("*", step_metric=axis)
        if self._named is not None:
            for name in names - self._named - {axis}:
                self.run.define_metric(name, step_metric=axis)
            self._named.update(names)

    def _convert(self, cell: Cell, row: Row) -> object:
        import wandb

        if isinstance(cell, str):
            return cell
        if isinstance(cell, Histogram):
            return wandb.Histogram(np_histogram=(list(cell.counts), list(cell.edges)))
        self._has_files = True
        if isinstance(cell, Parcel):
            self.shipper.add(cell)
            return cell.artifact.name
        if isinstance(cell, Table):
            return wandb.Table(list(cell.columns), [list(cells) for cells in cell.rows], allow_mixed_types=True)
        if isinstance(cell, Attachment):
            artifact = wandb.Artifact(artifact_name(self.run, cell.series), "file")
            artifact.add_file(str(cell.path), folder_name(cell.name))
            self.run.log_artifact(artifact, aliases=[f"step-{row.step}"])
            return cell.name
        if cell.kind == "image":
            return wandb.Image(str(cell.path))
        if cell.kind == "audio":
            return wandb.Audio(str(cell.path), sample_rate=cell.sample_rate)
        return wandb.Video(str(cell.path), format=cell.path.suffix[1:])

    def relabel(self, labels: Labels) -> None:
        """Replace the tags, and the notes if there are any."""
        self.run.tags = labels.tags
        if labels.notes:
            self.run.notes = labels.notes

    def claim(self, start_time: float) -> None:
        """Say in the summary which of our runs writes here."""
        self.run.summary[START] = start_time

    def disown(self) -> None:
        """Leave the run free for another of ours."""
        self.claim(0)

    def check(self) -> None:
        """Raise if the SDK has stopped sending rows."""
        self.log.read()
        if self.log.lost_rows:
            raise Resend(f"it refused rows: {self.log.lost_rows}")

    def finish(self, exit_code: int) -> None:
        """End the run. Returns only if the service has all that was written."""
        while self._saves and self._held:
            self._saves.wait_for_room()
            self._release()
        self.shipper.finish()
        self.run.finish(exit_code=exit_code)
        self.check()
        if lost := self._refused or self.shipper.failure or (self._has_files and self.log.lost_files):
            raise Resend(f"it refused a file: {lost}")
