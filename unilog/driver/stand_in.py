"""Drives a run for code that was written for another logger, whose names and steps are kept as they are."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from unilog.backends import Backend
from unilog.backends.registry import name_of
from unilog.distributed import launch
from unilog.driver.company import Company, Member, Seat
from unilog.journal.artifacts import LatestCopies, Staged, stage
from unilog.journal.calls import AxesChange, Barrier, Monitor, Scope
from unilog.journal.destinations import unsent
from unilog.journal.entries import Reducer, Status
from unilog.journal.folder import is_run
from unilog.journal.identity import Identity, Place
from unilog.journal.names import mode_of
from unilog.journal.summary import Summary
from unilog.loggables.artifact import Artifact, Filing
from unilog.loggables.hparams import flatten
from unilog.run.api import Run, parts_of
from unilog.run.ending.outcome import Ending
from unilog.run.lifecycle import Lifecycle
from unilog.run.opener import fresh
from unilog.run.options import Options
from unilog.run.parts import Parts
from unilog.run.states import State
from unilog.util.notices import Notices

if TYPE_CHECKING:
    from unilog.reading.history import History

_FREE_FLUSHES = 10
_FLUSH_EVERY = 30.0
_FLUSH_WAIT = 10.0


def has_run(options: Mapping[str, Any]) -> bool:
    """Whether the `id` among these options of `unilog.start` would continue a run."""
    chosen = _for_this_rank(parsed((), options))
    return is_run(fresh(chosen).identity.folder(chosen.root))


def parsed(backends: object, options: Mapping[str, Any]) -> Options:
    """Raises for a mistake in these options of `unilog.start`."""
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

    def __init__(self, run: Run, seat: Seat | None = None) -> None:
        """With no `seat`, someone else drives and closes the run."""
        self.run = run
        self.owns = seat is not None
        self._seat = seat
        repeats = "kept" if seat is None else seat.member.repeats
        self._scope = Scope(None, "step", shared=not self.owns, explicit=True, repeats=repeats)
        self._copies = LatestCopies()
        self._flushes = 0
        self._flushed_at = 0.0
        if self.owns:  # a rate that `watch` found would take the place of one that the user logs as train/lr
            self._life.recorder.keys.has_own_rate = True

    @classmethod
    def start(
        cls, member: Member, backends: list[Backend], options: Mapping[str, Any],
        tags: Mapping[str, str] | None = None, disabled: bool = False, alone: bool = False,
    ) -> StandInDriver:  # fmt: skip
        """Open a run with the `options` of `unilog.start`, and with further `tags`.

        If other stand-ins have a run open that `member` can join, it is that run, unless this one must begin `alone`.
        """
        chosen = parsed(backends, options)
        chosen = _for_this_rank(replace(chosen, tags={**(tags or {}), **chosen.tags}))
        if disabled or chosen.disabled:
            return cls._opened(member, chosen.turned_off(), options.get("hparams"))
        root = chosen.root if options.get("dir") else None
        if alone or chosen.id is not None or (company := Company.open_to(member, root)) is None:
            return cls._opened(member, chosen, options.get("hparams"))
        driver = cls(company.run, company.admit(member))
        for backend in chosen.backends:
            if all(type(one) is not type(backend) for one in driver.backends):
                driver._life.add_backend(backend)
        driver.tag(chosen.tags)
        driver.run.log_hparams(options.get("hparams") or {})
        return driver

    @classmethod
    def _opened(cls, member: Member, options: Options, hparams: object = None) -> StandInDriver:
        parts = Parts.checked(options, hparams)
        parts.life.open()
        company = Company(Run(parts))
        return cls(company.run, company.admit(member))

    def reopened(self) -> StandInDriver:
        """A driver that continues this one's run, which it has left."""
        assert self._seat is not None
        member = self._seat.member
        if (company := Company.writing(self._life.folder)) is not None:
            return StandInDriver(company.run, company.admit(member))
        return self._opened(member, replace(self._life.options, id=self.identity.id, project=self.identity.project))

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
    def has_left(self) -> bool:
        """Whether this stand-in has closed its run, or another has."""
        return self._seat is not None and (not self._seat.member.is_open or self._life.state is State.CLOSED)

    @property
    def checkpoints_loaded(self) -> int:
        return self._life.checkpoints_loaded

    @property
    def step(self) -> int:
        """The highest that has been given, since the run last went back."""
        return self._life.recorder.clock.completed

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

    def draw_against(self, axes: dict[str, str]) -> None:
        """Give series an x axis of their own."""
        if self.is_active:
            self._life.recorder.event(functools.partial(AxesChange, axes=axes))

    def tag(self, tags: Mapping[str, object]) -> None:
        """Add or change tags."""
        if self.is_heard:
            self._life.note_tags({name: str(value) for name, value in flatten(tags).items()})

    def before_close(self, last_call: Callable[[], object]) -> None:
        """Have `last_call` made before the run ends, whoever ends it."""
        self._life.before_close(last_call)

    def history(self) -> History | None:
        """All that has been logged so far. None for a run that keeps nothing."""
        from unilog.reading.history import read  # most trainers read no run

        self._life.secure()
        return None if self.is_disabled else read(self._life.folder)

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
        if self._seat is not None:
            values = self._seat.own(values)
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

    def deliver(self) -> list[str]:
        """Wait until the trackers have all so far, since the script will read it. Returns those that are down."""
        if not self.is_active:
            return []
        self._life.flush()
        return [name_of(type(backend)) for backend in self._life.obstructed()]

    def is_delivered(self, backend: str) -> bool:
        """Of a run that has ended: whether the backends of that name have all of it."""
        folder = self._life.folder
        return not is_run(folder) or backend not in unsent(
            folder, summary := Summary.load(folder), summary.status(folder)
        )

    def copy(self, name: str, artifact: Artifact, filing: Filing | None = None) -> Staged | None:
        """Copy into the run what is there now. `record` takes the copy. Of a filed file, only the latest is kept."""
        folder = self._life.folder_for_copies() if self.is_heard and self._life.accepts() else None
        if folder is None:
            return None
        replaceable = filing is not None and filing.place is not None and artifact.place.is_file()
        return stage(name, artifact, folder, self.notices, replaceable, filing=filing)

    def keep(self, path: str | os.PathLike[str], filing: Filing) -> None:
        """Log a file or folder as the series ``files/<place>`` or ``artifacts/<collection>``."""
        name = f"artifacts/{filing.collection}" if filing.place is None else f"files/{filing.place or '.'}"
        if (staged := self.copy(name, Artifact(path), filing)) is not None:
            self._life.recorder.record({name: staged}, self._scope._replace(explicit=False, repeats="kept"))
            if staged.described.replaceable:
                self._life.recorder.inbox.put(Barrier(self._remove_replaced))

    def _remove_replaced(self) -> None:
        with self.notices.guard("Removing a file's earlier copy"):
            self._copies.remove_replaced(self._life.folder)

    def close(self, status: Status = "finished", error: BaseException | None = None) -> None:
        """Leave the run, if it is this driver's own. It ends with the last stand-in, and has failed if any has."""
        if self._seat is None or not self._seat.member.is_open:
            return
        if (ending := Ending(status) if error is None else Ending.of(error)) != Ending():
            self._life.rest(ending)
        if self._seat.leave():
            self.run.close()
