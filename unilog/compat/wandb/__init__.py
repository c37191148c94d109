"""Stands in for the wandb package: ``from unilog.compat import wandb``. Names and steps are kept as W&B keeps them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from unilog.compat.wandb import starting
from unilog.compat.wandb.media import Audio, Histogram, Html, Image, Table, Video
from unilog.compat.wandb.runs import AlertLevel, Error, Run, missing

__all__ = [
    "AlertLevel", "Audio", "Error", "Histogram", "Html", "Image", "Run", "Table", "Video", "alert", "define_metric",
    "finish", "init", "log", "watch",
]  # fmt: skip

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
    if earlier is not None and starting.finishes_earlier(reinit):
        earlier.finish()
    elif earlier is not None and reinit != "create_new":
        if reinit != "return_previous":
            advice = "Call wandb.finish() first, or give reinit=True."
            earlier.driver.notices.warn(
                "reinit", f"init returns the run that is active, and ignores its arguments. {advice}"
            )
        return earlier
    run = starting.start(backends, {"entity": entity, "project": project, **options})
    if reinit != "create_new":
        _latest = run
        globals().pop("config", None)  # an assignment to wandb.config would hide the new run's
    return run


def log(data: Mapping[str, object], step: int | None = None, commit: bool | None = None) -> None:
    """Add `data` to the open step. Without `step`, that ends the step unless ``commit=False``."""
    _needed("log").log(data, step, commit)


def define_metric(name: str, *args: Any, **kwargs: Any) -> None:
    """With ``summary="min"`` or ``"max"``, add the series ``best/<name>``."""
    _needed("define_metric").define_metric(name, *args, **kwargs)


def watch(models: object, *args: Any, **kwargs: Any) -> None:
    """Log histograms of a model's gradients or parameters."""
    _needed("watch").watch(models, *args, **kwargs)


def alert(title: str, text: str, level: object = None, wait_duration: object = None) -> None:
    """Give a warning, a point in the text series ``alerts``, and W&B's own alert."""
    _needed("alert").alert(title, text, level, wait_duration)


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """End the current run, if there is one: as failed, if `exit_code` is not 0."""
    global _latest
    if (run := _current()) is not None:
        _latest = None
        run.finish(exit_code)


def _current() -> Run | None:
    return _latest if _latest is not None and not _latest.is_finished else None


def _needed(name: str) -> Run:
    if (run := _current()) is None:
        raise Error(f"No run is active. Call wandb.init() before wandb.{name}.")
    return run


def __getattr__(name: str) -> Any:
    if name == "run":
        return _current()
    if name in ("config", "summary"):
        return getattr(_needed(name), name)
    raise missing(name)
