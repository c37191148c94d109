"""`start` and `join`, and the `Run` that users hold."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

from typing_extensions import Self

from unilog.backends import Backend, Traits
from unilog.capture.settings import DEFAULT
from unilog.journal.identity import Identity
from unilog.journal.locate import locate
from unilog.journal.summary import Summary
from unilog.loggables import Record
from unilog.loggables.compiling import in_compiled_call, untraced
from unilog.loggables.hparams import flatten
from unilog.parts import Parts
from unilog.probes import Context
from unilog.probes.traces import Trace
from unilog.probes.watch import WHAT, WatchSettings
from unilog.run import exits
from unilog.run.names import evaluation_name, scope_of
from unilog.run.options import Options
from unilog.run.outcome import Ending
from unilog.run.resume import Checkpoint
from unilog.run.sinks import Opening
from unilog.util.notices import Notices, describe, switched_on

_STEP_LIMIT = 2**53  # a float holds every whole number below it


class Run:
    """One training run. `start`, `attach` and `join` create it."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._life = parts.life
        self._recorder = parts.life.recorder
        self._notices = parts.life.notices
        exits.close_with(self, parts.life)

    @property
    def id(self) -> str:
        """What names the run under its project. Loading a checkpoint can change it."""
        return self._life.checkpoint().identity.id

    @property
    def dir(self) -> Path:
        """The run's own folder."""
        self._life.checkpoint()
        return self._life.folder

    @property
    def step(self) -> int:
        """The number of completed training steps."""
        return self._life.place().step

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._life.place().epoch

    def log(
        self, values: Mapping[str, Any], *, step: int | None = None, phase: str | None = "train", weight: Any = 1
    ) -> None:
        """Log numbers, tensors, text and other Loggables. Returns at once, and is safe from any thread.

        A training call that holds a number is the next step, unless a framework moves the step or `step` names one.
        Values with the same name and step are merged, by default into a mean weighted by `weight`.
        """
        if in_compiled_call():
            return untraced(Run.log)(self, values, step=step, phase=phase, weight=weight)
        recorder = self._recorder
        try:
            if phase == "train":
                recorder.record_step(values, weight, step if step is None else _whole(step))
            else:
                scope = scope_of(phase, step is not None)
                recorder.record(values, scope, weight, step if step is None else _whole(step), not recorder.driven)
                if recorder.keeps_val_batches and scope.phase == "val" and not recorder.driven:
                    recorder.record_val_batch([(values, weight)])
        except Exception as error:
            self._notices.failed("A call to log", error, cause=str(error)[:12])
        return self._notices.check() if self._notices.strict else None

    def log_steps(
        self, values: object, *, step: int | None = None, phase: str | None = "train", weight: object = 1
    ) -> None:
        """Log arrays whose first axis is steps, as ``jax.lax.scan`` returns them. It does not wait for their device.

        It equals that many `log` calls, and `step` names the first. `values` is a dict or any other pytree of JAX,
        NumPy or torch arrays. `weight` is one number, or one for each step.
        """
        if in_compiled_call():
            return untraced(Run.log_steps)(self, values, step=step, phase=phase, weight=weight)
        try:
            first = step if step is None else _whole(step)
            self._recorder.record_steps(values, scope_of(phase, step is not None), weight, first)
        except Exception as error:
            self._notices.failed("A call to log_steps", error, cause=str(error)[:12])
        return self._notices.check()

    def log_hparams(self, config: Any) -> None:
        """Add or change hyperparameters: a dict, Namespace, dataclass, pydantic model or OmegaConf."""
        with self._notices.guard("log_hparams"):
            self._life.note_hparams(flatten(config), auto=False)

    def alert(self, text: object) -> None:
        """Call for attention: a warning, a point in the text series ``alerts``, W&B's own alert, and ``on_alert``."""
        if in_compiled_call():
            return untraced(Run.alert)(self, text)
        with self._notices.guard("A call to alert"):
            self._recorder.alert(text)
        return None

    def end_epoch(self) -> None:
        """End the epoch: its means go out as ``train_epoch/<name>``. A framework's epochs end by themselves."""
        self._recorder.end_epoch()

    @contextmanager
    def evaluation(self, name: str | None = None, *, step: int | None = None) -> Iterator[None]:
        """Make the evaluation values that this thread logs in the block one pass, which merges with no other.

        `name` goes between the phase and the key, as in ``test/ood/acc``. `step` is the step that they describe.
        """
        name = evaluation_name(name)
        if step is None and self._life.is_guest:
            step = self.step  # or the pass would be spread over the steps that the trainer takes meanwhile
        with self._recorder.evaluating(name, step if step is None else _whole(step)):
            yield

    def watch(
        self, model: Any, what: str | Iterable[str] = WHAT, every: int = 100, include: str | Iterable[str] | None = None
    ) -> None:
        """Log histograms of a torch or Keras model every `every` steps. `include` takes globs on their names."""
        settings = WatchSettings.checked(what, every, include)
        if self._life.is_active:
            self._parts.probes.watch(model, settings)

    def trace(self, name: str, fn: Callable[[Context], Any], every: int = 1) -> None:
        """Log what `fn` returns, every `every` steps. It gets the step, epoch, model, batch and outputs as fields."""
        trace = Trace.checked(name, fn, every)
        if self._life.is_active:
            self._parts.probes.trace(name, trace)

    def subscribe(self, fn: Callable[[Record], object], every: int | str = 1000, span: str = "window") -> None:
        """Call `fn` with each window's reduced values, off the training thread."""
        settings = {"fn": fn, "notices": self._notices, "every": every, "span": span}
        self._life.subscribe(_Subscriber.model_validate(settings))

    def state_dict(self) -> dict[str, Any]:
        """Which run this is and where it stands, as plain data for a checkpoint. All that it covers is on disk."""
        checkpoint = self._life.checkpoint()
        self._life.secure()
        return checkpoint.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Train on from a checkpoint: in its run, or in a fork if that run has finished beyond it."""
        checkpoint = Checkpoint.of(state)
        if self._life.is_guest and not self._recorder.driven:
            raise RuntimeError("A joined writer cannot move the run. Use run.evaluation(step=state['step']) instead.")
        self._life.resume(checkpoint)
        self._parts.probes.step_moved()

    def flush(self) -> None:
        """Send partial windows, and wait for delivery for as long as it makes progress."""
        self._life.flush(patient=True)
        self._notices.check()

    def close(self) -> None:
        """Deliver what is left, end the run on every backend, and detach. Happens at exit otherwise."""
        self._life.close(exits.ending_now(self._life))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._life.close(Ending.of(error))

    def __repr__(self) -> str:
        identity = self._life.opener.identity
        return f"<unilog.Run {identity.id} at step {self._recorder.clock.completed}, in {self._life.folder}>"

    def __deepcopy__(self, memo: object) -> Run:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Run, (self._parts,)


def parts_of(run: Run) -> Parts:
    """For the drivers in `unilog.driver` that are handed a run."""
    return run._parts  # noqa: SLF001 (this module's own class)


def _whole(step: Any) -> int:
    """An integer of any library, or a float that is one."""
    if type(step) is int and 0 <= step < _STEP_LIMIT:
        return step
    with suppress(TypeError, ValueError, OverflowError):
        try:
            whole = operator.index(step)
        except TypeError:
            whole = int(step) if int(step) == step else -1
        if 0 <= whole < _STEP_LIMIT:
            return whole
    raise ValueError(f"step is a whole number of at least 0, not {step!r}")


class _Subscriber(Backend):
    fn: Callable[[Record], object]
    notices: Notices

    traits = Traits(live_only=True, windows_only=True)

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            try:
                self.fn(record)
            except Exception as error:  # a retry would repeat whatever it did before it failed
                message = f"A subscriber failed, and training goes on: {describe(error)}"
                self.notices.problem(("subscriber", id(self)), message)


def start(
    backends: Any = None,
    *,
    hparams: Any = None,
    project: str | None = None,
    name: str | None = None,
    id: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    tags: Mapping[str, Any] | Iterable[str] | None = None,
    group: str | None = None,
    fork: bool | None = None,
    reduce: Mapping[str, str | Sequence[str]] | None = None,
    best: Mapping[str, str] | None = None,
    timeout: float = 30,
    per_rank: bool = False,
    val_batches: bool = False,
    capture: Iterable[str] = DEFAULT,
    stall: float | None = None,
    on_alert: Callable[[str], object] | None = None,
) -> Run:
    """Start a run for a plain loop, or continue the one that `id` names.

    `backends` holds names, dicts with a ``type``, or `Backend` instances; it defaults to ``UNILOG_BACKENDS``, else
    CSV. `dir` defaults to ``UNILOG_DIR``, else ``runs``. `group` gathers the runs of a sweep. `fork` says whether a
    checkpoint always or never makes a fork of its run. `reduce` maps globs to ``mean``, ``sum``, ``min``, ``max``,
    ``last``, ``total`` or a list of them. `best` maps globs to ``min`` or ``max``, and adds ``best/<name>``.
    `timeout` is how long `flush` and `close` wait for a delivery that makes no progress.
    `capture` lists any of ``system``, ``environment``, ``diff`` and ``output``. `stall` is how many seconds without
    a step raise an alert, or 0 for none. `on_alert` is called with each alert's text, off the training thread.
    """
    options = Options.parse(
        backends, project=project, name=name, id=id, dir=dir, tags=tags, group=group, fork=fork, reduce=reduce,
        best=best, timeout=timeout, per_rank=per_rank, val_batches=val_batches,
        capture=capture, stall=stall, on_alert=on_alert,
    )  # fmt: skip
    parts = Parts.checked(options, hparams)
    parts.life.open()
    return Run(parts)


def join(run: str | os.PathLike[str], dir: str | os.PathLike[str] | None = None) -> Run:
    """Add values to a live or ended run from another process. `run` is its folder, or its id or name under `dir`.

    The run's step, status and tags stay as they are. Values without ``step=`` land on its latest step.
    """
    options = replace(Options.parse((), dir=dir, capture=(), stall=0), merges_ranks=False)
    opening = None
    if not switched_on("UNILOG_DISABLED"):
        folder = locate(run, dir)
        if (begun := Summary.load(folder).start) is None:
            raise ValueError(f"The run in {folder} is empty.")
        opening = Opening(Identity(begun["id"], begun["project"], begun["name"]), joins=folder)
    parts = Parts.checked(options, opening=opening)
    parts.life.open()
    return Run(parts)
