"""The callback that translates the steps, values and evaluations of Hugging Face's `Trainer`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from unilog.driver import TRAIN, Driver, Scope, State, batch_size, guarded, unless_compiling
from unilog.frameworks.transformers import facts

_HAD_ALREADY = ("loss", "learning_rate", "epoch", "step")  # each is logged on every step, and truer
_LOGGED = Scope("train", "step", shared=True)
_COUNTED = _LOGGED._replace(reduce="last")
_TOKENS = Scope("train", "step", "total")
_TOTALS = Scope("summary", "point", shared=True)
_COUNTER = re.compile(r"(.*/)?((num|total)_tokens|tokens/(total|trainable)|\w+_seen|total_flos|train_runtime|episode)")


@dataclass
class _Step:
    """The micro-batches so far."""

    loss: torch.Tensor | None = None
    size: int = 0
    tokens: int = 0
    batch: object = None
    outputs: object = None


class Callback(TrainerCallback):  # type: ignore[misc]
    """Has the trainer's hooks, and stands around three of its methods. Those take the `original` first."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.count_tokens: Callable[[], int] | None = None
        """The tokens so far, for a trainer whose batches do not show them."""
        self._training = False
        self._beginning: State | None = None  # of the call of `train` that is in progress
        self._restored: State | None = None  # of the checkpoint whose weights the model holds
        self._terms: set[str] = set()  # of the model's output
        self._step = _Step()
        self._first_epoch = 0
        self._epoch = 0
        self._batch_index = 0  # in that epoch, of the batch that comes next
        self._keep_state: Callable[[State], None] | None = None  # puts it into the trainer's
        self._summary: dict[str, object] = {}

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around `Trainer.train`."""
        self._training = True
        self._beginning = None
        try:
            yield
        finally:
            self._training = False

    @guarded
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Any, optimizer: object,
        **_: object,
    ) -> None:  # fmt: skip
        self._first_epoch = int((state.epoch or 0) + 1e-9)
        self._step = _Step()
        self._restored = None
        if self._beginning is not None:  # `auto_find_batch_size` tries a smaller batch
            self.driver.begin_again(self._beginning)
        else:
            if state.trial_name:
                self.driver.rename(state.trial_name)
            self.driver.begin(self._first_epoch, facts.state_to_resume(args, state), state.global_step)
            self._beginning = self.driver.state(on_disk=False)
        self.driver.hparams(facts.describe(args, state, model))
        self.driver.follow(model, optimizer, joins_equal_groups=True)
        if key := args.metric_for_best_model:
            self.driver.best(f"val/{key.removeprefix('eval_')}", "max" if args.greater_is_better else "min")
        self.driver.plan(state.max_steps - state.global_step)

    def training_step(
        self,
        original: Callable[..., torch.Tensor],
        model: torch.nn.Module,
        inputs: object,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        """Take each micro-batch's loss. Callbacks get none, and `on_log` a mean in which NaN has been replaced."""
        size = batch_size(inputs)
        self._begin_batch(inputs)
        with model.register_forward_hook(unless_compiling(functools.partial(self._forward, size))):
            loss = original(model, inputs, *args, **kwargs)
        self._end_batch(loss, inputs, size)
        return loss

    @guarded
    def _begin_batch(self, inputs: object) -> None:
        self.driver.begin_batch(self._first_epoch)
        self.driver.remember(inputs, self._epoch, self._batch_index)
        self._batch_index += 1

    @guarded
    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, train_dataloader: Any = None,
        **_: object,
    ) -> None:  # fmt: skip
        self._epoch = int((state.epoch or 0) + 1e-9)
        done = 0 if args.ignore_data_skip else (state.epoch or 0) - self._epoch  # a resume skips those batches
        self._batch_index = round(done * len(train_dataloader)) if done > 1e-9 and has_length(train_dataloader) else 0

    @guarded
    def _forward(self, size: int, module: object, inputs: object, outputs: object) -> None:
        if self.driver.traces_due():  # else logits would stay alive through the backward pass
            self._step.outputs = outputs
        if isinstance(outputs, Mapping):
            terms = {
                key: one for key, one in outputs.items() if key != "loss" and torch.is_tensor(one) and not one.ndim
            }
            self._terms.update(terms)
            self.driver.record(terms, TRAIN, size or 1)

    @guarded
    def _end_batch(self, loss: torch.Tensor, inputs: object, size: int) -> None:
        step = self._step
        share = loss.detach().float()  # the micro-batches' losses are scaled so that they sum to the step's
        step.loss = share if step.loss is None else step.loss + share
        step.size += size
        step.tokens += _tokens_in(inputs)
        step.batch = inputs

    @guarded
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        step = self._step
        self._step = _Step()
        self.driver.begin_batch()
        self.driver.record({"loss": step.loss}, TRAIN, step.size or 1)
        if args.include_num_input_tokens_seen not in (False, "no"):  # on every step, so that tokens can be an axis
            self.driver.record({"num_input_tokens_seen": state.num_input_tokens_seen}, _COUNTED)
        elif self.count_tokens is not None:
            self.driver.record({"input_tokens_seen": self.count_tokens()}, _COUNTED)
        elif step.tokens:
            self.driver.record({"input_tokens_seen": step.tokens}, _TOKENS)
        self.driver.end_batch(step.size, 1, step.batch, step.outputs)
        self._keep_state = functools.partial(facts.keep_state, args=args, state=state)
        self._keep_state(self.driver.state(on_disk=False))

    @guarded
    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        within_epoch = abs((state.epoch or 0) - round(state.epoch or 0)) > 1e-9
        self.driver.end_epoch(cut_short=within_epoch and control.should_training_stop)

    @guarded
    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.load_best_model_at_end:
            self.note_weights(state.best_model_checkpoint)

    def save_model(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Put the run on disk before a checkpoint's first file. `on_save` comes only after the last."""
        self._secure()
        return original(*args, **kwargs)

    @guarded
    def _secure(self) -> None:
        ours = self.driver.state()
        if self._keep_state is not None:
            self._keep_state(ours)

    def load_checkpoint(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        self.note_weights(args[0] if args else kwargs.get("resume_from_checkpoint"))
        return result

    @guarded
    def note_weights(self, checkpoint: object) -> None:
        """Until training begins, evaluations are of the checkpoint in this folder."""
        self._restored = facts.state_in(checkpoint)

    @guarded
    def on_log(self, *_: object, logs: Mapping[str, object], **__: object) -> None:
        values = {key: value for key, value in logs.items() if key not in _HAD_ALREADY}
        if "loss" in logs or not any(key.endswith("_samples_per_second") for key in values):
            self._logged(values)
        elif "total_flos" in values:  # training's last words
            self.driver.record(values, _TOTALS)
        else:
            self._summary = values  # an evaluation's

    def _logged(self, values: Mapping[str, object]) -> None:
        """A term of the model's output keeps its name, so the trainer's value of that name gets another."""
        named = {f"trainer/{key}" if key in self._terms else key: value for key, value in values.items()}
        counters = {key: named.pop(key) for key in list(named) if _COUNTER.fullmatch(key)}
        self.driver.record(named, _LOGGED)
        self.driver.record(counters, _COUNTED)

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
        self.driver.begin_evaluation(self._restored)
        self.driver.evaluated(values, Scope(phase, "point", shared=True))
        self.driver.end_evaluation()
        if not self._training:
            self.driver.finish()


def _tokens_in(inputs: object) -> int:
    """A batch's tokens, with padding, as the trainer counts by default. A shape waits for no device."""
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    return ids.numel() if isinstance(ids, torch.Tensor) else 0
