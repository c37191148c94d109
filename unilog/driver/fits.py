"""Gives each fit a run of its own, where a search copies the model or callback into threads and processes."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from unilog.driver.driver import Driver
from unilog.driver.setup import Setup
from unilog.loggables.hparams import flatten


@dataclass(frozen=True)
class _Family:
    """What a copy needs to make a run, in any process."""

    setup: Setup
    stem: str
    project: str

    @property
    def group(self) -> str:
        return self.setup.group or self.stem

    def member(self, label: object) -> Driver:
        driver = Driver(_with_own_backends(self.setup).sibling(f"{self.stem}-{label}", self.group))
        driver.suggest_project(self.project)
        return driver


class RunPerFit:
    """The runs of one model or callback.

    The original's first fit takes the run that the user holds, and its latest run stays open. A copy has a run only
    while it is being fitted. `attached` says that the user has no way to the later runs: the first then stays open,
    and closing it closes them.
    """

    def __init__(self, family: _Family, first: Driver | None, is_copy: bool, attached: bool = False) -> None:
        self.is_copy = is_copy
        self.count = 0
        """How many runs have been trained through this."""
        self._family = family
        self._first = first
        self._attached = attached
        self._current = None if is_copy else first
        self._fitting_thread: int | None = None
        self._lock = threading.RLock()

    @classmethod
    def attached_to(cls, first: Driver) -> RunPerFit:
        fits = cls(_family_of(first), first, is_copy=False, attached=True)
        first.on_close(fits._close_current)
        return fits

    @classmethod
    def of(cls, backends: object, options: Mapping[str, Any]) -> RunPerFit:
        """For a callback that takes the arguments of `attach`, and that `attach` itself gives its fits."""
        if isinstance(backends, RunPerFit):
            return backends
        first = Driver.of(backends, options)
        return cls(_family_of(first), first, is_copy=False)

    @property
    def current(self) -> Driver:
        """Of the latest fit, or of the first to come."""
        if self._current is None:
            self._current = self._next_run()
        return self._current

    @property
    def is_detached(self) -> bool:
        return self._attached and self._first is not None and not self._first.is_active

    def copy(self) -> RunPerFit:
        self._give_way()
        return RunPerFit(self._family, self._first, is_copy=True, attached=self._attached)

    def __reduce__(self) -> tuple[object, ...]:
        self._give_way()
        return RunPerFit, (self._family, None, True)

    def _give_way(self) -> None:
        """If only copies are fitted, the original leaves no empty run among theirs."""
        if self._first is not None and not self._first.is_open:
            self._first.finish()

    def begin(self, goes_on: bool) -> Driver:
        """The driver for a fit that begins now. With `goes_on`, it trains the latest fit's model further."""
        with self._lock:
            if self._fitting_thread not in (None, threading.get_ident()):
                return self._next_run(is_copy=True)
            self._fitting_thread = threading.get_ident()
            return self._run_for(goes_on)

    def _run_for(self, goes_on: bool) -> Driver:
        driver = self.current
        if driver.is_active and (goes_on or not self.count or not driver.run.step):
            self.count = self.count or 1
            return driver
        self.count += 1
        driver = self._next_run()
        self._close_current()
        self._current = driver
        if driver.is_active and not self.is_copy:
            driver.notices.emit(logging.INFO, f"This is another fit, so it is a run of its own: {driver.name}.")
        return driver

    def _next_run(self, is_copy: bool = False) -> Driver:
        """Copies know nothing of each other, so they cannot be numbered."""
        if self._first is not None:
            self._first.tag_at_close({"group": self._family.group})
        return self._family.member(secrets.token_hex(3) if is_copy or self.is_copy else self.count)

    def _close_current(self) -> None:
        if self._current is not None and not (self._attached and self._current is self._first):
            self._current.abandon()

    def end(self, driver: Driver, error: BaseException | None) -> None:
        """The fit that `begin` gave `driver` is over."""
        if driver is self._current:
            self._fitting_thread = None
        driver.finish(error)
        if self.is_copy or driver is not self._current:
            driver.abandon()


def _family_of(first: Driver) -> _Family:
    setup = first.setup
    plain = None if setup.hparams is None else flatten(setup.hparams)  # a config object may not pickle
    project = first.setup_to_reopen().options.project
    return _Family(replace(_with_own_backends(setup), hparams=plain), first.name, str(project))


def _with_own_backends(setup: Setup) -> Setup:
    """An open backend holds the state of one run."""
    backends = [backend.model_copy() for backend in setup.options.backends]
    return replace(setup, options=replace(setup.options, backends=backends))
