"""What TRL's trainers give only to the trackers that they know by name: completions, timings and tokens.

No callback hears of these, so this reads the trainer's ``_logs`` and stands around ``ProfilingContext._log_metrics``.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from transformers import Trainer, TrainerCallback

from unilog.driver import Driver, Scope, guarded
from unilog.frameworks.transformers.adapter import Callback
from unilog.loggables import Table

_TIMINGS = Scope(None, "step", shared=True)
_followed: weakref.WeakSet[Extras] = weakref.WeakSet()


class Extras(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Trainer, callback: Callback) -> None:
        self._trainer = weakref.ref(trainer)
        self._callback = callback

    @property
    def driver(self) -> Driver:
        return self._callback.driver

    def tokens(self) -> int:
        """Prompts and completions, which a trainer that generates counts itself."""
        trainer: Any = self._trainer()
        return int(trainer.state.num_input_tokens_seen)

    @guarded
    def on_log(self, *_: object, logs: Mapping[str, object], **__: object) -> None:
        trainer: Any = self._trainer()
        found = getattr(trainer, "_logs", None)
        if found and getattr(trainer, "log_completions", False) and found.get("prompt") and "train_runtime" not in logs:
            phase = "val" if any(key.startswith("eval_") for key in logs) else "train"
            table = _completions(found, getattr(trainer, "log_unique_prompts", False))
            self.driver.record({"completions": table}, Scope(phase, "point", shared=True))

    @guarded
    def timed(self, context: Any, seconds: float) -> None:
        trainer = self._trainer()
        if trainer is not None and context.report_to is trainer.args.report_to and context.is_main_process:
            self.driver.record({f"{context.metric_prefix}: {context.name}": seconds}, _TIMINGS)


def _completions(found: Mapping[str, Any], only_unique: bool) -> Table:
    columns = {
        "prompt": list(map(_text, found["prompt"])),
        "completion": list(map(_text, found["completion"])),
        **found.get("rewards", {}),
        **found.get("extra", {}),
        **({"advantage": found["advantages"]} if "advantages" in found else {}),
        **({"image": [one[0] if one else None for one in found["images"]]} if found.get("images") else {}),
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False)]
    return Table(list({row["prompt"]: row for row in reversed(rows)}.values())[::-1] if only_unique else rows)


def _text(given: Any) -> str:
    """A text, or a conversation with a line for each turn."""
    if isinstance(given, list):
        return "\n".join(filter(None, map(_text, given)))
    if isinstance(given, Mapping):
        return (
            f"{given['role']}: {_text(given.get('content') or '')}" if "role" in given else str(given.get("text", ""))
        )
    return str(given)


def follow(trainer: Trainer, callback: Callback) -> None:
    """It does nothing for a trainer that is not TRL's."""
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return
    extras = Extras(trainer, callback)
    trainer.callback_handler.callbacks = [*trainer.callback_handler.callbacks, extras]
    callback.driver.on_close(lambda: trainer.remove_callback(extras))
    if hasattr(trainer, "_generate_and_score_completions"):
        callback.count_tokens = extras.tokens
    if (profiling := sys.modules.get("trl.extras.profiling")) is not None:
        _hear_timings(profiling)
        _followed.add(extras)


@functools.cache
def _hear_timings(profiling: ModuleType) -> None:
    context = getattr(profiling, "ProfilingContext", None)
    if context is None or (original := vars(context).get("_log_metrics")) is None:
        return

    def log_metrics(self: object, duration: float) -> None:
        original(self, duration)
        for extras in list(_followed):
            extras.timed(self, duration)

    context._log_metrics = log_metrics  # noqa: SLF001
