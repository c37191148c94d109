"""Makes values into a call on a step, and queues it. This is all that happens on the thread that logs."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from unilog.journal import artifacts
from unilog.journal.calls import TRAIN, Alert, Call, Derive, Event, PassEnd, PendingValues, Scope, counted_of
from unilog.journal.entries import Carried
from unilog.journal.identity import Parent, Place, Progress
from unilog.journal.names import split_key
from unilog.loggables import Artifact, Value
from unilog.recording import snapshot, stacked
from unilog.recording.clock import Clock
from unilog.recording.inbox import CALL_COST, VALUE_COST, Inbox, cost
from unilog.recording.snapshot import Snapshot, quick_numbers
from unilog.util import limits
from unilog.util.masking import mask_text
from unilog.util.notices import Notices
from unilog.util.text import encodable

_VAL_BATCH = Scope("val_batch", "point", explicit=True)
_now = time.time
_PLAIN = (int, float)
_ONE = 1
_TRAIN_AT = TRAIN._replace(explicit=True)


class Gate(Protocol):
    """What the recorder asks of the run's life cycle."""

    attention: bool
    """Whether `accepts` has anything to check."""

    @property
    def is_guest(self) -> bool: ...
    def accepts(self) -> bool: ...
    def expect_values(self) -> None:
        """Called before a call whose keys are new, or that holds more than plain numbers."""

    def folder_for_copies(self) -> Path | None:
        """The run's folder. None on a rank whose media count for nothing."""

    def make_room(self, has_media: bool) -> bool:
        """Wait until the inbox can take another call. False if it will not."""


@dataclass(frozen=True)
class Evaluation:
    name: str | None
    step: int | None
    pass_number: int


@dataclass(frozen=True)
class _ThreadContext:
    in_trace: bool = False
    evaluation: Evaluation | None = None


_OUTSIDE = _ThreadContext()


class _UnmarkedPass(NamedTuple):
    """Where evaluation numbers were last logged outside any block."""

    thread: int
    step: int


class KnownKeys:
    """The sets of keys that calls have had, so that the next such call needs no checks."""

    def __init__(self) -> None:
        self.training: dict[tuple[str, ...], bool] = {}
        """Whether one of the keys is a training key."""
        self.usual: list[str] | None = None
        """Those of the latest training call. Comparing them is quicker than hashing."""
        self.has_own_rate = False
        """Whether the user logs the learning rate."""

    def make_usual(self, keys: Iterable[str]) -> bool:
        """Make `keys` the usual ones, and say so, if they are known to hold a training key."""
        found = tuple(keys)
        if not self.training.get(found):
            return False
        self.usual = list(found)
        return True

    def forget(self) -> None:
        self.training.clear()
        self.usual = None

    def learn(self, keys: tuple[str, ...], scope: Scope) -> bool:
        training = self.training.get(keys)
        if training is None:
            split = [split_key("train", key) for key in keys]
            names = [key.bare for key in split if key.phase == "train"]
            only_a_label = names == ["epoch"] and len(split) > 1  # beside results
            training = bool(names) and not only_a_label
            if len(self.training) > 1_000:
                self.training.clear()
            self.training[keys] = training
            self.has_own_rate |= scope.role == "train" and "lr" in names
        return training


class Recorder:
    """Gives each call its step, and puts it into the inbox.

    Its lock guards the clock and the order in the inbox. It is reentrant, since a signal handler may interrupt.
    """

    def __init__(self, gate: Gate, notices: Notices, keeps_val_batches: bool) -> None:
        self.clock = Clock()
        self.inbox = Inbox()
        self.keys = KnownKeys()
        self.keeps_val_batches = keeps_val_batches
        self.driven = False
        """Whether a framework moves the step. Otherwise each training call does."""
        self.guesses_steps = False
        """Whether a step in progress may turn out to be a validation. Results and epochs then go by the last update."""
        self.has_values = False
        self.after_step: Callable[[int], None] | None = None
        """Told of each call that has moved the step."""
        self._gate = gate
        self._notices = notices
        self._lock = threading.RLock()
        self._contexts: dict[int, _ThreadContext] = {}  # of the threads that are in a trace or an evaluation
        self._tensor = snapshot.host_tensor()
        self._sealed = False
        self._unmarked_pass: _UnmarkedPass | None = None
        self._epoch_label: float | None = None  # that was last logged beside such a pass's numbers

    def record_step(self, values: Mapping[str, Any], weight: Any, step: int | None) -> None:
        """A training call. This is `record`, with a short way for a loop's usual one: known keys, and a new step."""
        inbox = self.inbox
        if (
            type(values) is dict
            and not (self.driven or self._gate.attention or self._contexts or inbox.credit < 0)
            and ([*values] == self.keys.usual or self.keys.make_usual(values))
            and (weight is _ONE or (type(weight) in _PLAIN and 0 <= weight < math.inf))
            and (numbers := quick_numbers(values, self._tensor)) is not None
        ):
            put = inbox.put
            with self._lock:
                clock = self.clock
                if self._sealed:
                    at = 0
                elif step is None:
                    at = clock.advance()
                    scope = TRAIN
                else:
                    at = clock.advance_to(step)
                    scope = _TRAIN_AT
                if at:
                    put(Call(at, at, clock.epoch, _now(), scope, weight, numbers, None, 0 if weight == 1 else weight))
            if at:
                inbox.credit -= CALL_COST + VALUE_COST * len(numbers)
                return None if self.after_step is None else self.after_step(at)
            values = numbers
        return self.record(values, TRAIN if step is None else _TRAIN_AT, weight, step, may_move=not self.driven)

    def record(
        self, values: Mapping[str, Any] | PendingValues, scope: Scope, weight: Any = 1, step: int | None = None,
        may_move: bool = False, when: float | None = None,
    ) -> None:  # fmt: skip
        """Queue a call.

        With `may_move`, a training number completes the next step, or the one that `step` names.
        `when` is the call's time, if that is not now.
        """
        gate = self._gate
        if gate.attention and not gate.accepts():
            return
        pending = None
        numbers = None
        training = self.keys.training.get(tuple(values)) if type(values) is dict else None
        if training is not None and type(weight) in _PLAIN and 0 <= weight < math.inf:
            numbers = quick_numbers(values, self._tensor)
        if numbers is None:
            self._tensor = snapshot.host_tensor()  # torch may have been imported meanwhile
            numbers, pending, weight = snapshot.take(values, weight, self._notices)
            keys = _number_keys(numbers, pending)
            if not keys and not (pending and pending.objects):
                return
            gate.expect_values()
            if pending is not None:
                self._copy_artifacts(pending.objects)
            self.has_values = True
            training = bool(keys) and self.keys.learn(keys, scope)
        elif training and step is None and not (may_move or when) and self._join_step(numbers, scope, weight):
            return
        if scope.phase is None:  # no key selects a phase then
            training = bool(_number_keys(numbers, pending))
        call = Call(0, 0, 0, when or 0.0, scope, weight, numbers, pending)
        if self._finds_room(call):
            self._place(call, step, bool(training) and scope.role != "point", may_move)

    def record_derived(self, snapshots: Iterable[Snapshot], derive: Derive) -> None:
        """The step in progress gets what `derive` makes of the snapshots' numbers, once a device has computed them."""
        if self._gate.attention and not self._gate.accepts():
            return
        pending = PendingValues(derive=derive)
        call = Call(0, 0, 0, 0.0, TRAIN, 1, {}, pending)
        for taken in snapshots:
            call.numbers |= taken.numbers
            pending.stacks += taken.pending.stacks if taken.pending else []
        if self._finds_room(call):
            self._place(call, None, training=True, may_move=False)

    def _finds_room(self, call: Call) -> bool:
        inbox = self.inbox
        inbox.credit -= cost(call.numbers, call.pending)
        if inbox.credit < 0 and not self._gate.make_room(has_media=bool(call.pending and call.pending.objects)):
            inbox.dropped += call.size
            return False
        return True

    def _join_step(self, numbers: dict[str, float], scope: Scope, weight: float) -> bool:
        """The short way for a framework's usual call: training numbers on the step in progress. False if it is shut."""
        inbox = self.inbox
        with self._lock:
            if self._sealed or self._contexts or inbox.credit < 0 or scope.role == "point":
                return False
            clock = self.clock
            at = clock.current
            inbox.put(Call(at, at, clock.epoch, _now(), scope, weight, numbers, None, None, clock.pass_number))
        inbox.credit -= CALL_COST + VALUE_COST * len(numbers)
        return True

    def _copy_artifacts(self, objects: dict[str, Value]) -> None:
        """Copy files into the run. This is a call's only I/O: they may change as soon as it returns."""
        for key, value in list(objects.items()):
            if isinstance(value, Artifact):
                del objects[key]
                folder = self._gate.folder_for_copies()
                if folder is not None and (staged := artifacts.stage(key, value, folder, self._notices)) is not None:
                    objects[key] = staged

    def _place(self, call: Call, step: int | None, training: bool, may_move: bool) -> None:
        """Give the call its step and time, and queue it."""
        context = self._context() if self._contexts else _OUTSIDE
        moves = training and may_move and not context.in_trace
        with self._lock:
            clock = self.clock
            call.time = call.time or _now()
            if moves:
                call.samples = 0 if call.weight == 1 else call.weight
                if step is None:
                    clock.advance()
                else:
                    self._put(clock.move_to(step, _number_keys(call.numbers, call.pending), call.time))
            merges = _number_keys(call.numbers, call.pending) or (call.scope.role == "point" and counted_of(call))
            is_result = not training and bool(merges)
            call.at = clock.completed if is_result and self.guesses_steps else clock.current
            call.step = call.at if step is None else step
            call.epoch = clock.epoch
            call.pass_number = clock.pass_number
            if context.evaluation is not None:
                trains = training and not self._gate.is_guest
                _place_in(context.evaluation, call, takes_step=step is None and not trains)
            elif is_result:
                self._note_unmarked_pass(call)
            if call.pending is not None and (columns := call.pending.columns) is not None:
                columns.stride = int(moves or step is not None)
                if moves:
                    clock.reach(call.step + columns.length - 1)
            reached = clock.current
            if queued := not self._sealed:
                self.inbox.put(call)
        if not queued:
            self._gate.accepts()  # another thread has just closed the run, which this says
        elif moves and self.after_step is not None:
            self.after_step(reached)

    def _note_unmarked_pass(self, call: Call) -> None:
        """Results that the user labels with another ``epoch`` are another pass, even with no step in between."""
        here = _UnmarkedPass(threading.get_ident(), call.at)
        earlier = self._epoch_label if here == self._unmarked_pass else None
        self._unmarked_pass = here
        self._epoch_label = call.numbers.get("epoch", earlier)
        if earlier not in (None, self._epoch_label):
            call.pass_number = self.clock.pass_number = self.clock.new_pass()

    def record_steps(self, values: object, scope: Scope, weight: object, step: int | None) -> None:
        """As many calls as the arrays in `values` are long. `step` is that of the first."""
        if self._gate.attention and not self._gate.accepts():
            return
        pending = stacked.take(values, weight, self._notices)
        if pending is None or pending.columns is None:
            return
        batches = replace(pending, columns=replace(pending.columns))
        self.record(pending, scope, 1, step, not self.driven)
        if self.keeps_val_batches and scope.phase == "val" and not self.driven:
            with self._lock:
                first = self.clock.val_batches + 1
                self.clock.val_batches += pending.columns.length
            self.record(batches, _VAL_BATCH, 1, first)

    def reach(self, step: int) -> None:
        """The run has got as far as `step`, whatever is logged on it."""
        with self._lock:
            self.clock.reach(step)

    def record_val_batch(self, values: Iterable[tuple[Mapping[str, object], object]]) -> None:
        """One validation batch's values, each group with its weight, on the counter of batches."""
        groups = [
            ({key: value for key, value in group.items() if not isinstance(value, str | Value)}, weight)
            for group, weight in values
        ]
        if self.keeps_val_batches and any(numbers for numbers, _ in groups):
            with self._lock:
                self.clock.val_batches += 1
                batch = self.clock.val_batches
            for numbers, weight in groups:
                self.record(numbers, _VAL_BATCH, weight, batch)

    def complete_steps(self, steps: int, samples: float) -> None:
        """A framework has trained `steps` further steps, on `samples` samples."""
        if self._gate.attention and not self._gate.accepts():
            return
        with self._lock:
            clock = self.clock
            clock.advance(steps)
            self.has_values = True
            if not self._sealed:
                self.inbox.put(Call(clock.current, clock.current, clock.epoch, _now(), TRAIN, 1, {}, None, samples))
        self.inbox.credit -= CALL_COST
        if self.inbox.credit < 0:
            self._gate.make_room(has_media=False)

    def alert(self, text: object) -> None:
        if not self._gate.accepts():
            return
        message = mask_text(encodable(str(text)[: 2 * limits.ALERT_LENGTH]))[: limits.ALERT_LENGTH] or "Alert"
        self._notices.warn(("alert", message), message)
        self._gate.expect_values()
        self.has_values = True
        self.event(functools.partial(Alert, text=message))

    def end_epoch(self) -> None:
        if self._gate.accepts():
            with self._lock:
                clock = self.clock
                ahead = clock.current - clock.completed if self.guesses_steps else 0
                clock.current -= ahead
                self._put(clock.end_epoch(_now()))
                clock.current += ahead

    def event(self, make: Callable[[int, int, float], Event], last: bool = False) -> None:
        """Queue the event that `make` builds from the step, epoch and time. After the `last`, nothing is queued."""
        with self._lock:
            self._put([make(self.clock.current, self.clock.epoch, _now())])
            self._sealed |= last

    def _put(self, events: Iterable[Event]) -> None:
        for event in () if self._sealed else events:
            self.inbox.put(event)

    # Where the run stands

    def restart(self) -> None:
        """The run is about to be opened, perhaps as another run. Until it is, steps count from 0."""
        with self._lock:
            self.inbox.shift(-self.clock.current, -self.clock.epoch)
            self.clock = Clock()
            self.keys.forget()
            self.has_values = bool(self.inbox.calls())
            self._sealed = False

    def go_on_from(self, progress: Progress) -> None:
        """The run turns out to have a past. Unless a step has been named, all so far comes after that."""
        with self._lock:
            if not self.clock.anchored:
                self.inbox.shift(progress.place.step, progress.place.epoch)
                self.clock.go_on_from(progress)

    def seek(
        self, place: Place, parent: Parent | None = None, with_queued: bool = False, carried: Carried | None = None
    ) -> None:
        """Go on from a checkpoint. `with_queued`, what was logged before the run opened moves there too."""
        with self._lock:
            step = self.clock.current
            epoch = self.clock.epoch
            events = self.clock.seek(place, _now(), parent=parent, carried=carried)
            if with_queued:
                self.inbox.shift(self.clock.current - step, self.clock.epoch - epoch)
                self.inbox.put_back(events)
            else:
                self._put(events)

    # What belongs to one thread

    @property
    def evaluation(self) -> Evaluation | None:
        return self._context().evaluation

    def evaluating_threads(self) -> list[int]:
        return [thread for thread, context in self._contexts.copy().items() if context.evaluation is not None]

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Within this, the thread's calls join the current step."""
        was_tracing = self._context().in_trace
        self._set_context(replace(self._context(), in_trace=True))
        try:
            yield
        finally:
            self._set_context(replace(self._context(), in_trace=was_tracing))

    @contextmanager
    def evaluating(self, name: str | None, step: int | None) -> Iterator[None]:
        """Within this, the thread's evaluation values are a pass of their own. An outer block's name and step hold."""
        outer = self.evaluation
        if outer is not None:
            name = "/".join(filter(None, (outer.name, name))) or None
            step = step if outer.step is None else outer.step
        self.set_evaluation(Evaluation(name, step, self._new_pass()))
        try:
            yield
        finally:
            self.set_evaluation(outer)
            interrupts = self._unmarked_pass == _UnmarkedPass(threading.get_ident(), self.clock.current)
            if interrupts and name is None and step is None and outer is None:  # it lies between two passes
                self.end_pass()
            if step is not None:
                self.event(PassEnd)

    def end_pass(self) -> None:
        """The thread's further evaluation values do not merge with those so far."""
        if (evaluation := self.evaluation) is not None:
            self.set_evaluation(replace(evaluation, pass_number=self._new_pass()))
        else:
            self.clock.pass_number = self._new_pass()

    def _new_pass(self) -> int:
        with self._lock:
            return self.clock.new_pass()

    def _context(self) -> _ThreadContext:
        return self._contexts.get(threading.get_ident(), _OUTSIDE)

    def set_evaluation(self, evaluation: Evaluation | None) -> None:
        self._set_context(replace(self._context(), evaluation=evaluation))

    def _set_context(self, context: _ThreadContext) -> None:
        if context == _OUTSIDE:
            self._contexts.pop(threading.get_ident(), None)
        else:
            self._contexts[threading.get_ident()] = context


def _number_keys(numbers: dict[str, float], pending: PendingValues | None) -> tuple[str, ...]:
    return tuple(numbers) if pending is None else (*numbers, *pending.number_keys())


def _place_in(evaluation: Evaluation, call: Call, takes_step: bool) -> None:
    call.pass_number = evaluation.pass_number
    call.scope = call.scope._replace(evaluation=evaluation.name)
    if takes_step and evaluation.step is not None:
        call.step = evaluation.step
        call.scope = call.scope._replace(explicit=True, on_axis=True)
