"""Moves the step with a torch loop's weight updates, where no framework's hook says when a batch begins and ends."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from unilog.driver.driver import Driver
from unilog.driver.hooks import guarded
from unilog.recording.probes.rates import Optimizer, parameters_of
from unilog.recording.probes.updates import optimizer_hooks, unless_compiling


class UpdateSteps:
    """A step begins when the trained weights are used in training, and ends once each optimizer has made an update.

    So values land on it whether they are logged before the update or after. An optimizer's second update is the next
    step, even if another has had none.
    """

    def __init__(self, driver: Driver, optimizers: Sequence[Optimizer]) -> None:
        self.driver = driver
        self._parts = [parameters_of(optimizer) for optimizer in optimizers]
        self._numbers: WeakKeyDictionary[Optimizer, int | None] = WeakKeyDictionary(zip(optimizers, count()))
        self._updated: set[int] = set()
        self._updating: Optimizer | None = None  # one that wraps another makes a single update with it
        self._unhook: Callable[[], None] = lambda: None
        driver.drive(guesses_steps=True)
        driver.on_close(self.stop)
        optimizer_hooks.add(self)
        self._await_forward()

    def stop(self) -> None:
        self._unhook()
        optimizer_hooks.remove(self)
        self.driver.leave_step()

    def _await_forward(self) -> None:
        """The hook is global, so it is there only from one step's end to the next one's beginning."""
        modules = sys.modules["torch.nn.modules.module"]
        self._unhook = modules.register_module_forward_pre_hook(unless_compiling(self._forward)).remove

    @guarded
    def _forward(self, module: Any, inputs: object) -> None:
        trains = module.training and sys.modules["torch"].is_grad_enabled()
        if trains and any(id(parameter) in part for parameter in module.parameters() for part in self._parts):
            self._begin_step()

    def _begin_step(self) -> None:
        self._unhook()
        if not self.driver.is_open:
            self.driver.begin(0, has_end=False)
        self.driver.begin_batch()

    def _end_step(self) -> None:
        self._updated = set()
        self.driver.end_batch(0, 1)
        self._await_forward()

    def _number_of(self, optimizer: Optimizer) -> int | None:
        """Which of the followed optimizers it is, or has taken the place of."""
        if optimizer not in self._numbers:
            owned = parameters_of(optimizer)
            self._numbers[optimizer] = next((number for number, part in enumerate(self._parts) if owned & part), None)
        return self._numbers[optimizer]

    @guarded
    def before_update(self, optimizer: Optimizer) -> None:
        if self._updating is None and (number := self._number_of(optimizer)) is not None:
            self._updating = optimizer
            if number in self._updated:
                self._end_step()
            self._begin_step()
            self._updated.add(number)

    @guarded
    def after_update(self, optimizer: Optimizer) -> None:
        if optimizer is self._updating:
            self._updating = None
            if len(self._updated) == len(self._parts):
                self._end_step()
