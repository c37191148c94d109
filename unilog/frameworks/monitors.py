"""Asks for the best value of whatever a framework picks its checkpoints by, or stops early by."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from unilog.driver import Driver

if TYPE_CHECKING:
    from ignite.engine import Engine
    from lightning.pytorch import Trainer
    from transformers import TrainingArguments

COUNTERS = ("step", "epoch", "global_step")  # monitored only in order to keep the latest checkpoints


def follow_lightning(driver: Driver, trainer: Trainer) -> None:
    """A value that is logged for both steps and epochs is monitored under its key with a suffix."""
    for callback in (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks):
        key = getattr(callback, "monitor", None)
        mode = getattr(callback, "mode", None)
        if isinstance(key, str) and key not in COUNTERS and mode in ("min", "max"):
            driver.best(key, mode)
            driver.best(key.removesuffix("_epoch").removesuffix("_step"), mode)


def follow_keras(driver: Driver, callbacks: Iterable[object]) -> None:
    """Call it at an epoch's end: with ``mode="auto"``, only then does Keras find a metric's direction."""
    keras = sys.modules["keras"]
    found = {keras.ops.less: "min", keras.ops.greater: "max"}
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.EarlyStopping) or getattr(callback, "save_best_only", False):
            key = getattr(callback, "monitor", "")
            mode = found.get(getattr(callback, "monitor_op", None)) or getattr(callback, "mode", None)
            if mode == "auto" and key in ("loss", "val_loss"):
                mode = "min"
            if mode in ("min", "max"):
                driver.best(key if key.startswith("val_") else f"train_epoch/{key}", mode)


def follow_hugging_face(driver: Driver, args: TrainingArguments) -> None:
    if key := args.metric_for_best_model:
        driver.best(f"val/{key.removeprefix('eval_')}", "max" if args.greater_is_better else "min")


def follow_ignite(driver: Driver, evaluator: Engine) -> None:
    """A score is a function. Only one from `Checkpoint.get_default_score_fn`, or `score_name`, tells its metric."""
    for handlers in evaluator._event_handlers.values():  # noqa: SLF001  Ignite has no public list of them
        for wrapped, *_ in handlers:
            handler = inspect.unwrap(wrapped)
            score = getattr(handler, "score_function", None)
            if inspect.isfunction(score) and score.__code__.co_freevars == ("metric_name", "score_sign"):
                told = inspect.getclosurevars(score).nonlocals
                rises = (told["score_sign"] > 0) == (getattr(handler, "mode", "max") == "max")
                driver.best(f"val/{told['metric_name']}", "max" if rises else "min")
