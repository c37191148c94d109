"""What a Hugging Face model, its arguments and its checkpoints show unasked."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from transformers import TrainerState, TrainingArguments, __version__

from unilog.driver import State

_KEY = "unilog"  # among a `TrainerState`'s stateful callbacks
_LABELS = ("id2label", "label2id")


def run_name(args: TrainingArguments) -> str | None:
    """The name that the user gave, if any. Before version 5, the output folder may stand in for none."""
    return None if __version__.startswith("4.") and args.run_name == args.output_dir else args.run_name


def describe(args: TrainingArguments, state: TrainerState, model: Any) -> dict[str, object]:
    arguments = args.to_dict()
    if args.auto_find_batch_size:
        arguments["per_device_train_batch_size"] = state.train_batch_size // max(args.n_gpu, 1)
    found = {"trainer": arguments, "model": _of_model(model), "peft": _of_adapters(model)}
    return {**(state.trial_params or {}), **{name: settings for name, settings in found.items() if settings}}


def _of_model(model: Any) -> dict[str, object]:
    config = getattr(model, "config", None)
    settings = config.to_diff_dict() if config is not None and hasattr(config, "to_diff_dict") else {}
    if name := getattr(config, "name_or_path", None):
        settings["name_or_path"] = name
    return {key: value for key, value in settings.items() if key not in _LABELS}


def _of_adapters(model: Any) -> dict[str, object]:
    """The settings of LoRA and its kin. Several adapters go by their names."""
    adapters = getattr(model, "peft_config", {})
    return {
        key if len(adapters) == 1 else f"{name}.{key}": value
        for name, config in adapters.items()
        for key, value in config.to_dict().items()
        if value is not None
    }


def keep_state(ours: State, args: TrainingArguments, state: TrainerState) -> None:
    """Put the run's state where the trainer's next checkpoint takes it from."""
    state.stateful_callbacks[_KEY] = {**ours, "run_name": run_name(args)}


def state_to_resume(args: TrainingArguments, state: TrainerState) -> State | None:
    """The run's state in the checkpoint that was loaded. One that could not store this `run_name` had the same."""
    saved: State | None = state.stateful_callbacks.get(_KEY) if state.global_step else None
    if saved and saved["name"] == saved["id"] and ("run_name" not in saved or args.run_name == args.output_dir):
        return {**saved, "name": run_name(args) or saved["name"]}
    return saved


def state_in(checkpoint: object) -> State | None:
    """The run's state in a checkpoint's folder, if that is one and has it."""
    if not checkpoint or not (file := Path(str(checkpoint), "trainer_state.json")).is_file():
        return None
    state: State | None = (json.loads(file.read_bytes()).get("stateful_callbacks") or {}).get(_KEY)
    return state
