"""A SummaryWriter's folder: the run that belongs to it, and the events that go there past the journal."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unilog.backends import Backend, TensorBoard
from unilog.backends.tensorboard import frame
from unilog.driver import Member, StandInDriver
from unilog.journal.locate import root_folder, runs_in
from unilog.journal.reader import first_start
from unilog.run.options import is_disabled
from unilog.util import remote
from unilog.util.addresses import is_mirrored, shown

_TAG = "log_dir"


def default_folder(comment: str) -> str:
    return os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")


def aimed_at(folder: Path, backend: Backend) -> Backend:
    """TensorBoard writes where torch's writer would have, and shows text as that does."""
    if not isinstance(backend, TensorBoard):
        return backend
    given = backend.model_dump(exclude_unset=True)
    return type(backend)(**{"log_dir": folder, "markdown": True, **given})


def start_run(
    folder: Path, backends: list[Backend], options: Mapping[str, Any], purge_step: int | None
) -> StandInDriver:
    """Open the folder's run. With `purge_step`, its latest goes on from the step before. With 0, a new one begins."""
    options = {**options, "name": options.get("name") or _name(folder)}
    if purge_step and options.get("id") is None:
        options.update(_latest_run(folder, options))
    if purge_step is not None and options.get("id") is None and not is_disabled() and _has_events(folder):
        _hide_from(folder, purge_step)
    driver = StandInDriver.start(Member("tensorboard", folder=folder), backends, options, {_TAG: shown(folder)})
    if purge_step is not None and options.get("id") is not None:
        driver.withdraw_from(purge_step)
    return driver


def _has_events(folder: Path) -> bool:
    return any("tfevents" in name for name in (remote.children if is_mirrored(folder) else os.listdir)(folder))


def _name(folder: Path) -> str:
    """As TensorBoard would list it."""
    for base in (Path("runs").absolute(), Path.cwd()):
        if base in folder.parents:
            return folder.relative_to(base).as_posix()
    return folder.name


def _latest_run(folder: Path, options: Mapping[str, Any]) -> dict[str, str]:
    runs = runs_in(root_folder(options.get("dir"))).items()
    starts = filter(None, (first_start(one) if listed is None else listed.summary.start for one, listed in runs))
    found = [start for start in starts if start["tags"].get(_TAG) == shown(folder) and "rank" not in start["tags"]]
    latest = max(found, key=lambda start: start["time"], default=None)
    return {} if latest is None else {"id": latest["id"], "project": latest["project"]}


class DirectEvents:
    """Takes the place of the writer inside torch's FileWriter, for what only TensorBoard can show.

    A running TensorBoard may follow only a folder's last file by name. That must be the curves', so this sorts early.
    """

    def __init__(self, folder: Path, sorts_early: bool = True) -> None:
        early = "0000000001." if sorts_early else ""
        self._path = folder / f"events.out.tfevents.{early}{time.time():.6f}.{os.getpid()}"

    def get_logdir(self) -> str:
        return str(self._path.parent)

    def add_event(self, event: Any) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(frame(event.SerializeToString()))

    def flush(self) -> None:
        """Nothing is held back."""

    def close(self) -> None:
        """Nothing is held open."""


class PassingEvents(DirectEvents):
    """Hands over the hyperparameters among the events, which Lightning writes so, and writes the others."""

    def __init__(
        self, folder: Path, on_hparams: Callable[[Mapping[str, object]], None], on_other: Callable[[], None]
    ) -> None:
        super().__init__(folder)
        self._on_hparams = on_hparams
        self._on_other = on_other

    def add_event(self, event: Any) -> None:
        from unilog.importers.tensorboard.values import HPARAMS_TAG, hparams_in

        values = event.summary.value
        for value in values:
            if value.tag == HPARAMS_TAG:
                self._on_hparams(hparams_in(value.metadata.plugin_data.content))
        if not values or not all(value.tag.startswith("_hparams_/") for value in values):
            self._on_other()
            super().add_event(event)


def _hide_from(folder: Path, step: int) -> None:
    """Have TensorBoard leave out what the event files now in `folder` hold from `step` on."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    events = DirectEvents(folder, sorts_early=False)
    events.add_event(Event(step=step, file_version="brain.Event:2"))
    events.add_event(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
