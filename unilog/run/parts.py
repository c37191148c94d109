"""What a `Run` and its `Driver` share, and how that is copied."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from unilog.backends import Backend
from unilog.distributed import launch
from unilog.loggables.hparams import flatten
from unilog.recording.probes.schedule import PortableProbes, Probes, travels
from unilog.recording.recorder import Evaluation
from unilog.run.ending import exits
from unilog.run.lifecycle import Cleanups, Lifecycle, Ticket
from unilog.run.options import Options
from unilog.run.resume import Checkpoint, Opening
from unilog.util.alerts import Listener, OnAlert


@dataclass(frozen=True)
class _ForWorker:
    """What the user has hung on a run, and a worker gets with it."""

    probes: PortableProbes
    listeners: list[Backend]
    evaluation: Evaluation | None
    on_alert: OnAlert | None


class Parts:
    """A run's life cycle, with all that refers to the user's objects: its probes, `on_alert` and what undoes hooks.

    The exit hooks hold the life cycle. So that must not lead here, or it would keep the user's model alive.
    """

    def __init__(self, life: Lifecycle) -> None:
        self.life = life
        self.probes = Probes(life.recorder, life.notices, launch.current_rank)
        if life.options.spikes is not None:
            self.probes.watch_for_spikes()
        self._listener: Listener | None = None
        self._travels = False
        self._cleanups = Cleanups(life.notices)
        life.on_close(_weakly(self._cleanups.run))
        life.on_close(_weakly(self.probes.release))
        life.capture_output()

    @property
    def runs_probes(self) -> bool:
        return self.life.is_active and not self.life.options.disabled

    @classmethod
    def checked(cls, options: Options, hparams: object = None, opening: Opening | None = None) -> Parts:
        """The parts of a new run, which is not open yet. Raises for what would keep it from opening."""
        life = Lifecycle(replace(options, capture=options.capture.without_function()), opening)
        life.note_hparams(dict(options.hparams), auto=False)
        if hparams is not None:
            life.note_hparams(flatten(hparams), auto=False)
        life.check()
        parts = cls(life)
        parts._listen(options.capture.on_alert)
        return parts

    def _listen(self, on_alert: OnAlert | None) -> None:
        if on_alert is not None:
            self._listener = Listener(on_alert, self.life.notices.alerts)

    def on_close(self, undo: Callable[[], object]) -> None:
        """Call `undo` when the run closes, unless these parts are garbage by then, as the user's trainer is."""
        self._cleanups.add(undo)

    def let_travel(self) -> None:
        """From now on, a copy that is made before the run opens can train it in a worker process."""
        self._travels = True
        exits.let_travel(self.life)

    def __deepcopy__(self, memo: object) -> Parts:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A copy that can train the run if `let_travel` was called, and else an inert one."""
        life = self.life
        ticket = life.ticket() if self._travels else None
        if ticket is None:
            return _inert_copy, (life.options.root, life.checkpoint())
        listeners = [one for one in life.subscribers if travels("A subscriber", one, life.notices)]
        on_alert = None if self._listener is None else self._listener.function
        if on_alert is not None and not travels("on_alert", on_alert, life.notices):
            on_alert = None
        return _arrive, (ticket,), _ForWorker(self.probes.portable(), listeners, life.recorder.evaluation, on_alert)

    def __setstate__(self, state: _ForWorker) -> None:
        self.probes.restore(state.probes)
        for subscriber in state.listeners:
            self.life.subscribe(subscriber)
        self.life.recorder.set_evaluation(state.evaluation)
        self._listen(state.on_alert)


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)

    def call_if_alive() -> None:
        if (alive := reference()) is not None:
            alive()

    return call_if_alive


def _inert_copy(root: Path, checkpoint: Checkpoint) -> Parts:
    life = Lifecycle(Options.of_guest(root), Opening(checkpoint.identity))
    life.recorder.clock.seek(checkpoint.place, time=0)
    life.disown()
    return Parts(life)


def _arrive(ticket: Ticket) -> Parts:
    life = Lifecycle(ticket.options, ticket.opening, ticket.hparams)
    life.recorder.driven = ticket.driven
    return Parts(life)
