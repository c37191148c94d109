"""Runs the probes that are due, and puts their values on the step that they describe."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from unilog.journal.calls import TRAIN, Scope
from unilog.loggables.shares import Shared
from unilog.recording.probes.rates import Optimizer, Rates
from unilog.recording.probes.subjects import is_keras, is_module, make_readable
from unilog.recording.probes.traces import Context, Trace, is_due
from unilog.recording.probes.updates import GradientReader, hook_forwards, optimizer_hooks
from unilog.recording.probes.watch import NORM, Watch, WatchSettings
from unilog.recording.recorder import Recorder
from unilog.recording.spikes.probe import SpikeProbe
from unilog.util.notices import Notices

_WATCHED = Scope(None, "step", "last", shared=True)
_NORM = Scope(None, "step", shared=True)


@dataclass(frozen=True)
class PortableProbes:
    """What can go to a spawned process."""

    watches: list[tuple[object, WatchSettings]]
    traces: dict[str, Trace]


class LoopHabits:
    """Works out whether a plain loop logs before its update or after it, which no framework is there to tell.

    The first update shows which: if the model has not run since the latest `log`, that call described this update.
    """

    def __init__(self) -> None:
        self.logs_first: bool | None = None
        self.repeats: bool | None = None
        """Whether it logs to one step several times, as for micro-batches."""
        self._last_step: int | None = None
        self._logged_since_forward = False
        self._unhook: Callable[[], None] | None = None

    def hear_forwards(self, model: object) -> None:
        if is_module(model) and self.logs_first is None and self._unhook is None:
            self._unhook = hook_forwards(model, self._forward)

    def stop_hearing(self) -> None:
        if self._unhook is not None:
            self._unhook()
            self._unhook = None

    def _forward(self) -> None:
        self._logged_since_forward = False

    def logged(self, step: int) -> bool:
        """Returns whether this is the step's first call."""
        self._logged_since_forward = True
        if step == self._last_step:
            self.repeats = True
            return False
        if self._last_step is not None and self.repeats is None:
            self.repeats = False
        self._last_step = step
        return True

    def updating(self) -> None:
        if self.logs_first is None:
            self.logs_first = self._logged_since_forward
            self.stop_hearing()

    def forget_step(self) -> None:
        self._last_step = None


class Probes:
    """A run's watches, traces and learning rates. All of them run on the training thread.

    A framework's driver calls `begin_step` and `end_step`. In a plain loop, each training `log` call ends a step.
    """

    def __init__(self, recorder: Recorder, notices: Notices, rank: Callable[[], int]) -> None:
        self.model: object = None
        self.rates = Rates()
        self.updates = 0
        """How many the run's optimizers have made."""
        self.spikes: SpikeProbe | None = None
        self._recorder = recorder
        self._notices = notices
        self._rank = rank
        self._habits = LoopHabits()
        self._watches: list[Watch] = []
        self._due: list[Watch] = []
        self._late: list[Watch] = []  # due on the step that was logged last, whose update is still to come
        self._traces: dict[str, Trace] = {}
        self._last = 0  # the step before the one in progress
        self._arrived: list[tuple[object, WatchSettings]] = []  # watches whose model may still be being unpickled

    def watch(self, model: object, settings: WatchSettings) -> None:
        watch = Watch(model, settings, self._notices, self._rank)
        for earlier in self._watches:
            if earlier.subject.model is watch.subject.model and earlier.include == watch.include:
                earlier.what -= watch.what  # a notebook cell run again
        self._watches.append(watch)
        self.rates.reconsider()
        if self.model is None:
            self.model = model
        if not is_keras(model):
            optimizer_hooks.add(self)
        self._join_plain_loop(model)

    def watch_for_spikes(self) -> None:
        self.spikes = SpikeProbe(self._recorder, self._notices)
        self._join_plain_loop(None)

    def trace(self, name: str, trace: Trace) -> None:
        self._traces[name] = trace
        self._join_plain_loop(None)

    def follow(self, model: object, optimizers: Sequence[Optimizer]) -> None:
        """Log the rates of torch `optimizers`, and of any other that turns out to train `model`."""
        self.model = model
        self.rates.follow(optimizers)
        optimizer_hooks.add(self)
        self._join_plain_loop(model)
        while self._arrived:
            self.watch(*self._arrived.pop(0))

    def _join_plain_loop(self, model: object) -> None:
        if self.spikes is not None and is_module(model):
            self.spikes.follow(model)
        if not self._recorder.driven:
            self._recorder.after_step = self._logged
            self.begin_step(self._recorder.clock.completed + 1)
            self._habits.hear_forwards(model)

    def release(self) -> None:
        """Remove every hook. `follow` and `watch` set them again."""
        self.abandon_step()
        self._habits.stop_hearing()
        if self.spikes is not None:
            self.spikes.release()
        self._recorder.after_step = None
        optimizer_hooks.remove(self)

    def recheck(self) -> None:
        """The model may have been compiled since `watch` was called."""
        for watch in self._watches:
            watch.drop_unavailable()

    # Steps

    def begin_step(self, step: int) -> None:
        self._last = self._recorder.clock.completed
        if self._watches:
            self._due = self._due_at(step)
            for watch in self._due:
                with self._notices.guard("watch"):
                    watch.arm()

    def _due_at(self, step: int) -> list[Watch]:
        return [watch for watch in self._watches if is_due(watch.every, self._last, step) and watch.runs_here()]

    def traces_due(self, step: int) -> bool:
        return any(is_due(trace.every, self._last, step) for trace in self._traces.values())

    def step_moved(self) -> None:
        """The run has gone to a checkpoint's step."""
        if self._recorder.after_step is not None:
            self.abandon_step()
            self.begin_step(self._recorder.clock.completed + 1)

    def abandon_step(self) -> None:
        for watch in self._watches:
            watch.disarm()
            watch.take()
        self._due = []
        self.rates.held = {}
        self._habits.forget_step()

    def end_step(self, step: int, batch: object = None, outputs: object = None) -> None:
        if self.spikes is not None and self._recorder.driven:
            self.spikes.end_step(step)
        if self.rates.held:
            self.rates.record(self._recorder)
        if self._watches:
            self._end_watches(step)
        for name, trace in self._traces.items():
            if is_due(trace.every, self._last, step):
                self._run_trace(name, trace, Context(step, self._recorder.clock.epoch, self.model, batch, outputs))

    def _end_watches(self, step: int) -> None:
        due = self._due_at(step)  # the step may not be the one that was expected
        for watch in {*self._due, *self._late}.difference(due):
            watch.disarm()
            watch.take()
        for watch in due:
            with self._notices.guard("watch"):
                watch.disarm()
                if not self._habits.logs_first:
                    watch.read_weights()
                    if not self.rates.has_optimizers:  # Keras, or updates made by hand
                        watch.read_gradients()
                if self.updates or not self.rates.has_optimizers:
                    watch.expect_gradients(by_now=not self._habits.logs_first and self._recorder.clock.trained > 1)
                self._record_watched(watch)
        self._late = due
        self._due = []

    def _run_trace(self, name: str, trace: Trace, context: Context) -> None:
        try:
            with self._recorder.tracing():
                make_readable(self.model)
                self._recorder.record({name: trace.fn(context)}, TRAIN)
        except Exception as error:
            self._notices.failed(f"The trace {name!r}", error)

    def _record_watched(self, watch: Watch) -> None:
        found = watch.take()
        norm = found.pop(NORM, None)
        self._recorder.record({NORM: norm}, _NORM._replace(shared=not isinstance(norm, Shared)))
        self._recorder.record(found, _WATCHED)

    def _logged(self, step: int) -> None:
        """A plain loop has logged a training value."""
        if self.spikes is not None:
            self.spikes.end_step(step)
        if self._habits.logged(step):
            stride = max(step - self._last, 1)  # of a loop that logs every tenth step, and says so with step=
            self.end_step(step)
            self.begin_step(step + stride)
        elif self.rates.held:
            self._record_late()
            for watch in self._due:  # what they hold is of this step, not of theirs
                watch.take()

    # Updates

    def before_update(self, optimizer: Optimizer) -> GradientReader | None:
        try:
            if not self.rates.meet(optimizer, self._models):
                return None
            if self.spikes is not None:
                self.spikes.note_update()
            if not self._recorder.driven:
                self._habits.updating()
            self.rates.read(optimizer)
        except Exception as error:
            self._notices.failed("Reading the learning rate", error)
        return self._read_gradients if self._watches and self._updating() else None

    def after_update(self, optimizer: Optimizer) -> None:
        if self.rates.knows(optimizer):
            self.updates += 1
            try:
                self.rates.read_after(optimizer)
            except Exception as error:
                self._notices.failed("Reading the learning rate", error)
        if self._habits.logs_first and self.rates.held:
            self._record_late()

    def _models(self) -> list[object]:
        return list(filter(is_module, [self.model, *(watch.subject.model for watch in self._watches)]))

    def _updating(self) -> list[Watch]:
        """The watches that the coming update may belong to."""
        if self._habits.logs_first:
            return self._late
        recorder = self._recorder
        may_repeat = self._habits.repeats is not False and recorder.clock.anchored and not recorder.driven
        return [*self._due, *(watch for watch in self._late if may_repeat and watch not in self._due)]

    def _read_gradients(self, optimizer: Optimizer) -> None:
        for watch in self._updating():
            with self._notices.guard("watch"):
                watch.read_gradients(optimizer)

    def _record_late(self) -> None:
        with self._notices.guard("watch"):
            self.rates.record(self._recorder)
            for watch in self._late:
                watch.read_weights()
                self._record_watched(watch)

    # Spawned workers

    def portable(self) -> PortableProbes:
        watches = [
            (one.subject.model, WatchSettings(frozenset(one.what), one.every, one.include)) for one in self._watches
        ]
        traces = {name: one for name, one in self._traces.items() if travels(f"The trace {name!r}", one, self._notices)}
        return PortableProbes(watches, traces)

    def restore(self, portable: PortableProbes) -> None:
        self._arrived = portable.watches
        self._traces = portable.traces


def travels(label: str, thing: object, notices: Notices) -> bool:
    try:
        pickle.dumps(thing)
    except (pickle.PicklingError, AttributeError, TypeError):
        notices.problem(
            ("travel", label), f"{label} cannot go to spawned workers. Define its function at module level."
        )
        return False
    return True
