"""Tells the driver of the files that Keras's `ModelCheckpoint` saves, and of the values that callbacks monitor."""

from __future__ import annotations

from collections.abc import Iterable

import keras

from unilog.driver import Driver, Location, callers_in, score_of


def saved(driver: Driver, path: Location, step: int) -> None:
    """Called within the model's `save`. What others save, such as a backup, is no checkpoint."""
    if driver.checkpoints is None:
        return
    callers = (variables.get("self") for variables in callers_in("keras"))
    saver = next((one for one in callers if isinstance(one, keras.callbacks.ModelCheckpoint)), None)
    if saver is None:
        return
    score = None
    if saver.save_best_only and saver.best is not None:  # its own `best` begins anew after a resume
        score = score_of(saver.monitor, float(saver.best), lower_is_better=bool(saver.monitor_op(0.0, 1.0)))
    driver.checkpoints.saved(path, score, step=step)


def note_monitors(driver: Driver, callbacks: Iterable[object]) -> None:
    """Ask for the best of each monitored value. With ``mode="auto"``, its direction is known at an epoch's end."""
    found = {keras.ops.less: "min", keras.ops.greater: "max"}
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.EarlyStopping) or getattr(callback, "save_best_only", False):
            key = getattr(callback, "monitor", "")
            mode = found.get(getattr(callback, "monitor_op", None)) or getattr(callback, "mode", None)
            if mode == "auto" and key in ("loss", "val_loss"):
                mode = "min"
            if mode in ("min", "max"):
                driver.best(key if key.startswith("val_") else f"train_epoch/{key}", mode)
