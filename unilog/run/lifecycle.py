"""A run's state in this process, and every change of it: opening, going on from a checkpoint, and closing."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from unilog.backends import Backend
from unilog.distributed import launch
from unilog.distributed.merger import GRACE
from unilog.journal.calls import End
from unilog.journal.folder import remove_if_empty
from unilog.journal.identity import Identity, Parent, Place
from unilog.journal.summary import Summary
from unilog.loggables.hparams import Leaf
from unilog.recording.recorder import Recorder
from unilog.run import hparams
from unilog.run.choice import Chooser
from unilog.run.cleanups import Cleanups
from unilog.run.ending import exits
from unilog.run.ending.outcome import Ending, Outcome
from unilog.run.handover import Receipt, Ticket
from unilog.run.hparams import KeptHParams
from unilog.run.open_run import OpenRun
from unilog.run.opener import Opener, fresh
from unilog.run.options import Options
from unilog.run.resume import Checkpoint
from unilog.run.sinks.base import Opening, Sink
from unilog.run.sinks.provisional import Provisional
from unilog.run.states import TRANSITIONS, Refusal, State
from unilog.util.notices import Notices, switched_on
from unilog.util.threads import is_our_thread


class Lifecycle:
    """The state is checked and changed under one lock, which comes before the recorder's.

    It is reentrant, since a signal handler may interrupt. `flush` and `close` wait for deliveries without it.
    Only a change to another run or process holds it meanwhile, since nothing may open the run in between.
    """

    def __init__(self, options: Options, opening: Opening | None = None, kept: KeptHParams | None = None) -> None:
        self.notices = Notices(strict=switched_on("UNILOG_STRICT"))
        self.recorder = Recorder(self, self.notices, options.val_batches)
        self.opener = Opener(options, opening or fresh(options), self.recorder, self.notices, self.flush)
        self.outcome = Outcome()
        self.attention = True
        self.is_active = True
        """Whether the state takes calls. It is stored, since each of a framework's hooks asks."""
        self._lock = threading.RLock()
        self._state = State.PREPARED
        self._refusal = Refusal.DISABLED  # while it is inert
        self._stay: OpenRun | None = None
        self._provisional: Provisional | None = None
        self._hparams = kept or KeptHParams()
        self._cleanups = Cleanups(self.notices)
        self._closer: threading.Thread | None = None
        if switched_on("UNILOG_DISABLED"):
            self._become(State.INERT)

    @property
    def state(self) -> State:
        """The router ends the search on any thread, so that one change is read from it."""
        stay = self._stay
        if self._state is State.SEARCHING and stay is not None and stay.router.settled:
            return State.OPEN
        return self._state

    @property
    def is_open(self) -> bool:
        return self._state in (State.SEARCHING, State.OPEN)

    @property
    def is_guest(self) -> bool:
        return self.opener.opening.joins is not None

    @property
    def sink(self) -> Sink | None:
        """None unless this process writes the run, or adds to it."""
        return None if self._stay is None else self._stay.router.sink

    @property
    def parent(self) -> Parent | None:
        """A rank other than 0 knows what it has last heard."""
        return self.opener.opening.parent if self.sink is None else self.sink.summary.label.parent

    @property
    def folder(self) -> Path:
        return self.opener.folder

    def _become(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], f"a run cannot go from {self.state.name} to {state.name}"
        self.is_active = state not in (State.CLOSING, State.CLOSED, State.INERT)
        self._state = state
        self.attention = True

    # The recorder's gate

    def accepts(self) -> bool:
        if not self.is_active:
            refusal = self._refusal if self._state is State.INERT else Refusal.CLOSED
            if refusal is not Refusal.DISABLED:
                self.notices.warn("refused", refusal.value)
            return False
        if (stay := self._stay) is not None and not stay.router.notice_group():
            self.attention = False
            self.attention = not self.is_open  # in this order, so that another thread's change of state is never missed
        return True

    def expect_values(self) -> None:
        if self.recorder.has_values and self.is_open:
            return
        if not self.recorder.driven:
            exits.hear_sigterm()  # scripts often set their own handler between `start` and the loop
        stay = self._stay
        if self._state is State.HANDED_OVER:
            self.open()
        elif self._state is State.PREPARED and self.recorder.driven:
            self._begin_provisional()
        elif self._state is State.PREPARED:
            self.open()
        elif stay is not None and stay.router.is_misplaced() and self.opener.is_unused(self.sink):
            self._leave(State.PREPARED, discard=True)  # a group has come up since `start`, and no launcher said so
            self.open()

    def folder_for_copies(self) -> Path | None:
        follows = self.sink is None and launch.current_rank() > 0
        return None if follows else self.folder

    def make_room(self, has_media: bool) -> bool:
        stay = self.open()
        return stay is not None and stay.make_room(has_media)

    # Opening

    def check(self) -> None:
        """Raise now for what would keep the run from opening later."""
        if self.is_active:
            self.opener.check()
            exits.register(self)

    def reconsider(self, options: Options, identity: Identity) -> bool:
        """Give the run other labels. False if it is too late, since the run has been opened."""
        with self._lock:
            if self._state not in (State.PREPARED, State.PROVISIONAL):
                return False
            self.undo_provisional()
            self.opener.options = options
            self.opener.become(Opening(identity))
            self.opener.check()
            if self.recorder.has_values:
                self._begin_provisional()
            return True

    def open(self, at: Place | None = None) -> OpenRun | None:
        """Open the run unless it is open, and go on from `at`. None if the run takes no more calls."""
        stay = self._stay
        if stay is not None and at is None and self.is_open:
            stay.router.notice_group()
            return stay
        with self._lock:
            if not self.is_active:
                return None
            if self._stay is None:
                self._open(at)
            elif at is not None:
                self.recorder.seek(at)
            return self._stay

    def _open(self, at: Place | None) -> None:
        self.undo_provisional()
        options = self.opener.options
        stay = OpenRun(self.opener, self.recorder, lambda: self.outcome, options, self.notices)
        self.recorder.restart()
        with self._inert_on_error():
            stay.router.settle(min(options.timeout, GRACE))
        if at is not None:
            self.recorder.seek(at, with_queued=True)
        self._record_hparams(training=at is not None)
        self._become(State.OPEN if stay.router.settled else State.SEARCHING)
        self._stay = stay
        stay.collector.start()
        exits.register(self)

    @contextmanager
    def _inert_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._stay is not None:
                self._stay.abort()
            self._go_inert(Refusal.UNOPENED)
            self._cleanups.run()
            exits.withdraw(self)
            raise

    def _begin_provisional(self) -> None:
        with self._lock:
            if self._state is State.PREPARED and not launch.may_follow():
                self._provisional = Provisional(self.opener, self.recorder.inbox, self.notices)
                self._become(State.PROVISIONAL)

    def undo_provisional(self) -> None:
        """Early values wait in memory again, and the journal's lock is free."""
        with self._lock:
            if (provisional := self._provisional) is not None:
                self._provisional = None
                self._become(State.PREPARED)
                provisional.undo()

    # Checkpoints

    def checkpoint(self) -> Checkpoint:
        """Which run this is, and where it stands."""
        if (stay := self._stay) is not None and self.is_open:
            stay.router.learn_identity()
        return Checkpoint(self.opener.identity, self.place(), self.recorder.clock.val_batches)

    def place(self) -> Place:
        stay = self._stay
        if stay is not None and self.is_open and not (self.recorder.clock.trained and stay.router.settled):
            stay.router.learn_identity()  # rank 0 may have found a past, or have loaded a checkpoint alone
        if self.is_guest:
            return Summary.load(self.folder).progress().place
        return self.recorder.clock.place

    def secure(self) -> None:
        """Wait until all that has been logged is on disk."""
        if (stay := self._stay) is not None:
            stay.secure()
        elif (provisional := self._provisional) is not None:
            provisional.secure()

    def resume(self, checkpoint: Checkpoint) -> None:
        """Train on from `checkpoint`: in its run, in a fork of it, or in a new run."""
        self._change_run(lambda chooser: chooser.for_training(checkpoint), checkpoint.place)
        if checkpoint.val_batches is not None:
            self.recorder.clock.val_batches = checkpoint.val_batches

    def visit(self, checkpoint: Checkpoint) -> None:
        """Evaluate `checkpoint`: in its run, unless this one is a run in its own right already."""
        if not self.is_open or self.opener.is_borrowed:
            self._change_run(lambda chooser: chooser.for_evaluation(checkpoint), at=None)

    def begin_afresh(self, at: Place | None) -> None:
        """Train with no checkpoint of ours. A run that was only visited for an evaluation is left alone."""
        if self.opener.is_borrowed:
            self._change_run(lambda chooser: fresh(chooser.options), at)
        else:
            self.open(at)

    def _change_run(self, choose: Callable[[Chooser], Opening], at: Place | None) -> None:
        """Go on from `at`, in the run that `choose` gives. That may be the one which is open."""

        def choose_unopened() -> Opening:
            return choose(self.opener.chooser(None))

        with self._lock:
            if not self.accepts():
                return
            stay = self._stay
            if stay is None or self.sink is None:
                self.opener.count_checkpoint(at)
                self.opener.choose_later(choose_unopened)
                self.open(at)
                return
            stay.secure()
            opening = choose(self.opener.chooser(self.sink))
            parent = None
            if opening.is_served_by(self.opener.opening):
                parent = opening.parent
            else:
                with self._inert_on_error():
                    stay.router.switch(functools.partial(self._leave_sink, then=opening, otherwise=choose_unopened))
            self._record_hparams(training=at is not None)
            self.opener.count_checkpoint(at or self.recorder.clock.place)
            stay.router.announce()
            if at is not None:
                self.recorder.seek(at, parent)

    def _leave_sink(self, sink: Sink, then: Opening, otherwise: Callable[[], Opening]) -> None:
        clock = self.recorder.clock
        ending = self._final(Ending(), deliberate=True)
        sink.write([End(clock.current, clock.epoch, time.time(), ending.status, ending.tags)])
        sink.close(at_most=None, discard=self.opener.is_unused(sink))
        self.outcome = Outcome()
        self._hparams.found.clear()
        self.opener.become(then, choose_again=otherwise)
        self.recorder.restart()

    # While it is open

    def note_hparams(self, values: dict[str, Leaf], auto: bool) -> None:
        """They are `auto` if they were collected unasked."""
        if values and self.accepts():
            with self._lock:
                self._hparams.add(values, auto)
                if self._stay is not None:
                    hparams.record(self.recorder, values, auto)

    def _record_hparams(self, training: bool) -> None:
        """A run that is only visited for an evaluation keeps its own."""
        if training or not self.opener.is_borrowed:
            self._hparams.record_all(self.recorder)

    def subscribe(self, listener: Backend) -> None:
        with self._lock:
            self.opener.listeners.append(listener)
            if self._stay is not None and self.is_open:
                self._stay.subscribe(listener)

    def on_close(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.add(cleanup)

    def flush(self, at_most: float | None = None, patient: bool = False) -> None:
        """Unless `patient`, it does not wait for a backend that is known to be down."""
        if (stay := self.open()) is not None:
            clock = self.recorder.clock
            marked = self.outcome.marked(clock.place, clock.epoch_has_steps)
            stay.flush(None if marked is None else marked.status, at_most, patient)

    def interrupt(self, at_most: float) -> None:
        """SIGTERM has come, and the process goes on for now."""
        self.outcome.signal(self.recorder.clock.place)
        if self.is_open or self._state is State.PROVISIONAL:
            self.flush(at_most)

    # Other processes

    def ticket(self) -> Ticket | None:
        """None if the run is open here, or is over."""
        with self._lock:
            self.undo_provisional()
            if self._stay is not None or not self.is_active:
                return None
            return Ticket(self.opener.options, self.opener.opening, self._hparams, self.recorder.driven)

    def hand_over(self) -> None:
        """End this process's stay, so that workers can open the run."""
        if self.is_open or self._state is State.PROVISIONAL:
            self.open()
            self._leave(State.HANDED_OVER)
        with self._lock:
            if self._state is State.PREPARED:
                self._become(State.HANDED_OVER)

    def _leave(self, state: State, discard: bool = False) -> None:
        with self._lock:
            stay = self._stay
            if stay is None or not self.is_open:
                return
            self.opener.opening = replace(self.opener.opening, borrowed=self.opener.is_borrowed)
            stay.end(Ending(), discard=discard)
            self._become(state)
            self._stay = None
            self.recorder.restart()

    def receipt(self) -> Receipt | None:
        """In a worker, before it closes its part. None on all ranks but the one that writes the run."""
        if self.sink is None:
            return None
        return Receipt(self.checkpoint(), self.opener.is_borrowed, self._final(Ending(), deliberate=True))

    def take_back(self, receipt: Receipt) -> None:
        with self._lock:
            self.opener.become(Opening(receipt.checkpoint.identity, borrowed=receipt.borrowed))
            self.recorder.restart()
            self.recorder.clock.seek(receipt.checkpoint.place, time.time())
            self.outcome.begin_training()
            self.outcome.rest(receipt.ending)
            self._hparams = KeptHParams()

    def disown(self) -> None:
        """This is a copy. No lock is taken, since a forked child may have inherited it held."""
        if self._state not in (State.CLOSED, State.INERT):
            self._go_inert(Refusal.COPY)

    def disable(self) -> None:
        """Before it is opened: take every call in silence, and keep nothing."""
        if self.is_active:
            self._go_inert(Refusal.DISABLED)

    def reclaim(self) -> None:
        """In a forked worker that is to train."""
        if self._state is State.INERT and self._refusal is Refusal.COPY:
            self._lock = threading.RLock()
            self._become(State.PREPARED)

    def _go_inert(self, refusal: Refusal) -> None:
        self._refusal = refusal
        self._become(State.INERT)

    # Closing

    @property
    def is_closing_here(self) -> bool:
        return self._state is State.CLOSING and self._closer is threading.current_thread()

    def close(self, seen: Ending, at_most: float | None = None, deliberate: bool = True) -> None:
        """End the run, given what the closer has `seen` of errors. Unless `deliberate`, an unused run vanishes."""
        with self._lock:
            first = self.is_active
            if first:
                holds_values = self._state is State.PROVISIONAL or len(self.recorder.inbox) > 0
                if holds_values or (deliberate and self._state is State.PREPARED and not self.outcome.is_resting):
                    self.open()
                ending = self._final(seen, deliberate)
                self._closer = threading.current_thread()
                self._become(State.CLOSING)
        if not first:
            self._wait_for_closer(at_most)
            return
        try:
            self._cleanups.run()
            if self._stay is not None:
                self._stay.end(ending, at_most)
            else:
                remove_if_empty(self.folder)
        finally:
            self._become(State.CLOSED)
            exits.withdraw(self)
            self.notices.report_held_back()
        if ending.status == "finished":
            self.notices.check()

    def _final(self, seen: Ending, deliberate: bool) -> Ending:
        clock = self.recorder.clock
        return self.outcome.final(seen, clock.place, clock.epoch_has_steps, deliberate)

    def _wait_for_closer(self, at_most: float | None) -> None:
        """The closer may itself be waiting for a subscriber's thread, so that one does not wait in turn."""
        if self.is_closing_here or (at_most is None and is_our_thread()):
            return
        began = time.monotonic()
        while self._state is State.CLOSING and (at_most is None or time.monotonic() - began < at_most):
            time.sleep(0.01)
