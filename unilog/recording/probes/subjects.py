"""A watched model's weights, gradients and layers, whichever library it is built with."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from unilog.loggables.shares import is_dtensor

_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def is_keras(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("keras"), "Model", ()))


def is_module(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ()))


def make_readable(model: Any) -> None:
    """During `fit`, Keras on JAX keeps the variables outside the model."""
    if is_keras(model) and getattr(model, "_jax_state", None):
        model.jax_state_sync()


def subject_of(model: object) -> TorchSubject | KerasSubject:
    if is_keras(model):
        return KerasSubject(model)
    if is_module(model):
        return TorchSubject(model)
    raise TypeError(f"watch takes a torch module or a Keras model, not a {type(model).__name__}.")


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class TorchSubject:
    def __init__(self, model: Any) -> None:
        parallel = sys.modules["torch.nn"].parallel
        self.model = (
            model.module if isinstance(model, parallel.DistributedDataParallel | parallel.DataParallel) else model
        )

    def weights(self) -> Iterator[tuple[str, Any]]:
        lazy = sys.modules["torch.nn"].parameter.is_lazy
        return ((_plain(name), value) for name, value in self.model.named_parameters() if not lazy(value))

    def layers(self) -> Iterator[tuple[str, Any]]:
        for name, module in self.model.named_modules():
            if name and (not any(True for _ in module.children()) or any(True for _ in module.parameters(False))):
                yield _plain(name), module
        if not any(True for _ in self.model.children()):
            yield type(self.model).__name__, self.model

    def is_sharded(self) -> bool:
        """Whether its gradients are DTensors. FSDP2 swaps its parameters for plain ones during a pass."""
        sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        modules = self.model.modules()
        return any(isinstance(one, sharded) for one in modules) or any(map(is_dtensor, self.model.parameters()))

    def hides_shards(self) -> bool:
        """Whether its gradients are parts that look like wholes, as under the first FSDP."""
        wrapper: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
        strategies = (one.sharding_strategy for one in self.model.modules() if isinstance(one, wrapper))
        return any(strategy.name != "NO_SHARD" for strategy in strategies)

    def lacks(self, what: str) -> str | None:
        """Why `what` cannot be had, if so."""
        if what == "activations":
            for module in self.model.modules():
                if hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None):
                    return "the model is compiled"
                if isinstance(module, sys.modules["torch.jit"].ScriptModule):
                    return "the model is scripted"
        return None


class KerasSubject:
    def __init__(self, model: Any) -> None:
        self.model = model

    def weights(self) -> Iterator[tuple[str, Any]]:
        make_readable(self.model)
        seen = set()
        for number, variable in enumerate(self.model.trainable_variables):
            name = variable.path.removeprefix(f"{self.model.name}/")
            yield (f"{name}_{number}" if name in seen else name), variable.value
            seen.add(name)

    def layers(self) -> Iterator[tuple[str, Any]]:
        return ((layer.name, layer) for layer in self.model.layers)

    def is_sharded(self) -> bool:
        return False

    def hides_shards(self) -> bool:
        return False

    def lacks(self, what: str) -> str | None:
        backend = sys.modules["keras"].backend.backend()
        optimizer = getattr(self.model, "optimizer", None)
        if what == "weights":
            return None
        if backend != "torch":
            return f"Keras on {backend} keeps them inside its compiled step"
        if getattr(self.model, "jit_compile", False) is True:
            return "the model is compiled with jit_compile"
        if what == "gradients" and hasattr(optimizer, "inner_optimizer"):
            return "Keras unscales them inside its LossScaleOptimizer"
        if what == "gradients" and getattr(optimizer, "gradient_accumulation_steps", None):
            return "Keras accumulates them inside its optimizer"
        return None
