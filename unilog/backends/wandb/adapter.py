"""Weights & Biases, with our step as a custom x axis, so that no row is dropped for its order."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ConfigDict
from typing_extensions import Self

from unilog.backends.base import ALL_KINDS, CADENCES, Backend, Every, RunInfo, Traits, check_options
from unilog.backends.errors import CredentialsError, NotReplaceable, Resend, StartOver
from unilog.backends.mixins import (
    Addressed,
    Checkable,
    Discardable,
    Monitored,
    PerRun,
    Restorable,
    Supervised,
    Updatable,
)
from unilog.backends.replacing import SUPERSEDED, Point, Replaceable, TakenBack
from unilog.backends.wandb import read_back
from unilog.backends.wandb.account import Account, CannotAskError
from unilog.backends.wandb.own_run import OwnRun
from unilog.backends.wandb.printed import Printed
from unilog.backends.wandb.rows import LastRow, Row, to_row
from unilog.backends.wandb.run_starter import RunStarter, Setbacks
from unilog.backends.wandb.settings import INIT_PARAMETERS
from unilog.backends.wandb.shared_run import SharedRun, holds_parent, users_run
from unilog.loggables import Record
from unilog.util import notices
from unilog.util.masking import without_credentials
from unilog.util.paths import environment_files, inside
from unilog.util.processes import command_line

_STORED = CADENCES | {"entity", "project", "name", "id", "group", "job_type", "notes", "tags", "on_rewind"}
_VARIABLES = {setting: f"WANDB_{setting.upper()}" for setting in ("entity", "project", "mode")}
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}
_CHECK_EVERY = 5.0
_CONFIRM_EVERY = 0.5


class WandB(
    Backend, PerRun, Addressed, Checkable, Restorable, Monitored, Updatable, Discardable, Supervised, Replaceable
):
    """Sends the run to Weights & Biases, as in ``WandB(entity="team")``. With no API key, it logs offline.

    Keywords that are not a backend's settings go to `wandb.init`. With ``join=True`` it logs into your own
    `wandb.run`, as it does by default in a W&B sweep. W&B's log gets what you print only if the run captures
    ``"output"``, or with ``output=True``. With ``on_rewind="overlap"``, a run that holds points which were taken back
    is not replaced.
    """

    model_config = ConfigDict(extra="allow")

    every: Every = "auto"
    join: bool | None = None
    output: bool = False

    kinds = ALL_KINDS
    traits = Traits(sdk="wandb", remote=True, confirms_at_close=True, variables=_VARIABLES)
    _starter: RunStarter
    _entered: Account | None = None  # fixed once the run begins, whatever the environment says later
    _run: OwnRun | SharedRun | None = None
    _setbacks: Setbacks
    _checked: float = 0.0
    _written: LastRow = LastRow()  # as far as the rows with numbers of this session go
    _confirmed: int = 0  # counts the news of them while a successor waits

    @property
    def _options(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra

    @property
    def _account(self) -> Account:
        return self._entered or Account.load(self._options)

    def for_run(self, project: str | None, name: str | None) -> Self:
        check_options("WandB", self._options, [*type(self).model_fields, *INIT_PARAMETERS])
        settings = Account.load(self._options).settings
        taken = (theirs := users_run()) is not None and theirs.id == settings.run_id
        found = {
            "project": project or settings.project,
            "name": name or settings.run_name,
            "entity": settings.entity,
            "id": None if taken else settings.run_id,
        }
        filled_in = {key: value for key, value in found.items() if value and key not in self._options}
        return self.model_copy(update=filled_in)

    def destination(self) -> str:
        account = self._account
        if not account.online:
            return account.mode
        path = (
            without_credentials(account.settings.base_url),
            self._options.get("entity"),
            self._options.get("project"),
        )
        return "/".join(filter(None, path))

    def _server_in_script(self) -> str | None:
        settings = self._options.get("settings") or {}
        given = settings if isinstance(settings, Mapping) else settings.model_dump(exclude_unset=True)
        return without_credentials(given.get("base_url") or "").rstrip("/") or None

    def stored(self) -> dict[str, Any]:
        stored = {option: value for option, value in super().stored().items() if option in _STORED}
        if server := self._server_in_script():
            stored["base_url"] = server
        return stored | ({"id": self._run.run.id} if isinstance(self._run, SharedRun) else {})

    @classmethod
    def restore(cls, settings: Mapping[str, Any], named: bool) -> Self:
        redirected = {"id"} if named and os.environ.get("WANDB_RUN_ID") else set()
        options = {option: value for option, value in settings.items() if option in _STORED - redirected}
        options["settings"] = {"disable_git": True}  # a repository here says nothing of the run, and may be anybody's
        server = settings.get("base_url")
        is_redirected = named and os.environ.get("WANDB_BASE_URL")
        if server and not is_redirected and server != without_credentials(Account.load({}).settings.base_url):
            options["settings"]["base_url"] = server
        return cls(**options)

    def advice(self) -> str:
        return " To upload the run, log in with `wandb login` and sync again." * (self._account.mode == "offline")

    def check(self, project: str) -> str | None:
        account = self._account
        if account.lacks_key:
            raise CredentialsError(
                "there is no API key, so runs would stay offline. Set WANDB_API_KEY, or run: wandb login"
            )
        if not account.online:
            return "its mode says so"
        try:
            account.check(strictly=True)
            account.check_entity(self._options.get("entity"))
        except CannotAskError:
            account.check_through_sdk()
        return None

    def enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        account = self._account
        self._entered = account
        self._setbacks = Setbacks()
        if account.mode == "disabled":
            notices.show("W&B is disabled by its mode, and stores nothing of this run.")
        elif account.lacks_key:
            server = self._server_in_script()
            command = command_line("unilog", "sync", run_info.dir, *(("--trust", server) if server else ()))
            notices.show(f"W&B has no API key, so it is offline. After `wandb login`, run: {command}")
        if account.settings.run_group and "group" not in run_info.tags:
            self._options.setdefault("group", account.settings.run_group)
        self._starter = RunStarter(account, self._options, run_info)
        self._run = self._shared_run(run_info, flush)
        if self._run is None and account.mode != "disabled":
            self._run = OwnRun(self._printed(run_info))

    def _printed(self, run_info: RunInfo) -> Printed | None:
        return Printed() if (run_info.output or self.output) and self._account.settings.console != "off" else None

    def _shared_run(self, run_info: RunInfo, flush: Callable[[], None]) -> SharedRun | None:
        in_sweep = bool(os.environ.get("WANDB_SWEEP_ID"))
        theirs = users_run()
        if holds_parent(run_info, theirs.id if theirs else os.environ.get("WANDB_RUN_ID"), theirs):
            return None
        if theirs is not None and (in_sweep if self.join is None else self.join):
            return SharedRun(theirs, run_info, flush, owned=False)
        if theirs is None and in_sweep:  # now, since the trial will want wandb.config
            return SharedRun(self._starter.open_trial(), run_info, flush, owned=True, printed=self._printed(run_info))
        return None

    def open(self, run_info: RunInfo) -> None:
        self._written = LastRow()
        with self._setbacks.counted():
            self._starter.open(run_info, self._run)

    def write(self, records: Sequence[Record]) -> None:
        self._write([to_row(record, self._starter.info.dir) for record in records])

    def _write(self, rows: Sequence[Row]) -> None:
        if self._run is not None:
            with self._setbacks.counted():
                self._run.write(rows)
            if last := next((row for row in reversed(rows) if row.numbers), None):
                self._written = self._written.after(last)

    def update(self, run_info: RunInfo) -> None:
        if self._starter.is_in_wrong_run(run_info):
            self.discard()
            raise StartOver("a checkpoint has named the run to continue")
        if self._run is not None:
            with self._setbacks.counted():
                self._run.relabel(self._starter.labels(run_info.tags))

    def poll(self) -> None:
        self.write([])
        if time.monotonic() - self._checked >= _CHECK_EVERY:
            if self._account.online:
                self._account.check()
            self._checked = time.monotonic()

    def close(self, status: str) -> None:
        if self._run is not None:
            with self._setbacks.counted():
                if isinstance(self._run, OwnRun):
                    files = tuple(environment_files(self._starter.info.dir))
                    self._run.write([Row(step=0, time=0.0, position=0, numbers={}, environments=files)])
                self._run.finish(_EXIT_CODES[status])
            self._starter.confirm()
            shutil.rmtree(self._read_back_folder(), ignore_errors=True)

    def last_points(self) -> list[Point]:
        chosen = self._starter.chosen
        found = chosen and chosen.found
        if chosen and not chosen.known:
            with suppress(NotReplaceable):
                found = self._starter.project.find(chosen.id)
            if found and SUPERSEDED in found.tags and not self._starter.is_named():
                raise Resend("the run has a successor")
        return [Point("", found.last_row.reach, found.last_row.time)] if found else []

    def _own_run(self) -> OwnRun:
        if not isinstance(self._run, OwnRun) or self._starter.is_named() or self._starter.info.state.get("joined"):
            raise NotReplaceable("the W&B run is your own")
        return self._run

    def _read_back_folder(self) -> Path:
        return inside(self._starter.info.dir, "wandb/read-back")

    def read(self, run: str) -> Iterator[Record]:
        own_run = self._own_run()
        account = self._account
        if not account.online:
            return iter(())
        project = self._starter.project
        path = "/".join(filter(None, (self._starter.info.state.get("entity"), project.name, run)))
        for is_last_try in (False, True):
            try:
                own_run.download(
                    read_back.Download(path, self._read_back_folder(), account.settings.base_url, account.key)
                )
                break
            except NotReplaceable:
                project.find(run)  # raises if the cause is an outage
                if is_last_try:
                    raise
        return read_back.records(self._read_back_folder())

    def write_back(self, records: Sequence[Record]) -> None:
        self._write(list(map(read_back.row_of, records)))

    def start_successor(self) -> None:
        self._written = LastRow()
        with self._setbacks.counted():
            self._starter.open_successor(self._own_run())

    def hand_over(self, old: str, taken: TakenBack, names: Sequence[str] | None) -> None:
        if not self._account.online:
            return
        project = self._starter.project
        id = self._starter.info.state["id"]
        rows = 0
        while (found := project.find(id)) is None or not found.last_row.covers(self._written):
            if found and found.rows > rows:
                rows = found.rows
                self._confirmed += 1
            time.sleep(_CONFIRM_EVERY)
            self._write([])  # raises if the SDK has lost rows, or has been ended
        if found := project.find(old):
            project.supersede(found, successor=id)

    def discard(self) -> None:
        """Leave the run empty, for the next one of its id: W&B never gives out the id of a deleted run again."""
        if self._run is not None:
            self._run.disown()
        self.close("finished")

    def progress(self) -> int:
        return self._run.progress + self._confirmed if self._run else 0

    def abandon(self) -> None:
        if self._run is not None:
            self._run.abandon()
