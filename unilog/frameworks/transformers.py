"""Hugging Face's `Trainer`, and its subclasses."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from unilog.backends.registry import name_of
from unilog.frameworks.driver import RUNNING, Driver, Setup, batch_size, guarded, note_hparams, patch
from unilog.frameworks.torch import as_optimizers, follow
from unilog.journal.calls import TRAIN, Scope
from unilog.probes.updates import unless_compiling

_KEY = "unilog"
_HAD_ALREADY = ("loss", "learning_rate", "epoch", "step")  # each is logged on every step, and truer


class _Callback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, setup: Setup) -> None:
        self.run, self.driver = setup.run, Driver(setup)
        self.training = False
        self._loss: Any = None
        self._size = self._first_epoch = 0
        self._batch = self._outputs = None
        self._summary: dict[str, Any] = {}

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **_: Any) -> None:
        saved = state.stateful_callbacks.get(_KEY) if state.global_step else None
        self._first_epoch = int((state.epoch or 0) + 1e-9)
        self.driver.begin(self._first_epoch, saved, state.global_step)
        self._loss, self._size = None, 0
        config = model.config.to_diff_dict() if hasattr(getattr(model, "config", None), "to_diff_dict") else {}
        config = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
        note_hparams(self.run, {"trainer": args.to_dict(), "model": config})
        self.run._probes.rates.joins_equal_groups = True
        follow(self.run, model, as_optimizers(optimizer))
        self.driver.watch(model)
        self.driver.plan(state.max_steps - state.global_step)

    def training_step(self, original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Callbacks get no loss, and `on_log` gets a mean in which NaN has been replaced."""
        size = batch_size(inputs)
        self._begin_batch()
        with model.register_forward_hook(unless_compiling(functools.partial(self._forward, size))):
            loss = original(model, inputs, *args, **kwargs)
        self._end_batch(loss, inputs, size)
        return loss

    @guarded
    def _begin_batch(self) -> None:
        self.driver.begin_batch(self._first_epoch)

    @guarded
    def _forward(self, size: int, module: Any, inputs: Any, outputs: Any) -> None:
        if self.run._probes.traces_due(self.run._at):  # else logits would stay alive through the backward pass
            self._outputs = outputs
        if isinstance(outputs, Mapping):
            terms = {
                key: one for key, one in outputs.items() if key != "loss" and torch.is_tensor(one) and not one.ndim
            }
            self.run._record(terms, TRAIN, size or 1)

    @guarded
    def _end_batch(self, loss: Any, inputs: Any, size: int) -> None:
        share = loss.detach().float()  # the micro-batches' losses are scaled so that they sum to the step's
        self._loss = share if self._loss is None else self._loss + share
        self._size, self._batch = self._size + size, inputs

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loss, size, batch, outputs = self._loss, self._size, self._batch, self._outputs
        self._loss, self._size, self._batch, self._outputs = None, 0, None, None
        self.driver.begin_batch()
        self.run._record({"loss": loss}, TRAIN, size or 1)
        self.driver.end_batch(size, 1, batch, outputs)
        state.stateful_callbacks[_KEY] = self.driver.state()

    @guarded
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.driver.end_epoch()

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        values = {key: value for key, value in logs.items() if key not in _HAD_ALREADY}
        if any(key.endswith("_samples_per_second") for key in values) and "loss" not in logs:
            self._summary = {} if "total_flos" in values else values  # training's last words, or an evaluation
        else:
            self.run._record(values, RUNNING._replace(reduce=None))

    @guarded
    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Mapping[str, Any], **_: Any) -> None:
        values, self._summary = {**self._summary, **metrics}, {}
        self._evaluated(values, "test" if "test_runtime" in values else "val")

    @guarded
    def on_predict(self, args: Any, state: Any, control: Any, metrics: Mapping[str, Any], **_: Any) -> None:
        self._evaluated(metrics, "test")

    def _evaluated(self, metrics: Mapping[str, Any], phase: str) -> None:
        values = {key: value for key, value in metrics.items() if key not in _HAD_ALREADY}
        self.driver.evaluated(values, Scope(phase, "point", shared=True))
        if not self.training:
            self.driver.finish()


def hook(trainer: Any, setup: Setup) -> None:
    callback = _Callback(setup)
    run, train = setup.run, trainer.train
    for name in {name_of(type(backend)) for backend in run._options.backends} & set(trainer.args.report_to or ()):
        run._notices.warn(name, f"{name!r} is in report_to as well, so it gets two runs. Set report_to='none'.")

    @functools.wraps(train)
    def train_then_flush(*args: Any, **kwargs: Any) -> Any:
        with callback.driver.finishing():  # there is no hook for an error
            callback.training = True
            try:
                return train(*args, **kwargs)
            finally:
                callback.training = False

    trainer.callback_handler.callbacks.insert(0, callback)
    run._on_close.append(lambda: trainer.remove_callback(callback))
    patch(run, trainer, "train", train_then_flush)
    patch(run, trainer, "training_step", functools.partial(callback.training_step, trainer.training_step))
