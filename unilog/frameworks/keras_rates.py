"""The learning rates of a Keras model's optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from unilog.driver import Driver
from unilog.frameworks.keras_state import Variables, as_number

_SETTINGS = (("momentum", "momentum"), ("momentum", "beta_1"), ("weight_decay", "weight_decay"))


class Optimizer:
    """Its public `learning_rate` and `iterations` cannot be read while JAX trains."""

    def __init__(self, optimizer: Any, suffix: str, variables: Variables) -> None:
        self.optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        self.suffix = suffix
        self._iterations = self.optimizer._iterations  # noqa: SLF001
        self._variables = variables
        self.group: int = self.optimizer.gradient_accumulation_steps or 1
        self.batches = self.count()  # that it has seen; schedules move with these, not with updates
        self._read_rate = self._rate_reader()
        self._rate: object = None

    def count(self) -> int:
        return int(self._variables.read(self._iterations))

    def _rate_reader(self) -> Callable[[], object]:
        rate = self.optimizer._learning_rate  # noqa: SLF001
        if isinstance(rate, keras.Variable):
            return lambda: self._variables.read(rate)
        if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            return lambda: as_number(rate())
        if keras.backend.backend() == "jax":
            import jax

            compiled = jax.jit(rate.__call__)
            return lambda: float(compiled(np.int32(self.batches)))
        return lambda: rate(self._iterations)

    def begin_batch(self) -> None:
        self._rate = self._read_rate()

    def end_batch(self, driver: Driver) -> int:
        """How many batches it took. A model with its own `train_step` may never use the one it was compiled with."""
        before = self.batches
        self.batches = self.count()
        if self.batches > before:
            settings = [(name + self.suffix, getattr(self.optimizer, attribute, None)) for name, attribute in _SETTINGS]
            driver.note_update("lr" + self.suffix, self._rate, settings)
        return max(self.batches - before, 0)

    def config(self) -> dict[str, Any]:
        return {**self.optimizer.get_config(), "name": type(self.optimizer).__name__}


def optimizers_of(model: Any, variables: Variables) -> list[Optimizer]:
    """The compiled one first, then those that are attributes, as in a GAN."""
    named = {id(model.optimizer): ("", model.optimizer)} if model.optimizer is not None else {}
    for name, value in vars(model).items():
        if isinstance(value, keras.optimizers.Optimizer):
            named.setdefault(id(value), (f"/{name}", value))
    return [Optimizer(optimizer, suffix, variables) for suffix, optimizer in named.values()]
