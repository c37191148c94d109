"""A run inside a function that Ray Tune or Ray Train calls: what it is named, and that it ends with the function.

Ray has no public names for most of this. Nothing here imports it: a process that has not is no worker.
"""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

from unilog.distributed import launch
from unilog.run.ending import exits
from unilog.run.ending.exit_code import has_returned
from unilog.run.ending.outcome import Ending
from unilog.util import config


@dataclass(frozen=True)
class Usual:
    """What Ray has to say of a run whose user says nothing."""

    name: str | None = None
    id: str | None = None
    group: str | None = None
    dir: str | None = None


def _train_context() -> Any:
    return getattr(sys.modules.get("ray.train.v2._internal.execution.context"), "_train_context", None)


def _tune_session() -> Any:
    return getattr(sys.modules.get("ray.train._internal.session"), "_session", None)


def is_worker() -> bool:
    return _train_context() is not None or _tune_session() is not None


def runs_under(settings: Any) -> str | None:
    """Where a Train job with this `RunConfig` keeps its runs. None if the user has said, or only Ray gets there."""
    if settings.storage_filesystem is not None or config.load().setting("dir"):
        return None
    return f"{str(settings.storage_path).rstrip('/')}/runs"


def usual() -> Usual:
    """Under Train, the id lets a group that is restarted continue the run."""
    if (context := _train_context()) is not None:
        name = context.get_experiment_name()
        rank = 0 if launch.current_group() else context.get_world_rank()
        return Usual(id=f"{name}-rank{rank}" if rank else name, dir=runs_under(context.train_run_context.run_config))
    if (session := _tune_session()) is not None:
        return Usual(name=session.trial_name, group=session.experiment_name)
    return Usual()


class _Function:
    """The user's function that this thread runs. Ray kills the worker once that is over, and waits for no exit hook."""

    def __init__(self, frame: FrameType) -> None:
        self.runs: list[exits.Living] = []
        self._frame = frame
        self._thread = threading.get_ident()

    def close_runs(self, is_stopped: bool = False) -> None:
        for run in self.runs:
            exits.close_quietly(run, Ending("finished" if is_stopped or has_returned(self._frame) else "failed"), None)

    def is_running(self) -> bool:
        innermost = sys._current_frames().get(self._thread)  # noqa: SLF001 (documented)
        return innermost is not None and any(frame is self._frame for frame, _ in traceback.walk_stack(innermost))


class _Token:
    """It goes when its thread ends, which counts as alive until then."""

    def __init__(self, function: _Function) -> None:
        self.function = function


_own = threading.local()


def end_with_function(run: exits.Living) -> None:
    """Call it as the run is made."""
    if not is_worker():
        return
    if not hasattr(_own, "token"):
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][::-1]
        packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
        if threading.current_thread() is threading.main_thread() or "ray" not in packages:
            return
        function = _Function(
            next(
                one
                for one, name in zip(frames, packages, strict=True)
                if name not in ("ray", "threading", "contextlib")
            )
        )
        _own.token = _Token(function)
        if _train_context() is not None:
            weakref.finalize(_own.token, function.close_runs).atexit = False
        else:
            _close_when_stopped(_tune_session(), function)
    _own.token.function.runs.append(run)


def _close_when_stopped(session: Any, function: _Function) -> None:
    """Tune waits for `finish`, in which it tells the function's thread to exit."""
    finish = session.finish

    def finish_and_close(*args: object, **kwargs: object) -> object:
        session.finish = finish
        is_stopped = function.is_running()
        try:
            return finish(*args, **kwargs)
        finally:
            function.close_runs(is_stopped)

    session.finish = finish_and_close
