"""A bare torch module: a plain loop, with its hyperparameters, learning rates and probes found unasked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from unilog.api import Run
from unilog.frameworks.driver import Setup, note_hparams
from unilog.probes.rates import optimizer_labels

_SWITCHES = ("foreach", "fused", "capturable", "differentiable", "params")  # they say how, not what


def hook(model: Any, setup: Setup, optimizer: Any = None) -> None:
    optimizers = as_optimizers(optimizer)
    setup.run._start()
    follow(setup.run, model, optimizers)
    setup.add_watch(model)
    setup.add_traces()


def as_optimizers(given: Any) -> list[Any]:
    """One optimizer or several, without the wrappers of Accelerate and Lightning."""
    if isinstance(given, Mapping):
        given = list(given.values())
    optimizers = []
    for optimizer in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = optimizer.optimizer
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer= takes a torch optimizer or a list of them, not a {type(optimizer).__name__}.")
        optimizers.append(optimizer)
    return optimizers


def follow(run: Run, model: Any, optimizers: Sequence[Any]) -> None:
    run._probes.follow(model, optimizers)
    config: dict[str, Any] = {}
    if model is not None:
        parameters = [one for one in model.parameters() if not torch.nn.parameter.is_lazy(one)]
        config["model"] = {
            "parameters": sum(one.numel() for one in parameters),
            "trainable_parameters": sum(one.numel() for one in parameters if one.requires_grad),
        }
    for label, optimizer in zip(optimizer_labels(optimizers), optimizers, strict=True):
        config[f"optimizer.{label}".rstrip(".")] = {"name": type(optimizer).__name__, **_settings(optimizer)}
    note_hparams(run, config)


def _settings(optimizer: Any) -> dict[str, Any]:
    """As the optimizer was set up, before a scheduler moved it. Where groups differ, one value for each."""
    settings = {}
    for key, default in getattr(optimizer, "defaults", {}).items():
        if key not in _SWITCHES:
            values = [group.get(f"initial_{key}", group.get(key, default)) for group in optimizer.param_groups]
            settings[key] = values if len(set(map(str, values))) > 1 else values[0]
    return settings
