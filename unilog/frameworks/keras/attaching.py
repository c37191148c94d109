"""What `attach` does to a Keras model: it wraps the methods that train and evaluate, so that they are heard."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from unilog.driver import Driver, guarded
from unilog.frameworks.keras.adapter import UnilogCallback
from unilog.frameworks.keras.dispatch import Logs

_FIT_ARGUMENTS = ("batch_size", "epochs", "steps_per_epoch", "validation_split", "shuffle", "class_weight")


class _First(keras.callbacks.Callback):  # type: ignore[misc]
    """Ours runs last, to see what other callbacks change. This one begins the step before them."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self.driver = driver

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.driver.begin_batch()


def hook(model: keras.Model, driver: Driver) -> None:
    parameters = inspect.signature(model.fit).parameters
    if "callbacks" not in parameters and all(one.kind != one.VAR_KEYWORD for one in parameters.values()):
        raise TypeError("This model's fit takes no callbacks. Pass it a unilog.frameworks.keras.UnilogCallback itself.")
    callback = UnilogCallback(driver)
    driver.on_close(callback.files_of(model).unwrap)
    driver.watch(model)
    for name in ("fit", "evaluate"):
        driver.patch(model, name, _with_callback(model, name, callback))
    driver.patch(model, "train_on_batch", _as_a_step(model, callback))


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
        callbacks = [_First(driver), *given, callback]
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


def _as_a_step(model: keras.Model, callback: UnilogCallback) -> Callable[..., object]:
    """`train_on_batch`, which calls no callbacks. Only as a dict do its results have names."""
    method = model.train_on_batch
    signature = inspect.signature(method)

    @functools.wraps(method)
    def train_on_batch(*args: object, **kwargs: object) -> Any:
        if callback.fit is not None:
            return method(*args, **kwargs)
        if "return_dict" not in signature.parameters:  # an override, whose metrics then have to do
            callback.begin_lone_batch(model)
            result = method(*args, **kwargs)
            callback.end_lone_batch(model.get_metrics_result())
            return result
        call = signature.bind(*args, **kwargs)
        wants_dict = call.arguments.get("return_dict")
        call.arguments["return_dict"] = True
        callback.begin_lone_batch(model)
        logs = method(*call.args, **call.kwargs)
        callback.end_lone_batch(logs)
        return logs if wants_dict else model._flatten_metrics_in_order(logs)  # noqa: SLF001  as the method itself does

    return train_on_batch
