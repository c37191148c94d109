"""Weights & Biases, with our step as a custom x axis, so that no row is dropped for its order."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ConfigDict
from typing_extensions import Self

from unilog.backends import wandb_account as account
from unilog.backends.base import CADENCES, Backend, RunInfo, Traits, check_options
from unilog.backends.mixins import Addressed, Monitored, PerRun, Restorable
from unilog.backends.settings import Every
from unilog.backends.wandb_writer import RunWriter
from unilog.loggables import Record
from unilog.util import notices
from unilog.util.paths import inside
from unilog.util.text import rename

_STORED = CADENCES | {"entity", "project", "name", "id", "group", "job_type", "notes", "tags"}
_CHECK_EVERY = 5.0


class WandB(Backend, PerRun, Addressed, Restorable, Monitored):
    """Opens a run of its own; further keywords (``entity=``, ``group=``, ...) go to `wandb.init`.

    With ``join=True`` it logs into the user's `wandb.run` instead, as it does by default in a sweep.
    """

    model_config = ConfigDict(extra="allow")

    every: Every = "auto"
    join: bool | None = None

    traits = Traits(sdk="wandb", remote=True, confirms_at_close=True)
    _info: RunInfo
    _writer: RunWriter
    _shared: Any = None  # a run that others can end: the user's, or a sweep trial's
    _owned: bool = True
    _checked: float = 0.0

    @property
    def _options(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra

    def for_run(self, project: str | None, name: str | None) -> Self:
        resolved = super().for_run(project, name)
        import wandb

        check_options("WandB", self._options, [*type(self).model_fields, *inspect.signature(wandb.init).parameters])
        settings, options = wandb.setup().settings, resolved._options
        taken = wandb.run is not None and wandb.run.id == settings.run_id
        found = {"project": project or settings.project, "name": name or settings.run_name}
        found |= {"entity": settings.entity, "group": settings.run_group, "id": None if taken else settings.run_id}
        options.update({option: value for option, value in found.items() if value and option not in options})
        return resolved

    def _sdk_settings(self) -> Any:
        import wandb

        settings, given = wandb.setup().settings.model_copy(), self._options.get("settings") or {}
        settings.update_from_settings(wandb.Settings(**given) if isinstance(given, Mapping) else given)
        settings.mode = self._options.get("mode") or settings.mode
        return settings

    def _mode(self) -> str:
        settings = self._sdk_settings()
        return "offline" if settings.mode == "online" and not account.has_credentials(settings) else str(settings.mode)

    def destination(self) -> str:
        if self._mode() in ("offline", "dryrun", "disabled"):
            return self._mode()
        path = (self._sdk_settings().base_url, self._options.get("entity"), self._options.get("project"))
        return "/".join(filter(None, path))

    def stored(self) -> dict[str, Any]:
        stored = {option: value for option, value in super().stored().items() if option in _STORED}
        return stored | ({"id": self._shared.id} if self._shared is not None else {})

    @classmethod
    def restore(cls, settings: Mapping[str, Any], named: bool) -> Self:
        return cls(**{option: value for option, value in settings.items() if option in _STORED})

    def advice(self) -> str:
        return " To upload the run, log in with `wandb login` and sync again." * (self._mode() == "offline")

    def enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        import wandb

        self._info, in_sweep = run_info, bool(os.environ.get("WANDB_SWEEP_ID"))
        if self._mode() == "disabled":
            notices.show("W&B is disabled by its mode, and stores nothing of this run.")
        elif self._mode() != self._sdk_settings().mode:
            notices.show(f"W&B has no API key, so it is offline. After `wandb login`, run: unilog sync {run_info.dir}")
        if wandb.run is not None and (in_sweep if self.join is None else self.join):
            self._shared, self._owned = wandb.run, False
        elif in_sweep and wandb.run is None:
            self._shared = self._init(reinit="default")  # now, since the trial will want wandb.config
        if self._shared is not None:
            finish = self._shared.finish

            def finish_after_flush(*args: Any, **kwargs: Any) -> Any:
                flush()
                return finish(*args, **kwargs)

            self._shared.finish = finish_after_flush

    def open(self, run_info: RunInfo) -> None:
        self._info, self._checked = run_info, 0.0
        if self._shared is None:
            self.poll()  # an init that fails cannot be repeated with the same id
            self._set_aside_unfinished()
        run = self._shared or self._init(reinit="create_new")
        self._writer = RunWriter(run, run_info, shared=self._shared is not None)
        run_info.state["unfinished"] = os.path.relpath(run.settings.sync_file, run_info.dir) if run.offline else None
        run_info.link = run.url if self._mode() == "online" else f"{self._mode()}, in {run_info.dir / 'wandb'}"

    def _set_aside_unfinished(self) -> None:
        """A crash leaves an offline file without its tail. Its rows are written again, so it must not be uploaded."""
        path = self._info.dir / (self._info.state.get("unfinished") or "")
        if path.suffix == ".wandb" and path.exists() and path.resolve().is_relative_to(self._info.dir.resolve()):
            path.rename(path.with_suffix(".unfinished"))

    def _init(self, reinit: str) -> Any:
        import wandb

        info, settings, options = self._info, self._sdk_settings(), dict(self._options)
        given = options.pop("settings", None) or {}
        # While init waits, the SDK retries by itself; giving up would use up the id.
        ours = wandb.Settings(
            init_timeout=1e6, finish_timeout=max(info.timeout, 5), finish_timeout_raises=True, silent=True
        )
        ours.update_from_settings(wandb.Settings(**given) if isinstance(given, Mapping) else given)
        inside(info.dir, "wandb")
        tags = [f"{name}={value}" if value else name for name, value in info.tags.items()]
        arguments = {
            "id": rename(info.id, r"[^\w.-]", 64),
            "name": info.name,
            "notes": settings.run_notes or "\n".join(tag for tag in tags if len(tag) > 64) or None,
            "resume": (settings.resume or "allow") if self._mode() == "online" else None,
            "dir": info.dir,
            **options,
            "project": rename(options.get("project", info.project), r"[/\\#?%:]", 128),
            "tags": [*options.get("tags", settings.run_tags or ()), *(tag[:64] for tag in tags)],
            "mode": self._mode(),
        }
        if reinit == "default":  # the sweep names the run
            arguments = {
                key: value for key, value in arguments.items() if key not in ("id", "project", "entity", "resume")
            }
        return wandb.init(**{**arguments, "reinit": reinit, "settings": ours})

    def write(self, records: Sequence[Record]) -> None:
        self._writer.write(records)

    def poll(self) -> None:
        if time.monotonic() - self._checked >= _CHECK_EVERY:
            if self._mode() == "online":
                account.check(self._sdk_settings())
            self._checked = time.monotonic()

    def close(self, status: str) -> None:
        run = self._writer.run
        vars(run).pop("finish", None)
        if self._owned:
            run.finish(exit_code={"finished": 0, "failed": 1, "killed": 255}[status])
            self._checked = 0.0
            self.poll()  # the SDK also finishes when the service has refused the rows
        self._info.state["unfinished"] = None
