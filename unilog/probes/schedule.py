"""Runs the probes that are due, and puts their values on the step that they describe."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from unilog.distributed import launch
from unilog.journal.calls import TRAIN, Scope
from unilog.probes.rates import Rates
from unilog.probes.subjects import is_keras, is_module, make_readable
from unilog.probes.traces import Context, Trace, is_due
from unilog.probes.updates import Listener, hook_forwards, hook_optimizers
from unilog.probes.watch import NORM, Watch
from unilog.run.recorder import Recorder

RATES = Scope("train", "step", "last", shared=True, unasked=True)
_WATCHED = Scope(None, "step", "last", shared=True)
_NORM = Scope(None, "step", shared=True)


class Probes:
    """A framework calls `begin_step` and `end_step`. In a plain loop, each training `log` call ends a step.

    A plain loop may log before its update or after it. The first update shows which: if the model has not run
    since the latest `log`, that call described this update.
    """

    def __init__(self, run: Recorder) -> None:
        self.model: Any = None
        self.rates = Rates()
        self.held: dict[str, Any] = {}  # the rates of the step in progress
        self.updates = 0
        self._run = run
        self._watches: list[Watch] = []
        self._due: list[Watch] = []
        self._late: list[Watch] = []  # due on the step that was logged last, whose update is still to come
        self._traces: dict[str, Trace] = {}
        self._last = 0
        self._ended: int | None = None
        self._logs_first: bool | None = None
        self._repeats: bool | None = None  # whether the loop logs to one step several times, as for micro-batches
        self._logged_since_forward = False
        self._unhook: list[Callable[[], None]] = []
        self._unhook_forward: Callable[[], None] | None = None
        self._handed_over: list[Any] = []  # watches whose model may still be being unpickled

    def watch(self, model: Any, what: Any, every: Any, include: Any) -> None:
        watch = Watch(model, what, every, include, self._run._notices)
        if self._run._refusal is not None:
            return
        for earlier in [one for one in self._watches if one.subject.model is watch.subject.model]:
            if earlier.include == watch.include:  # a notebook cell run again
                earlier.what -= watch.what
        self._watches.append(watch)
        self.rates.reconsider()
        self.model = model if self.model is None else self.model
        self._engage(hook=not is_keras(model), model=model)

    def trace(self, name: str, fn: Callable[[Context], Any], every: Any) -> None:
        self._traces[name] = Trace.checked(name, fn, every)
        self._engage(hook=False)

    def follow(self, model: Any, optimizers: Sequence[Any]) -> None:
        """Log the rates of torch `optimizers`, and of any other that turns out to train `model`."""
        self.model = model
        self.rates.follow(optimizers)
        self._engage(hook=True, model=model)
        while self._handed_over:
            self.watch(*self._handed_over.pop(0))

    def _engage(self, hook: bool, model: Any = None) -> None:
        run = self._run
        if run._refusal is not None:
            return
        if self.release not in run._on_close:
            run._on_close.append(self.release)
        if hook and not self._unhook:
            self._unhook.append(hook_optimizers(self._before_update, self._after_update))
        if not run._driven:
            run._after_step = self._logged
            self.begin_step(run._step + 1)
            if is_module(model) and self._logs_first is None and self._unhook_forward is None:
                self._unhook_forward = hook_forwards(model, self._forward)

    def release(self) -> None:
        self.abandon_step()
        self._stop_hearing_forwards()
        self._run._after_step = None
        while self._unhook:
            self._unhook.pop()()

    def begin_step(self, step: int) -> None:
        self._last = self._run._step
        if self._watches:
            self._due = self._due_at(step)
            for watch in self._due:
                with self._run._notices.guard("watch"):
                    watch.arm()

    def _due_at(self, step: int) -> list[Watch]:
        due = [watch for watch in self._watches if is_due(watch.every, self._last, step)]
        return [] if due and (group := launch.current_group()) is not None and group.rank > 0 else due

    def traces_due(self, step: int) -> bool:
        return any(is_due(trace.every, self._last, step) for trace in self._traces.values())

    def recheck(self) -> None:
        """The model may have been compiled since `watch` was called."""
        for watch in self._watches:
            watch.drop_unavailable()

    def step_moved(self) -> None:
        """The run has gone to a checkpoint's step."""
        if self._run._after_step is not None:
            self.abandon_step()
            self.begin_step(self._run._step + 1)

    def abandon_step(self) -> None:
        for watch in self._watches:
            watch.disarm()
            watch.take()
        self._due, self.held, self._ended = [], {}, None

    def end_step(self, step: int, batch: Any = None, outputs: Any = None) -> None:
        if self.held:
            self._record_rates()
        if self._watches:  # the step may not be the one that was expected
            expected, self._due = self._due, self._due_at(step)
            for watch in {*expected, *self._late}.difference(self._due):
                watch.disarm()
                watch.take()
        for watch in self._due:
            with self._run._notices.guard("watch"):
                watch.disarm()
                if not self._logs_first:
                    watch.read_weights()
                    if not self.rates.has_optimizers:  # Keras, or updates made by hand
                        watch.read_gradients()
                self._record_watched(watch)
        self._late, self._due = self._due, []
        for name, trace in self._traces.items():
            if is_due(trace.every, self._last, step):
                self._call(name, trace, Context(step, self._run._epoch, self.model, batch, outputs))

    def _call(self, name: str, trace: Trace, context: Context) -> None:
        run = self._run
        driven, run._driven = run._driven, True  # a `log` call in there joins this step
        try:
            make_readable(self.model)
            run._record({name: trace.fn(context)}, TRAIN)
        except Exception as error:
            run._notices.failed(f"The trace {name!r}", error)
        finally:
            run._driven = driven

    def _record_rates(self) -> None:
        run, values, self.held = self._run, self.held, {}
        if run._logs_own_rate:
            values.pop("lr", None)
        if self.rates.before_moving:
            run._record(self.rates.before_moving, RATES, step=run._at - 1)
            self.rates.before_moving = {}
        run._record(values, RATES)

    def _record_watched(self, watch: Watch) -> None:
        found = watch.take()
        self._run._record({NORM: found.pop(NORM, None)}, _NORM)
        self._run._record(found, _WATCHED)

    def _logged(self, step: int) -> None:
        self._logged_since_forward = True
        if step == self._ended:
            self._repeats = True
            if self.held:
                self._record_late()
                for watch in self._due:  # what they hold is of this step, not of theirs
                    watch.take()
            return
        if self._ended is not None and self._repeats is None:
            self._repeats = False
        stride = max(step - self._last, 1)  # of a loop that logs every tenth step, and says so with step=
        self._ended = step
        self.end_step(step)
        self.begin_step(step + stride)

    def _forward(self) -> None:
        self._logged_since_forward = False

    def _stop_hearing_forwards(self) -> None:
        if self._unhook_forward is not None:
            self._unhook_forward()
            self._unhook_forward = None

    def _before_update(self, optimizer: Any) -> Listener | None:
        try:
            if self._run._refusal is not None or not self.rates.meet(optimizer, self._models):
                return None
            if self._logs_first is None and not self._run._driven:
                self._logs_first = self._logged_since_forward
                self._stop_hearing_forwards()
            self.held.update(self.rates.read(optimizer))
        except Exception as error:
            self._run._notices.failed("Reading the learning rate", error)
        return self._read_gradients if self._updating() else None

    def _models(self) -> list[Any]:
        return list(filter(is_module, [self.model, *(watch.subject.model for watch in self._watches)]))

    def _updating(self) -> list[Watch]:
        if self._logs_first:
            return self._late
        may_repeat = self._repeats is not False and self._run._absolute and not self._run._driven
        return [*self._due, *(watch for watch in self._late if may_repeat and watch not in self._due)]

    def _read_gradients(self, optimizer: Any) -> None:
        for watch in self._updating():
            with self._run._notices.guard("watch"):
                watch.read_gradients(optimizer)

    def _after_update(self, optimizer: Any) -> None:
        self.updates += self.rates.knows(optimizer)
        if self._logs_first and self.held:
            self._record_late()

    def _record_late(self) -> None:
        with self._run._notices.guard("watch"):
            self._record_rates()
            for watch in self._late:
                watch.read_weights()
                self._record_watched(watch)

    def portable(self) -> tuple[list[Any], dict[str, Trace]]:
        """The probes that can go to a spawned process."""
        kept = {name: trace for name, trace in self._traces.items() if self.travels(f"The trace {name!r}", trace)}
        return [(one.subject.model, one.what, one.every, one.include) for one in self._watches], kept

    def travels(self, label: str, thing: object) -> bool:
        try:
            pickle.dumps(thing)
        except (pickle.PicklingError, AttributeError, TypeError):
            message = f"{label} cannot go to spawned workers. Define its function at module level."
            self._run._notices.problem(label, message)
            return False
        return True

    def restore(self, portable: tuple[list[Any], dict[str, Trace]]) -> None:
        self._handed_over, self._traces = portable
