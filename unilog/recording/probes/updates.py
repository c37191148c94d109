"""Hears of updates and forward passes. The hooks are global, so no model or optimizer holds anything of ours."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from unilog.recording.probes.rates import Optimizer

GradientReader = Callable[[Optimizer], None]


class UpdateListener(Protocol):
    def before_update(self, optimizer: Optimizer) -> GradientReader | None:
        """May return a function to call once the update's gradients exist."""

    def after_update(self, optimizer: Optimizer) -> None: ...


class _OptimizerHooks:
    """One pair of hooks serves all runs, and holds them weakly, so that it keeps no trainer alive.

    torch goes through its hooks without a copy, so they are only ever removed on the thread that added them.
    """

    def __init__(self) -> None:
        self._listeners: list[weakref.ref[UpdateListener]] = []
        self._handles: list[Any] = []
        self._thread: threading.Thread | None = None

    def add(self, listener: UpdateListener) -> None:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        self._listeners = [*self._others(listener), weakref.ref(listener)]
        self._thread = threading.current_thread()
        self._handles = self._handles or [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after)),
        ]

    def remove(self, listener: UpdateListener) -> None:
        self._listeners = self._others(listener)
        if not self._listeners and threading.current_thread() is self._thread:
            while self._handles:
                self._handles.pop().remove()

    def _others(self, listener: UpdateListener) -> list[weakref.ref[UpdateListener]]:
        return [other for other in self._listeners if other() not in (None, listener)]

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        readers = []
        for reference in self._listeners:
            if (listener := reference()) is not None and (reader := listener.before_update(optimizer)) is not None:
                readers.append(reader)
        if not readers:
            return None

        def read() -> None:
            while readers:  # only once, though L-BFGS calls its closure again for each trial point
                readers.pop()(optimizer)

        closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)
        if closure is None:
            read()
            return None

        def closure_then_read() -> object:
            loss = closure()
            read()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_then_read}
        return (args[0], closure_then_read, *args[2:]), kwargs

    def _after(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        for reference in self._listeners:
            if (listener := reference()) is not None:
                listener.after_update(optimizer)


optimizer_hooks = _OptimizerHooks()


def hook_forwards(model: Any, heard: Callable[[], None]) -> Callable[[], None]:
    """Call `heard` when `model` runs. Not for a compiled one, which warns about global hooks."""
    import torch

    if any(hasattr(module, "_orig_mod") for module in model.modules()):
        return lambda: None
    hook = unless_compiling(lambda module, args: heard() if module is model else None)
    remove: Callable[[], None] = torch.nn.modules.module.register_module_forward_pre_hook(hook).remove
    return remove


def unless_compiling(hook: Callable[..., None]) -> Callable[..., None]:
    import torch

    return lambda *args: None if torch.compiler.is_compiling() else hook(*args)
