"""Opens the W&B run: the arguments of `wandb.init`, and what the cursor remembers between sessions.

That state says whether the run was ever ``opened``, under which ``entity`` and ``id`` or in which ``joined`` run; the
``name``, ``notes`` and names of ``tags`` that were last sent; the row that it was last ``rewound`` to; the offline file
that is ``unfinished``; and the folders whose uploads are ``unconfirmed``.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from unilog.backends.base import RunInfo
from unilog.backends.errors import NotReplaceable, PermanentError, Resend, StartOver
from unilog.backends.wandb import host, succession, target
from unilog.backends.wandb.account import Account, CannotAskError, RemoteRun
from unilog.backends.wandb.own_run import OwnRun
from unilog.backends.wandb.rows import LastRow
from unilog.backends.wandb.session import Past, init_run
from unilog.backends.wandb.shared_run import SharedRun
from unilog.util.masking import mask_arguments, mask_text
from unilog.util.paths import inside
from unilog.util.text import rename

if TYPE_CHECKING:
    import wandb

_ID_SETTINGS = ("run_id", "resume", "fork_from", "resume_from", "sweep_id", "sweep_param_path")
_NOT_INHERITED = {f"WANDB_{name.upper()}" for name in (*_ID_SETTINGS, "service", "name", "notes")}

_RESENDS = 3  # within one rest, after which a loss counts as lasting
_REST = 300.0
_REFUSALS = 6


@dataclass
class Setbacks:
    """Keeps a fault that lasts from starting the SDK over and over."""

    times: list[float] = field(default_factory=list)
    lasting: PermanentError | None = None

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Around each call that may lose the session."""
        self.times = [when for when in self.times if time.monotonic() - when < _REST]
        if self.lasting and self.times:
            raise self.lasting.with_traceback(None)
        self.lasting = None
        try:
            yield
        except (Resend, PermanentError) as error:
            self.times.append(time.monotonic())
            if isinstance(error, Resend) and len(self.times) < _RESENDS:
                raise
            self.lasting = error if isinstance(error, PermanentError) else PermanentError(str(error))
            raise self.lasting from None


class RunStarter:
    """Opens each session of one run. `options` are the user's keywords for `wandb.init`."""

    def __init__(self, account: Account, options: Mapping[str, Any], info: RunInfo) -> None:
        self.info = info
        self._account = account
        self._options = options
        self._other_tags = list(options.get("tags") or account.settings.run_tags or ())
        self._environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        self._environment["WANDB_BASE_URL"] = account.settings.base_url  # parts of the SDK ignore the run's own
        if script := getattr(sys.modules.get("__main__"), "__file__", None):
            self._environment.setdefault("WANDB_PROGRAM", script)
        self._cwd = os.getcwd()
        self._kept_apart = False  # from an older W&B run of the same id
        self._keeps_notes = False
        self._refusals = 0
        self.chosen: target.Target | None = None
        """The online run of the present session, as it was found."""

    @property
    def project(self) -> succession.Project:
        return succession.Project(self._account, self._options.get("entity"), self._project())

    def is_named(self) -> bool:
        """Whether the user has said which W&B run this is."""
        settings = self._account.settings
        return bool(self._options.get("id") or settings.resume_from or settings.fork_from)

    def labels(self, tags: Mapping[str, str]) -> target.Labels:
        """What to send for `tags`. Notes go only when they have changed, so that an edit in W&B stays."""
        labels = target.labels(tags, self._other_tags)
        notes = self._options.get("notes") or self._account.settings.run_notes
        notes = notes or (None if self._keeps_notes else labels.notes)
        self.info.state["tags"] = list(tags)
        return target.Labels(labels.tags, self._if_changed("notes", notes))

    def _if_changed(self, key: str, value: str | None) -> str | None:
        unchanged = self._account.online and self.info.state.get(key) == value
        self.info.state[key] = value
        return None if unchanged else value

    def open_trial(self) -> wandb.Run:
        """Open, in this process, the run that a sweep has named."""
        settings = self._settings({"finish_timeout": max(self.info.timeout, 5), "finish_timeout_raises": True})
        arguments = {key: value for key, value in self._arguments().items() if key not in ("id", "project", "entity")}
        unheard = {**settings, "console": "off"}  # its own capture would mask nothing
        return init_run({**arguments, "settings": unheard, "reinit": "default"})

    def open(self, info: RunInfo, run: OwnRun | SharedRun | None) -> None:
        """Begin a session of `run`, which is None if W&B is disabled."""
        self.info = info
        info.link = f"{self._account.mode}, in {info.dir / 'wandb'}"
        if run is None:
            info.link = "disabled"
        elif isinstance(run, SharedRun):
            self._open_shared(run)
        elif self._account.online:
            self._open_online(run)
        else:
            self._open_offline(run)
        info.link = mask_text(info.link or "")
        info.state["opened"] = True

    def is_in_wrong_run(self, info: RunInfo) -> bool:
        """Whether the run has been adopted since it was opened, so that the older W&B run is its own after all."""
        return self._kept_apart and info.adopted and "parent" not in info.tags

    def confirm(self) -> None:
        """The session has finished cleanly."""
        self.info.state.update(unfinished=None, unconfirmed=[])

    def _open_shared(self, run: SharedRun) -> None:
        info = self.info
        info.link = run.open(continued=bool(info.state.get("opened")))
        info.tracker_id = run.run.id
        info.state["joined"] = run.address()
        info.state["name"] = self._options.get("name") or info.name  # so that a sync leaves its own name alone

    def _open_online(self, run: OwnRun) -> None:
        info = self.info
        settings = self._account.settings
        named = self._options.get("id") or (settings.resume_from.run if settings.resume_from else None)
        if joined := info.state.get("joined"):
            if joined["id"] != named:
                raise StartOver("it was sent to a run of the user's before")
            self._options = {**self._options, "entity": joined["entity"], "project": joined["project"]}
        resume = bool(settings.resume_from) or settings.resume not in (None, "never")
        chosen = target.choose(info, named, resume, self._look_up)
        is_apart = chosen.id != (named or target.plain_id(info))
        with suppress(CannotAskError):
            chosen = chosen if named else succession.current(chosen, info, self._look_up)
        self.chosen = chosen
        if chosen.found:
            ours = [*info.tags, *info.state.get("tags", ())]
            self._other_tags = target.added_by_hand([*chosen.found.tags, *self._other_tags], ours)
            self._keeps_notes = target.is_written_by_hand(chosen.found.notes, ours, info.state.get("notes"))
            if chosen.found.name and chosen.found.start_time:  # its name may have been changed in W&B
                info.state.setdefault("name", self._options.get("name") or info.name)
        unconfirmed = info.state.get("unconfirmed", [])
        last_row = chosen.found.last_row if chosen.found else LastRow()
        only_sdk_knows = info.state.get("opened") and not chosen.known
        past = Past(None if only_sdk_knows else last_row, tuple(inside(info.dir, path) for path in unconfirmed))
        self._begin_online(run, self._request(chosen.id, self._beginning(chosen), past))
        self._kept_apart = is_apart and not info.adopted

    def _look_up(self, id: str) -> RemoteRun | None:
        """A refusal that may pass counts as an outage at first, since a guess at the id can split a run in two."""
        try:
            return self._account.look_up(self._options.get("entity"), self._project(), id)
        except CannotAskError as error:
            self._refusals += 1
            if error.may_pass and self._refusals <= _REFUSALS:
                raise ConnectionError(str(error)) from None
            raise

    def _begin_online(self, run: OwnRun, request: host.Open) -> None:
        info = self.info
        opened = run.open(request)
        info.link = mask_text(opened.url or "")
        info.state["id"] = info.tracker_id = opened.id
        info.state["entity"] = opened.entity
        if opened.file.is_relative_to(info.dir):
            files = os.path.relpath(opened.file.parent / "files", info.dir)
            info.state["unconfirmed"] = [*info.state.get("unconfirmed", []), files]

    def open_successor(self, run: OwnRun) -> None:
        """End the session, and begin one in a new run. Offline that has the same id, and the old files go aside."""
        info = self.info
        if not self._account.online:
            for path in list(info.dir.glob("wandb/offline-run-*/*.wandb")):
                path.rename(path.with_suffix(".superseded"))
            info.state.clear()
            self.open(info, run)
            return
        old_id = info.state["id"]
        if (old := self.project.find(old_id)) is None:
            raise NotReplaceable(f"W&B does not know the run {old_id}")
        id = self.project.free_id(target.plain_id(info), old_id)
        ours = [*info.tags, *info.state.get("tags", ())]
        self._other_tags = succession.inherited(target.added_by_hand([*old.tags, *self._other_tags], ours), old_id)
        info.state.update(name=None, notes=None, unconfirmed=[])
        request = self._request(id, {"resume": "allow"}, Past(LastRow()), haste=True)
        labels = {name: one for name in ("name", "notes", "group") if (one := getattr(old, name))}
        self._begin_online(run, replace(request, arguments={**request.arguments, **labels}))
        self.chosen = target.Target(id)

    def _beginning(self, chosen: target.Target) -> dict[str, object]:
        """One of the SDK's three ways to begin, which exclude each other. The user's holds once, not for a resend."""
        settings = self._account.settings
        rewind = settings.resume_from
        if rewind and rewind.run == chosen.id and self._if_changed("rewound", str(rewind.value)):
            return {"resume_from": rewind}
        if chosen.found or self.info.state.get("opened"):
            return {"resume": "allow"}
        if settings.fork_from:
            return {"fork_from": settings.fork_from}
        return {"resume": "allow" if "parent" in self.info.tags else settings.resume or "allow"}

    def _open_offline(self, run: OwnRun) -> None:
        info = self.info
        # A crash leaves a file without its tail. Its rows are written again, so it must not be uploaded.
        crashed = info.dir / (info.state.get("unfinished") or "")
        if crashed.suffix == ".wandb" and crashed.exists() and crashed.resolve().is_relative_to(info.dir.resolve()):
            crashed.rename(crashed.with_suffix(".unfinished"))
        if any(info.dir.glob("wandb/offline-run-*/*.wandb")):
            info.link = (
                f"{info.link}. Upload it with `unilog sync`: it is in parts, and `wandb sync` keeps only the last."
            )
        settings = self._account.settings
        how = {} if info.state.get("opened") else {"fork_from": settings.fork_from, "resume_from": settings.resume_from}
        opened = run.open(self._request(self._options.get("id") or target.plain_id(info), how, Past(LastRow())))
        info.tracker_id = opened.id
        info.state["unfinished"] = os.path.relpath(opened.file, info.dir)

    def _request(self, id: str, how: Mapping[str, object], past: Past, haste: bool = False) -> host.Open:
        """With `haste`, rows go more often: a successor takes over only once W&B is seen to have them."""
        # The SDK would send rows every 15 s and the last ones after all files, and wait minutes between retries.
        pace = {
            "x_file_stream_transmit_interval": min(max(self.info.timeout / 3, 1), 2 if haste else 15),
            "x_file_stream_retry_wait_max_seconds": 8,
            "x_file_transfer_retry_wait_max_seconds": 8,
            "x_graphql_retry_wait_min_seconds": 0.5,
            "x_graphql_retry_wait_max_seconds": 8,
        }
        beginning = {name: one and str(one) for name, one in how.items()}
        unset = dict.fromkeys((*_ID_SETTINGS, "run_name", "run_notes"))
        settings = {
            **self._settings({**pace, "x_stats_pid": os.getpid()}),
            **unset,
            **beginning,
            "api_key": self._account.key,
        }
        arguments = {**self._arguments(), "id": id, "settings": settings}
        if "config" in arguments:  # its class may be one that only the trainer can import
            arguments["config"] = to_jsonable_python(arguments["config"], fallback=_fields_or_text)
        return host.Open(arguments, past, self.info.start_time, self._environment, self._cwd, mask_arguments(sys.argv))

    def _settings(self, defaults: Mapping[str, object]) -> dict[str, object]:
        """The script's settings, with `defaults` for those that the user has not set anywhere."""
        found = self._account.found
        unset = {name: value for name, value in defaults.items() if name not in found.names}
        return {**unset, **{name: one for name, one in found.given.items() if one is not None}, "silent": True}

    def _arguments(self) -> dict[str, Any]:
        info = self.info
        inside(info.dir, "wandb")
        labels = self.labels(info.tags)
        taken_care_of = ("settings", "reinit", "resume", "fork_from", "resume_from")
        return {
            "group": info.tags.get("group"),
            **{option: value for option, value in self._options.items() if option not in taken_care_of},
            "dir": Path(self._options.get("dir") or info.dir).absolute(),
            "project": self._project(),
            "name": self._if_changed("name", self._options.get("name") or info.name),
            "notes": labels.notes,
            "tags": labels.tags,
            "mode": self._account.mode,
        }

    def _project(self) -> str:
        return rename(self._options.get("project") or self.info.project, r"[/\\#?%:]", 128)


def _fields_or_text(value: Any) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else getattr(value, "__dict__", None) or str(value)
