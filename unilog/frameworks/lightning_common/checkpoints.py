"""Tells the driver of the checkpoints that Lightning saves, and of the values that it picks them by."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from unilog.driver import Driver, Location, Verdict, guarded, score_of
from unilog.util import remote
from unilog.util.addresses import path_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

_COUNTERS = ("step", "epoch", "global_step")  # monitored only in order to keep the latest checkpoints


class _Saving:
    """Stands in for `Trainer.save_checkpoint`, which returns once all ranks have written. No hook comes after it."""

    def __init__(self, trainer: Trainer, driver: Driver, original: Callable[..., object]) -> None:
        self.driver = driver
        self.original = original
        self._trainer = trainer

    def __call__(self, filepath: Location, *args: object, **kwargs: object) -> object:
        result = self.original(filepath, *args, **kwargs)
        self._saved(filepath)
        return result

    @guarded
    def _saved(self, path: Location) -> None:
        is_tuners = os.path.basename(path).startswith(".")
        if self.driver.checkpoints is not None and not is_tuners:
            self.driver.checkpoints.saved(path, _verdict(self._trainer, path), _after_writing(self._trainer))


def _after_writing(trainer: Trainer) -> Callable[[Callable[[], None]], object] | None:
    """`AsyncCheckpointIO` writes on one thread, in order. Only that thread's queue tells when a file is whole."""
    executor = getattr(trainer.strategy.checkpoint_io, "_executor", None)
    return None if executor is None else executor.submit


def _judge(trainer: Trainer) -> ModelCheckpoint | None:
    monitoring = (one for one in trainer.checkpoint_callbacks if getattr(one, "monitor", None))
    return next((one for one in monitoring if one.monitor not in _COUNTERS and one.save_top_k), None)


def _verdict(trainer: Trainer, path: Location) -> Verdict:
    judge = _judge(trainer)
    if judge is None:
        return None
    is_best = bool(judge.best_model_path) and os.path.realpath(judge.best_model_path) == os.path.realpath(path)
    if not is_best or judge.best_model_score is None:
        return is_best
    return score_of(judge.monitor, float(judge.best_model_score), judge.mode == "min")  # it forgets in another folder


def _best_unless_newer(trainer: Trainer, resumed: Location | None) -> Location | None:
    """A file that is newer than the checkpoint which names it has been overwritten since."""
    judge = _judge(trainer)
    if judge is None or resumed is None or not judge.best_model_path:
        return None
    best: str = judge.best_model_path
    try:
        return best if remote.modified(path_of(best)) <= remote.modified(path_of(resumed)) else None
    except (OSError, ValueError):
        return None


def follow(trainer: Trainer, driver: Driver) -> None:
    """Hear of each checkpoint from now on, if any are to be kept. Call it when training begins."""
    if driver.checkpoints is None:
        return
    saving = trainer.save_checkpoint
    original = saving.original if isinstance(saving, _Saving) else saving
    driver.patch(trainer, "save_checkpoint", _Saving(trainer, driver, original))
    resumed = trainer.ckpt_path
    verdict = None if resumed is None else _verdict(trainer, resumed)
    driver.checkpoints.begin(
        resumed, verdict, lambda which, step: _best_unless_newer(trainer, resumed) if which == "best" else None
    )


def note_monitors(trainer: Trainer, driver: Driver) -> None:
    """Ask for the best of each monitored value. One that is logged for steps and epochs has a suffix on its key."""
    for callback in (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks):
        key = getattr(callback, "monitor", None)
        mode = getattr(callback, "mode", None)
        if isinstance(key, str) and key not in _COUNTERS and mode in ("min", "max"):
            driver.best(key, mode)
            driver.best(key.removesuffix("_epoch").removesuffix("_step"), mode)
