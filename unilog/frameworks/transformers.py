"""Hugging Face's `Trainer`, and its subclasses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from unilog.driver import TRAIN, Driver, Scope, batch_size, guarded, unless_compiling

_KEY = "unilog"
_HAD_ALREADY = ("loss", "learning_rate", "epoch", "step")  # each is logged on every step, and truer
_LOGGED = Scope("train", "step", shared=True)


@dataclass
class _Step:
    """The micro-batches so far."""

    loss: torch.Tensor | None = None
    size: int = 0
    batch: object = None
    outputs: object = None


class _Callback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.training = False
        self._step = _Step()
        self._first_epoch = 0
        self._summary: dict[str, object] = {}

    @guarded
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Any, optimizer: object,
        **_: object,
    ) -> None:  # fmt: skip
        saved = state.stateful_callbacks.get(_KEY) if state.global_step else None
        self._first_epoch = int((state.epoch or 0) + 1e-9)
        self.driver.begin(self._first_epoch, saved, state.global_step)
        self._step = _Step()
        config = model.config.to_diff_dict() if hasattr(getattr(model, "config", None), "to_diff_dict") else {}
        config = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
        self.driver.hparams({"trainer": args.to_dict(), "model": config})
        self.driver.follow(model, optimizer, joins_equal_groups=True)
        self.driver.plan(state.max_steps - state.global_step)

    def training_step(
        self,
        original: Callable[..., torch.Tensor],
        model: torch.nn.Module,
        inputs: object,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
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
    def _forward(self, size: int, module: object, inputs: object, outputs: object) -> None:
        if self.driver.traces_due():  # else logits would stay alive through the backward pass
            self._step.outputs = outputs
        if isinstance(outputs, Mapping):
            terms = {
                key: one for key, one in outputs.items() if key != "loss" and torch.is_tensor(one) and not one.ndim
            }
            self.driver.record(terms, TRAIN, size or 1)

    @guarded
    def _end_batch(self, loss: torch.Tensor, inputs: object, size: int) -> None:
        step = self._step
        share = loss.detach().float()  # the micro-batches' losses are scaled so that they sum to the step's
        step.loss = share if step.loss is None else step.loss + share
        step.size += size
        step.batch = inputs

    @guarded
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        step = self._step
        self._step = _Step()
        self.driver.begin_batch()
        self.driver.record({"loss": step.loss}, TRAIN, step.size or 1)
        self.driver.end_batch(step.size, 1, step.batch, step.outputs)
        state.stateful_callbacks[_KEY] = self.driver.state(on_disk=False)

    @guarded
    def on_save(self, *_: object, **__: object) -> None:
        self.driver.state()

    @guarded
    def on_epoch_end(self, *_: object, **__: object) -> None:
        self.driver.end_epoch()

    @guarded
    def on_log(self, *_: object, logs: Mapping[str, object], **__: object) -> None:
        values = {key: value for key, value in logs.items() if key not in _HAD_ALREADY}
        if any(key.endswith("_samples_per_second") for key in values) and "loss" not in logs:
            self._summary = {} if "total_flos" in values else values  # training's last words, or an evaluation
        else:
            self.driver.record(values, _LOGGED)

    @guarded
    def on_evaluate(self, *_: object, metrics: Mapping[str, object], **__: object) -> None:
        values = {**self._summary, **metrics}
        self._summary = {}
        self._evaluated(values, "test" if "test_runtime" in values else "val")

    @guarded
    def on_predict(self, *_: object, metrics: Mapping[str, object], **__: object) -> None:
        self._evaluated(metrics, "test")

    def _evaluated(self, metrics: Mapping[str, object], phase: str) -> None:
        values = {key: value for key, value in metrics.items() if key not in _HAD_ALREADY}
        self.driver.evaluated(values, Scope(phase, "point", shared=True))
        self.driver.end_evaluation()
        if not self.training:
            self.driver.finish()


def hook(trainer: Trainer, driver: Driver) -> None:
    driver.drive()
    callback = _Callback(driver)
    train = trainer.train
    for name in driver.backend_names & set(trainer.args.report_to or ()):
        message = f"{name!r} is in report_to as well, so it gets two runs. Set report_to='none'."
        driver.notices.warn(("report_to", name), message)

    @functools.wraps(train)
    def train_then_flush(*args: object, **kwargs: object) -> object:
        with driver.finishing():
            callback.training = True
            try:
                return train(*args, **kwargs)
            finally:
                callback.training = False

    trainer.callback_handler.callbacks.insert(0, callback)
    driver.on_close(lambda: trainer.remove_callback(callback))
    driver.patch(trainer, "train", train_then_flush)
    driver.patch(trainer, "training_step", functools.partial(callback.training_step, trainer.training_step))
