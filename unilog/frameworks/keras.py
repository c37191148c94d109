"""Keras 3, on torch, JAX and TensorFlow."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras

from unilog.api import Run
from unilog.frameworks.driver import EPOCH, RUNNING, Driver, Setup, guarded, note_hparams, patch
from unilog.frameworks.keras_state import Meter, Variables, batches_seen, rate_reader
from unilog.journal.calls import TRAIN, Scope

_SUM = Scope("train", "train", "sum")
_RAW = Scope("train", "train", shared=True)
_FIT_ARGUMENTS = ("batch_size", "epochs", "steps_per_epoch", "validation_split", "shuffle", "class_weight")


class UnilogCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """For ``fit(callbacks=[...])``, in place of `unilog.attach`, whose arguments it takes. The run is in `run`.

    It keeps the model in `_net`, since each use of `model` makes JAX copy its whole state back.
    """

    def __init__(self, backends: Any = None, **same: Any) -> None:
        super().__init__()
        setup = backends if isinstance(backends, Setup) else Setup.of(backends, **same)
        self.run: Run = setup.run
        self._driver = Driver(setup)
        self.run._start()
        self._fitting = self._has_fitted = False
        self._validated: set[str] = set()
        if self.run._keeps_val_batches:  # a callback with this hook makes evaluation synchronous
            self.on_test_batch_end = self._val_batch_end

    @guarded
    def on_train_begin(self, logs: Any = None) -> None:
        model = self._net = self.model
        self._fitting, self._begun = True, False
        self._variables = Variables(model)
        self._meter = Meter(model, self._variables)
        self._optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        self._read_rate = rate_reader(self._optimizer, self._variables) if self._optimizer else None
        self._group = getattr(self._optimizer, "gradient_accumulation_steps", None) or 1
        self._seen = batches_seen(self._optimizer, self._variables) if self._optimizer else 0
        self.run._probes.model = model
        self._driver.watch(model)
        self.run._probes.recheck()

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._meter.reset()
        self._index = -1
        if not self._begun:
            self._begun = True
            self._begin(epoch)

    def _begin(self, epoch: int) -> None:
        """Only now is `initial_epoch` known. In a later `fit` of this process, it takes nothing back."""
        batches, resumed_at = self.params.get("steps"), 0
        if epoch and not self._has_fitted:
            resumed_at = self.run._epoch_ends.get(epoch) or (self._seen or epoch * (batches or 0)) // self._group
            resumed_at = resumed_at if epoch in self.run._epoch_ends else max(resumed_at, self.run.step)
        self._has_fitted = True
        self._driver.begin(epoch, resumed_at=resumed_at)
        self._driver.plan(batches and (self.params["epochs"] - epoch) * batches // self._group)
        config = {"fit": {"epochs": self.params.get("epochs")}}
        if self._optimizer is not None:
            config["optimizer"] = {**self._optimizer.get_config(), "name": type(self._optimizer).__name__}
        if weights := getattr(getattr(self._net, "_compile_loss", None), "_user_loss_weights", None):
            config["loss_weights"] = weights  # the outputs' losses are logged before these
        note_hparams(self.run, config)
        self._counted = False

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._driver.begin_batch()
        if self._read_rate is not None:
            self._rate = self._read_rate()

    @guarded
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run, meter = self.run, self._meter
        if not self._counted:  # a subclassed model has no weights before its first batch
            self._counted = True
            note_hparams(run, {"model": _counts(self._net)})
        batches, self._index = batch - self._index, batch
        if batches > 1 and self._optimizer is not None:  # with steps_per_execution, the last index can overshoot
            batches = min(batches, batches_seen(self._optimizer, self._variables) - self._seen) or batches
        steps = (self._seen + batches) // self._group - self._seen // self._group
        self._seen += batches
        self._driver.land_on(steps)
        means, sums, size = meter.step(logs)
        for weight, values in means.items():
            run._record(values, TRAIN, weight)
        if sums or meter.raw or meter.running:
            run._record(sums, _SUM)
            run._record({key: logs.get(key) for key in meter.raw}, _RAW)
            run._record({f"{key}_running": logs.get(key) for key in meter.running}, RUNNING)
        if steps and self._read_rate is not None and self._optimizer.built:
            held = run._probes.held = {"lr": self._rate}
            for name, attribute in (("momentum", "momentum"), ("momentum", "beta_1"), ("weight_decay", "weight_decay")):
                run._probes.rates.note(held, name, getattr(self._optimizer, attribute, None))
        self._driver.end_batch(size, steps, outputs=logs)

    @guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._driver.leave_step()
        repeated = self._validated | {"learning_rate"}
        self.run._record({key: value for key, value in logs.items() if key not in repeated}, EPOCH)
        self._driver.end_epoch()

    @guarded
    def on_test_begin(self, logs: Any = None) -> None:
        if self._fitting and self.run._keeps_val_batches:
            self._val_meter = Meter(self._net, self._variables)

    @guarded
    def _val_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._fitting:
            means, sums, _ = self._val_meter.step(logs)
            self.run._record_val_batch({key: value for part in (*means.values(), sums) for key, value in part.items()})

    @guarded
    def on_test_end(self, logs: Any = None) -> None:
        self._validated = {f"val_{key}" for key in logs}
        self._driver.evaluated(logs, Scope("val" if self._fitting else "test", "point", shared=True))
        if not self._fitting:
            self._driver.finish()

    def on_train_end(self, logs: Any = None) -> None:
        self._fitting = False
        self._driver.finish()


class _First(keras.callbacks.Callback):  # type: ignore[misc]
    """Ours runs last, to see what other callbacks change. This one lets their `run.log` calls join the step."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self.run, self._driver = driver.run, driver

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._driver.begin_batch()


def _counts(model: Any) -> dict[str, int]:
    sizes = {"parameters": model.weights, "trainable_parameters": model.trainable_weights}
    return {name: sum(math.prod(one.shape) for one in all_) for name, all_ in sizes.items()}


def hook(model: Any, setup: Setup) -> None:
    callback = UnilogCallback(setup)
    run, driver = callback.run, callback._driver
    driver.watch(model)

    def with_callbacks(method: Callable[..., Any], fits: bool) -> Callable[..., Any]:
        signature = inspect.signature(getattr(keras.Model, "fit" if fits else "evaluate").__get__(model))

        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            position = list(signature.parameters).index("callbacks")
            given = args[position] if len(args) > position else kwargs.get("callbacks")
            if run._refusal is not None or (callback._fitting and not fits):  # validation has the callbacks already
                return method(*args, **kwargs)
            given = (
                given.callbacks if isinstance(given, keras.callbacks.CallbackList) else keras.tree.flatten(given or [])
            )
            callbacks = [_First(driver), *given, callback]
            if fits:
                arguments = dict(zip(signature.parameters, args, strict=False)) | kwargs
                note_hparams(run, {"fit": {name: arguments[name] for name in _FIT_ARGUMENTS if name in arguments}})
            try:
                if len(args) > position:
                    return method(*args[:position], callbacks, *args[position + 1 :], **kwargs)
                return method(*args, **{**kwargs, "callbacks": callbacks})
            except BaseException as error:  # Keras has no hook for this
                callback._fitting = False
                driver.finish(error)
                raise

        return wrapper

    patch(run, model, "fit", with_callbacks(model.fit, fits=True))
    patch(run, model, "evaluate", with_callbacks(model.evaluate, fits=False))
