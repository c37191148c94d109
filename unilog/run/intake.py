"""The collection hook, and the step axis: all that happens on the training thread."""

from __future__ import annotations

import math
import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from unilog.journal.calls import TRAIN, Item, Scope
from unilog.loggables import Value
from unilog.loggables.compiling import in_compiled_call, untraced
from unilog.run import snapshot
from unilog.run.collector import BUDGET, CALL_COST, VALUE_COST, cost
from unilog.run.names import scope_of, split_key
from unilog.util.notices import Notices

VAL_BATCH = Scope("val_batch", "point", explicit=True)
_now = time.time
_all_floats = frozenset({float}).issuperset


class Intake:
    """Queues snapshots, each with its step. The subclass owns what empties the queue."""

    def __init__(self, notices: Notices, val_batches: bool) -> None:
        self._notices = notices
        self._items: deque[Item] = deque()
        self._lock = threading.RLock()  # reentrant, since a signal handler may interrupt `log`
        self._step = 0  # completed
        self._at = 0  # where values land: the step in progress, else the last completed
        self._epoch = 0
        self._epoch_ends: dict[int, int] = {}
        self._epoch_ended_early = False
        self._val_batch = 0
        self._keeps_val_batches = val_batches
        self._driven = False  # a framework moves the step
        self._absolute = False  # the user or a checkpoint has said which step this is
        self._earlier_keys: frozenset[str] = frozenset()  # on a continued run's last step, until it has a new one
        self._has_values = False
        self._logs_own_rate = False
        self._attention = True  # `_attend` has something to check before each call
        self._budget = BUDGET
        self._moves: dict[tuple[str, ...], bool] = {}  # checked keys, and whether one is a training key
        self._after_step: Callable[[int], None] | None = None

    def log(
        self, values: Mapping[str, Any], *, step: int | None = None, phase: str | None = "train", weight: Any = 1
    ) -> None:
        """Log numbers, tensors, text and other Loggables. Returns at once, and is safe from any thread.

        A training call that holds a number is the next step, unless a framework moves the step or `step` names one.
        Values with the same name and step are merged, by default into a mean weighted by `weight`.
        """
        if in_compiled_call():
            return untraced(Intake.log)(self, values, step=step, phase=phase, weight=weight)
        try:
            if step is None and phase == "train":
                self._record(values, TRAIN, weight, None, not self._driven)
            else:
                scope = scope_of(phase, step is not None)
                self._record(values, scope, weight, step if step is None else self._whole(step), not self._driven)
                if self._keeps_val_batches and scope.phase == "val" and not self._driven:
                    self._record_val_batch(values, weight)
        except Exception as error:
            self._notices.failed("A call to log", error, cause=str(error)[:12])
        return self._notices.check() if self._notices.strict else None

    def _whole(self, step: Any) -> int:
        with suppress(TypeError):
            whole = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
            if 0 <= whole < 2**53:
                return whole
        raise ValueError(f"step is a whole number of at least 0, not {step!r}")

    def _record(
        self, values: Any, scope: Scope, weight: Any = 1, step: int | None = None, may_move: bool = False
    ) -> None:
        if self._attention and not self._attend():
            return
        held = numbers = None
        moves = self._moves.get(tuple(values)) if type(values) is dict else None
        if moves is not None and type(weight) in (int, float) and 0 <= weight < math.inf:
            numbers = values.copy() if _all_floats(map(type, values.values())) else snapshot.quick_numbers(values)
        if numbers is None:
            numbers, held, weight = snapshot.take(values, weight, self._notices)
            keys = (*numbers, *held.number_keys()) if held else tuple(numbers)
            if not (keys or (held and held.objects)):
                return
            self._first_values()
            moves = bool(keys) and (self._learn(keys, scope) or scope.phase is None)
        moves = may_move and scope.role == "train" and (moves or (scope.phase is None and bool(numbers)))
        self._budget -= CALL_COST + VALUE_COST * len(numbers) if held is None else cost(numbers, held)
        if self._budget < 0 and not self._make_room(len(numbers) or 1):
            return
        with self._lock:
            if moves and step is None:
                self._step = self._at = self._step + 1
                self._earlier_keys = _NONE
            elif moves and step is not None:
                self._move_to(step, (*numbers, *(held.number_keys() if held else ())))
            at = self._at
            samples = (0 if weight == 1 else weight) if moves else None
            self._items.append(
                (at if step is None else step, at, self._epoch, _now(), scope, weight, numbers, held, samples)
            )
        if moves and self._after_step is not None:
            self._after_step(at)

    def _learn(self, keys: tuple[str, ...], scope: Scope) -> bool:
        if keys not in self._moves:
            if len(self._moves) > 1_000:
                self._moves.clear()
            split = [split_key("train", key) for key in keys]
            training = [name for phase, name in split if phase == "train"]
            self._moves[keys] = bool(training) and not (training == ["epoch"] and len(split) > 1)  # a label on results
            self._logs_own_rate |= scope.role == "train" and ("train", "lr") in split
        return self._moves[keys]

    def _move_to(self, step: int, keys: tuple[str, ...]) -> None:
        if step <= self._step and not self._earlier_keys.isdisjoint(keys):  # a continued run logs old steps anew
            self._go_to(step - 1, 0, inferred=True)
        elif step > self._step:
            self._earlier_keys = _NONE
        self._step = self._at = max(self._step, step)
        self._absolute = True

    def _record_val_batch(self, values: Mapping[str, Any], weight: Any = 1) -> None:
        numbers = {key: value for key, value in values.items() if not isinstance(value, str | Value)}
        if self._keeps_val_batches and numbers:
            self._val_batch += 1
            self._record(numbers, VAL_BATCH, weight, self._val_batch)

    def _event(self, kind: str, **fields: Any) -> None:
        with self._lock:
            self._items.append({"t": kind, "step": self._at, "epoch": self._epoch, "time": _now(), **fields})

    def end_epoch(self) -> None:
        """End the epoch: its means go out as ``train_epoch/<name>``. A framework's epochs end by themselves."""
        if self._attention and not self._attend():
            return
        with self._lock:
            repeated, self._epoch_ended_early = self._epoch_ended_early and not self._epoch_has_steps(), False
            if not repeated:
                self._event("epoch")
                self._step = self._at
                self._epoch += 1
                self._epoch_ends[self._epoch] = self._at

    def _epoch_has_steps(self) -> bool:
        return self._at > self._epoch_ends.get(self._epoch, 0)

    def _begin_step(self) -> None:
        self._at = self._step + 1

    def _end_step(self, samples: float | None, steps: int = 1) -> None:
        if self._attention and not self._attend():
            return
        with self._lock:
            at = self._step = self._at = self._step + steps
            self._has_values = True
            self._items.append((at, at, self._epoch, _now(), TRAIN, 1, {}, None, samples or 0))
        self._budget -= CALL_COST
        if self._budget < 0:
            self._make_room(0)

    def _go_to(self, step: int, epoch: int, inferred: bool = False) -> None:
        """Continue from a checkpoint. If the run had got further, that is a rewind."""
        with self._lock:
            continued = self._step > 0
            self._epoch_ends = {number: end for number, end in self._epoch_ends.items() if end <= step}
            done = max(self._epoch_ends, default=0)
            self._step = self._at = step
            self._absolute, self._earlier_keys = True, _NONE
            # A checkpoint may be saved just before its epoch's end is logged, and a crash may fall between the two.
            self._epoch = done
            end_was_lost = continued and epoch == done + 1 and self._epoch_has_steps()
            self._epoch, self._epoch_ended_early = done if end_was_lost else max(epoch, done), done > epoch
            self._event("seek", inferred=inferred)
            if end_was_lost:
                self.end_epoch()
            elif epoch > done:
                self._epoch_ends[epoch] = step - 1

    def _take_queued(self) -> list[Item]:
        return [self._items.popleft() for _ in range(len(self._items))]

    def _attend(self) -> bool:
        """Whether a call may go ahead."""
        raise NotImplementedError

    def _first_values(self) -> None:
        """Called for keys not seen before."""
        raise NotImplementedError

    def _make_room(self, count: int) -> bool:
        """Wait for the queue to empty. False if it does not, and `count` values are dropped."""
        raise NotImplementedError


_NONE: frozenset[str] = frozenset()


def shifted(items: Iterable[Item], steps: int, epochs: int) -> Iterator[Item]:
    """What was queued, moved on for a run that turns out to continue an earlier one."""
    for item in items:
        if isinstance(item, tuple):
            yield (item[0] + (0 if item[4].explicit else steps), item[1] + steps, item[2] + epochs, *item[3:])
        elif isinstance(item, dict):
            yield {**item, "step": item["step"] + steps, "epoch": item["epoch"] + epochs}
        else:
            yield item
