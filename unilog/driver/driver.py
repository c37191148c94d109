"""Takes a run through a framework's training: its steps, evaluations, checkpoints and errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from unilog.backends.registry import name_of
from unilog.distributed import launch
from unilog.driver import torch_facts
from unilog.driver.checkpoints import Checkpoints
from unilog.driver.handover import Handover
from unilog.driver.setup import Setup
from unilog.journal.calls import Derive, Monitor, Plan, Scope
from unilog.journal.folder import is_run
from unilog.journal.identity import Place
from unilog.journal.names import mode_of
from unilog.journal.summary import Summary
from unilog.loggables.hparams import flatten
from unilog.loggables.lists import per_class
from unilog.recording import snapshot
from unilog.recording.snapshot import Snapshot
from unilog.run.api import Run
from unilog.run.ending.outcome import Ending
from unilog.run.parts import Parts
from unilog.run.resume import Checkpoint
from unilog.util.notices import Notices

_FAILURE_WAIT = 10.0
_BEST = "best_checkpoint"

Values = Mapping[str, object]
State = Mapping[str, Any]
"""What `Driver.state` has put into a checkpoint."""


@dataclass(slots=True)
class _Step:
    """The step in progress. It may take several batches."""

    updates_before: int
    samples: float = 0


class Driver:
    """What an adapter tells of its framework's training, on one thread.

    The adapter first calls `drive`, if its framework moves the step, or else `start`.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._take(Parts.checked(setup.options, setup.hparams))
        self.run = Run(self._parts)
        self.handover = Handover(self._parts)
        self.checkpoints: Checkpoints | None = None
        """From `begin` on, if the user has asked for them."""
        self._counts_updates = False
        self._step: _Step | None = None
        self._first_epoch = 0  # the run's epoch at the trainer's epoch 0
        self._just_begun = False
        self._watched: object = None
        self._evaluation: ExitStack | None = None
        self._paused = False
        self._travels = False

    def _take(self, parts: Parts) -> None:
        self._parts = parts
        self._life = parts.life
        self._recorder = parts.life.recorder
        self._probes = parts.probes

    @classmethod
    def of(cls, backends: object, options: Mapping[str, Any]) -> Driver:
        """A callback's driver: a new one from the arguments of `attach`, or the one that `attach` itself passes."""
        return backends if isinstance(backends, Driver) else cls(Setup.of(backends, **options))

    def __getstate__(self) -> dict[str, object]:
        """For a copy. The parts take along what can travel of the backends, hyperparameters and traces."""
        setup = replace(self.setup, options=replace(self.setup.options, backends=[]), hparams=None, traces={})
        left_behind = dict.fromkeys(("_life", "_recorder", "_probes", "_evaluation", "checkpoints"))
        return {**vars(self), **left_behind, "setup": setup}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._take(self._parts)

    @property
    def is_active(self) -> bool:
        """Whether the run takes the framework's calls."""
        return self._life.is_active and not self._paused

    @property
    def name(self) -> str:
        return self._life.identity.name

    @property
    def is_open(self) -> bool:
        return self._life.is_open

    @property
    def has_values(self) -> bool:
        return self._recorder.has_values

    @property
    def epoch_has_steps(self) -> bool:
        return self._recorder.clock.epoch_has_steps

    @property
    def notices(self) -> Notices:
        return self._life.notices

    @property
    def backend_names(self) -> set[str]:
        return {name_of(type(backend)) for backend in self.setup.options.backends}

    # Hooking in

    def drive(self, counts_updates: bool = False, guesses_steps: bool = False) -> None:
        """The framework moves the step.

        With `counts_updates`, torch's optimizers tell when a step is over. With `guesses_steps`, a batch that begins
        may be one of a validation.
        """
        self._recorder.guesses_steps = guesses_steps
        self._recorder.driven = True
        self._counts_updates = counts_updates
        self._add_traces()

    def let_calls_step(self) -> None:
        """No framework moves the step after all, so each training call does."""
        self._recorder.driven = False

    def start(self) -> None:
        """Open the run now, since no checkpoint will name another before training begins."""
        self._life.open()
        self._probes.step_moved()
        self._add_traces()

    def start_if_continued(self) -> None:
        """A run that `id` names opens now, so that its step can be read. A new one waits to be used."""
        options = self.setup.options
        if options.id is not None and not options.fork and (is_run(self._life.folder) or launch.may_follow()):
            self.start()
        else:
            self._add_traces()

    def _add_traces(self) -> None:
        for name, trace in self.setup.traces.items():
            self.run.trace(name, trace.fn, trace.every)

    def let_travel(self) -> None:
        """Let a copy train the run, for a framework that copies its callbacks into worker processes."""
        self._parts.let_travel()
        self._travels = True

    def on_close(self, undo: Callable[[], object]) -> None:
        self._parts.on_close(undo)

    def patch(self, target: object, name: str, replacement: Callable[..., object]) -> None:
        """Set a method on the instance until the run is closed."""
        attributes = vars(target)
        earlier = attributes.get(name)

        def restore() -> None:
            if attributes.get(name) is replacement:
                del attributes[name]
                attributes.update({} if earlier is None else {name: earlier})

        attributes[name] = replacement
        self.on_close(restore)

    def wrap(self, target: object, name: str, wrapper: Callable[..., object]) -> None:
        """`patch` a method with `wrapper`, which gets the original before its arguments."""
        original = getattr(target, name)
        self.patch(target, name, functools.wraps(original)(functools.partial(wrapper, original)))

    def hide_in_copies(
        self, target: object, names: Iterable[str], cleaned: Callable[[], Mapping[str, object]] = dict
    ) -> None:
        """Keep pickles and deep copies of `target` unattached.

        They lack the methods that were patched under `names`. `cleaned` gives the attributes that hold other hooks of
        ours, without those.
        """

        def reduce(protocol: int) -> object:
            twin = without(target, names)
            vars(twin).update(cleaned())
            return twin.__reduce_ex__(protocol)

        self.patch(target, "__reduce_ex__", reduce)

    def close(self, error: BaseException | None = None) -> None:
        """End the run, as `error` says."""
        self._life.close(Ending.of(error))

    @property
    def tags(self) -> Mapping[str, str]:
        """Those of the open run, with what earlier attempts have given it."""
        return Summary.load(self._life.folder).tags if is_run(self._life.folder) else {}

    def tag(self, tags: dict[str, str]) -> None:
        self._life.note_tags(tags)

    def abandon(self, error: BaseException | None = None) -> None:
        """Close the run. If it was never used, that leaves nothing."""
        self._life.close(Ending.of(error), deliberate=False)

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Around a tuning pass, of which the adapter's hooks are to hear nothing."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    # Which run this is

    def rename(self, name: str, group: str | None = None) -> bool:
        """Label the run as if `name` and `group` had been given. False if it is open already."""
        life = self._life
        setup = self.setup.labelled(name, group)
        renamed = life.reconsider(setup.options, replace(life.identity, name=name))
        if renamed:
            self.setup = setup
        return renamed

    def suggest_project(self, project: str) -> bool:
        """Take `project` in place of the default one. Returns whether the run is in `project` now."""
        life = self._life
        if self.setup.options.project is None:
            life.reconsider(self.setup.options, replace(life.identity, project=project))
        return life.identity.project == project

    def tag_at_close(self, tags: Mapping[str, str]) -> None:
        self._life.tag_at_close(tags)

    def setup_to_reopen(self) -> Setup:
        """The setup of a later driver that adds to this run."""
        identity = self._life.identity
        options = replace(self.setup.options, id=identity.id, project=identity.project, fork=None)
        return replace(self.setup, options=options, hparams=None)

    # What is trained

    def hparams(self, config: object) -> None:
        """Hyperparameters that were found unasked. The user's own win."""
        with self.notices.guard("Collecting hyperparameters"):
            self._life.note_hparams(flatten(config), auto=True)

    def best(self, name: str, mode: str) -> None:
        """The framework monitors `name`, so add ``best/<name>``. The user's `best=` wins. Call it after `begin`."""
        monitor = functools.partial(Monitor, name=name, mode=mode_of(f"The mode of {name!r}", mode))
        self._recorder.event(monitor)

    def follow(self, model: object, optimizers: object, joins_equal_groups: bool = False) -> None:
        """Log the rates and settings of torch `optimizers`: one, a list or a dict. Watch `model`, if that was asked."""
        unwrapped = torch_facts.as_optimizers(optimizers)
        if self.is_active:
            self._probes.rates.joins_equal_groups = joins_equal_groups
            self._probes.follow(model, unwrapped)
            self.hparams(torch_facts.describe(model, unwrapped))
            self.watch(model)

    def watch(self, model: object) -> None:
        """Make `model` the one that traces get, and watch it if that was asked."""
        probes = self._probes
        probes.model = model
        is_new = model is not self._watched and model is not None
        if is_new and self.setup.watch is not None and self._parts.runs_probes and not self._paused:
            self._watched = model
            probes.watch(model, self.setup.watch)
        probes.recheck()

    def note_rate(self, name: str, rate: object) -> None:
        """What this step's update used, where no torch optimizer tells."""
        self._probes.rates.held[name] = rate

    def note_setting(self, name: str, value: object) -> None:
        """Likewise for a setting such as momentum, which is logged once it changes."""
        self._probes.rates.note(name, value)

    @property
    def has_own_rate(self) -> bool:
        """Whether the user logs ``lr``, which the optimizer's then gives way to."""
        return self._recorder.keys.has_own_rate

    # Checkpoints

    def state(self, on_disk: bool = True) -> dict[str, Any]:
        """The run's state, for a checkpoint. With `on_disk`, all that it covers has been written."""
        state = self.run.state_dict() if on_disk else self._life.checkpoint().state()
        if on_disk and self.checkpoints is not None and (best := self.checkpoints.state()) is not None:
            state[_BEST] = best
        return {**state, "first_epoch": self._first_epoch}

    def state_after(self, epoch: int) -> State | None:
        """The run's state when the trainer's `epoch` had ended. None if that has not."""
        finished = self._first_epoch + epoch + 1
        step = self.end_of_epoch(finished)
        return None if step is None else {**self.state(on_disk=False), "step": step, "epoch": finished}

    def begin(self, epoch: int, saved: State | None = None, resumed_at: int = 0, has_end: bool = True) -> None:
        """Training begins at the trainer's `epoch`: from a checkpoint with our `saved` state, or at `resumed_at`.

        Unless it `has_end`, the loop is the user's own, and `finish` may never be called.
        """
        life = self._life
        options = self.setup.options
        if not saved and resumed_at and options.fork and options.id == life.identity.id:
            saved = Checkpoint(life.identity, Place(resumed_at)).state()  # `id` says whose checkpoint it is
        if saved:
            self._first_epoch = saved.get("first_epoch", 0)
            life.resume(Checkpoint.of({**saved, "epoch": self._first_epoch + epoch}))
        else:
            life.begin_afresh(Place(resumed_at, epoch) if resumed_at else None)
            self._first_epoch = self.run.epoch - epoch
        self._just_begun = True
        life.begin_training(has_end)
        if self.setup.checkpoints and not options.disabled:
            self.checkpoints = Checkpoints(life, self.setup.checkpoints, saved.get(_BEST) if saved else None)

    def begin_again(self, state: State) -> None:
        """The trainer starts over, so all that came after `state` was a tuning pass."""
        self.leave_step()
        self._life.open(Checkpoint.of(state).place)
        self._just_begun = True

    def end_of_epoch(self, number: int) -> int | None:
        """The step on which the run had finished `number` epochs, if it has."""
        life = self._life
        if not life.is_open and is_run(life.folder):
            return Summary.load(life.folder).progress().epoch_ends.get(number)
        return self._recorder.clock.end_of_epoch(number)

    def plan(self, steps_left: float | None) -> None:
        if steps_left is not None and 0 < steps_left < math.inf:
            self._recorder.event(functools.partial(Plan, last_step=self.run.step + int(steps_left)))

    # Training

    def begin_batch(self, epoch: int | None = None) -> None:
        """A training batch begins. Calling it twice for one does no harm. `epoch` is the trainer's."""
        if self._step is not None:
            self._end_late_step()
        clock = self._recorder.clock
        if self._just_begun and epoch is not None:
            self._just_begun = False
            clock.reopen_epoch(self._first_epoch + epoch)
        if self._step is None:
            self._step = _Step(self._probes.updates)
            clock.begin_step()
            self._probes.begin_step(clock.current)

    def remember(self, batch: object, epoch: int | None, index: int | None) -> None:
        """Which training batch this is, for ``spikes=``. Only its fields that look like ids are kept."""
        if self._probes.spikes is not None:
            self._probes.spikes.remember_batch(batch, epoch, index)

    def record(self, values: Values, scope: Scope, weight: object = 1) -> None:
        self._recorder.record(values, scope, weight)

    def snapshot(self, numbers: Values) -> Snapshot:
        """A copy for `record_derived`, taken where they lie."""
        return snapshot.take(numbers, 1, self.notices)

    def record_derived(self, snapshots: Iterable[Snapshot], derive: Derive) -> None:
        """Log values that take arithmetic on the host. Give `end_batch` no samples, since `derive` counts them."""
        self._recorder.record_derived(snapshots, derive)

    def traces_due(self) -> bool:
        """Whether a trace will want this step's batch and outputs."""
        return self._probes.traces_due(self._recorder.clock.current)

    def has_updated(self) -> bool:
        """Whether the step in progress has had its update. With no optimizer to hear from, each batch has one."""
        return self._heard_update() or not self._probes.rates.has_optimizers

    def _heard_update(self) -> bool:
        return self._step is not None and self._probes.updates != self._step.updates_before

    def _end_late_step(self) -> None:
        """The user's own hook may make the update, after ours has seen the batch end."""
        if self._counts_updates and self._heard_update():
            self.end_batch(0, 1)

    def land_on(self, steps: int) -> None:
        """The batch in progress turns out to be `steps` updates, so its values belong to the last of them."""
        self._recorder.clock.begin_step(max(steps, 1))

    def end_batch(self, samples: float, steps: int, batch: object = None, outputs: object = None) -> None:
        """A training batch is over. `steps` is how many weight updates it completed."""
        life = self._life
        if self._step is not None:
            self._step.samples += samples
            samples = self._step.samples
        if steps:
            self._recorder.complete_steps(steps, samples)
            self._step = None
            self._probes.end_step(self._recorder.clock.current, batch, outputs)
        if life.notices.strict:
            life.notices.check()

    def leave_step(self) -> None:
        """Leave the step in progress. If its micro-batches get their update later, that is still their step."""
        self._end_late_step()
        self._step = None
        self._recorder.clock.leave_step()
        self._probes.abandon_step()

    def end_epoch(self, results: Iterable[tuple[Values, Scope, object]] = (), cut_short: bool = False) -> None:
        """An epoch is over. `results` are the framework's own, each with its scope and weight.

        An epoch without steps is passed over. One that is `cut_short` by the end of training is not counted.
        """
        self.leave_step()
        if self.epoch_has_steps:  # a resumed trainer may end its checkpoint's epoch a second time
            for values, scope, weight in results:
                self.record(self._per_class(values), scope, weight)
            if not cut_short:
                self.run.end_epoch()

    def _per_class(self, results: Values) -> Values:
        """A result for each class becomes a series for each, and a matrix a table."""
        spread = {}
        for name, result in results.items():
            try:
                spread[name] = per_class(result)
            except ValueError as refusal:
                self.notices.skipped(name, refusal)
        return spread

    # Evaluating

    @property
    def keeps_val_batches(self) -> bool:
        return self.setup.options.val_batches

    def begin_evaluation(self, saved: State | None = None) -> None:
        """A pass begins. With `saved`, the weights are a checkpoint's, and the results are its step's."""
        self.end_evaluation()
        life = self._life
        step = None
        if saved:
            checkpoint = Checkpoint.of(saved)
            step = self._visit(checkpoint)
        life.open()
        self._evaluation = ExitStack()
        self._evaluation.enter_context(self._recorder.evaluating(None, step))

    def _visit(self, checkpoint: Checkpoint) -> int | None:
        """Returns the step of this run that the checkpoint stands for, if it stands for one."""
        life = self._life
        life.visit(checkpoint)
        life.open()
        here = life.checkpoint()
        if here.place.step < checkpoint.place.step and not life.is_guest and not self._recorder.clock.trained:
            life.open(checkpoint.place, checkpoint.carried)  # a new run, or one whose folder is gone
        elif here.identity.id != checkpoint.identity.id and not checkpoint.precedes(life.parent):
            return None
        return checkpoint.place.step

    def evaluated(self, values: Values, scope: Scope, weight: object = 1) -> None:
        """Log a pass's results. They land on the last update, also where the next one is being accumulated."""
        life = self._life
        life.open()
        self._end_late_step()
        step = None if self._step is None else self._recorder.clock.completed
        self._recorder.record(self._per_class(values), scope, weight, step)

    def val_batch(self, groups: Iterable[tuple[Values, object]]) -> None:
        """One validation batch's values, each group with its weight."""
        self._recorder.record_val_batch(groups)

    def end_evaluation(self) -> None:
        """The pass is over: nothing later merges with it."""
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None
        self._recorder.end_pass()

    # Ending

    def finish(self, error: BaseException | None = None) -> None:
        """The end of `fit` or `test`. The run stays open, except in a worker process."""
        life = self._life
        if not life.is_active:
            return
        if self._evaluation is not None:
            self.end_evaluation()
        self.leave_step()
        if self.checkpoints is not None and error is None:
            self.checkpoints.end()
        if self._travels and self.handover.in_worker:
            self.handover.depart(Ending.of(error))
            return
        life.rest(Ending.of(error))
        if life.is_open or error is not None:
            with life.notices.guard("Flushing"):
                life.flush(None if error is None else _FAILURE_WAIT)
        if error is None:
            life.notices.check()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Around a framework's `fit`, where no hook hears of errors."""
        try:
            yield
        except BaseException as error:
            self.finish(error)
            raise
        self.finish()

    def stop_following(self) -> None:
        """Until the next `follow`, no optimizer is listened to."""
        self._probes.release()


def without(target: object, names: Iterable[str]) -> Any:
    """A shallow twin of `target` that lacks the attributes in `names`, and is copied as its class says."""
    twin = object.__new__(type(target))
    hidden = {*names, "__reduce_ex__"}
    vars(twin).update({name: value for name, value in vars(target).items() if name not in hidden})
    return twin
