"""Gives each fold or trial a run of its own, where one callback serves them all."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from unilog.driver.driver import Driver
from unilog.driver.setup import Setup


class RunPerFold:
    """`current` drives the fold in progress. Only one is open at a time, since they share their backends.

    `prepare` is called on each new driver. Models and trainers are held weakly.
    """

    def __init__(self, first: Driver, prepare: Callable[[Driver], object]) -> None:
        self.current = first
        self._prepare = prepare
        self._setup = first.setup
        self._stem: str | None = None
        self._count = 0
        self._owners: list[weakref.ref[object]] = []  # of the current run
        self._ended: weakref.WeakKeyDictionary[object, Setup] = weakref.WeakKeyDictionary()  # by model

    def __reduce__(self) -> tuple[object, ...]:
        """A worker process trains the current run."""
        return RunPerFold, (self.current, self._prepare)

    def train(self, model: object, *others: object) -> None:
        """Training begins from no checkpoint. It is the next fold unless `model` and the `others` are the same."""
        owners = (model, *others)
        is_new = any(known() is not one for known, one in zip(self._owners, owners, strict=False))
        is_used = self.current.is_open or not self.current.is_active  # a tuning pass leaves it unused
        if is_new and is_used:
            self._stem = self._stem or self.current.name
            group = self._setup.group or self._stem
            self.current.tag_at_close({"group": group})
            self._go_over(self._setup.sibling(f"{self._stem}-{self._count + 1}", group))
            self._count += 1
        self.resume(*owners)

    def resume(self, *owners: object) -> None:
        """Training goes on in the current run. The model comes first among the `owners`."""
        self._count = self._count or 1
        self._owners = [weakref.ref(owner) for owner in owners]
        self._ended.pop(owners[0], None)

    def train_trial(self, model: object, label: str, search: str) -> None:
        """A trial of the search called `search` begins. The first takes the run that was made with the callback."""
        given = self._setup.options
        group = self._setup.group or search
        name = f"{given.name or given.id or group}-{label}"
        if self._owners or not self.current.rename(name, group):
            self._go_over(self._setup.sibling(name, group))
        self.resume(model)

    def has_trained(self, model: object) -> bool:
        """Whether `model` is that of the current run."""
        return bool(self._owners) and self._owners[0]() is model

    def return_to(self, model: object) -> None:
        """If `model` is an earlier fold's, that fold's run is the current one again."""
        if (setup := self._ended.pop(model, None)) is not None:
            self._go_over(setup)
            self._owners[0] = weakref.ref(model)

    def _go_over(self, setup: Setup) -> None:
        if self._owners and (model := self._owners[0]()) is not None:
            self._ended[model] = self.current.setup_to_reopen()
        with self.current.notices.guard("Going over to the next fold's run"):
            self.current.abandon()
            self.current = Driver(setup)
            self._prepare(self.current)
