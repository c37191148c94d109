"""What all frameworks share: set-up, hooks that cannot end training, steps, resuming and statuses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from unilog.api import Run, prepare
from unilog.backends.base import check_options
from unilog.journal.calls import Scope
from unilog.loggables.hparams import flatten
from unilog.probes import traces as tracing
from unilog.probes.watch import parse_what
from unilog.run import lifetime
from unilog.run.options import Options

Hook = TypeVar("Hook", bound=Callable[..., Any])

EPOCH = Scope("train", "epoch", shared=True)
RUNNING = Scope("train", "step", "last", shared=True)
_FAILURE_WAIT = 10.0


class Setup:
    """A run that is not open yet, with `attach`'s arguments checked."""

    def __init__(self, options: Options, hparams: Any = None, watch: Any = False, traces: Any = None) -> None:
        self.watch = _watch_arguments(watch)
        self.traces = {name: trace if isinstance(trace, tuple) else (trace,) for name, trace in (traces or {}).items()}
        for name, (fn, *every) in self.traces.items():
            tracing.Trace.checked(name, fn, *every)
        self.run = prepare(options, hparams)

    @classmethod
    def of(cls, backends: Any, hparams: Any = None, watch: Any = False, traces: Any = None, **same: Any) -> Setup:
        return cls(Options.parse(backends, **same), hparams, watch, traces)

    def add_traces(self) -> None:
        while self.traces:
            name = next(iter(self.traces))
            self.run.trace(name, *self.traces.pop(name))

    def add_watch(self, model: Any) -> None:
        if self.watch is not None:
            self.run.watch(model, **self.watch)


def _watch_arguments(watch: Any) -> dict[str, Any] | None:
    if not watch:
        return None
    given = {} if watch is True else dict(watch) if isinstance(watch, Mapping) else {"what": watch}
    check_options("watch", given, ("what", "every", "include"))
    what = parse_what(given.get("what", ("weights", "gradients")))
    return {**given, "what": what, "every": tracing.steps(given.get("every", 100))}


def guarded(hook: Hook) -> Hook:
    """For a method of something with a `run`: does nothing once that is closed, and turns errors into warnings."""

    @functools.wraps(hook)
    def guarded_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        if self.run._refusal is None:
            try:
                hook(self, *args, **kwargs)
            except Exception as error:
                self.run._notices.failed(f"unilog's hook {hook.__name__}", error)

    return cast(Hook, guarded_hook)


def patch(run: Run, target: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Set a method on the instance until the run is closed."""
    attributes = vars(target)
    earlier = attributes.get(name)

    def restore() -> None:
        if attributes.get(name) is replacement:
            attributes.pop(name) if earlier is None else attributes.update({name: earlier})

    attributes[name] = replacement
    run._on_close.append(restore)


def batch_size(batch: Any, depth: int = 0) -> int:
    """The length of the first array in a batch, or 0 if there is none."""
    if hasattr(batch, "shape"):
        return int(batch.shape[0]) if len(batch.shape) else 0
    if depth < 4 and isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            if size := batch_size(part, depth + 1):
                return size
    return 0


def note_hparams(run: Run, config: Mapping[str, Any]) -> None:
    with run._notices.guard("Collecting hyperparameters"):
        run._note_hparams(flatten(config), auto=True)


class Driver:
    """Moves a run's step for a framework."""

    def __init__(self, setup: Setup, counts_updates: bool = False) -> None:
        """With `counts_updates`, the optimizers' hooks tell when a step is over."""
        self._counts_updates, self._updates = counts_updates, 0
        self._resumed = False
        self.run, self.setup = setup.run, setup
        self.in_step = False
        self._samples = 0.0
        self._first_epoch = 0  # the run's epoch at the trainer's epoch 0
        self._watched: Any = None
        self.run._driven = True
        self.run._check()
        setup.add_traces()

    def state(self) -> dict[str, Any]:
        return {**self.run.state_dict(), "first_epoch": self._first_epoch}

    def begin(self, epoch: int, saved: Mapping[str, Any] | None = None, resumed_at: int = 0) -> None:
        """Training begins at the trainer's `epoch`: from a checkpoint with our `saved` state, or at `resumed_at`."""
        run = self.run
        run._marked, self._resumed = None, True
        if saved:
            self._first_epoch = saved.get("first_epoch", 0)
            run.load_state_dict({**saved, "epoch": self._first_epoch + epoch})
        else:
            run._open(resumed_at or None, epoch)
            self._first_epoch = run.epoch - epoch

    def plan(self, steps_left: float | None) -> None:
        if steps_left is not None and 0 < steps_left < math.inf:
            self.run._event("plan", count=self.run.step + int(steps_left))

    def watch(self, model: Any) -> None:
        if model is not self._watched:
            self._watched = model
            self.setup.add_watch(model)

    def begin_batch(self, epoch: int | None = None) -> None:
        run = self.run
        self._end_late_step()
        if self._resumed and epoch is not None:  # a trainer that was stopped in mid-epoch goes on with that epoch
            self._resumed, run._epoch = False, min(run._epoch, self._first_epoch + epoch)
        if not self.in_step:
            self.in_step, self._updates = True, run._probes.updates
            run._begin_step()
            run._probes.begin_step(run._at)

    def has_updated(self) -> bool:
        """Where there is no optimizer to hear from, every batch counts as an update."""
        probes = self.run._probes
        return probes.updates != self._updates or not probes.rates.has_optimizers

    def _end_late_step(self) -> None:
        """The user's own hook may make the update, after ours has seen the batch end."""
        if self._counts_updates and self.in_step and self.run._probes.updates != self._updates:
            self.end_batch(0, 1)

    def land_on(self, steps: int) -> None:
        """The batch in progress turns out to be `steps` updates, so its values belong to the last of them."""
        self.run._at = self.run._step + max(steps, 1)

    def end_batch(self, samples: float, steps: int, batch: Any = None, outputs: Any = None) -> None:
        """`steps` is how many weight updates the batch completed."""
        run = self.run
        self._samples += samples
        if steps:
            run._end_step(self._samples, steps)
            self.in_step, self._samples = False, 0.0
            run._probes.end_step(run._at, batch, outputs)
        if run._notices.strict:
            run._notices.check()

    def end_epoch(self) -> None:
        self.leave_step()
        if self.run._epoch_has_steps():
            self.run.end_epoch()

    def leave_step(self) -> None:
        """Micro-batches may be left over. Their update, if one comes, is the step that they were logged on."""
        self._end_late_step()
        self.in_step, self._samples, self.run._at = False, 0.0, self.run._step
        self.run._probes.abandon_step()

    def evaluated(self, values: Mapping[str, Any], scope: Scope, weight: Any = 1) -> None:
        """Results describe the weights after the last update, also where the next one is being accumulated."""
        self.run._open()
        self._end_late_step()
        self.run._record(values, scope, weight, self.run.step if self.in_step else None)

    def finish(self, error: BaseException | None = None) -> None:
        """The end of `fit` or `test`. The run stays open."""
        run = self.run
        if run._refusal is None:
            self.leave_step()
            status = lifetime.status_of(error)
            run._marked = run._marked or (None if status == "finished" else status)
            if run._outlet is not None or error is not None:
                with run._notices.guard("Flushing"):
                    run._flush(None if error is None else _FAILURE_WAIT)
            if error is None:
                run._notices.check()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.finish(error)
            raise
        self.finish()
