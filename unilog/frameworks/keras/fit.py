"""One call of Keras's `fit`, or a row of `train_on_batch`: which batches make a step, and what their values are."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from unilog.driver import Driver, State, guarded, make_readable
from unilog.frameworks.keras.batches import Copies, groups_of
from unilog.frameworks.keras.dispatch import Logs, as_floats, flat, tap, uses_pool
from unilog.frameworks.keras.rates import Optimizer, optimizers_of
from unilog.frameworks.keras.state import Meter, Variables, keras_loop


class _Measured(NamedTuple):
    steps: int
    samples: float


@dataclass
class _Batch:
    """The batch in progress."""

    copies: Copies | None = None
    """None if it is waited for."""
    was_reset: bool = False
    measured: _Measured | None = None


@dataclass
class _Epoch:
    """How far the epoch in progress has got."""

    index: int = -1
    """Of its latest batch."""
    last_index: int = -1
    """Of the batch that ends it, as far as that is known."""

    def following(self) -> _Epoch:
        return _Epoch(last_index=max(self.last_index, self.index))

    @property
    def is_before_first_or_last(self) -> bool:
        return self.index < 0 or self.index + 1 == self.last_index


class Fit:
    """Turns batches into steps. It keeps the model, since each use of a callback's `model` makes JAX sync its state."""

    def __init__(self, model: keras.Model, driver: Driver, reads_first: bool = False) -> None:
        self.has_begun = False
        self.ends_in_tap = False
        """Whether batches end in the tap, with their logs unread, since the callbacks' hooks come late."""
        self._reads_first = reads_first  # whether `read` gets the logs before anyone else does
        self.optimizer = model.optimizer
        self._model = model
        self.driver = driver
        self._variables = Variables(model)
        self._meter = Meter(model, self._variables)
        self._val_meter = self._meter
        self._optimizers = optimizers_of(model, self._variables)
        self._group = self._optimizers[0].group if self._optimizers else 1  # how many batches make an update
        self._batches = self._optimizers[0].count() if self._optimizers else 0
        self._ended = self._batches  # as of the last batch that has ended for the driver too
        self._epoch = _Epoch()
        self._noted: set[str] = set()
        self._batch = _Batch()
        driver.watch(model)

    def tap(self, callbacks: keras.callbacks.CallbackList, is_current: Callable[[], bool]) -> None:
        """Read each batch before any of the `callbacks` can act. A list that is used again keeps its earlier taps."""
        self._reads_first = True
        self.ends_in_tap = uses_pool(callbacks)
        tap(callbacks, "on_train_batch_end", lambda index, logs: self.read(index, logs) if is_current() else None)
        if self.driver.keeps_val_batches:
            tap(callbacks, "on_test_batch_end", lambda _, logs: self._end_val_batch(logs) if is_current() else None)

    def begin(self, epoch: int, params: Mapping[str, Any], may_resume: bool, saved: State | None) -> None:
        """The first `epoch` begins. It takes nothing back, unless it `may_resume` or follows the `saved` weights."""
        self.has_begun = True
        driver = self.driver
        per_epoch = params.get("steps") or 0
        self._epoch.last_index = per_epoch - 1
        resumed_at = 0
        if epoch and may_resume:
            by_count = (self._batches or epoch * per_epoch) // self._group
            resumed_at = driver.end_of_epoch(epoch) or max(by_count, driver.run.step)
        driver.begin(epoch, saved if saved and _goes_on_from(saved, epoch) else None, resumed_at, bool(keras_loop()))
        driver.plan(((params.get("epochs") or 0) - epoch) * per_epoch // self._group)
        config = {"fit": {"epochs": params.get("epochs")}}
        if weights := getattr(getattr(self._model, "_compile_loss", None), "_user_loss_weights", None):
            config["loss_weights"] = weights  # the outputs' losses are logged before these
        driver.hparams(config)

    def begin_epoch(self) -> None:
        self._meter.forget()
        self._epoch = self._epoch.following()

    def begin_batch(self) -> None:
        self.driver.begin_batch()
        self._batch = _Batch()
        vars(self._model)["reset_metrics"] = self._reset_metrics
        if waits := self._must_wait():
            self._meter.check_baseline()
            self._read_optimizers()
        if self._reads_first:
            self._meter.set_aside(waits)
        if not waits:
            self._batch.copies = Copies(self.driver, self._meter, self._optimizers)

    def _read_optimizers(self) -> None:
        for optimizer in self._optimizers:
            optimizer.begin_batch()

    def _reset_metrics(self) -> None:
        """Stands in for the model's method, once in a batch. `train_on_batch` calls it in newer releases."""
        vars(self._model).pop("reset_metrics", None)
        self._model.reset_metrics()
        self._note_reset()

    @guarded
    def _note_reset(self) -> None:
        self._meter.note_reset()
        self._batch = _Batch(was_reset=True)
        self._read_optimizers()

    def _must_wait(self) -> bool:
        """Whether the coming batch is read at once, which waits for the device.

        A first batch shows which metrics and optimizers are in use. After a last one, Keras waits anyway.
        With `steps_per_execution`, only the device knows how many steps a call has taken.
        """
        if not self.ends_in_tap or self._model.steps_per_execution > 1:
            return True
        return self._epoch.is_before_first_or_last

    @guarded
    def read(self, index: int, logs: dict[str, Any]) -> None:
        """Read a batch that has just ended, and make its `logs` what they would be without unilog."""
        try:
            waits = self._batch.copies is None or not self._meter.knows(flat(logs))
            self._measure(index, as_floats(logs) if waits else flat(logs))
        finally:
            self._meter.put_back(logs)
        if self.ends_in_tap:
            self.end_batch(index, as_floats(logs) if self.driver.traces_due() else logs)

    def _measure(self, index: int, logs: Logs) -> _Measured:
        """Read the batch, once."""
        if self._batch.measured is not None:
            return self._batch.measured
        vars(self._model).pop("reset_metrics", None)
        self.driver.begin_batch()
        batches = index - self._epoch.index if self._model.steps_per_execution > 1 else 1
        self._epoch.index = index
        if self._batch.copies is None:
            taken = max((self._taken_by(optimizer) for optimizer in self._optimizers), default=0)
            batches = min(batches, taken) or batches  # with steps_per_execution, the last index can overshoot
        steps = (self._batches + batches) // self._group - self._batches // self._group
        self._batches += batches
        self._batch.measured = _Measured(steps, samples=0)  # the step counts even if its values cannot be read
        self.driver.land_on(steps)
        if self._batch.copies is None:
            for optimizer in self._optimizers if steps else ():
                optimizer.note_update(self.driver)
            self._batch.measured = _Measured(steps, self._record(logs))
        else:
            self._batch.copies.record(logs, has_updated=steps > 0)
            for optimizer in self._optimizers:
                if steps and optimizer.is_used:
                    optimizer.note_settings(self.driver)
        return self._batch.measured

    def _record(self, logs: Logs) -> float:
        """Log the batch's values, and return its size."""
        meter = self._meter
        values = meter.step(logs)
        raw, running = _picked(logs, meter.raw), _picked(logs, meter.running)
        for group in groups_of(values, raw | running, {}) if self._batch.was_reset else groups_of(values, raw, running):
            self.driver.record(*group)
        return values.size

    def _taken_by(self, optimizer: Optimizer) -> int:
        optimizer.end_batch()
        if optimizer.is_used and optimizer.suffix not in self._noted:  # a subclassed model has no weights until then
            self._noted.add(optimizer.suffix)
            make_readable(self._model)
            name = "optimizer" + optimizer.suffix.replace("/", ".")
            self.driver.hparams({name: optimizer.config(), "model": _counts(self._model)})
        return optimizer.taken

    def end_batch(self, index: int, logs: Logs) -> None:
        measured = self._measure(index, logs)
        self._batch = _Batch()
        self.driver.end_batch(measured.samples, measured.steps, outputs=logs)
        self._ended = self._batches

    def catch_up(self) -> None:
        """Take the steps of an epoch whose batches the user's loop has not told of. That is one at least."""
        if not self.driver.epoch_has_steps and not keras_loop():
            batches = self._optimizers[0].count() if self._optimizers else 0
            self.driver.end_batch(0, max(batches // self._group - self._batches // self._group, 1))
            self._batches = self._ended = batches

    def steps_unseen(self) -> int:
        """Updates that the weights hold already. A callback before ours may save them as the batch ends."""
        if not self._optimizers:
            return 0
        return max(self._optimizers[0].count() // self._group - self._ended // self._group, 0)

    def is_cut_short(self, params: Mapping[str, Any]) -> bool:
        """Whether training stops before the epoch's last batch."""
        return bool(self._model.stop_training) and self._epoch.index + 1 < (params.get("steps") or 0)

    def begin_validation(self) -> None:
        self._val_meter = Meter(self._model, self._variables)

    def begin_val_batch(self) -> None:
        self._val_meter.check_baseline()
        if self._reads_first:
            self._val_meter.set_aside(waits=True)

    @guarded
    def _end_val_batch(self, logs: dict[str, Any]) -> None:
        try:
            values = self._val_meter.step(as_floats(logs))
        finally:
            self._val_meter.put_back(logs)
        self.driver.val_batch((part, 1) for part in (*values.means.values(), values.sums))


def _picked(logs: Logs, keys: list[str]) -> dict[str, Any]:
    return {key: logs[key] for key in keys if key in logs}


def _goes_on_from(saved: State, initial_epoch: int) -> bool:
    """Whether training resumes, or only starts from the weights. They are saved just before their epoch counts."""
    return initial_epoch > 0 and initial_epoch - (saved["epoch"] - saved["first_epoch"]) in (0, 1)


def _counts(model: keras.Model) -> dict[str, int]:
    sizes = {"parameters": model.weights, "trainable_parameters": model.trainable_weights}
    return {name: sum(math.prod(one.shape) for one in weights) for name, weights in sizes.items()}
