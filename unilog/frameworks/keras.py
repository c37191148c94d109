"""Keras 3, on torch, JAX and TensorFlow."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from unilog.api import Run
from unilog.driver import EPOCH, Driver, Scope, guarded
from unilog.frameworks.keras_fit import Fit, Logs

_FIT_ARGUMENTS = ("batch_size", "epochs", "steps_per_epoch", "validation_split", "shuffle", "class_weight")


class UnilogCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """For ``fit(callbacks=[...])``, in place of `unilog.attach`, whose arguments it takes. The run is in `run`."""

    def __init__(self, backends: Any = None, **options: Any) -> None:
        super().__init__()
        self.driver = Driver.of(backends, options)
        self.driver.drive()
        self.driver.start()
        self.fit: Fit | None = None
        self._has_fitted = False
        self._validated: set[str] = set()
        if self.driver.keeps_val_batches:  # a callback with this hook makes evaluation synchronous
            self.on_test_batch_end = self._val_batch_end

    @property
    def run(self) -> Run:
        return self.driver.run

    @guarded
    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.fit = Fit(self.model, self.driver)

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self.fit is not None:
            if not self.fit.has_begun:  # only now is `initial_epoch` known
                self.fit.begin(epoch, self.params, may_resume=not self._has_fitted)
                self._has_fitted = True
            self.fit.begin_epoch()

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self.fit is not None:
            self.fit.begin_batch()

    @guarded
    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self.fit is not None:
            self.fit.end_batch(batch, logs or {})

    @guarded
    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        repeated = self._validated | {"learning_rate"}
        results = {key: value for key, value in (logs or {}).items() if key not in repeated}
        self.driver.end_epoch([(results, EPOCH, 1)])

    @guarded
    def on_test_begin(self, logs: Logs | None = None) -> None:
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
        self.driver.finish()

    def on_error(self, error: BaseException) -> None:
        """Keras has no such hook, so only the wrappers of `attach` call it."""
        self.fit = None
        self._has_fitted = False  # a retry may go back to a backup
        self.driver.finish(error)


class _First(keras.callbacks.Callback):  # type: ignore[misc]
    """Ours runs last, to see what other callbacks change. This one begins the step, and reads it, before them."""

    def __init__(self, last: UnilogCallback) -> None:
        super().__init__()
        self.driver = last.driver
        self._last = last

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.driver.begin_batch()

    @guarded
    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._last.fit is not None:
            self._last.fit.measure(batch, logs or {})


def hook(model: keras.Model, driver: Driver) -> None:
    parameters = inspect.signature(model.fit).parameters
    if "callbacks" not in parameters and all(one.kind != one.VAR_KEYWORD for one in parameters.values()):
        raise TypeError("This model's fit takes no callbacks. Pass it a unilog.frameworks.keras.UnilogCallback itself.")
    callback = UnilogCallback(driver)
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
            driver.hparams({"fit": {option: arguments[option] for option in _FIT_ARGUMENTS if option in arguments}})
        try:
            if len(args) > position:
                return method(*args[:position], callbacks, *args[position + 1 :], **kwargs)
            return method(*args, **{**kwargs, "callbacks": callbacks})
        except BaseException as error:
            callback.on_error(error)
            raise

    return wrapper
