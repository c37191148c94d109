"""Which run a checkpoint leads to: looks at the checkpoint's run on disk, and acts on what `decide` makes of it."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

from unilog.distributed import launch
from unilog.journal.bucket.fetch import fetch_or_tell, is_written_elsewhere
from unilog.journal.folder import check_writable, is_locked, is_run, lock_journal
from unilog.journal.identity import Identity, Parent
from unilog.journal.summary import HEARTBEAT, Summary
from unilog.run.ending import exits
from unilog.run.options import Options, new_id
from unilog.run.resume import Checkpoint, Decision, Found, Opening, Request, decide
from unilog.run.sinks import Sink
from unilog.run.sinks.journal import JournalSink
from unilog.util.addresses import is_mirrored, shown
from unilog.util.notices import Notices

_UNUSABLE = (OSError, RuntimeError, ValueError, ImportError)


@dataclass(frozen=True)
class Chooser:
    """Chooses the run for a checkpoint, given this process's run as it stands when that is loaded."""

    options: Options
    current: Opening
    sink: Sink | None
    """What is open now."""
    trained: bool
    """Whether the current run has been trained here."""
    unused: bool
    """Whether nothing is lost if the sink's run is removed."""
    notices: Notices

    def for_training(self, checkpoint: Checkpoint) -> Opening:
        options = self.options
        theirs = self._run_of(checkpoint)
        folder = theirs.folder(options.root)
        try:
            exists = fetch_or_tell(folder, options.timeout, insists=True)
            if options.fork and not exists:  # a fork may go to another project than its parent's
                folder = checkpoint.identity.folder(options.root)
                fetch_or_tell(folder, options.timeout, insists=True)
        except _UNUSABLE as error:
            return self._without_past(checkpoint, error)
        held = self.sink if isinstance(self.sink, JournalSink) and folder == self.current.folder(options.root) else None
        own_id = None if self.current.borrowed and not self.trained else self.current.identity.id
        step = checkpoint.place.step
        try:
            was_gone = held is not None and self.unused and step > 0  # `start` has only just made the folder anew
            found = None if was_gone else _look_at(folder, held, may_be_busy=options.id is None and not options.fork)
            decision = decide(checkpoint, found, Request(options.id, options.name, options.fork, own_id))
            goes_on = decision in (Decision.CONTINUE, Decision.REWIND)
            if goes_on and held is None and not launch.may_follow() and not options.disabled:
                exits.close_resting(folder)
                check_free(folder)
        except _UNUSABLE as error:
            return self._without_past(checkpoint, error)

        if decision in (Decision.FORK, Decision.NEW):
            return self._new_run(checkpoint, copies=folder if decision is Decision.FORK else None)
        if decision is Decision.CONTINUE:  # a rewind is told of when it is written
            self._say_continued(theirs, step, found)
        if theirs.id == own_id:
            return Opening(self.current.identity, adopted=found is None)
        return Opening(theirs, adopted=found is None, borrowed=True)

    def _without_past(self, checkpoint: Checkpoint, error: Exception) -> Opening:
        self.notices.problem("resume", f"The checkpoint's run is not continued: {error}")
        return self._new_run(checkpoint, copies=None)

    def for_evaluation(self, checkpoint: Checkpoint) -> Opening:
        """The checkpoint's run, unless the user has named another. It is joined if someone else is writing it."""
        options = self.options
        current = self.current
        theirs = self._run_of(checkpoint)
        if theirs.id == current.identity.id or options.id or options.fork or options.name not in (None, theirs.name):
            return current
        if not current.borrowed and is_run(current.folder(options.root)):  # an earlier worker process has made it
            return current
        folder = theirs.folder(options.root)
        try:
            fetch_or_tell(folder, options.timeout, insists=True)
            found = _look_at(folder, held=None)
            if found is not None and (found.busy or exits.resting_in(folder)):
                return Opening(theirs, borrowed=True, joins=folder)
            if not options.disabled:
                check_writable(folder)
        except _UNUSABLE as error:
            self.notices.problem("resume", f"The evaluation does not go to the checkpoint's run: {error}")
            return current
        return Opening(theirs, adopted=found is None, borrowed=True)

    def _run_of(self, checkpoint: Checkpoint) -> Identity:
        return replace(checkpoint.identity, project=self.options.project or checkpoint.identity.project)

    def _say_continued(self, identity: Identity, step: int, found: Found | None) -> None:
        message = f"The run {identity.name} continues from step {step:,}."
        if found is None:
            self.notices.emit(logging.INFO, f"{message} Its earlier steps are not under {shown(self.options.root)}.")
        elif found.step < step:
            self.notices.emit(logging.WARNING, f"{message} Its journal ends at step {found.step:,}, so there is a gap.")
        else:
            self.notices.emit(logging.INFO, message)

    def _new_run(self, checkpoint: Checkpoint, copies: Path | None) -> Opening:
        """A fork, if it `copies` the parent's folder."""
        identity = self._new_identity(checkpoint, forks=copies is not None)
        if copies is not None and _has_begun(identity.folder(self.options.root)):
            copies = None  # a fork with an id of its own is being started again
        parent = checkpoint.identity
        step = checkpoint.place.step
        what = "a new run that starts" if copies is None else "a fork that holds the history"
        self.notices.emit(
            logging.INFO, f"This is {identity.name}, {what} at step {step:,} of {parent.name}, which stays as it is."
        )
        return Opening(identity, Parent(parent.id, step), copies)

    def _new_identity(self, checkpoint: Checkpoint, forks: bool) -> Identity:
        """This run's own will do, unless it holds another training, or a fork would have to reopen it on trackers."""
        options = self.options
        own = self.current.identity
        parent = None if self.sink is None else self.sink.summary.label.parent
        has_own_training = self.trained and options.id is None and not checkpoint.precedes(parent)
        taken = own.id == checkpoint.identity.id or self.current.borrowed or has_own_training
        if not forks and not taken:
            return own
        id = new_id() if taken or (self.sink is not None and options.id is None) else own.id
        return Identity(id, self._run_of(checkpoint).project, options.name or id)


def check_free(folder: Path) -> None:
    """Raises unless a run can be opened in `folder`."""
    check_writable(folder)
    if is_run(folder):
        lock_journal(folder).release()
        Summary.load(folder)


def _has_begun(folder: Path) -> bool:
    """Whether a fork has its history. Its job may have died before it loaded its checkpoint, or while it copied."""
    if not is_run(folder):
        return False
    summary = Summary.load(folder)
    return summary.label.parent is not None or (summary.step > 0 and "parent_step" not in summary.tags)


def _look_at(folder: Path, held: Sink | None, may_be_busy: bool = True) -> Found | None:
    """Unless it `may_be_busy`, the answer does not depend on a writer elsewhere, so none is waited for."""
    if not is_run(folder):
        return None
    if held is not None:
        return Found(held.summary.step, held.summary.marked or "killed")
    if exits.resting_in(folder):  # its `fit` has returned, and has flushed any other status
        summary = Summary.load(folder)
        return Found(summary.step, summary.marked or "finished")
    exits.close_dropped(folder)
    locked = is_locked(folder)  # this comes first, since the run may finish while it waits
    busy = locked or (may_be_busy and _beats_elsewhere(folder))
    summary = Summary.load(folder)
    return Found(summary.step, summary.marked or "killed", busy)


def _beats_elsewhere(folder: Path) -> bool:
    """Locks may not reach another machine. A job that was killed there a moment ago differs only by its heartbeat."""
    if is_mirrored(folder):
        return is_written_elsewhere(folder)
    summary = Summary.load(folder)
    if summary.ended or not summary.is_from_elsewhere or not summary.is_alive(folder):
        return False
    deadline = time.monotonic() + min(2 * HEARTBEAT, summary.beat + 3 * HEARTBEAT - time.time())
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if Summary.load(folder).beat != summary.beat:
            return True
    return False
