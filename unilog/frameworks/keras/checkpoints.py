"""Tells the driver of the files that Keras's `ModelCheckpoint` saves."""

from __future__ import annotations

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
