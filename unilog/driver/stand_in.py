"""Drives a run for code that was written for another logger, whose names and steps are kept as they are."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from unilog.backends import Backend
from unilog.distributed import launch
from unilog.journal.calls import Monitor, Scope
from unilog.journal.entries import Reducer, Repeats
from unilog.journal.folder import is_run
from unilog.journal.identity import Identity, Place
from unilog.journal.names import mode_of
from unilog.journal.summary import Summary
from unilog.run.api import Run, parts_of
from unilog.run.ending.outcome import Ending
from unilog.run.lifecycle import Lifecycle
from unilog.run.opener import fresh
from unilog.run.options import Options
from unilog.run.parts import Parts
from unilog.util.notices import Notices

_FREE_FLUSHES = 10
_FLUSH_EVERY = 30.0
_FLUSH_WAIT = 10.0


def has_run(options: Mapping[str, Any]) -> bool:
    """Whether the `id` among these options of `unilog.start` would continue a run."""
    chosen = _for_this_rank(_parsed((), options))
    return is_run(fresh(chosen).identity.folder(chosen.root))


def _parsed(backends: object, options: Mapping[str, Any]) -> Options:
    return Options.parse(backends, **{name: value for name, value in options.items() if name != "hparams"})


def _for_this_rank(options: Options) -> Options:
    """The options of this process's own run. Other loggers know no ranks: code makes one on any rank, or on each."""
    options = replace(options, merges_ranks=False)
    if rank := launch.own_rank():
        return replace(options, id=options.id and f"{options.id}-rank{rank}", tags={"rank": str(rank), **options.tags})
    return options


@dataclass(frozen=True)
class Past:
    """What earlier attempts have left in a run."""

    continued: bool = False
    next_step: int = 0
    values: Mapping[str, float] = field(default_factory=dict)
    """Each series' last."""
    hparams: Mapping[str, object] = field(default_factory=dict)
    curves: frozenset[str] = frozenset()
    """The series of which more than the last value counts."""


class StandInDriver:
    """What a stand-in logs through.

    Each name has its own steps, from 0 and in any order. No step takes a point back, and only windows merge.
    The step of a run that `start` made is the highest that has been given. Any other run's step is left alone, and
    of its ranks only the first is heard.
    """

    def __init__(self, run: Run, repeats: Repeats = "kept", owns: bool = False) -> None:
        self.run = run
        self.owns = owns
        self._scope = Scope(None, "step", shared=not owns, explicit=True, repeats=repeats)
        self._flushes = 0
        self._flushed_at = 0.0
        if owns:  # a rate that `watch` found would take the place of one that the user logs as train/lr
            self._life.recorder.keys.has_own_rate = True

    @classmethod
    def start(
        cls, backends: list[Backend], options: Mapping[str, Any], repeats: Repeats = "kept",
        tags: Mapping[str, str] | None = None, disabled: bool = False,
    ) -> StandInDriver:  # fmt: skip
        """Open a run with the `options` of `unilog.start`, and with further `tags`."""
        chosen = _parsed(backends, options)
        chosen = _for_this_rank(replace(chosen, tags={**(tags or {}), **chosen.tags}))
        parts = Parts.checked(chosen.turned_off() if disabled else chosen, options.get("hparams"))
        parts.life.open()
        return cls(Run(parts), repeats, owns=True)

    def reopened(self) -> StandInDriver:
        """A driver that continues this one's run, which has been closed."""
        parts = Parts.checked(replace(self._life.options, id=self.identity.id, project=self.identity.project))
        parts.life.open()
        return StandInDriver(Run(parts), self._scope.repeats or "kept", owns=True)

    @property
    def _life(self) -> Lifecycle:
        return parts_of(self.run).life

    @property
    def notices(self) -> Notices:
        return self._life.notices

    @property
    def identity(self) -> Identity:
        return self._life.identity

    @property
    def backends(self) -> list[Backend]:
        return self._life.options.backends

    @property
    def is_active(self) -> bool:
        """Whether the run takes calls."""
        return self._life.is_active

    @property
    def is_disabled(self) -> bool:
        return self._life.options.disabled

    @property
    def is_heard(self) -> bool:
        """Whether this process's values count."""
        return self.owns or not launch.own_rank()

    def past(self) -> Past:
        folder = self._life.folder
        if not is_run(folder) or len((summary := Summary.load(folder)).attempts) < (1 if self.is_disabled else 2):
            return Past()
        given = {name for name, series in summary.series.items() if "repeats" in series}
        values = {name: value for name, value in summary.last_values(folder).items() if name in given}
        curves = frozenset(name for name in given if summary.series[name]["reduce"] != "last")
        return Past(True, summary.step + 1 if given or summary.step else 0, values, summary.hparams, curves)

    def best(self, name: str, mode: str) -> None:
        """Add ``best/<name>`` for the series that `name`, a glob, means."""
        if self.is_active:
            self._life.recorder.event(functools.partial(Monitor, name=name, mode=mode_of(repr(name), mode)))

    def withdraw_from(self, step: int) -> None:
        """Take back what was logged once the run had reached `step`. What lies on step 0 stays."""
        if step <= self.run.step:
            self._life.open(Place(max(step - 1, 0)))

    def whole_step(self, step: Any) -> int:
        """The step without its fraction, as the other loggers store it."""
        if not 0 <= (whole := int(step)) < 2**53:
            raise ValueError(f"a step is at least 0, and cannot be {step!r}")
        if type(step) is not int and whole != float(step):
            message = f"Steps are whole numbers, so a value for step {float(step):g} lands on step {whole:,}."
            self.notices.warn("fraction", f"{message} To keep such points apart, count batches in place of epochs.")
        return whole

    def record(
        self, values: Mapping[str, object], step: object, when: float | None = None, reduce: Reducer | None = None
    ) -> None:
        """Log on `step`, or with None on the current one. `when` is in seconds since 1970. `reduce` is for windows."""
        if not self.is_heard:
            return
        if when is not None and not 0 <= (when := float(when)) < 2**37:
            raise ValueError(f"a time is in seconds since 1970, and cannot be {when!r}")
        recorder = self._life.recorder
        scope = self._scope if reduce is None else self._scope._replace(reduce=reduce)
        if step is None:
            recorder.record(values, scope._replace(explicit=False), when=when)
            return
        whole = self.whole_step(step)
        if self.owns:
            recorder.reach(whole)
        recorder.record(values, scope, step=whole, may_move=self.owns, when=when)

    def flush(self) -> None:
        """Deliver all so far, but not often: code that flushes on every step would wait, and cut every window."""
        self._flushes += 1
        if self.is_active and (self._flushes <= _FREE_FLUSHES or time.monotonic() - self._flushed_at > _FLUSH_EVERY):
            self._life.flush(_FLUSH_WAIT)
            self._flushed_at = time.monotonic()

    def close(self, failed: bool = False) -> None:
        """End the run, if it is this driver's own."""
        if self.owns and failed:
            self._life.close(Ending("failed"))
        elif self.owns:
            self.run.close()
