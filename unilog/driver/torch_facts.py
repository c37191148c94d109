"""The hyperparameters that a torch model and its optimizers show unasked."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from unilog.recording.probes.rates import Optimizer, optimizer_labels

_SWITCHES = ("foreach", "fused", "capturable", "differentiable", "params")  # they say how, not what


def as_optimizers(given: Any) -> list[Optimizer]:
    """One optimizer or several, without the wrappers of Accelerate and Lightning."""
    if isinstance(given, Mapping):
        given = list(given.values())
    optimizers = []
    for optimizer in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        while isinstance(getattr(optimizer, "optimizer", None), sys.modules["torch.optim"].Optimizer):
            optimizer = optimizer.optimizer
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer= takes a torch optimizer or a list of them, not a {type(optimizer).__name__}.")
        optimizers.append(optimizer)
    return optimizers


def describe(model: Any, optimizers: Sequence[Optimizer]) -> dict[str, object]:
    config: dict[str, object] = {}
    if model is not None:
        is_lazy = sys.modules["torch.nn"].parameter.is_lazy
        parameters = [one for one in model.parameters() if not is_lazy(one)]
        config["model"] = {
            "parameters": sum(one.numel() for one in parameters),
            "trainable_parameters": sum(one.numel() for one in parameters if one.requires_grad),
        }
    for label, optimizer in zip(optimizer_labels(optimizers), optimizers, strict=True):
        config[f"optimizer.{label}".rstrip(".")] = {"name": type(optimizer).__name__, **_settings(optimizer)}
    return config


def _settings(optimizer: Optimizer) -> dict[str, object]:
    """As the optimizer was set up, before a scheduler moved it. Where groups differ, one value for each."""
    settings = {}
    for key, default in getattr(optimizer, "defaults", {}).items():
        if key not in _SWITCHES:
            values = [group.get(f"initial_{key}", group.get(key, default)) for group in optimizer.param_groups]
            settings[key] = values if len(set(map(str, values))) > 1 else values[0]
    return settings
