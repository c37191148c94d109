"""A run's identity and lifetime: opening, flushing, resuming and closing."""

from __future__ import annotations

import functools
import logging
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from typing_extensions import Self

from unilog.backends import Backend, RunInfo
from unilog.delivery.deliveries import Deliveries
from unilog.delivery.loop import DISCARD
from unilog.distributed import launch
from unilog.distributed.merger import GRACE
from unilog.journal.entries import Status
from unilog.journal.folder import is_run, lock_journal
from unilog.journal.summary import Summary
from unilog.loggables.hparams import Leaf, flatten
from unilog.run import lifetime
from unilog.run.collector import BUDGET, Collector, cost
from unilog.run.intake import Intake, shifted
from unilog.run.options import Options, new_id
from unilog.run.outlet import Outlet, Standing
from unilog.run.session import Session
from unilog.util.notices import Notices, describe, switched_on
from unilog.util.text import encodable, folder_name

STATE_FORMAT = 1
_CLOSED = "The run is closed, so nothing more is logged to it."
_FOREIGN = "This is a copy of the run, in a worker process or a pickle. Log from the process that started it."


class Recorder(Intake):
    """A framework's run is opened only when training begins: a checkpoint may yet say which run it is."""

    def __init__(self, options: Options) -> None:
        super().__init__(Notices(strict=switched_on("UNILOG_STRICT")), options.val_batches)
        self._options = options
        self._id = options.id or new_id()
        self._project = options.project or encodable(Path.cwd().name) or "default"
        self._name = options.name or self._id
        self._disabled = switched_on("UNILOG_DISABLED")
        self._refusal: str | None = "" if self._disabled else None  # why calls are ignored
        self._outlet: Outlet | None = None
        self._collector: Collector | None = None
        self._marked: Status | None = None
        self._suspended = False  # worker processes have had the run, and have ended it with `_marked`
        self._hparams: dict[bool, dict[str, Leaf]] = {False: {}, True: {}}  # by whether they were found unasked
        self._listeners: list[Backend] = []
        self._on_close: list[Callable[[], object]] = []
        self._dropped = 0
        self._stuck_at: int | None = None

    @property
    def id(self) -> str:
        return self._settled()._id

    @property
    def dir(self) -> Path:
        """The run's own folder."""
        return self._settled()._folder

    @property
    def step(self) -> int:
        """The number of completed training steps."""
        return self._settled()._step

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._settled()._epoch

    @property
    def _folder(self) -> Path:
        return self._options.root / folder_name(self._project) / folder_name(self._id)

    def _settled(self) -> Self:
        """A rank that started before its process group must learn from rank 0 which run this is, and its step."""
        if (outlet := self._outlet) is not None and not outlet.settled and self._refusal is None:
            outlet.settle_once()
        return self

    def log_hparams(self, config: Any) -> None:
        """Add or change hyperparameters: a dict, Namespace, dataclass, pydantic model or OmegaConf."""
        with self._notices.guard("log_hparams"):
            self._note_hparams(flatten(config), auto=False)

    def _note_hparams(self, values: dict[str, Leaf], auto: bool) -> None:
        if values and self._attend():
            self._hparams[auto].update(values)
            if self._outlet is not None:
                self._event("hparams", values=values, **({"auto": True} if auto else {}))

    def state_dict(self) -> dict[str, Any]:
        """Which run this is and where it stands, as plain data for a checkpoint."""
        self._settled()
        identity = {"format": STATE_FORMAT, "id": self._id, "project": self._project, "name": self._name}
        return {**identity, "step": self._step, "epoch": self._epoch, "val_batches": self._val_batch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint: in its run, unless this one was given another `id` or `name`."""
        if state.get("format", STATE_FORMAT) > STATE_FORMAT:
            raise ValueError("This checkpoint's run state is from a newer unilog. Upgrade the unilog-ml package.")
        if self._attend():
            self._take_identity(state)
            self._open(int(state["step"]), int(state["epoch"]))
            self._val_batch = int(state.get("val_batches", self._val_batch))

    def _take_identity(self, state: Mapping[str, Any]) -> None:
        options = self._options
        if state["id"] == self._id or options.id or options.name not in (None, state["name"]):
            return
        project = options.project or state["project"]
        if not launch.may_follow():
            try:
                _check_folder(options.root / folder_name(project) / folder_name(state["id"]))
            except (OSError, RuntimeError, ValueError) as error:
                self._notices.problem("resume", f"The checkpoint's run is not continued: {error}")
                return
        outlet = self._outlet
        if outlet is not None and outlet.settled:
            unused = not self._has_values and (outlet.session is None or outlet.session.is_new)
            self._release(DISCARD if unused else "finished")
            self._step = self._at = self._epoch = 0
        with suppress(OSError):
            self._folder.rmdir()
        self._id, self._project, self._name = state["id"], project, state["name"]

    def flush(self) -> None:
        """Send partial windows, and wait for delivery for as long as it makes progress."""
        self._flush(patient=True)
        self._notices.check()

    def _flush(self, at_most: float | None = None, patient: bool = False) -> None:
        if self._refusal is not None:
            return
        outlet, collector = self._open()
        outlet.force()
        began = time.monotonic()
        self._event("flush", **({"status": self._marked} if self._marked else {}))
        if collector.drain(at_most) and outlet.session is not None:
            outlet.session.deliver(None if at_most is None else at_most - (time.monotonic() - began), patient)

    def _interrupt(self, at_most: float) -> None:
        self._marked = "killed"
        if self._outlet is not None:
            self._flush(at_most)

    def close(self) -> None:
        """Deliver what is left, end the run on every backend, and detach. Happens at exit otherwise."""
        self._close(lifetime.status_now(self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(lifetime.status_of(error))

    def _close(self, status: Status, at_most: float | None = None, unused_ok: bool = False) -> None:
        if self._refusal is not None:
            return
        status = self._marked or status
        try:
            while self._on_close:
                with self._notices.guard("Detaching"):
                    self._on_close.pop()()
            told = self._suspended and status == (self._marked or "finished")
            if self._outlet is not None or self._items or not (told or (unused_ok and not self._suspended)):
                self._open()
                self._refusal, self._attention = _CLOSED, True
                self._release(status, at_most)
            elif not self._suspended:
                with suppress(OSError):
                    self._folder.rmdir()
        finally:
            self._refusal, self._attention = _CLOSED, True
            lifetime.withdraw(self)
        if status == "finished":
            self._notices.check()

    def _check(self) -> None:
        """Raise now for what would keep the run from opening later."""
        if self._disabled:
            return
        options = self._options
        Deliveries(options.backends, self._notices, project=options.project, name=options.name, recorded={})
        if not launch.may_follow():
            _check_folder(self._folder)
        lifetime.enrol(self)

    def _start(self) -> None:
        self._check()
        if not self._disabled:
            self._open()

    def _open(self, step: int | None = None, epoch: int = 0) -> tuple[Outlet, Collector]:
        """Open the run unless it is open. With `step`, go on from there."""
        if self._outlet is not None and self._collector is not None:
            self._outlet.notice_group()
            if step is not None:
                self._go_to(step, epoch)
            return self._outlet, self._collector
        with self._lock:
            early, was = self._take_queued(), (self._at, self._epoch)
            self._step = self._at = self._epoch = 0
            self._absolute, self._suspended, self._epoch_ends = False, False, {}
            outlet = Outlet(self._options, self._notices, self._open_session, self._adopt)
            try:
                outlet.settle(min(self._options.timeout, GRACE))
            except BaseException:
                self._refusal, self._attention = "The run could not be opened, so nothing is logged to it.", True
                lifetime.withdraw(self)
                raise
            if step is not None:
                self._go_to(step, epoch)
            self._items.extend(shifted(early, self._at - was[0], self._epoch - was[1]))
            self._outlet, self._attention = outlet, True
            for auto, values in self._hparams.items():
                self._note_hparams(dict(values), auto)
        self._collector = Collector(self._items, outlet, self._notices, self._options.timeout)
        lifetime.enrol(self)
        return outlet, self._collector

    def _open_session(self) -> Session:
        info = RunInfo(self._id, self._name, self._project, self._folder)
        session = Session(info, self._options, self._notices, self._flush)
        for listener in self._listeners:
            session.add(listener)
        lifetime.enrol(self)
        return session

    def _adopt(self, standing: Standing) -> None:
        with self._lock:
            self._id, self._project, self._name = standing["id"], standing["project"], standing["name"]
            if not self._absolute:
                self._items.extend(shifted(self._take_queued(), standing["step"], standing["epoch"]))
                self._earlier_keys = frozenset(() if self._step else standing["keys"])
                self._step += standing["step"]
                self._at += standing["step"]
                self._epoch += standing["epoch"]
                self._val_batch = max(self._val_batch, standing["val_batches"])
                self._epoch_ends = dict(standing["epoch_ends"])

    def _listen(self, listener: Backend) -> None:
        self._listeners.append(listener)
        if self._outlet is not None and self._outlet.session is not None and self._refusal is None:
            self._items.append(functools.partial(self._outlet.session.add, listener))

    def _release(self, status: str, at_most: float | None = None) -> None:
        """End this process's part of the run. It can be opened again."""
        outlet, collector = self._open()
        try:
            outlet.force()
            self._event("end", status="finished" if status == DISCARD else status)
            if not collector.drain(at_most):
                self._dropped += sum(len(item[6]) or 1 for item in self._items.copy() if isinstance(item, tuple))
        finally:
            collector.stop()
            self._items.clear()
            self._outlet = self._collector = None
            self._moves.clear()
            self._has_values = False
            outlet.close(status, at_most)
        if self._dropped:
            self._notices.emit(
                logging.WARNING, f"{self._dropped:,} values in all could not be written to {self._folder}."
            )

    def _disown(self) -> None:
        self._refusal, self._attention = self._refusal or ("" if self._disabled else _FOREIGN), True

    def _reclaim(self) -> None:
        """In a forked worker that is to train."""
        if self._refusal == _FOREIGN:
            self._refusal = None

    def _attend(self) -> bool:
        if self._refusal is not None:
            if self._refusal:
                self._notices.warn("refused", self._refusal)
            return False
        if self._outlet is not None:
            self._outlet.notice_group()
            self._attention = self._outlet.expects_group
        return True

    def _first_values(self) -> None:
        if self._suspended:
            self._open()
        if not self._has_values and not self._driven:
            lifetime.hear_sigterm()  # scripts often set their own handler between `start` and the loop
        outlet = self._outlet
        if not self._step and outlet is not None and outlet.session is not None and outlet.group is None:
            outlet.notice_group()  # one that came up after `start`, with no launcher to announce it
            if outlet.group is not None and outlet.group.rank > 0 and outlet.session.is_new:
                self._release(DISCARD)
                self._open()
        self._has_values = True

    def _make_room(self, count: int) -> bool:
        queued = sum(cost(item[6], item[7]) for item in self._items.copy() if isinstance(item, tuple))
        if queued < BUDGET // 2 and self._stuck_at is None:
            self._budget = BUDGET - queued
            return True
        outlet, collector = self._open()
        outlet.force()
        if self._stuck_at != collector.rounds and collector.drain():
            self._stuck_at = None
            self._budget = BUDGET
            return True
        self._stuck_at, self._dropped = collector.rounds, self._dropped + count
        self._notices.problem("stuck", f"The disk under {self._folder} does not answer. Values are lost until it does.")
        return False


def _check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise type(error)(f"Cannot write to {folder} ({describe(error)}). Choose another folder with dir=.") from None
    if is_run(folder):
        lock_journal(folder).release()
        Summary.load(folder)
