"""Stands in for the wandb package: ``from unilog.compat import wandb``. Names and steps are kept as W&B keeps them.

What it does not have, such as `Api`, `sweep` and `agent`, is the real package's.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from unilog.backends import WandB
from unilog.backends.wandb.account import Account
from unilog.compat.sdks import backends_for, is_installed, real
from unilog.compat.wandb import plot, starting, util
from unilog.compat.wandb.files import Artifact
from unilog.compat.wandb.media import Audio, Classes, Histogram, Html, Image, Molecule, Object3D, Plotly, Table, Video
from unilog.compat.wandb.plot import plot_table, visualize
from unilog.compat.wandb.runs import AlertLevel, Error, Run
from unilog.compat.wandb.starting import Settings

__all__ = [
    "AlertLevel", "Artifact", "Audio", "Classes", "Error", "Histogram", "Html", "Image", "Molecule", "Object3D",
    "Plotly", "Run", "Settings", "Table", "Video", "alert", "api", "define_metric", "finish", "init", "join",
    "link_model", "log", "log_artifact", "log_model", "login", "mark_preempting", "plot", "plot_table", "require",
    "restore", "save", "unwatch", "use_artifact", "use_model", "util", "visualize", "watch",
]  # fmt: skip
STANDS_IN_FOR = frozenset({*__all__, "run", "config", "summary"} - {"Error", "plot", "util"})
"""The names of the real package that ``unilog run`` replaces."""

_latest: Run | None = None


def init(
    entity: str | None = None, project: str | None = None, *, backends: object = None, reinit: object = None,
    **options: Any,
) -> Run:  # fmt: skip
    """Start a run, which becomes ``wandb.run``. It takes the arguments of W&B's `init` and those of `unilog.start`.

    `backends` defaults to ``UNILOG_BACKENDS``, else W&B.
    """
    global _latest
    earlier = _current()
    if earlier is not None and starting.finishes_earlier(reinit, earlier):
        earlier.finish()
    elif earlier is not None and reinit != "create_new":
        if reinit != "return_previous":
            advice = "Call wandb.finish() first, or give reinit=True."
            earlier.driver.notices.warn(
                "reinit", f"init returns the run that is active, and ignores its arguments. {advice}"
            )
        return earlier
    run = starting.start(backends, {"entity": entity, "project": project, **options}, alone=reinit == "create_new")
    if reinit != "create_new":
        _latest = run
        globals().pop("config", None)  # an assignment to wandb.config would hide the new run's
    return run


def _of_current_run(name: str) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> Any:
        return getattr(_needed(name), name)(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = getattr(Run, name).__doc__
    return call


alert = _of_current_run("alert")
define_metric = _of_current_run("define_metric")
link_model = _of_current_run("link_model")
log = _of_current_run("log")
log_artifact = _of_current_run("log_artifact")
log_model = _of_current_run("log_model")
mark_preempting = _of_current_run("mark_preempting")
save = _of_current_run("save")
unwatch = _of_current_run("unwatch")
use_artifact = _of_current_run("use_artifact")
use_model = _of_current_run("use_model")
watch = _of_current_run("watch")


def restore(*args: Any, **kwargs: Any) -> Any:
    """One of a run's files, opened."""
    return (_current() or real("wandb", "restore")).restore(*args, **kwargs)


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """End the current run, if there is one: as failed, if `exit_code` is not 0."""
    global _latest
    if (run := _current()) is not None:
        _latest = None
        run.finish(exit_code)


join = finish


def login(key: str | None = None, *_: object, host: str | None = None, **__: object) -> bool:
    """Use this key and server for the rest of the program. It asks nobody: with no key, W&B is offline."""
    given = {"WANDB_API_KEY": key, "WANDB_BASE_URL": host}
    os.environ.update({name: value for name, value in given.items() if value})
    return True


def require(*_: object, **__: object) -> None:
    """W&B's previews mean nothing here."""


class _Api:
    """``wandb.api``, which scripts ask whether they must log in."""

    @property
    def api_key(self) -> str | None:
        if not any(isinstance(backend, WandB) for backend in backends_for("wandb", None)) or not is_installed("wandb"):
            return "not needed"
        return Account.load({}).key

    def __getattr__(self, name: str) -> Any:
        return getattr(real("wandb", f"api.{name}").api, name)


api = _Api()


def _current() -> Run | None:
    return _latest if _latest is not None and not _latest.is_finished else None


def _needed(name: str) -> Run:
    if (run := _current()) is None:
        raise Error(f"No run is active. Call wandb.init() before wandb.{name}.")
    return run


class _BeforeInit:
    """``wandb.config`` or ``wandb.summary`` while no run is active. It can be imported, and serves the run to come."""

    def __init__(self, name: str) -> None:
        vars(self)["_target"] = lambda: getattr(_needed(name), name)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return getattr(self._target(), key)

    def __getitem__(self, key: str) -> Any:
        return self._target()[key]

    def __setitem__(self, key: str, value: object) -> None:
        self._target()[key] = value

    __setattr__ = __setitem__


def __getattr__(name: str) -> Any:
    if name == "run":
        return _current()
    if name in ("config", "summary"):
        return _BeforeInit(name) if (run := _current()) is None else getattr(run, name)
    if name == "__version__":
        return real("wandb", name).__version__ if is_installed("wandb") else "0.32.0"
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(real("wandb", name), name)
