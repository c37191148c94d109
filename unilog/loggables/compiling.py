"""Keeps `torch.compile` from tracing logging code, without importing torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


def in_compiled_call() -> bool:
    """Whether `torch.compile` is at work, even in a frame that it has skipped, whose calls it would still trace."""
    frames = sys.modules.get("torch._C._dynamo.eval_frame")
    if frames is None or (tracer := frames.set_eval_frame(None)) is None:
        return False
    frames.set_eval_frame(tracer)  # get_eval_frame_callback would be simpler, but miscounts references in torch 2.6
    return True


def untraced(function: F) -> F:
    """The public ``torch.compiler.disable`` cannot be called from within a compiled call."""
    disabled: F = sys.modules["torch"]._disable_dynamo(function)  # noqa: SLF001
    return disabled


# The mark that ``torch.compiler.disable`` leaves. Tracing these two would walk sys.modules, and fail if another
# thread imported something meanwhile.
for _function in (in_compiled_call, untraced):
    vars(_function)["_torchdynamo_disable"] = True
