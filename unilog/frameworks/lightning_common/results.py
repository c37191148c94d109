"""Reads what a LightningModule logs.

No public hook gives only fresh values, or an epoch's values without computing them too early. So this file, and no
other, taps Lightning's private result collections. The tap only reads: it computes and resets nothing.
"""

# ruff: noqa: SLF001

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from unilog.driver import Scope, ScopeRole

Result = Any  # Lightning's _ResultMetric


class Logged(NamedTuple):
    name: str
    value: object
    scope: Scope
    weight: object = 1


@dataclass(slots=True)
class StepSeries:
    """What a result's step values have in common."""

    name: str
    scope: Scope
    is_loss: bool
    _cache: object = None  # a torchmetrics object's last result

    def value_of(self, result: Result, logged: Any) -> object:
        """None for a torchmetrics object that was only updated, not called."""
        if result.is_tensor:
            return result._forward_cache if self.scope.shared else logged
        earlier = self._cache
        self._cache = logged._forward_cache
        return None if self._cache is earlier else self._cache


class Tap:
    """Calls `logged` for each ``self.log``, and `ending` just before the loop's results are reset.

    It is silent while `callback` is not among the trainer's, since a tuner runs the loop without them.
    """

    def __init__(
        self, trainer: Any, callback: object, phase: str, logged: Callable[[Tap, Result, object, int], None],
        ending: Callable[[], None],
    ) -> None:  # fmt: skip
        self.phase = phase
        results = trainer._results
        self._results = results
        update = functools.partial(type(results).update_metrics, results)
        reset = functools.partial(type(results).reset, results)

        def update_metrics(key: str, value: object, batch_size: int) -> None:
            update(key, value, batch_size)
            if (result := results[key]).meta.logger and callback in trainer.callbacks:
                logged(self, result, value, batch_size)

        def reset_all(*args: object, **kwargs: object) -> None:
            if not args and not kwargs and callback in trainer.callbacks:
                ending()
            reset(*args, **kwargs)

        vars(results).update(update_metrics=update_metrics, reset=reset_all)
        self._series: dict[int, StepSeries] = {}

    def remove(self) -> None:
        for name in ("update_metrics", "reset"):
            vars(self._results).pop(name, None)

    def series_of(self, result: Result) -> StepSeries:
        """Lightning keeps each result for as long as its loop, and refuses to change how one is logged."""
        series = self._series.get(id(result))
        if series is None:
            role: ScopeRole = "point" if self.phase != "train" else "train" if result.is_tensor else "step"
            name = name_of(result)
            series = StepSeries(name, _scope_of(result, self.phase, role), is_loss="loss" in name.lower())
            self._series[id(result)] = series
        return series

    def epoch_values(self) -> Iterator[Logged]:
        """What Lightning has computed for the loop, each with its scope and its weight among ranks."""
        role: ScopeRole = "epoch" if self.phase == "train" else "point"
        for result in self._results.values():
            if result.meta.logger and result.meta.on_epoch and not result.has_reset and result._computed is not None:
                shared = _is_synced(result) if result.is_tensor else getattr(result.value, "sync_on_compute", True)
                scope = _scope_of(result, self.phase, role)._replace(shared=shared)
                yield Logged(name_of(result), result._computed, scope, getattr(result, "cumulated_batch_size", 1))


def name_of(result: Result) -> str:
    meta = result.meta
    numbered = meta.add_dataloader_idx and meta.dataloader_idx is not None
    return f"{meta.name}/dataloader_idx_{meta.dataloader_idx}" if numbered else str(meta.name)


def _is_synced(result: Result) -> bool:
    return bool(result.meta.sync.should and not result.meta.sync.rank_zero_only)


def _scope_of(result: Result, phase: str, role: ScopeRole) -> Scope:
    reducer = result.meta.reduce_fx.__name__
    return Scope(phase, role, None if reducer == "mean" else reducer, _is_synced(result) and result.is_tensor)


def steps_taken(trainer: Any) -> int:
    """The axis of Lightning's own loggers. `global_step` counts each optimizer's steps."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)
