"""A run's state in this process, and every change of it: opening, going on from a checkpoint, and closing."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from unilog.backends import Backend
from unilog.distributed import launch
from unilog.distributed.merger import GRACE
from unilog.journal import destinations
from unilog.journal.calls import BackendsChange, End, HParamsChange, TagsChange
from unilog.journal.entries import Carried
from unilog.journal.folder import is_run, remove_if_empty
from unilog.journal.identity import Identity, Parent, Place
from unilog.journal.summary import Summary
from unilog.loggables.hparams import Leaf
from unilog.recording.recorder import Recorder
from unilog.run import notebooks, ray_workers
from unilog.run.ending import exits
from unilog.run.ending.outcome import Ending, Outcome
from unilog.run.open_run import OpenRun
from unilog.run.opener import Opener, fresh
from unilog.run.options import Options
from unilog.run.resume import Checkpoint, Intent, Opening
from unilog.run.sharing.ways import Address, Reception
from unilog.run.sinks import Sink
from unilog.run.sinks.journal import JournalSink
from unilog.run.sinks.provisional import Provisional
from unilog.run.states import TRANSITIONS, Refusal, State
from unilog.util.notices import Notices, SilentNotices
from unilog.util.printing import Tap
from unilog.util.threads import is_our_thread


@dataclass
class KeptHParams:
    """The hyperparameters so far, kept for whichever run this turns out to be."""

    given: dict[str, Leaf] = field(default_factory=dict)
    found: dict[str, Leaf] = field(default_factory=dict)
    """Those that were collected unasked."""


@dataclass(frozen=True)
class Ticket:
    """What a worker needs in order to take the run over."""

    options: Options
    opening: Opening
    hparams: KeptHParams
    driven: bool


@dataclass(frozen=True)
class Receipt:
    """What the worker that wrote the run gives back."""

    checkpoint: Checkpoint
    borrowed: bool
    ending: Ending


class Cleanups:
    """What is to be undone when a run closes."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._waiting: list[Callable[[], object]] = []

    def add(self, cleanup: Callable[[], object]) -> None:
        self._waiting.append(cleanup)

    def run(self) -> None:
        """Undo the latest first, and each once. One that fails does not stop the others."""
        while self._waiting:
            with self._notices.guard("Detaching"):
                self._waiting.pop()()


class Lifecycle:
    """Takes a run through its states, and is the recorder's `Gate`.

    The state is checked and changed under one lock, which comes before the recorder's. That lock is reentrant, since
    a signal handler may interrupt. `flush` and `close` wait for deliveries without it. Only a change to another run
    or process holds it meanwhile, since nothing may open the run in between.
    """

    def __init__(self, options: Options, opening: Opening | None = None, kept: KeptHParams | None = None) -> None:
        self.notices = SilentNotices() if options.disabled else Notices(options.strict)
        self.recorder = Recorder(self, self.notices, options.val_batches)
        self._opener = Opener(options, opening or fresh(options), self.recorder, self.notices, self.flush)
        self.outcome = Outcome()
        self.attention = True
        self.is_active: bool = True
        """Whether the state takes calls. It is stored, since each of a framework's hooks asks."""
        self._lock = threading.RLock()
        self._state = State.PREPARED
        self._refusal = Refusal.CLOSED  # what it says once it takes no calls
        self._open_run: OpenRun | None = None
        self._provisional: Provisional | None = None
        self._hparams = kept or KeptHParams()
        self._cleanups = Cleanups(self.notices)
        self._last_calls = Cleanups(self.notices)
        self._farewells = Cleanups(self.notices)
        self._reception: Reception | None = None
        self._closer: threading.Thread | None = None
        self._has_left_out = False  # an artifact, on the last rank, which says so for all
        self._has_resumed = False  # since training last began

    @property
    def identity(self) -> Identity:
        """Which run this is, as far as this process has heard. `checkpoint` asks rank 0."""
        return self._opener.identity

    @property
    def options(self) -> Options:
        return self._opener.options

    @property
    def subscribers(self) -> list[Backend]:
        return list(self._opener.listeners)

    @property
    def checkpoints_loaded(self) -> int:
        return self._opener.checkpoints

    @property
    def state(self) -> State:
        """The current state. Any thread may end the search for rank 0, so that one change is read from the router."""
        open_run = self._open_run
        if self._state is State.SEARCHING and open_run is not None and open_run.router.settled:
            return State.OPEN
        return self._state

    @property
    def is_open(self) -> bool:
        return self._state in (State.SEARCHING, State.OPEN)

    @property
    def is_guest(self) -> bool:
        return self._opener.opening.joins is not None

    @property
    def has_sink(self) -> bool:
        """Whether this process writes the run, or adds to it. Ranks other than 0 do neither."""
        return self._sink is not None

    @property
    def _sink(self) -> Sink | None:
        return None if self._open_run is None else self._open_run.router.sink

    @property
    def parent(self) -> Parent | None:
        """The run that this one was made from. A rank other than 0 knows what it has last heard."""
        return self._opener.opening.parent if self._sink is None else self._sink.summary.label.parent

    @property
    def folder(self) -> Path:
        return self._opener.folder

    def _become(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], f"a run cannot go from {self.state.name} to {state.name}"
        self.is_active = state not in (State.CLOSING, State.CLOSED, State.INERT)
        self._state = state
        self.attention = True

    # The recorder's gate

    def accepts(self) -> bool:
        if not self.is_active:
            (self.notices.problem if self._refusal is Refusal.COPY else self.notices.warn)(
                "refused", self._refusal.value
            )
            return False
        if (open_run := self._open_run) is not None and not open_run.router.notice_group():
            self.attention = False
            self.attention = not self.is_open  # in this order, so that another thread's change of state is never missed
        return True

    def expect_values(self) -> None:
        if self.recorder.has_values and self.is_open:
            return
        if not self.recorder.driven:
            exits.hear_sigterm()  # scripts often set their own handler between `start` and the loop
        open_run = self._open_run
        if self._state is State.HANDED_OVER:
            self.open()
        elif self._state is State.PREPARED and self.recorder.driven:
            self._begin_provisional()
        elif self._state is State.PREPARED:
            self.open()
        elif open_run is not None and open_run.router.is_misplaced() and self._opener.is_unused(self._sink):
            self._leave(State.PREPARED, discard=True)  # a group has come up since `start`, and no launcher said so
            self.open()

    def folder_for_copies(self) -> Path | None:
        follows = self._sink is None and launch.current_rank() > 0
        if follows and not self._has_left_out and (group := launch.current_group()) and group.rank == group.size - 1:
            self._has_left_out = True
            self.notices.emit(logging.INFO, "Only rank 0's artifacts and models are kept. Other ranks' are left out.")
        return None if follows or self.options.disabled else self.folder

    def make_room(self, has_media: bool) -> bool:
        open_run = self.open()
        return open_run is not None and open_run.make_room(has_media)

    # Opening

    def check(self) -> None:
        """Raise now for what would keep the run from opening later."""
        if not self.is_guest and not self.options.is_trial:
            notebooks.take_over(self, self.folder)
        self._opener.check()
        exits.register(self)
        if self._opener.opening.shares is None:
            ray_workers.end_with_function(self)

    def capture_output(self) -> None:
        """Keep what is printed from now on, if the options ask for it."""
        if self.is_active and "output" in self.options.capture.words:
            self._opener.printed = Tap()
            self.on_close(self._opener.printed.remove)

    def reconsider(self, options: Options, identity: Identity) -> bool:
        """Give the run other labels. False if it is too late, since the run has been opened."""
        with self._lock:
            if self._state not in (State.PREPARED, State.PROVISIONAL):
                return False
            self.undo_provisional()
            self._opener.options = options
            self._opener.become(Opening(identity))
            self._opener.check()
            if self.recorder.has_values:
                self._begin_provisional()
            return True

    def open(self, at: Place | None = None, carried: Carried | None = None) -> OpenRun | None:
        """Open the run unless it is open, and go on from `at`. None if the run takes no more calls."""
        open_run = self._open_run
        if open_run is not None and at is None and self.is_open:
            open_run.router.notice_group()
            return open_run
        with self._lock:
            if not self.is_active:
                return None
            if self._open_run is None:
                self._open(at, carried)
            elif at is not None:
                self.recorder.seek(at, carried=carried)
            return self._open_run

    def _open(self, at: Place | None, carried: Carried | None) -> None:
        self.undo_provisional()
        options = self.options
        open_run = OpenRun(self._opener, self.recorder, lambda: self.outcome, options, self.notices)
        self.recorder.restart()
        with self._inert_on_error():
            open_run.router.settle(min(options.timeout, GRACE))
        if at is not None:
            self.recorder.seek(at, with_queued=True, carried=carried)
        self._record_hparams(training=at is not None)
        self._become(State.OPEN if open_run.router.settled else State.SEARCHING)
        self._open_run = open_run
        open_run.collector.start()
        exits.register(self)

    @contextmanager
    def _inert_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._open_run is not None:
                self._open_run.abort()
            self._go_inert(Refusal.UNOPENED)
            self._cleanups.run()
            exits.withdraw(self)
            raise

    def _begin_provisional(self) -> None:
        with self._lock:
            if self._state is State.PREPARED and not launch.may_follow() and not self.options.disabled:
                self._provisional = Provisional(self._opener, self.recorder.inbox, self.notices)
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
        if (open_run := self._open_run) is not None and self.is_open:
            open_run.router.learn_identity()
        return Checkpoint(self.identity, self.place(), self.recorder.clock.val_batches)

    def place(self) -> Place:
        open_run = self._open_run
        if open_run is not None and self.is_open and not (self.recorder.clock.trained and open_run.router.settled):
            open_run.router.learn_identity()  # rank 0 may have found a past, or have loaded a checkpoint alone
        if self.is_guest:
            return Summary.load(self.folder).progress().place
        return self.recorder.clock.place

    def secure(self) -> None:
        """Wait until all that has been logged is on disk."""
        if (open_run := self._open_run) is not None:
            open_run.secure()
        elif (provisional := self._provisional) is not None:
            provisional.secure()

    def save(self) -> Checkpoint:
        """The `checkpoint` with the totals and best values, once all that it covers is stored."""
        checkpoint = self.checkpoint()
        self._collect_shared()
        if (open_run := self._open_run) is not None:
            return replace(checkpoint, carried=open_run.save())
        self.secure()
        return checkpoint

    def resume(self, checkpoint: Checkpoint) -> None:
        """Train on from `checkpoint`: in its run, in a fork of it, or in a new run."""
        self._go_on(Intent(checkpoint, "train"), checkpoint.place)
        self._has_resumed = True
        if checkpoint.val_batches is not None:
            self.recorder.clock.val_batches = checkpoint.val_batches

    def visit(self, checkpoint: Checkpoint) -> None:
        """Evaluate `checkpoint`: in its run, unless this one is a run in its own right already."""
        if not self.is_open or self._opener.is_borrowed:
            self._go_on(Intent(checkpoint, "evaluate"), at=None)

    def begin_afresh(self, at: Place | None) -> None:
        """Train with no checkpoint of ours. A run that was only visited for an evaluation is left alone."""
        if self._opener.is_borrowed and not self._has_resumed:
            self._go_on(Intent(None, "train"), at)
        else:
            self.open(at)

    def _go_on(self, intent: Intent, at: Place | None) -> None:
        """Go on from `at`, in the run that `intent` leads to. That may be the one which is open."""
        opener = self._opener
        carried = intent.checkpoint.carried if intent.checkpoint else None
        with self._lock:
            if not self.accepts():
                return
            open_run, sink = self._open_run, self._sink
            if open_run is None or sink is None:  # the choice falls to whichever rank opens the sink
                opener.count_checkpoint(at)
                opener.put_off(intent)
                self.open(at, carried)
                return

            open_run.secure()
            opening = opener.choose(intent, sink)
            stays = opening.is_served_by(opener.opening)
            if not stays:
                with self._inert_on_error(), open_run.router.paused():
                    self._end_sink(sink)
                    open_run.router.use(opener.open(opening, intent))
            self._record_hparams(training=at is not None)
            opener.count_checkpoint(at or self.recorder.clock.place)
            open_run.router.announce()
            if at is not None:
                self.recorder.seek(at, opening.parent if stays else None, carried=carried)

    def _end_sink(self, sink: Sink) -> None:
        """End the run that is open, and forget all that belongs to it."""
        clock = self.recorder.clock
        ending = self._final(Ending(), deliberate=True)
        sink.write([End(clock.current, clock.epoch, time.time(), ending.status, ending.tags)])
        sink.close(at_most=None, discard=self._opener.is_unused(sink))
        self.outcome = Outcome()
        self._hparams.found.clear()
        self.recorder.restart()

    # While it is open

    def note_hparams(self, values: dict[str, Leaf], auto: bool) -> None:
        """Add hyperparameters. They are `auto` if they were collected unasked."""
        if values and self.accepts():
            with self._lock:
                (self._hparams.found if auto else self._hparams.given).update(values)
                if self._open_run is not None:
                    self._queue_hparams(values, auto)

    def _record_hparams(self, training: bool) -> None:
        """Give all so far to the run that has been opened. One that is only visited for an evaluation keeps its own."""
        if training or not self._opener.is_borrowed:
            self._queue_hparams(self._hparams.given, auto=False)
            self._queue_hparams(self._hparams.found, auto=True)

    def _queue_hparams(self, values: dict[str, Leaf], auto: bool) -> None:
        if values:
            self.recorder.event(functools.partial(HParamsChange, values=dict(values), auto=auto))

    def begin_training(self, has_end: bool) -> None:
        """A framework begins to train. If that `has_end`, a run that never hears of it has failed."""
        self._has_resumed = False
        self.outcome.begin_training(has_end)
        exits.note_beginning(self)

    def rest(self, ending: Ending) -> None:
        """A framework's `fit` or `test` is over."""
        self.outcome.rest(ending)

    def tag_at_close(self, tags: Mapping[str, str]) -> None:
        self.outcome.tags.update(tags)

    def subscribe(self, listener: Backend) -> None:
        with self._lock:
            self._opener.listeners.append(listener)
            if self._open_run is not None and self.is_open:
                self._open_run.subscribe(listener)

    def note_tags(self, tags: dict[str, str]) -> None:
        """Add or change tags of the open run. They go with it, should a checkpoint make it another."""
        if tags and self.open() is not None:
            self._opener.options = replace(self.options, tags=self.options.tags | tags)
            self.recorder.event(functools.partial(TagsChange, tags=tags))

    def add_backend(self, backend: Backend) -> None:
        """Send the whole run to one more backend, of a type that it does not have."""
        with self._lock:
            if isinstance(sink := self._sink, JournalSink) and self.is_open:
                self.recorder.event(functools.partial(BackendsChange, added=sink.admit(backend)))
            self._opener.options = replace(self.options, backends=[*self.options.backends, backend])

    def share(self) -> Address:
        """Open the run to sharers."""
        with self._lock:
            self.open()
            identity = self.checkpoint().identity
            if self._reception is None or self._reception.address.identity != identity:
                if self.options.disabled or not self.is_active:
                    return Address(
                        identity, self.folder, "closed", 0, self.options.timeout, False, self.options.disabled
                    )
                self.secure()
                self._reception = Reception(identity, self.folder, self.options.timeout, self.notices)
                self.before_close(self._reception.await_stragglers)
                self.on_close(self._reception.close)
            return self._reception.address

    def _collect_shared(self) -> None:
        if self._reception is not None:
            self._reception.collect()

    def obstructed(self) -> list[Backend]:
        """The backends that are known to be down, or to refuse the run."""
        return sink.obstructed() if isinstance(sink := self._sink, JournalSink) else []

    def before_close(self, last_call: Callable[[], object]) -> None:
        """`last_call` may still log. It is left out where a signal has made time short."""
        self._last_calls.add(last_call)

    def after_close(self, farewell: Callable[[], object]) -> None:
        self._farewells.add(farewell)

    def on_close(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.add(cleanup)

    def flush(self, at_most: float | None = None, patient: bool = False) -> None:
        """Deliver all so far. Unless `patient`, it does not wait for a backend that is known to be down."""
        if (open_run := self.open()) is not None:
            self._collect_shared()
            clock = self.recorder.clock
            marked = self.outcome.marked(clock.place, clock.epoch_has_steps)
            open_run.flush(None if marked is None else marked.status, at_most, patient)

    def links(self) -> dict[str, destinations.Link]:
        self.open()
        self.secure()
        if isinstance(sink := self._sink, JournalSink):
            sink.await_links()
        return destinations.links(self.folder, Summary.load(self.folder)) if is_run(self.folder) else {}

    def interrupt(self, at_most: float) -> None:
        """SIGTERM has come, and the process goes on for now."""
        self.outcome.signal(self.recorder.clock.place)
        if self.is_open or self._state is State.PROVISIONAL:
            self.flush(at_most)

    # Other processes

    def ticket(self) -> Ticket | None:
        """What a worker needs to take the run over. None if the run is open here, or is over."""
        with self._lock:
            self.undo_provisional()
            if self._open_run is not None or not self.is_active:
                return None
            return Ticket(self.options, self._opener.opening, self._hparams, self.recorder.driven)

    def hand_over(self) -> None:
        """End this process's part of the run, so that workers can open the run."""
        if self.is_open or self._state is State.PROVISIONAL:
            self.open()
            self._leave(State.HANDED_OVER)
        with self._lock:
            if self._state is State.PREPARED:
                self._become(State.HANDED_OVER)

    def _leave(self, state: State, discard: bool = False) -> None:
        with self._lock:
            open_run = self._open_run
            if open_run is None or not self.is_open:
                return
            self._opener.opening = replace(self._opener.opening, borrowed=self._opener.is_borrowed)
            open_run.end(Ending(), discard=discard)
            self._become(state)
            self._open_run = None
            self.recorder.restart()

    def receipt(self) -> Receipt | None:
        """What a worker gives back before it closes its part. None on all ranks but the one that writes the run."""
        if self._sink is None:
            return None
        return Receipt(self.checkpoint(), self._opener.is_borrowed, self._final(Ending(), deliberate=True))

    def take_back(self, receipt: Receipt) -> None:
        with self._lock:
            self._opener.become(Opening(receipt.checkpoint.identity, borrowed=receipt.borrowed))
            self.recorder.restart()
            self.recorder.clock.seek(receipt.checkpoint.place, time.time())
            self.outcome.begin_training()
            self.outcome.rest(receipt.ending)
            self._hparams = KeptHParams()

    def disown(self) -> None:
        """Take no more calls, as this is a copy. No lock is taken, since a forked child may have inherited it held."""
        if self._state not in (State.CLOSED, State.INERT):
            self._go_inert(Refusal.COPY)

    def reclaim(self) -> None:
        """Take calls again, in a forked worker that is to train."""
        if self._state is State.INERT and self._refusal is Refusal.COPY:
            self._lock = threading.RLock()
            self._refusal = Refusal.CLOSED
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
        if self.is_active and at_most is None:
            self._last_calls.run()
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
            if self._open_run is not None:
                self._open_run.end(ending, at_most)
            else:
                remove_if_empty(self.folder)
        finally:
            self._become(State.CLOSED)
            exits.withdraw(self)
            self._farewells.run()
            self.notices.report_held_back()
        if ending.status == "finished":
            self.notices.check()

    def _final(self, seen: Ending, deliberate: bool) -> Ending:
        clock = self.recorder.clock
        return self.outcome.final(seen, clock.place, clock.epoch_has_steps, deliberate)

    def _wait_for_closer(self, at_most: float | None) -> None:
        """Wait for the thread that is closing the run. It may be waiting for one of ours, so those do not."""
        if self.is_closing_here or (at_most is None and is_our_thread()):
            return
        began = time.monotonic()
        while self._state is State.CLOSING and (at_most is None or time.monotonic() - began < at_most):
            time.sleep(0.01)
