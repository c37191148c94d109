"""Keras 3, on torch, JAX and TensorFlow."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from unilog.driver import EPOCH, Driver, RunPerFold, Scope, guarded
from unilog.frameworks.keras import checkpoints, dispatch
from unilog.frameworks.keras.dispatch import Logs
from unilog.frameworks.keras.files import Files
from unilog.frameworks.keras.fit import Fit
from unilog.frameworks.keras.tuner import Trial
from unilog.run.api import Run

_FIT_ARGUMENTS = ("batch_size", "epochs", "steps_per_epoch", "validation_split", "shuffle", "class_weight")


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
        self.files: Files | None = None
        self._has_fitted = False
        self._validated: set[str] = set()
        if self.driver.keeps_val_batches:  # a callback with this hook makes evaluation synchronous
            self.on_test_batch_end = self._val_batch_end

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
        """Keras asks this. A subclass's own hooks, and those for validation batches, must be called in order."""
        hooks = ("on_batch_end", "on_train_batch_end", "on_test_batch_end", "on_predict_batch_end")
        is_plain = all(getattr(type(self), hook) is getattr(UnilogCallback, hook) for hook in hooks)
        return is_plain and not self.driver.keeps_val_batches and dispatch.is_worth_tapping()

    def set_model(self, model: keras.Model) -> None:
        """Before any callback's `on_train_begin`, where a backup is loaded."""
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
        self.fit = Fit(self.model, self.driver)
        self.fit.is_tapped = dispatch.tap_batch_ends(functools.partial(self._end_tapped_batch, self.fit))

    @guarded
    def _end_tapped_batch(self, fit: Fit, batch: int, logs: Logs) -> None:
        if fit is self.fit:  # a list of callbacks that is used again still has the earlier taps
            fit.end_batch(batch, logs)

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self.fit is not None and self.files is not None:
            if not self.fit.has_begun:  # only now is `initial_epoch` known
                self.fit.begin(epoch, self.params, not self._has_fitted, self.files.restored)
                self._has_fitted = True
                if self.driver.checkpoints is not None:
                    self.driver.checkpoints.begin(None, None, self.files.file_of)
            self.files.restored = None
            self.fit.begin_epoch()

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self.fit is not None:
            self.fit.begin_batch()

    @guarded
    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if (fit := self.fit) is not None and not fit.is_tapped:
            fit.end_batch(batch, logs or {})

    @guarded
    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        checkpoints.note_monitors(self.driver, _callbacks_in_use())
        repeated = self._validated | {"learning_rate"}
        results = {key: value for key, value in (logs or {}).items() if key not in repeated}
        self.driver.end_epoch([(results, EPOCH, 1)], self.fit is not None and self.fit.is_cut_short(self.params))

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if self.fit is None:
            self._folds.return_to(self.model)
        self._begin_pass()

    @guarded
    def _begin_pass(self) -> None:
        self.driver.begin_evaluation(self.files.restored if self.files and not self.fit else None)
        if self.fit is not None and self.driver.keeps_val_batches:
            self.fit.begin_validation()

    @guarded
    def _val_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self.fit is not None:
            self.fit.end_val_batch(logs or {})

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
        """`EarlyStopping` may put back an earlier epoch's weights."""
        for callback in _callbacks_in_use():
            if self.files is not None and isinstance(callback, keras.callbacks.EarlyStopping) and callback.best_weights:
                self.files.restored = self.driver.state_after(callback.best_epoch)

    def on_error(self, error: BaseException) -> None:
        """Keras has no such hook, so only the wrappers of `attach` call it."""
        self.fit = None
        self._has_fitted = False  # a retry may go back to a backup
        self.driver.finish(error)


def _callbacks_in_use() -> list[keras.callbacks.Callback]:
    callbacks = dispatch.list_in_use()
    return [] if callbacks is None else list(callbacks.callbacks)


class _First(keras.callbacks.Callback):  # type: ignore[misc]
    """Ours runs last, to see what other callbacks change. This one begins the step, and reads it, before them."""

    def __init__(self, last: UnilogCallback) -> None:
        super().__init__()
        self.driver = last.driver
        self._last = last
        self.async_safe = last.async_safe

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.driver.begin_batch()

    @guarded
    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if (fit := self._last.fit) is not None and not fit.is_tapped:
            fit.measure(batch, logs or {})


def hook(model: keras.Model, driver: Driver) -> None:
    parameters = inspect.signature(model.fit).parameters
    if "callbacks" not in parameters and all(one.kind != one.VAR_KEYWORD for one in parameters.values()):
        raise TypeError("This model's fit takes no callbacks. Pass it a unilog.frameworks.keras.UnilogCallback itself.")
    callback = UnilogCallback(driver)
    driver.on_close(callback.files_of(model).unwrap)
    driver.watch(model)
    for name in ("fit", "evaluate"):
        driver.patch(model, name, _with_callback(model, name, callback))


def _with_callback(model: keras.Model, name: str, callback: UnilogCallback) -> Callable[..., object]:
    driver = callback.driver
    method = getattr(model, name)
    parameters = list(inspect.signature(method).parameters)
    if "callbacks" not in parameters:  # an override that passes its arguments on
        parameters = list(inspect.signature(getattr(keras.Model, name).__get__(model)).parameters)
    position = parameters.index("callbacks")

    @functools.wraps(method)
    def wrapper(*args: object, **kwargs: object) -> object:
        validating = name == "evaluate" and callback.fit is not None  # with the callbacks of `fit`
        if not driver.is_active or validating:
            return method(*args, **kwargs)
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        given = arguments.get("callbacks") or []
        given = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else keras.tree.flatten(given)
        callbacks = [_First(callback), *given, callback]
        if name == "fit":
            callback.choose_run(model)
            callback.driver.hparams({"fit": {key: arguments[key] for key in _FIT_ARGUMENTS if key in arguments}})
        try:
            if len(args) > position:
                return method(*args[:position], callbacks, *args[position + 1 :], **kwargs)
            return method(*args, **{**kwargs, "callbacks": callbacks})
        except BaseException as error:
            callback.on_error(error)
            raise

    return wrapper
