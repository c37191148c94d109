"""Drives a run for code that was written for another logger, whose names and steps are kept as they are."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unilog.api import Run, parts_of
from unilog.backends import Backend
from unilog.backends.registry import build
from unilog.distributed import launch
from unilog.driver.setup import Setup
from unilog.journal.calls import Scope
from unilog.journal.entries import Repeats
from unilog.journal.identity import Place
from unilog.parts import Parts
from unilog.run.outcome import Ending
from unilog.util.notices import Notices

_FREE_FLUSHES = 10
_FLUSH_EVERY = 30.0
_FLUSH_WAIT = 10.0


def chosen_backends(given: object, default: str) -> list[Backend]:
    """Those that were `given`, else those of ``UNILOG_BACKENDS``, else the tool that a stand-in replaces."""
    return build((os.environ.get("UNILOG_BACKENDS") or default) if given is None else given)


class AsGiven:
    """Each name has its own steps, from 0 and in any order. No step takes a point back, and only windows merge.

    The step of a run that `start` made is the highest that a number has had. Any other run's step is left alone, and
    of its ranks only the first is heard.
    """

    def __init__(self, run: Run, repeats: Repeats = "kept", owns: bool = False) -> None:
        self.run = run
        self.owns = owns
        self._life = parts_of(run).life
        self._scope = Scope(None, "step", shared=not owns, explicit=True, repeats=repeats)
        self._flushes = 0
        self._flushed_at = 0.0

    @classmethod
    def start(
        cls, backends: list[Backend], options: Mapping[str, Any], repeats: Repeats = "kept",
        tags: Mapping[str, str] | None = None,
    ) -> AsGiven:  # fmt: skip
        """Open a run with the `options` of `unilog.start`, and with further `tags`.

        Other loggers know nothing of ranks: code makes one on any rank, or on each. So each process gets its own run.
        """
        setup = Setup.of(backends, **options)
        chosen = replace(setup.options, merges_ranks=False, tags={**(tags or {}), **setup.options.tags})
        if rank := launch.own_rank():
            own_id = chosen.id and f"{chosen.id}-rank{rank}"
            chosen = replace(chosen, id=own_id, tags={"rank": str(rank), **chosen.tags})
        parts = Parts.checked(chosen, setup.hparams)
        parts.life.open()
        return cls(Run(parts), repeats, owns=True)

    def reopened(self) -> AsGiven:
        """A driver that continues this one's run, which has been closed."""
        opener = self._life.opener
        parts = Parts.checked(replace(opener.options, id=opener.identity.id, project=opener.identity.project))
        parts.life.open()
        return AsGiven(Run(parts), self._scope.repeats or "kept", owns=True)

    @property
    def notices(self) -> Notices:
        return self._life.notices

    @property
    def backends(self) -> list[Backend]:
        return self._life.opener.options.backends

    @property
    def is_active(self) -> bool:
        """Whether the run takes calls."""
        return self._life.is_active

    @property
    def is_heard(self) -> bool:
        """Whether this process's values count."""
        return self.owns or not launch.own_rank()

    def withdraw_from(self, step: int) -> None:
        """Take back what was logged once the run had reached `step`."""
        if step <= self.run.step:
            self._life.open(Place(max(step - 1, 0)))

    def record(self, values: Mapping[str, object], step: object, when: float | None = None) -> None:
        """A `step` with a fraction is cut, and None is the run's current one. `when` is in seconds since 1970."""
        if not self.is_heard:
            return
        if when is not None and not 0 <= float(when) < 2**37:
            raise ValueError(f"a time is in seconds since 1970, and cannot be {when!r}")
        scope = self._scope._replace(explicit=False) if step is None else self._scope
        whole = None if step is None else _cut(step)
        self._life.recorder.record(values, scope, 1, whole, self.owns and step is not None, when and float(when))

    def flush(self) -> None:
        """Code that flushes on every step must neither wait for trackers each time, nor cut all their windows."""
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


def _cut(step: Any) -> int:
    if not 0 <= (whole := int(step)) < 2**53:
        raise ValueError(f"a step is at least 0, and cannot be {step!r}")
    return whole
