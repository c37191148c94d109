"""Lets Keras's saved files carry the run, although they have no place for a callback's state."""

from __future__ import annotations

import functools
import json
import zipfile
from collections.abc import Callable
from pathlib import Path

import h5py
import keras

from unilog.driver import Driver, RunPerFold, State, callers_in, guarded, score_of

_ATTRIBUTE = "unilog"
_SAVING = ("save", "save_weights")


class Files:
    """Wraps a model's own `save`, `save_weights` and `load_weights`, which Keras's checkpoint callbacks call too."""

    def __init__(self, model: keras.Model, folds: RunPerFold, steps_unseen: Callable[[], int]) -> None:
        self.model = model
        self.restored: State | None = None
        """Of the checkpoint whose weights the model holds, until it trains again."""
        self._restored_from: Path | None = None
        self._folds = folds
        self._steps_unseen = steps_unseen
        self._saving: State | None = None
        for name in _SAVING:
            vars(model)[name] = functools.partial(self._save, name)
        vars(model)["load_weights"] = self._load

    @property
    def driver(self) -> Driver:
        return self._folds.current

    def file_of(self, step: int) -> Path | None:
        """The file that the model's weights came from, if they are those of `step`."""
        return self._restored_from if self.restored and self.restored["step"] == step else None

    def unwrap(self) -> None:
        for name in (*_SAVING, "load_weights"):
            vars(self.model).pop(name, None)

    def _save(self, method: str, filepath: str | Path, *args: object, **kwargs: object) -> object:
        self._saving = None
        self._secure()
        result = getattr(type(self.model), method)(self.model, filepath, *args, **kwargs)
        self._mark(filepath)
        return result

    @guarded
    def _secure(self) -> None:
        if self.driver.is_open and self._folds.has_trained(self.model):
            state = self.driver.state()
            self._saving = self.restored or {**state, "step": state["step"] + self._steps_unseen()}

    @guarded
    def _mark(self, filepath: object) -> None:
        if self._saving is not None:
            _write_state(Path(str(filepath)), self._saving)
            _keep_checkpoint(self.driver, str(filepath), self._saving["step"])

    def _load(self, filepath: str | Path, *args: object, **kwargs: object) -> object:
        result = type(self.model).load_weights(self.model, filepath, *args, **kwargs)
        self.restored = None
        with self.driver.notices.guard("Reading the run's state from the weights' file"):
            self._restored_from = Path(str(filepath))
            self.restored = _read_state(self._restored_from)
        return result


def _keep_checkpoint(driver: Driver, path: str, step: int) -> None:
    """Tell the driver of a file that a `ModelCheckpoint` is saving. A backup, or any other file, is none."""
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


def _write_state(path: Path, state: State) -> None:
    """Store it as a local archive's comment or an HDF5 file's attribute. Keras reads neither."""
    if path.suffix == ".keras" and path.is_file():
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = json.dumps(state).encode()
    elif path.suffix == ".h5" and path.is_file():
        with h5py.File(path, "r+") as file:
            file.attrs[_ATTRIBUTE] = json.dumps(state)


def _read_state(path: Path) -> State | None:
    text = None
    if path.suffix == ".keras" and path.is_file():
        with zipfile.ZipFile(path) as archive:
            text = archive.comment
    elif path.suffix == ".h5" and path.is_file():
        with h5py.File(path, "r") as file:
            text = file.attrs.get(_ATTRIBUTE)
    return json.loads(text) if text else None
