"""Hands rows to a run of W&B's SDK, from `wandb.init` to `finish`, in whichever process holds that run."""

from __future__ import annotations

import glob
import inspect
import json
import time
from collections import deque
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from unilog.backends.errors import Resend
from unilog.backends.wandb import media
from unilog.backends.wandb.artifact_uploads import ArtifactUploads
from unilog.backends.wandb.core_log import CoreLog
from unilog.backends.wandb.rows import (
    AXIS,
    LATEST,
    POSITION,
    REACH,
    START,
    Attachment,
    Cell,
    Copied,
    LastRow,
    Media,
    Parcel,
    Row,
)
from unilog.backends.wandb.target import Labels
from unilog.loggables import Counted, Histogram, Image, Table
from unilog.util.alerts import ALERTS
from unilog.util.masking import without_credentials
from unilog.util.text import shorten

if TYPE_CHECKING:
    import wandb

OPTIONAL = ("finish_timeout", "finish_timeout_raises")
"""Settings that older SDKs lack."""
_NEWS = 3_600.0  # seconds
_TITLE_LENGTH = 63
_PLACE = (POSITION, LATEST, AXIS, "_timestamp")
_ROW_BYTES = 10_000_000  # the SDK drops a longer row, and says so only in its log


@dataclass(frozen=True)
class Past:
    """What earlier sessions have left."""

    last_row: LastRow | None = None
    """How far W&B has got. With None, the summary of the resumed run says it."""
    files: tuple[Path, ...] = ()
    """The SDK's file folders of the sessions that did not finish cleanly. Their media may be missing."""


@dataclass(frozen=True)
class _Held:
    row: Row
    key: str
    cell: Cell


def sdk_settings(given: Mapping[str, Any]) -> wandb.Settings:
    """Those of this process, with what is `given`. None takes a setting away."""
    import wandb
    from wandb.sdk import wandb_setup

    is_known = wandb.Settings.model_fields.__contains__
    chosen = {name: one for name, one in given.items() if one is not None and (is_known(name) or name not in OPTIONAL)}
    try:
        settings = wandb_setup.singleton().settings.model_copy(
            update=dict.fromkeys(filter(is_known, given.keys() - chosen.keys()))
        )
        settings.update_from_settings(wandb.Settings(**chosen))
    except ValidationError as error:  # its own text quotes the values, keys among them
        faults = (": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
        raise ValueError(f"W&B refuses its settings. {'; '.join(faults)}") from None
    return settings


def init_run(arguments: Mapping[str, Any]) -> wandb.Run:
    """`wandb.init`, but without the user in the git remote. The SDK keeps that, and it may be a token."""
    import wandb
    from wandb.sdk.lib.gitlib import GitRepo

    settings = sdk_settings(arguments["settings"])
    if settings.git_remote_url or not (settings.disable_git or settings.x_disable_machine_info):
        roots = (settings.git_root or str(arguments["dir"]), None)
        repositories = (GitRepo(root, settings.git_remote, remote_url=settings.git_remote_url) for root in roots)
        remote = next(filter(None, (repository.remote_url for repository in repositories)), "")
        if without_credentials(remote) != remote:
            settings = settings.model_copy(update={"git_remote_url": without_credentials(remote)})
    return wandb.init(**{**arguments, "settings": settings})


class Session:
    """Writes to `run`. With `shared`, others log to it too, and their metrics keep their own axis.

    Its methods raise `Resend` once the SDK has lost something.
    """

    def __init__(self, run: wandb.Run, past: Past, shared: bool) -> None:
        self.run = run
        self.log = CoreLog(Path(run.settings.log_internal))
        self._last_row = past.last_row or LastRow.of({key: run.summary.get(key) for key in _PLACE})
        self._reached = self._last_row
        self.uploads = ArtifactUploads(run, self._save)
        self._shared = shared
        self._row_bytes = (run.settings.x_file_stream_max_line_bytes or _ROW_BYTES) * 9 // 10
        self._held: deque[_Held] = deque()
        self._own_axes: dict[str, str] = {}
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
        with self.uploads.watching():
            for row in rows:
                self._write(row)
            self._release()

    def _write(self, row: Row) -> None:
        if row.config:
            self.run.config.update(row.config, allow_val_change=True)
        for path in row.environments:
            self._save(path, base=path.parents[2])
        values: dict[str, object] = {} if self._last_row.covers(row) else dict(row.numbers)
        for key, cell in row.cells.items():
            if isinstance(cell, Table | Counted | Attachment) and (self._held or not self._has_room()):
                self._held.append(_Held(row, key, cell))
            else:
                values |= self._values(row, key, cell)
        self._log(row, values)
        self._alert(values.get(ALERTS), row)

    def _alert(self, text: object, row: Row) -> None:
        """Raise an alert of W&B's own. An old one that is synced, or that a fork has inherited, wakes nobody."""
        if isinstance(text, str) and time.time() - row.time < _NEWS:
            self.run.alert(" ".join(text.split())[:_TITLE_LENGTH], text, level="WARN")

    def _has_room(self) -> bool:
        return self._shared or self.uploads.has_room()

    def _release(self) -> None:
        """Log the artifacts that were held back, each in a row of its own, while there is room."""
        while self._held and self._has_room():
            held = self._held.popleft()
            try:
                self._log(held.row, self._values(held.row, held.key, held.cell))
            except (ValueError, TypeError) as error:  # too late to be set aside, and no fault of the rows in hand
                self.uploads.failure = f"{held.key!r} at step {held.row.step} ({type(error).__name__})"

    def _values(self, row: Row, key: str, cell: Cell) -> dict[str, object]:
        """What `cell` adds to its row. If W&B has that row, only files are sent, since nothing has confirmed them."""
        if not self._last_row.covers(row) or isinstance(cell, Table | Counted):
            return {key: self._convert(key, cell, row)}
        if isinstance(cell, Media | Image) and not self._files_restored:
            return {key: self._convert(key, cell, row)}
        if isinstance(cell, Attachment | Parcel):
            self._convert(key, cell, row)
        return {}

    def _log(self, row: Row, values: Mapping[str, object]) -> None:
        """Log `values` as one row, or as several if they are too long. Only the last says that W&B has the record."""
        if not values:
            return
        axis = next(iter(row.x), AXIS)
        self._define({f"{key}_table" if isinstance(row.cells.get(key), Counted) else key for key in values}, axis)
        whole = self._reached.after(row)
        last, *others = self._in_parts(row, values)
        for part in others:
            for key in part.keys() & row.cells.keys():  # the summary is one row too
                self.run.define_metric(key, step_metric=axis, summary="none")
            self._log_part(row, part, self._reached)
        self._log_part(row, last, whole)
        self._reached = whole

    def _log_part(self, row: Row, values: Mapping[str, object], reached: LastRow) -> None:
        latest = {LATEST: reached.time} if row.time < reached.time else {}
        latest |= {} if row.step == reached.reach else {REACH: reached.reach}
        self.run.log({**values, **row.x, AXIS: row.step, "_timestamp": row.time, POSITION: reached.position, **latest})

    def _in_parts(self, row: Row, values: Mapping[str, object]) -> list[dict[str, object]]:
        parts: list[dict[str, object]] = [{}]
        room = self._row_bytes
        for key, value in values.items():
            size = _size(key, row.cells.get(key))
            if size > room:
                parts.append({})
                room = self._row_bytes
            parts[-1][key] = shorten(value, room // 8) if size > room and isinstance(value, str) else value
            room -= size
        return parts

    def _define(self, names: Set[str], axis: str) -> None:
        """The first axis serves all names, in a run of our own. Any other name is given its axis."""
        if self._axis is None and not self._shared:
            self._axis = axis
            self.run.define_metric(axis)
            self.run.define_metric("*", step_metric=axis)
        if axis == self._axis and not self._own_axes:
            return
        for name in sorted(names - {axis}):
            if self._own_axes.get(name, self._axis) != axis:
                if axis not in self._own_axes.values():
                    self.run.define_metric(axis)
                self.run.define_metric(name, step_metric=axis)
                self._own_axes[name] = axis

    def _convert(self, key: str, cell: Cell, row: Row) -> object:
        import wandb

        if isinstance(cell, str):
            return cell
        if isinstance(cell, Histogram):
            return wandb.Histogram(np_histogram=(list(cell.counts), list(cell.edges)))
        if isinstance(cell, Copied):
            for path in cell.files:
                self._has_files = True
                self._save(cell.base / path, cell.base)
            return cell.value
        self._has_files = True
        if isinstance(cell, Parcel):
            self.uploads.add(cell)
            return cell.artifact.name
        if isinstance(cell, Table):
            return media.table(cell, Path(self.run.dir).parent / "tmp")
        if isinstance(cell, Counted):
            return media.chart(cell, key)
        if isinstance(cell, Image):
            return media.picture(cell)
        if isinstance(cell, Attachment):
            self.uploads.attach(cell, row.step)
            return cell.name
        if cell.kind == "image":
            return wandb.Image(str(cell.path))
        if cell.kind == "html":
            return wandb.Html(
                cell.path.read_text(encoding="utf-8", errors="replace"), inject=False, data_is_not_path=True
            )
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

    def check_files(self) -> None:
        """Raise if the SDK has given up on rows or files."""
        self.check()
        if lost := self.uploads.failure or (self._has_files and self.log.lost_files):
            raise Resend(f"it refused a file: {lost}")

    def finish(self, exit_code: int) -> None:
        """End the run. Returns only if the service has all that was written."""
        while self._held:
            time.sleep(0.02)
            self.write([])
        self.uploads.finish()
        self.run.finish(exit_code=exit_code)
        self.check_files()


def _size(key: str, cell: Cell | None) -> int:
    """At most how many bytes a cell takes in a row's JSON. None stands for a number."""
    if isinstance(cell, str):  # Go's encoder also spells out these three
        return len(json.dumps([key, cell])) + 5 * sum(map(cell.count, "<>&"))
    if isinstance(cell, Copied):
        return len(json.dumps([key, cell.value]))
    if isinstance(cell, Histogram):
        return 3 * len(key) + 100 + 50 * len(cell.counts)
    return 3 * len(key) + (30 if cell is None else 1_000)
