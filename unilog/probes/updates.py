"""Hears of updates and forward passes. The hooks are global, so no model or optimizer holds anything of ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Listener = Callable[[Any], None]


def hook_optimizers(before: Callable[[Any], Listener | None], after: Listener) -> Callable[[], None]:
    """`before` may return a function to call once the update's gradients exist. Returns what removes the hooks."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    def pre(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        read_gradients = before(optimizer)
        if read_gradients is None:
            return None
        closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)
        if closure is None:
            return read_gradients(optimizer)
        unread = [read_gradients]

        def closure_then_read() -> Any:
            loss = closure()
            if unread:  # L-BFGS calls it again for each trial point
                unread.pop()(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_then_read}
        return (args[0], closure_then_read, *args[2:]), kwargs

    handles = [
        register_optimizer_step_pre_hook(torch.compiler.disable(pre)),
        register_optimizer_step_post_hook(torch.compiler.disable(lambda optimizer, args, kwargs: after(optimizer))),
    ]

    def remove() -> None:
        for handle in handles:
            handle.remove()

    return remove


def hook_forwards(model: Any, heard: Callable[[], None]) -> Callable[[], None]:
    """Call `heard` when `model` runs. Not for a compiled one, which warns about global hooks."""
    import torch

    if any(hasattr(module, "_orig_mod") for module in model.modules()):
        return lambda: None
    hook = unless_compiling(lambda module, args: heard() if module is model else None)
    return torch.nn.modules.module.register_module_forward_pre_hook(hook).remove  # type: ignore[no-any-return]


def unless_compiling(hook: Callable[..., None]) -> Callable[..., None]:
    import torch

    return lambda *args: None if torch.compiler.is_compiling() else hook(*args)
