"""The callback that translates Keras's hooks, on torch, JAX and TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras

from unilog.driver import EPOCH, Driver, RunPerFold, Scope, guarded
from unilog.frameworks.keras import dispatch
from unilog.frameworks.keras.dispatch import Logs
from unilog.frameworks.keras.files import Files
from unilog.frameworks.keras.fit import Fit
from unilog.frameworks.keras.tuner import Trial
from unilog.run.api import Run


class UnilogCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """For ``fit(callbacks=[...])``, in place of `unilog.attach`, whose arguments it takes.

    Each new model that it fits gets a run of its own, and so does each trial of keras-tuner.
    """

    def __init__(self, backends: Any = None, **options: Any) -> None:
        super().__init__()
        self._folds = RunPerFold(Driver.of(backends, options), Driver.drive)
        self.driver.drive()
        self.driver.start_if_continued()
        self.fit: Fit | None = None
        self._loop: Fit | None = None  # the calls of `train_on_batch` since the last `fit`
        self.files: Files | None = None
        self._has_fitted = False
        self._validated: set[str] = set()

    def __deepcopy__(self, memo: object) -> UnilogCallback:
        """A search copies its callbacks for each trial. This one tells the trials apart by their models."""
        return self

    @property
    def driver(self) -> Driver:
        return self._folds.current

    @property
    def run(self) -> Run:
        """The run of the latest fold or trial."""
        return self.driver.run

    @property
    def async_safe(self) -> bool:
        """Whether Keras may call the hooks late. A subclass's own must be called in order."""
        hooks = ("on_batch_end", "on_train_batch_end", "on_test_batch_end", "on_predict_batch_end")
        is_plain = all(getattr(type(self), hook) is getattr(UnilogCallback, hook) for hook in hooks)
        return is_plain and dispatch.is_worth_tapping()

    def set_model(self, model: keras.Model) -> None:
        """Wrap the model's files now, since a backup is loaded in another callback's `on_train_begin`."""
        super().set_model(model)
        self.files_of(self.model)

    def files_of(self, model: keras.Model) -> Files:
        if self.files is None or self.files.model is not model:
            self.files = Files(model, self._folds, self._steps_unseen)
        return self.files

    def _steps_unseen(self) -> int:
        return 0 if self.fit is None else self.fit.steps_unseen()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.choose_run(self.model)
        self._begin_fit()

    def choose_run(self, model: keras.Model) -> None:
        """A `fit` begins, which may be that of a new fold or trial."""
        self.fit = None
        self._loop = None
        self._folds.return_to(model)
        if not self._folds.has_trained(model):
            self._has_fitted = False
            with self.driver.notices.guard("Choosing the run"):
                if (trial := Trial.in_progress()) is not None:
                    trial.begin(self._folds, model)
                else:
                    self._folds.train(model)

    @guarded
    def _begin_fit(self) -> None:
        fit = self.fit = Fit(self.model, self.driver)
        if (callbacks := dispatch.list_in_use()) is not None:
            fit.tap(callbacks, is_current=lambda: fit is self.fit)

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self.fit is not None and self.files is not None:
            if not self.fit.has_begun:  # only now is `initial_epoch` known
                self.fit.begin(epoch, self.params or {}, not self._has_fitted, self.files.restored)
                self._has_fitted = True
                if self.driver.checkpoints is not None:
                    file_of = self.files.file_of
                    self.driver.checkpoints.begin(None, None, lambda which, step: file_of(step))
            self.files.restored = None
            self.fit.begin_epoch()

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._begun(epoch=0).begin_batch()

    def _begun(self, epoch: int) -> Fit:
        """The training in progress. The user's own loop may have left out the hooks that begin it."""
        if self.fit is None:
            self.on_train_begin()
        assert self.fit is not None
        if not self.fit.has_begun:
            self.on_epoch_begin(epoch)
        return self.fit

    @guarded
    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if (fit := self.fit) is not None and not fit.ends_in_tap:
            fit.end_batch(batch, logs or {})

    @guarded
    def begin_lone_batch(self, model: keras.Model) -> None:
        """`train_on_batch` is called outside `fit`."""
        if self._loop is None or self._loop.optimizer is not model.optimizer:
            self.choose_run(model)
            self.driver.begin(0, has_end=False)
            self._loop = Fit(model, self.driver, reads_first=True)
        self.files_of(model).restored = None
        self._loop.begin_epoch()
        self._loop.begin_batch()

    @guarded
    def end_lone_batch(self, logs: dict[str, Any]) -> None:
        if self._loop is not None:
            self._loop.read(0, logs)
            self._loop.end_batch(0, logs)

    @guarded
    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        fit = self._begun(epoch)
        if logs:
            fit.catch_up()
        _note_monitors(self.driver, _callbacks_in_use())
        repeated = self._validated | {"learning_rate"}
        results = {key: value for key, value in (logs or {}).items() if key not in repeated}
        self.driver.end_epoch([(results, EPOCH, 1)], fit.is_cut_short(self.params or {}))

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if self.fit is None:
            self._loop = None
            self._folds.return_to(self.model)
        self._begin_pass()

    @guarded
    def _begin_pass(self) -> None:
        self.driver.begin_evaluation(self.files.restored if self.files and not self.fit else None)
        if self.fit is not None and self.driver.keeps_val_batches:
            self.fit.begin_validation()

    @guarded
    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self.fit is not None and self.driver.keeps_val_batches:
            self.fit.begin_val_batch()

    @guarded
    def on_test_end(self, logs: Logs | None = None) -> None:
        self._validated = {f"val_{key}" for key in logs or {}}
        self.driver.evaluated(logs or {}, Scope("test" if self.fit is None else "val", "point", shared=True))
        self.driver.end_evaluation()
        if self.fit is None:
            self.driver.finish()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self.fit = None
        self._note_best_weights()
        self.driver.finish()

    @guarded
    def _note_best_weights(self) -> None:
        """Note which step the weights are from, if `EarlyStopping` puts back an earlier epoch's."""
        for callback in _callbacks_in_use():
            if self.files is not None and isinstance(callback, keras.callbacks.EarlyStopping) and callback.best_weights:
                self.files.restored = self.driver.state_after(callback.best_epoch)

    def on_error(self, error: BaseException) -> None:
        """An error has ended training. Keras has no such hook, so only the wrappers of `attach` call it."""
        self.fit = None
        self._has_fitted = False  # a retry may go back to a backup
        self.driver.finish(error)


def _callbacks_in_use() -> list[keras.callbacks.Callback]:
    callbacks = dispatch.list_in_use()
    return [] if callbacks is None else list(callbacks.callbacks)


def _note_monitors(driver: Driver, callbacks: Iterable[object]) -> None:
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
