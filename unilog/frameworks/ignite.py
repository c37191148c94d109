"""An Ignite `Engine`, with its evaluators."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from unilog.frameworks.driver import EPOCH, Driver, Setup, batch_size, guarded, note_hparams, patch
from unilog.frameworks.torch import as_optimizers, follow
from unilog.journal.calls import TRAIN, Scope

_KEY = "unilog"


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def _numbers_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return {key: _numbers_in(one) if isinstance(one, Mapping) else one for key, one in output.items()
                if isinstance(one, Mapping) or _is_number(one)}  # fmt: skip
    return {"loss": output} if _is_number(output) else None


class _Handlers:
    def __init__(self, engine: Any, setup: Setup, model: Any, optimizer: Any, output: Any) -> None:
        self.run, self.driver = setup.run, Driver(setup, counts_updates=True)
        self.saved: Mapping[str, Any] | None = None
        self.training = False
        self._engine, self._model, self._optimizers, self._output = engine, model, as_optimizers(optimizer), output
        self._loaders: tuple[int, list[Any]] = (0, [])  # a step, and the data that was evaluated on it
        self._before: dict[str, Any] = {}
        self._validated_on: set[int] = set()

    def add(self, engine: Any, event: Any, handler: Callable[[Any], None], first: bool) -> Any:
        handle = engine.add_event_handler(event, handler)
        if first:  # ahead of the user's checkpoints and validation; Ignite has no public way to say so
            engine._event_handlers[event].insert(0, engine._event_handlers[event].pop())
        return handle

    @guarded
    def started(self, engine: Any) -> None:
        state, saved, self.saved = engine.state, self.saved, None
        self.driver.begin(state.epoch, saved, 0 if self.run._has_values else state.iteration)
        note_hparams(self.run, {"trainer": {"max_epochs": state.max_epochs, "epoch_length": state.epoch_length}})
        if self._model is not None or self._optimizers:
            follow(self.run, self._model, self._optimizers)
        if self._model is not None:
            self.driver.watch(self._model)
        self._total = getattr(state, "max_iters", None) or (state.max_epochs or 0) * (state.epoch_length or 0)
        self._planned_from: int | None = state.iteration

    @guarded
    def iteration_started(self, engine: Any) -> None:
        self.driver.begin_batch()

    @guarded
    def iteration_completed(self, engine: Any) -> None:
        state = engine.state
        size = batch_size(state.batch)
        output = self._output(state.output) if self._output else state.output
        values = output if self._output and isinstance(output, Mapping) else _numbers_in(output)
        if values is not None:
            self.run._record(values, TRAIN, size or 1)
        elif output is not None:
            message = (
                f"The engine's output is a {type(output).__name__}. Give attach an output= that picks the numbers."
            )
            self.run._notices.problem("output", message)
        updated = self.driver.has_updated()
        self.driver.end_batch(size, int(updated), state.batch, state.output)
        if updated and self._planned_from is not None:  # now it shows how many iterations make a step
            self.driver.plan((self._total - state.iteration) // (state.iteration - self._planned_from))
            self._planned_from = None

    @guarded
    def epoch_completing(self, engine: Any) -> None:
        self.driver.leave_step()
        self._before = dict(engine.state.metrics)

    @guarded
    def epoch_completed(self, engine: Any) -> None:
        """Running averages are no epoch values, so only what was computed for this event counts."""
        fresh = {key: value for key, value in engine.state.metrics.items() if self._before.get(key) is not value}
        self.run._record(_numbers_in(fresh), EPOCH)
        self.driver.end_epoch()

    @guarded
    def evaluated(self, phase: str | None, evaluator: Any) -> None:
        data = evaluator.state.dataloader
        if phase is None and data is not None and data is self._engine.state.dataloader:
            phase = "train_eval"
        elif phase is None and self.training:
            self._validated_on.add(id(data))
        elif phase is None and self._validated_on and id(data) not in self._validated_on:
            phase = "test"
        values = _numbers_in(evaluator.state.metrics)
        if phase is None and (number := self._loader_number(data)):
            values = {f"{key}/dataloader_idx_{number}": value for key, value in values.items()}
        self.driver.evaluated(values, Scope(phase or "val", "point", shared=True))
        if not self.training:
            self.driver.finish()

    def _loader_number(self, data: Any) -> int:
        """Results on different data must not be merged into one point."""
        if self._loaders[0] != self._engine.state.iteration:
            self._loaders = (self._engine.state.iteration, [])
        seen = self._loaders[1]
        if not any(data is other for other in seen):
            seen.append(data)
        return next(number for number, other in enumerate(seen) if other is data)

    @guarded
    def val_batch(self, evaluator: Any) -> None:
        self.run._record_val_batch(_numbers_in(evaluator.state.output) or {})


def hook(
    engine: Any, setup: Setup, model: Any = None, optimizer: Any = None, evaluator: Any = None, output: Any = None
) -> None:
    evaluators = evaluator if isinstance(evaluator, Mapping) else {} if evaluator is None else {None: evaluator}
    if not all(isinstance(one, Engine) for one in evaluators.values()):
        raise TypeError("evaluator= takes an Engine, or a dict from phases to engines such as {'val': evaluator}.")
    if setup.watch is not None and model is None:
        raise TypeError("An Engine does not know its model. Give attach model= as well as watch=.")
    ours, run = _Handlers(engine, setup, model, optimizer, output), setup.run
    handles = [
        ours.add(engine, Events.STARTED, ours.started, first=True),
        ours.add(engine, Events.ITERATION_STARTED, ours.iteration_started, first=True),
        ours.add(engine, Events.ITERATION_COMPLETED, ours.iteration_completed, first=True),
        ours.add(engine, Events.EPOCH_COMPLETED, ours.epoch_completing, first=True),
    ]
    for phase, one in evaluators.items():
        handles.append(ours.add(one, Events.COMPLETED, functools.partial(ours.evaluated, phase), first=True))
        if run._keeps_val_batches and phase in (None, "val"):
            handles.append(ours.add(one, Events.ITERATION_COMPLETED, ours.val_batch, first=True))
    run._on_close += [handle.remove for handle in handles]
    original, save, load = engine.run, engine.state_dict, engine.load_state_dict

    @functools.wraps(original)
    def run_then_flush(*args: Any, **kwargs: Any) -> Any:
        """A handler for exceptions would swallow them. The epoch's handler is added now, to come after all metrics."""
        with ours.driver.finishing(), ours.add(engine, Events.EPOCH_COMPLETED, ours.epoch_completed, first=False):
            ours.training = True
            try:
                return original(*args, **kwargs)
            finally:
                ours.training = False

    def state_dict() -> Any:
        state = save()
        state[_KEY] = ours.driver.state()
        return state

    def load_state_dict(state: Mapping[str, Any]) -> None:
        load(state)
        ours.saved = state.get(_KEY)

    patch(run, engine, "run", run_then_flush)
    patch(run, engine, "state_dict", state_dict)
    patch(run, engine, "load_state_dict", load_state_dict)
