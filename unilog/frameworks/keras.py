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
from unilog.frameworks.keras_rates import Optimizer, optimizers_of
from unilog.frameworks.keras_state import Meter, Variables
from unilog.journal.calls import TRAIN, Scope
from unilog.probes.subjects import make_readable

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
        self._optimizers = optimizers_of(model, self._variables)
        self._group, self._seen = next(((one.group, one.batches) for one in self._optimizers), (1, 0))
        self._noted: set[str] = set()
        self._measured: int | None = None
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
        if weights := getattr(getattr(self._net, "_compile_loss", None), "_user_loss_weights", None):
            config["loss_weights"] = weights  # the outputs' losses are logged before these
        note_hparams(self.run, config)

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._driver.begin_batch()
        self._meter.check_baseline()
        self._measured = None
        for optimizer in self._optimizers:
            optimizer.begin_batch()

    @guarded
    def _measure(self, batch: int, logs: Any) -> None:
        run, meter = self.run, self._meter
        batches, self._index = batch - self._index, batch
        taken = max((self._taken_by(optimizer) for optimizer in self._optimizers), default=0)
        batches = min(batches, taken) or batches  # with steps_per_execution, the last index can overshoot
        self._measured = (self._seen + batches) // self._group - self._seen // self._group
        self._seen += batches
        self._driver.land_on(self._measured)
        means, sums, self._size = meter.step(logs)
        for weight, values in means.items():
            run._record(values, TRAIN, weight)
        if sums or meter.raw or meter.running:
            run._record(sums, _SUM)
            run._record({key: logs.get(key) for key in meter.raw}, _RAW)
            run._record({f"{key}_running": logs.get(key) for key in meter.running}, RUNNING)

    def _taken_by(self, optimizer: Optimizer) -> int:
        taken = optimizer.end_batch(self.run._probes.rates, self.run._probes.held)
        if taken and optimizer.suffix not in self._noted:  # a subclassed model has no weights before its first batch
            self._noted.add(optimizer.suffix)
            name = "optimizer" + optimizer.suffix.replace("/", ".")
            make_readable(self._net)
            note_hparams(self.run, {name: optimizer.config(), "model": _counts(self._net)})
        return taken

    @guarded
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._measured is None:
            self._measure(batch, logs)
        self._driver.end_batch(self._size, self._measured or 0, outputs=logs)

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
    """Ours runs last, to see what other callbacks change. This one begins the step, and reads it, before them."""

    def __init__(self, last: UnilogCallback) -> None:
        super().__init__()
        self.run, self._last = last.run, last

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._last._driver.begin_batch()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._last._measure(batch, logs)


def _counts(model: Any) -> dict[str, int]:
    sizes = {"parameters": model.weights, "trainable_parameters": model.trainable_weights}
    return {name: sum(math.prod(one.shape) for one in all_) for name, all_ in sizes.items()}


def hook(model: Any, setup: Setup) -> None:
    parameters = inspect.signature(model.fit).parameters
    if "callbacks" not in parameters and all(one.kind != one.VAR_KEYWORD for one in parameters.values()):
        raise TypeError("This model's fit takes no callbacks. Pass it a unilog.frameworks.keras.UnilogCallback itself.")
    callback = UnilogCallback(setup)
    run, driver = callback.run, callback._driver
    driver.watch(model)

    def with_callbacks(method: Callable[..., Any], fits: bool) -> Callable[..., Any]:
        signature = inspect.signature(method)
        if "callbacks" not in signature.parameters:  # an override that passes its arguments on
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
            callbacks = [_First(callback), *given, callback]
            if fits:
                arguments = dict(zip(signature.parameters, args, strict=False)) | kwargs
                note_hparams(run, {"fit": {name: arguments[name] for name in _FIT_ARGUMENTS if name in arguments}})
            try:
                if len(args) > position:
                    return method(*args[:position], callbacks, *args[position + 1 :], **kwargs)
                return method(*args, **{**kwargs, "callbacks": callbacks})
            except BaseException as error:  # Keras has no hook for this
                callback._fitting = callback._has_fitted = False  # a retry may go back to a backup
                driver.finish(error)
                raise

        return wrapper

    patch(run, model, "fit", with_callbacks(model.fit, fits=True))
    patch(run, model, "evaluate", with_callbacks(model.evaluate, fits=False))
