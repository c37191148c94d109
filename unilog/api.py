"""`start`, and the `Run` that users hold."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from unilog.backends import Backend, Traits
from unilog.loggables import Record
from unilog.loggables.hparams import flatten
from unilog.probes import Context, Probes
from unilog.run.options import Options
from unilog.run.recorder import Recorder
from unilog.util.notices import Notices, describe


class Run(Recorder):
    """One training run. `start` and `attach` create it."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._probes = Probes(self)
        self._handing_over = False

    def watch(
        self,
        model: Any,
        what: str | Iterable[str] = ("weights", "gradients", "activations"),
        every: int = 100,
        include: str | Iterable[str] | None = None,
    ) -> None:
        """Log histograms of a torch or Keras model every `every` steps. `include` takes globs on their names."""
        self._probes.watch(model, what, every, include)

    def trace(self, name: str, fn: Callable[[Context], Any], every: int = 1) -> None:
        """Log what `fn` returns, every `every` steps. It gets the step, epoch, model, batch and outputs as fields."""
        self._probes.trace(name, fn, every)

    def subscribe(self, fn: Callable[[Record], object], every: int | str = 1000, span: str = "window") -> None:
        """Call `fn` with each window's reduced values, off the training thread."""
        self._listen(_Subscriber.model_validate({"fn": fn, "notices": self._notices, "every": every, "span": span}))

    def _go_to(self, step: int, epoch: int, inferred: bool = False) -> None:
        super()._go_to(step, epoch, inferred)
        self._probes.step_moved()

    def __repr__(self) -> str:
        return f"<unilog.Run {self._id} at step {self._step}, in {self.dir}>"

    def __deepcopy__(self, memo: object) -> Run:
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        """A pickled run is inert, unless a framework is handing it to the worker processes that will train."""
        extras = None
        if self._handing_over and self._outlet is None:
            listeners = [one for one in self._listeners if self._probes.travels("A subscriber", one)]
            extras = (self._options, self._hparams, self._probes.portable(), listeners)
        return self.state_dict(), self._options.root, extras

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        state, root, extras = pickled
        Run.__init__(self, extras[0] if extras else Options.parse((), dir=root))
        self._id, self._project, self._name = state["id"], state["project"], state["name"]
        if extras:
            self._hparams, self._listeners, self._driven = extras[1], extras[3], True
            self._probes.restore(extras[2])
        else:
            self._step, self._epoch = state["step"], state["epoch"]
            self._disown()


class _Subscriber(Backend):
    fn: Callable[[Record], object]
    notices: Notices

    traits = Traits(live_only=True, windows_only=True)

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            try:
                self.fn(record)
            except Exception as error:  # a retry would repeat whatever it did before it failed
                self.notices.problem(id(self), f"A subscriber failed, and training goes on: {describe(error)}")


def start(
    backends: Any = None,
    *,
    hparams: Any = None,
    project: str | None = None,
    name: str | None = None,
    id: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    tags: Mapping[str, Any] | Iterable[str] | None = None,
    reduce: Mapping[str, str] | None = None,
    timeout: float = 30,
    per_rank: bool = False,
    val_batches: bool = False,
) -> Run:
    """Start a run for a plain loop, or continue the one that `id` names.

    `backends` holds names, dicts with a ``type``, or `Backend` instances; it defaults to ``UNILOG_BACKENDS``, else
    CSV. `dir` defaults to ``UNILOG_DIR``, else ``runs``. `reduce` maps globs to ``mean``, ``sum``, ``min``, ``max``
    or ``last``. `timeout` is how long `flush` and `close` wait for a delivery that makes no progress.
    """
    options = Options.parse(
        backends, project=project, name=name, id=id, dir=dir, tags=tags, reduce=reduce, timeout=timeout,
        per_rank=per_rank, val_batches=val_batches,
    )  # fmt: skip
    run = prepare(options, hparams)
    run._start()
    return run


def prepare(options: Options, hparams: Any) -> Run:
    """A run that is not open yet."""
    run = Run(options)
    if hparams is not None:
        run._note_hparams(flatten(hparams), auto=False)
    return run
