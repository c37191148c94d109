"""An Ignite `Engine`, with its evaluators."""

from __future__ import annotations

import copy
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import FastaiLRFinder

from unilog.driver import EPOCH, TRAIN, Driver, Scope, State, as_optimizers, batch_size, guarded

_KEY = "unilog"


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def _numbers_in(output: Mapping[str, object]) -> dict[str, object]:
    kept = {key: one for key, one in output.items() if isinstance(one, Mapping) or _is_number(one)}
    return {key: _numbers_in(one) if isinstance(one, Mapping) else one for key, one in kept.items()}


def _values_of(output: object) -> Mapping[str, object] | None:
    if isinstance(output, Mapping):
        return _numbers_in(output)
    return {"loss": output} if _is_number(output) else None


def _handlers(engine: Engine, event: Events) -> list[tuple[object, ...]]:
    """Each with its arguments. Ignite has no public way to list or order them."""
    handlers: list[tuple[object, ...]] = engine._event_handlers[event]  # noqa: SLF001
    return handlers


def _is_tuning(engine: Engine) -> bool:
    owners = (getattr(handler, "__self__", None) for handler, *_ in _handlers(engine, Events.STARTED))
    return any(isinstance(owner, FastaiLRFinder) for owner in owners)


def _add_first(engine: Engine, event: Events, handler: Callable[[Engine], None]) -> Callable[[], None]:
    """Ahead of the user's checkpoints and validation. Returns its undoing."""
    remove: Callable[[], None] = engine.add_event_handler(event, handler).remove
    handlers = _handlers(engine, event)
    handlers.insert(0, handlers.pop())
    return remove


def _note_monitors(driver: Driver, evaluator: Engine) -> None:
    """Ask for the best of each score. Only one from `get_default_score_fn`, or `score_name`, tells its metric."""
    for handlers in evaluator._event_handlers.values():  # noqa: SLF001  Ignite has no public list of them
        for wrapped, *_ in handlers:
            handler = inspect.unwrap(wrapped)
            score = getattr(handler, "score_function", None)
            if inspect.isfunction(score) and score.__code__.co_freevars == ("metric_name", "score_sign"):
                told = inspect.getclosurevars(score).nonlocals
                rises = (told["score_sign"] > 0) == (getattr(handler, "mode", "max") == "max")
                driver.best(f"val/{told['metric_name']}", "max" if rises else "min")


@dataclass(frozen=True)
class _Extras:
    model: object
    optimizer: object
    output: Callable[[object], object] | None


class _Training:
    def __init__(self, driver: Driver, extras: _Extras) -> None:
        self.driver = driver
        self.saved: State | None = None
        self.has_tuned = False  # so the next state to be loaded is the one from before
        self.running = False
        self._extras = extras
        self._metrics_before: dict[str, object] = {}
        self._unplanned_since: int | None = None  # an iteration, until it shows how many of them make a step

    @guarded
    def started(self, engine: Engine) -> None:
        state = engine.state
        saved = self.saved
        self.saved = None
        self.driver.begin(state.epoch, saved, 0 if self.driver.has_values else state.iteration)
        self.driver.hparams({"trainer": {"max_epochs": state.max_epochs, "epoch_length": state.epoch_length}})
        if self._extras.model is not None or self._extras.optimizer is not None:
            self.driver.follow(self._extras.model, self._extras.optimizer)
        self._unplanned_since = state.iteration

    @guarded
    def iteration_started(self, engine: Engine) -> None:
        state = engine.state
        self.driver.begin_batch()
        index = (state.iteration - 1) % state.epoch_length if state.epoch_length else state.iteration - 1
        self.driver.remember(state.batch, state.epoch - 1, index)

    @guarded
    def iteration_completed(self, engine: Engine) -> None:
        state = engine.state
        size = batch_size(state.batch)
        pick = self._extras.output
        output = pick(state.output) if pick else state.output
        values = output if pick and isinstance(output, Mapping) else _values_of(output)
        if values is not None:
            self.driver.record(values, TRAIN, size or 1)
        elif output is not None:
            message = (
                f"The engine's output is a {type(output).__name__}. Give attach an output= that picks the numbers."
            )
            self.driver.notices.problem("output", message)
        updated = self.driver.has_updated()
        self.driver.end_batch(size, int(updated), state.batch, state.output)
        if updated and self._unplanned_since is not None:
            total = getattr(state, "max_iters", None) or (state.max_epochs or 0) * (state.epoch_length or 0)
            self.driver.plan((total - state.iteration) // (state.iteration - self._unplanned_since))
            self._unplanned_since = None

    @guarded
    def epoch_completing(self, engine: Engine) -> None:
        self.driver.leave_step()
        self._metrics_before = dict(engine.state.metrics)

    @guarded
    def epoch_completed(self, engine: Engine) -> None:
        """Running averages are no epoch values, so only what was computed for this event counts."""
        fresh = {key: one for key, one in engine.state.metrics.items() if self._metrics_before.get(key) is not one}
        self.driver.end_epoch([(fresh, EPOCH, 1)])


class _Evaluations:
    def __init__(self, trainer: Engine, training: _Training) -> None:
        self.driver = training.driver
        self._trainer = trainer
        self._training = training
        self._iteration = 0
        self._loaders: list[object] = []  # that were evaluated on that iteration
        self._validated_on: set[int] = set()

    @guarded
    def completed(self, phase: str | None, evaluator: Engine) -> None:
        data = evaluator.state.dataloader
        phase = phase or self._phase_of(data)
        values = evaluator.state.metrics
        if phase is None and (number := self._loader_number(data)):
            values = {f"{key}/dataloader_idx_{number}": value for key, value in values.items()}
        self.driver.begin_evaluation(self._training.saved)
        _note_monitors(self.driver, evaluator)
        self.driver.evaluated(values, Scope(phase or "val", "point", shared=True))
        self.driver.end_evaluation()
        if not self._training.running:
            self.driver.finish()

    def _phase_of(self, data: object) -> str | None:
        """None for validation."""
        if data is not None and data is self._trainer.state.dataloader:
            return "train_eval"
        if self._training.running:
            self._validated_on.add(id(data))
        return "test" if self._validated_on and id(data) not in self._validated_on else None

    def _loader_number(self, data: object) -> int:
        """Results on different data are different series."""
        if self._iteration != self._trainer.state.iteration:
            self._iteration = self._trainer.state.iteration
            self._loaders = []
        if not any(data is other for other in self._loaders):
            self._loaders.append(data)
        return next(number for number, other in enumerate(self._loaders) if other is data)

    @guarded
    def batch_completed(self, evaluator: Engine) -> None:
        self.driver.val_batch([(_values_of(evaluator.state.output) or {}, 1)])


def hook(
    engine: Engine, driver: Driver, model: object = None, optimizer: object = None, evaluator: object = None,
    output: Callable[[object], object] | None = None,
) -> None:  # fmt: skip
    evaluators = evaluator if isinstance(evaluator, Mapping) else {} if evaluator is None else {None: evaluator}
    if not all(isinstance(one, Engine) for one in evaluators.values()):
        raise TypeError("evaluator= takes an Engine, or a dict from phases to engines such as {'val': evaluator}.")
    if driver.setup.watch is not None and model is None:
        raise TypeError("An Engine does not know its model. Give attach model= as well as watch=.")
    driver.drive(counts_updates=True)
    training = _Training(driver, _Extras(model, as_optimizers(optimizer) or None, output))
    driver.on_close(_add_first(engine, Events.STARTED, training.started))
    driver.on_close(_add_first(engine, Events.ITERATION_STARTED, training.iteration_started))
    driver.on_close(_add_first(engine, Events.ITERATION_COMPLETED, training.iteration_completed))
    driver.on_close(_add_first(engine, Events.EPOCH_COMPLETED, training.epoch_completing))
    evaluations = _Evaluations(engine, training)
    for phase, one in evaluators.items():
        driver.on_close(_add_first(one, Events.COMPLETED, functools.partial(evaluations.completed, phase)))
        if driver.keeps_val_batches and phase in (None, "val"):
            driver.on_close(_add_first(one, Events.ITERATION_COMPLETED, evaluations.batch_completed))
    _wrap_methods(engine, training)
    for one in (engine, *evaluators.values()):
        driver.hide_in_copies(one, ("run", "state_dict", "load_state_dict"), functools.partial(_users_handlers, one))


def _users_handlers(engine: Engine) -> dict[str, object]:
    def is_ours(handler: object) -> bool:
        return isinstance(getattr(getattr(handler, "func", handler), "__self__", None), _Training | _Evaluations)

    handlers = copy.copy(engine._event_handlers)  # noqa: SLF001
    handlers.update({event: [one for one in all_ if not is_ours(one[0])] for event, all_ in handlers.items()})
    return {"_event_handlers": handlers}


def _wrap_methods(engine: Engine, training: _Training) -> None:
    driver = training.driver
    run = engine.run
    save = engine.state_dict
    load = engine.load_state_dict

    @functools.wraps(run)
    def run_then_flush(*args: object, **kwargs: object) -> object:
        """A handler for exceptions would swallow them. The epoch's handler is added now, to come after all metrics."""
        if _is_tuning(engine):
            training.has_tuned = True
            with driver.pausing():
                return run(*args, **kwargs)
        with driver.finishing(), engine.add_event_handler(Events.EPOCH_COMPLETED, training.epoch_completed):
            training.running = True
            try:
                return run(*args, **kwargs)
            finally:
                training.running = False

    def state_dict() -> object:
        state = save()
        state[_KEY] = driver.state()
        return state

    def load_state_dict(state: Mapping[str, Any]) -> None:
        load(state)
        if not training.has_tuned:
            training.saved = state.get(_KEY)
        training.has_tuned = False

    driver.patch(engine, "run", run_then_flush)
    driver.patch(engine, "state_dict", state_dict)
    driver.patch(engine, "load_state_dict", load_state_dict)
