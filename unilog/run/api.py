"""`start` and `join`, and the `Run` that users hold."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from typing_extensions import Self

from unilog.backends import Backend, Traits
from unilog.journal.destinations import Link
from unilog.journal.identity import Identity
from unilog.journal.locate import locate
from unilog.journal.summary import Summary
from unilog.loggables import Record
from unilog.loggables.compiling import in_compiled_call, untraced
from unilog.loggables.hparams import flatten
from unilog.recording.probes.traces import Context, Trace
from unilog.recording.probes.watch import WHAT, WatchSettings
from unilog.run.ending import exits
from unilog.run.ending.outcome import Ending
from unilog.run.notebooks import LiveCurves
from unilog.run.options import Options
from unilog.run.parts import Parts
from unilog.run.resume import Checkpoint, Opening
from unilog.run.sharing.sharer import Sharer
from unilog.util.notices import Notices, describe
from unilog.writing.series import evaluation_name, scope_of

_STEP_LIMIT = 2**53  # a float holds every whole number below it


class Run:
    """A run that is being logged. `unilog.start`, `unilog.attach` and `unilog.join` return one.

    Use it in a ``with`` block, or call `close`, so that it ends with the right status. `unilog.read` reads it back.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._life = parts.life
        self._recorder = parts.life.recorder
        self._notices = parts.life.notices
        exits.close_with(self, parts.life)

    @property
    def id(self) -> str:
        """What identifies the run in its project. Loading a checkpoint can change it."""
        return self._life.checkpoint().identity.id

    @property
    def dir(self) -> Path:
        """The run's own folder, ``<dir>/<project>/<id>``. Loading a checkpoint can change it."""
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

    @property
    def links(self) -> dict[str, Link]:
        """The run's current run on each tracker, by the backend's type: ``links["mlflow"].id`` and ``.url``.

        It waits for trackers that have yet to open theirs, as long as they make progress. One that is down is left out.
        """
        return self._life.links()

    def log(
        self, values: Mapping[str, Any], *, step: int | None = None, phase: str | None = "train", weight: Any = 1
    ) -> None:
        """Log a dict of values, as in ``run.log({"loss": loss})``. It returns at once, and any thread can call it.

        Args:
            values: Numbers, tensors of one element, strings, and wrapped values such as `unilog.Image`. Dicts can be
                nested. A bad value is skipped with a warning.
            step: The step that the values belong to. Without it, a training call that holds a number is the next
                step, unless a framework moves the step. Any other call lands on the current step.
            phase: The first part of the series' names, such as ``"val"``. None keeps the keys as they are.
            weight: How much this call counts where values merge into a mean. Usually the batch size.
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
        """Log many steps at once, as ``jax.lax.scan`` returns them. It equals one call of `log` for each step.

        Args:
            values: A dict or any other pytree of JAX, NumPy or torch arrays, each with one number for each step. The
                call does not wait for their device.
            step: The first of the steps. By default it is the next one.
            phase: As in `log`. With ``"val"`` and no `step`, the rows are the batches of one pass.
            weight: One number, or one for each step.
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
        """Add or change hyperparameters. They are flattened into dotted names, and secrets are masked.

        `config` is a dict, a Namespace, a dataclass, a pydantic model or a library's config, nested in any way.
        """
        with self._notices.guard("log_hparams"):
            self._life.note_hparams(flatten(config), auto=False)

    def alert(self, text: object) -> None:
        """Call for attention. `text` goes to a warning, the series ``alerts``, W&B's alerts and ``on_alert``."""
        if in_compiled_call():
            return untraced(Run.alert)(self, text)
        with self._notices.guard("A call to alert"):
            self._recorder.alert(text)
        return None

    def remember(self, values: Mapping[str, Any]) -> None:
        """Keep facts about this step, as in ``run.remember({"batch": ids})``, in case it becomes an incident.

        It needs ``spikes=``. The `values` are numbers, text, lists, dicts, arrays and tensors, and are copied.
        """
        if in_compiled_call():
            return untraced(Run.remember)(self, values)
        with self._notices.guard("A call to remember"):
            if self._parts.runs_probes and (spikes := self._parts.probes.spikes) is not None:
                spikes.remember(values)
        return None

    def end_epoch(self) -> None:
        """End an epoch of a plain loop, and log its means as ``train_epoch/<name>``. A framework does this itself."""
        self._recorder.end_epoch()

    @contextmanager
    def evaluation(self, name: str | None = None, *, step: int | None = None) -> Iterator[None]:
        """Make a ``with`` block one evaluation pass. Its batches merge into a point, and never with another pass's.

        It applies to what this thread logs in a phase other than training.

        Args:
            name: Goes between the phase and the key, as ``ood`` does in ``test/ood/acc``.
            step: The step that the weights are from. By default it is the current one.
        """
        name = evaluation_name(name)
        if step is None and self._life.is_guest:
            step = self.step  # or the pass would be spread over the steps that the trainer takes meanwhile
        with self._recorder.evaluating(name, step if step is None else _whole(step)):
            yield

    def watch(
        self, model: Any, what: str | Iterable[str] = WHAT, every: int = 100, include: str | Iterable[str] | None = None
    ) -> None:
        """Log histograms of a model's insides, and the norm of its gradients.

        Args:
            model: A torch module or a Keras model.
            what: Any of ``"weights"``, ``"gradients"`` and ``"activations"``.
            every: The number of steps between two looks.
            include: Globs on the series' names, or the name of a submodule.
        """
        settings = WatchSettings.checked(what, every, include)
        if self._parts.runs_probes:
            self._parts.probes.watch(model, settings)

    def trace(self, name: str, fn: Callable[[Context], Any], every: int = 1) -> None:
        """Call a function after a step, on the training thread, and log what it returns.

        Args:
            name: The series is ``train/<name>``.
            fn: Gets an object with `step`, `epoch`, `model`, `batch` and `outputs`. It returns a value, or a dict.
            every: The number of steps between two calls.
        """
        trace = Trace.checked(name, fn, every)
        if self._parts.runs_probes:
            self._parts.probes.trace(name, trace)

    def subscribe(self, fn: Callable[[Record], object], every: int | str = 1000, span: str = "window") -> None:
        """Call a function with the merged values of each window, off the training thread.

        Args:
            fn: Gets a `Record`, whose ``values["train/loss"].value`` is a number.
            every: A number of steps, a time such as ``"5s"``, ``"epoch"`` or ``"auto"``.
            span: ``"window"``, or ``"epoch"`` for the values of the epoch so far.
        """
        settings = {"fn": fn, "notices": self._notices, "every": every, "span": span}
        self._life.subscribe(_Subscriber.model_validate(settings))

    def show(self, *names: str) -> None:
        """In a notebook, draw the run's curves, and keep them up to date. `names` are series or globs to choose."""
        LiveCurves(self._life, names)

    def share(self) -> Sharer:
        """Something to hand to actors, tasks or worker processes, with a `log` that adds to this run.

        Under Ray it needs no shared disk. Call this after `load_state_dict`, and close the run after the workers.
        """
        return Sharer(self._life.share())

    def state_dict(self) -> dict[str, Any]:
        """Which run this is and where it stands, as plain data. Save it in your checkpoint, for `load_state_dict`.

        It holds the totals and best values too. When it returns, all that was logged up to this step is on disk,
        and in the bucket if the run has one.
        """
        return self._life.save().state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Train on from a checkpoint. `state` is what `state_dict` returned.

        The checkpoint's run continues, and takes back its later steps. If it has finished beyond the checkpoint, this
        run becomes a fork of it instead. The options ``id``, ``name`` and ``fork`` of `unilog.start` can choose
        otherwise. To only evaluate a checkpoint, use `evaluation`.
        """
        checkpoint = Checkpoint.of(state)
        if self._life.is_guest and not self._recorder.driven:
            raise RuntimeError("A guest cannot move the run. Use run.evaluation(step=state['step']) instead.")
        self._life.resume(checkpoint)
        self._parts.probes.step_moved()

    def flush(self) -> None:
        """Send the windows that are still open, and wait for the trackers as long as they make progress."""
        self._life.flush(patient=True)
        self._notices.check()

    def close(self) -> None:
        """Deliver what is left, end the run on every backend, and detach. Otherwise this happens at exit."""
        self._life.close(exits.ending_now(self._life))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._life.close(Ending.of(error))

    def __repr__(self) -> str:
        return f"<unilog.Run {self._life.identity.id} at step {self._recorder.clock.completed}, in {self._life.folder}>"

    def __deepcopy__(self, memo: object) -> Run:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Run, (self._parts,)


def parts_of(run: Run) -> Parts:
    """A run's insides, for the drivers in `unilog.driver` that are handed one."""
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
    timeout: float | None = None,
    per_rank: bool | None = None,
    val_batches: bool | None = None,
    capture: Iterable[str] | None = None,
    stall: float | None = None,
    on_alert: Callable[[str], object] | None = None,
    axes: Mapping[str, str] | None = None,
    spikes: bool | Mapping[str, Any] | None = None,
) -> Run:
    """Start a run for a plain loop, as in ``with unilog.start("mlflow") as run: run.log({"loss": loss})``.

    A mistake in the arguments raises here. Later problems are only warnings, and never end training. An option that
    is not given is taken from ``[tool.unilog]`` in ``pyproject.toml``, or from ``unilog.toml``, if it is there.

    Args:
        backends: One backend or a list. Each is a name such as ``"wandb"``, a dict with a ``type``, or a `Backend`.
            The default is ``UNILOG_BACKENDS``, the config file's, or else CSV.
        hparams: Your config: a dict, a Namespace, a dataclass or a library's config. Secrets are masked.
        project: The set of runs that this one belongs to. The default is the working folder's name.
        name: What trackers show. The default is the id.
        id: What identifies the run in its project. An id that exists continues that run.
        dir: Where runs are kept. The default is ``UNILOG_DIR``, or else ``runs``.
        tags: A dict, or a list of words.
        group: The sweep that the run belongs to.
        fork: Whether a checkpoint always or never starts a fork. By default, it does if its run finished beyond it.
        reduce: How values merge, as in ``{"tokens": "total"}``. It maps names or globs to ``mean``, ``sum``, ``min``,
            ``max``, ``last``, ``total``, or a list of those.
        best: Which values are best, as in ``{"val/acc": "max"}``. It adds the series ``best/<name>``.
        timeout: How many seconds to wait for a tracker or a rank that makes no progress. The default is 30.
        per_rank: Whether to also keep each rank's own curves.
        val_batches: Whether to also log each validation batch.
        capture: What the run records by itself: any of ``system``, ``environment``, ``diff`` and ``output``. The
            default is the first two.
        stall: How many seconds without a step raise an alert. The default is 600 or more, and 0 turns it off.
        on_alert: A function that gets each alert's text, off the training thread.
        axes: Gives series an x axis of their own, as in ``{"eval/*": "tokens"}``.
        spikes: True keeps the last steps' details, and records them when the loss spikes or is not finite. A dict
            gives ``series``, which to watch, and ``keep``, how many steps.
    """
    options = Options.parse(
        backends, project=project, name=name, id=id, dir=dir, tags=tags, group=group, fork=fork, reduce=reduce,
        best=best, timeout=timeout, per_rank=per_rank, val_batches=val_batches,
        capture=capture, stall=stall, on_alert=on_alert, axes=axes, spikes=spikes,
    )  # fmt: skip
    parts = Parts.checked(options, hparams)
    parts.life.open()
    return Run(parts)


def join(run: str | os.PathLike[str], dir: str | os.PathLike[str] | None = None) -> Run:
    """Add values to a live or ended run as a guest, such as an evaluator in another process.

    The run's step, status and tags stay as they are. Values without ``step=`` land on its latest step.

    Args:
        run: The run's folder, id or name.
        dir: Where to look for an id or a name. The default is ``UNILOG_DIR``, or else ``runs``.
    """
    options = Options.of_guest(dir)
    opening = None
    with suppress(OSError, ValueError) if options.disabled else nullcontext():  # its trainer may be disabled too
        folder = locate(run, dir)
        if (begun := Summary.load(folder).start) is None:
            raise ValueError(f"The run in {folder} is empty.")
        opening = Opening(Identity(begun["id"], begun["project"], begun["name"]), joins=folder)
    parts = Parts.checked(options, opening=opening)
    parts.life.open()
    return Run(parts)
