"""Knows which run this is, looks at a checkpoint's run on disk, and opens the right one."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from unilog.backends import Backend
from unilog.capture.printing import Tap
from unilog.delivery.deliveries import Deliveries
from unilog.distributed import launch
from unilog.journal import locate
from unilog.journal.entries import Target
from unilog.journal.folder import AlreadyOpenError, check_writable, is_locked, is_run, lock_journal, remove_if_empty
from unilog.journal.identity import Identity, Parent, Place, Progress
from unilog.journal.summary import HEARTBEAT, Summary
from unilog.run import exits
from unilog.run.guest import Guest
from unilog.run.local import Local
from unilog.run.options import Options, new_id
from unilog.run.recorder import Recorder
from unilog.run.resume import Checkpoint, Decision, Found, Request, decide
from unilog.run.sinks import Opening, Sink
from unilog.util.notices import Notices


class Opener:
    """It is the router's host. Only the process that opens a sink decides; other ranks are told by rank 0."""

    def __init__(
        self, options: Options, opening: Opening, recorder: Recorder, notices: Notices, flush: Callable[[], None]
    ) -> None:
        self.options = options
        self.opening = opening
        self.listeners: list[Backend] = []
        self.printed: Tap | None = None
        self.checkpoints = 0
        self.resumed_at: Place | None = None
        self._recorder = recorder
        self._notices = notices
        self._flush = flush
        self._choose_later: Callable[[], Opening] | None = None
        self._choose_again: Callable[[], Opening] | None = None

    @property
    def identity(self) -> Identity:
        return self.opening.identity

    @property
    def folder(self) -> Path:
        return self.opening.joins or self.identity.folder(self.options.root)

    @property
    def is_borrowed(self) -> bool:
        return self.opening.borrowed and not self._recorder.clock.trained

    def is_unused(self, sink: Sink | None) -> bool:
        """Whether nothing is lost, here or on a tracker, if the sink's run is removed."""
        return sink is not None and sink.is_new and not self._recorder.has_values and not sink.summary.adopted

    def check(self) -> None:
        """Raise now for what would keep the run from opening later."""
        self._deliveries()
        if self.opening.joins is None and not launch.may_follow():
            exits.close_dropped(self.folder)
            _check_free(self.folder)
            self._warn_if_id_is_a_name()

    def targets(self) -> list[Target]:
        return self._deliveries().targets()

    def _deliveries(self) -> Deliveries:
        options = self.options
        return Deliveries(options.backends, self._notices, project=options.project, name=options.name, recorded={})

    def _warn_if_id_is_a_name(self) -> None:
        given = self.options.id
        if given is not None and not is_run(self.folder) and (ids := locate.ids_named(self.folder.parent, given)):
            advice = f"To continue the run of that name, give id={ids[-1]!r}."
            self._notices.warn("id", f"No run has the id {given!r}, so this is a new run. {advice}")

    # For the router

    def open_sink(self) -> Sink:
        if self._choose_later is not None:
            self.become(self._choose_later(), choose_again=self._choose_later)
        choose = self._choose_again
        self._choose_again = None
        try:
            sink = self._sink_for(self.opening)
        except AlreadyOpenError:
            if choose is None or not self.opening.borrowed:
                raise
            self.become(fresh(self.options))  # a job with the same checkpoint has been quicker, so look again
            self.become(choose())
            sink = self._sink_for(self.opening)
        self.opening = Opening(sink.identity, borrowed=self.opening.borrowed, joins=self.opening.joins)
        self._recorder.go_on_from(sink.found)
        for listener in self.listeners:
            sink.subscribe(listener)
        return sink

    def _sink_for(self, opening: Opening) -> Sink:
        if opening.joins is not None:
            return Guest(opening.joins, opening.identity, self.options, self._notices)
        sink = Local(opening, self.options, self._notices, self._flush, self.printed)
        exits.go_first()  # opening may have imported an SDK
        return sink

    def adopt(self, opening: Opening, progress: Progress | None) -> None:
        self._choose_later = None
        self.opening = opening
        if progress is not None:
            self._recorder.go_on_from(progress)

    def catch_up(self, place: Place) -> None:
        """Rank 0 has gone to `place` alone. Once this rank trains, its own count stands, and rank 0 translates it."""
        clock = self._recorder.clock
        if not clock.trained and clock.place != place:
            self._recorder.seek(place)

    def has_nothing_queued(self) -> bool:
        return not self._recorder.inbox

    # Choosing the run

    def count_checkpoint(self, place: Place | None) -> None:
        self.checkpoints += 1
        self.resumed_at = place

    def choose_later(self, choose: Callable[[], Opening]) -> None:
        """If this process turns out to open a sink."""
        self._choose_later = choose

    def become(self, opening: Opening, choose_again: Callable[[], Opening] | None = None) -> None:
        """`choose_again` is asked if another process opens that run first."""
        self._choose_later = None
        self._choose_again = choose_again
        if opening.identity != self.identity:
            remove_if_empty(self.folder)
        self.opening = opening

    def for_training(self, checkpoint: Checkpoint, sink: Sink | None) -> Opening:
        """The run that goes on from `checkpoint`. `sink` is what is open now."""
        options = self.options
        theirs = replace(checkpoint.identity, project=options.project or checkpoint.identity.project)
        folder = theirs.folder(options.root)
        if options.fork and not is_run(folder):
            folder = checkpoint.identity.folder(options.root)
        held = sink if isinstance(sink, Local) and folder == self.folder else None
        unused = self.is_unused(sink)
        own_id = None if self.is_borrowed else self.identity.id
        step = checkpoint.place.step
        try:
            found = None if held is not None and unused and step else _look_at(folder, held)
            decision = decide(checkpoint, found, Request(options.id, options.name, options.fork, own_id))
            if decision in (Decision.CONTINUE, Decision.REWIND) and held is None and not launch.may_follow():
                exits.close_resting(folder)
                _check_free(folder)
        except (OSError, RuntimeError, ValueError) as error:
            self._notices.problem("resume", f"The checkpoint's run is not continued: {error}")
            found = None
            decision = Decision.NEW

        if decision in (Decision.CONTINUE, Decision.REWIND):
            if decision is Decision.CONTINUE:  # a rewind is told of when it is written
                self._say_continued(theirs, step, found)
            if theirs.id == own_id:
                return Opening(self.identity, adopted=found is None)
            return Opening(theirs, adopted=found is None, borrowed=True)

        identity = self._new_identity(checkpoint, sink, forks=decision is Decision.FORK)
        has_history = is_run(identity.folder(options.root)) and not (unused and identity == self.identity)
        copies = folder if decision is Decision.FORK and not has_history else None
        what = "a new run that starts" if copies is None else "a fork that holds the history"
        self._notices.emit(
            logging.INFO, f"This is {identity.name}, {what} at step {step:,} of {theirs.name}, which stays as it is."
        )
        return Opening(identity, Parent(theirs.id, step), copies)

    def _say_continued(self, identity: Identity, step: int, found: Found | None) -> None:
        message = f"The run {identity.name} continues from step {step:,}."
        if found is None:
            self._notices.emit(logging.INFO, f"{message} Its earlier steps are not under {self.options.root}.")
        elif found.step < step:
            self._notices.emit(
                logging.WARNING, f"{message} Its journal ends at step {found.step:,}, so there is a gap."
            )
        else:
            self._notices.emit(logging.INFO, message)

    def _new_identity(self, checkpoint: Checkpoint, sink: Sink | None, forks: bool) -> Identity:
        """This run's own will do, unless it holds another training, or a fork would have to reopen it on trackers."""
        own = self.identity
        parent = None if sink is None else sink.summary.label.parent
        is_trained = self._recorder.clock.trained and self.options.id is None and not checkpoint.precedes(parent)
        taken = own.id == checkpoint.identity.id or self.opening.borrowed or is_trained
        if not forks and not taken:
            return own
        id = new_id() if taken or (sink is not None and self.options.id is None) else own.id
        return Identity(id, self.options.project or checkpoint.identity.project, self.options.name or id)

    def for_evaluation(self, checkpoint: Checkpoint) -> Opening:
        """The checkpoint's run, unless the user has named another. It is joined if someone else is writing it."""
        options = self.options
        theirs = replace(checkpoint.identity, project=options.project or checkpoint.identity.project)
        if theirs.id == self.identity.id or options.id or options.fork or options.name not in (None, theirs.name):
            return self.opening
        if not self.opening.borrowed and is_run(self.folder):  # an earlier worker process has made it
            return self.opening
        folder = theirs.folder(options.root)
        try:
            found = _look_at(folder, held=None)
            if found is not None and (found.busy or exits.resting_in(folder)):
                return Opening(theirs, borrowed=True, joins=folder)
            check_writable(folder)
        except (OSError, ValueError) as error:
            self._notices.problem("resume", f"The evaluation does not go to the checkpoint's run: {error}")
            return self.opening
        return Opening(theirs, adopted=found is None, borrowed=True)


def fresh(options: Options) -> Opening:
    """The run that the options alone describe."""
    id = options.id or new_id()
    return Opening(Identity(id, options.default_project(), options.name or id))


def _check_free(folder: Path) -> None:
    check_writable(folder)
    if is_run(folder):
        lock_journal(folder).release()
        Summary.load(folder)


def _look_at(folder: Path, held: Sink | None) -> Found | None:
    if not is_run(folder):
        return None
    if held is not None:
        return Found(held.summary.step, held.summary.marked or "killed")
    if exits.resting_in(folder):  # its `fit` has returned, and has flushed any other status
        summary = Summary.load(folder)
        return Found(summary.step, summary.marked or "finished")
    exits.close_dropped(folder)
    locked = is_locked(folder)  # this comes first, since the run may finish while it waits
    summary = Summary.load(folder)
    return Found(summary.step, summary.marked or "killed", busy=locked or _beats_elsewhere(folder, summary))


def _beats_elsewhere(folder: Path, summary: Summary) -> bool:
    """Locks may not reach another machine. A job that was killed there a moment ago differs only by its heartbeat."""
    if summary.ended or not summary.is_from_elsewhere or not summary.is_alive(folder):
        return False
    deadline = time.monotonic() + min(2 * HEARTBEAT, summary.beat + 3 * HEARTBEAT - time.time())
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if Summary.load(folder).beat != summary.beat:
            return True
    return False
