"""The learning rates of a Keras model's optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from unilog.driver import Driver
from unilog.frameworks.keras.state import Variables, compiled, read_now

_SETTINGS = (("momentum", "momentum"), ("momentum", "beta_1"), ("weight_decay", "weight_decay"))


class Optimizer:
    """Reads one optimizer. Its public `learning_rate` and `iterations` cannot be read while JAX trains."""

    def __init__(self, optimizer: Any, suffix: str, variables: Variables) -> None:
        self.optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        self.suffix = suffix
        self._iterations = self.optimizer._iterations  # noqa: SLF001
        self._variables = variables
        self.group: int = self.optimizer.gradient_accumulation_steps or 1
        self.is_used = False
        """Whether it is known to have taken a batch of this `fit`."""
        self.taken = 0
        """Batches, in the last call that was waited for. A model with its own `train_step` may never use it."""
        self._first = self.count()
        self._batches = self._first  # when the batch began
        self._unread_rate = self._rate_finder()
        self._rate: object = None

    def count(self) -> int:
        """The batches that it has seen. Schedules move with these, not with updates."""
        return int(self._variables.read(self._iterations))

    def unread_count(self) -> object:
        return self._variables.unread(self._iterations)

    def unread_rate(self) -> object:
        """The rate of the coming batch."""
        return self._unread_rate()

    def _rate_finder(self) -> Callable[[], object]:
        rate = self.optimizer._learning_rate  # noqa: SLF001
        if isinstance(rate, keras.Variable):
            return lambda: self._variables.unread(rate)
        if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            return rate  # type: ignore[no-any-return]
        if keras.backend.backend() == "jax":
            schedule = compiled(rate.__call__)
            return lambda: schedule(self.unread_count())
        return lambda: rate(self._iterations)

    def begin_batch(self) -> None:
        self._batches = self.count()
        self._rate = read_now(self._unread_rate())

    def end_batch(self) -> None:
        count = self.count()
        self.is_used = count > self._first
        self.taken = max(count - self._batches, 0)

    def note_update(self, driver: Driver) -> None:
        if self.taken:
            driver.note_rate("lr" + self.suffix, self._rate)
            self.note_settings(driver)

    def note_settings(self, driver: Driver) -> None:
        for name, attribute in _SETTINGS:
            driver.note_setting(name + self.suffix, getattr(self.optimizer, attribute, None))

    def config(self) -> dict[str, Any]:
        return {**self.optimizer.get_config(), "name": type(self.optimizer).__name__}


def optimizers_of(model: Any, variables: Variables) -> list[Optimizer]:
    """The compiled one first, then those that are attributes, as in a GAN."""
    named = {id(model.optimizer): ("", model.optimizer)} if model.optimizer is not None else {}
    for name, value in vars(model).items():
        if isinstance(value, keras.optimizers.Optimizer):
            named.setdefault(id(value), (f"/{name}", value))
    return [Optimizer(optimizer, suffix, variables) for suffix, optimizer in named.values()]
