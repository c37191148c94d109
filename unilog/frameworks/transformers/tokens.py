"""Logs a Hugging Face `Trainer`'s count of tokens on every step, so that it can be an axis."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from transformers import TrainerState, TrainingArguments

from unilog.driver import Driver, Scope

_THEIRS = Scope("train", "step", "last", shared=True)
_OURS = Scope("train", "step", "total")


def tokens_in(inputs: object) -> int:
    """With padding, as the trainer counts by default. It takes only a shape, so it waits for no device."""
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    return ids.numel() if isinstance(ids, torch.Tensor) else 0


def record_tokens(driver: Driver, args: TrainingArguments, state: TrainerState, in_step: int) -> None:
    """The trainer's own count where it keeps one, and else a total of this rank's `in_step` and the others'."""
    if args.include_num_input_tokens_seen not in (False, "no"):
        driver.record({"num_input_tokens_seen": state.num_input_tokens_seen}, _THEIRS)
    elif in_step:
        driver.record({"input_tokens_seen": in_step}, _OURS)
