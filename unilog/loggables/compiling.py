"""Keeps `torch.compile` from tracing logging code, without importing torch."""

from __future__ import annotations

import sys
from typing import Any


def in_compiled_call() -> bool:
    """Also true in a frame that the compiler has skipped, since it would still trace what that frame calls."""
    frames = sys.modules.get("torch._C._dynamo.eval_frame")
    return frames is not None and bool(getattr(frames, "get_eval_frame_callback", bool)())


def untraced(function: Any) -> Any:
    """The public ``torch.compiler.disable`` cannot be called from within a compiled call."""
    return sys.modules["torch"]._disable_dynamo(function)


# The mark that ``torch.compiler.disable`` leaves. Tracing these two would walk sys.modules, and fail if another
# thread imported something meanwhile.
for _function in (in_compiled_call, untraced):
    vars(_function)["_torchdynamo_disable"] = True
