"""Knows which run this is, and opens it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from unilog.backends import Backend
from unilog.delivery.deliveries import Deliveries
from unilog.delivery.workers import warm_up
from unilog.distributed import launch
from unilog.journal import locate
from unilog.journal.bucket.fetch import fetch_or_tell
from unilog.journal.entries import StoredBackend
from unilog.journal.folder import AlreadyOpenError, is_run, remove_if_empty
from unilog.journal.identity import Identity, Place, Progress
from unilog.recording.recorder import Recorder
from unilog.run.choice import Chooser, check_free
from unilog.run.ending import exits
from unilog.run.options import Options, new_id
from unilog.run.resume import Intent, Opening
from unilog.run.sinks import Sink
from unilog.run.sinks.disabled import DisabledSink
from unilog.run.sinks.guest import GuestSink
from unilog.run.sinks.journal import JournalSink
from unilog.run.sinks.sharer import SharerSink
from unilog.util import remote
from unilog.util.addresses import is_mirrored, shown
from unilog.util.notices import Notices
from unilog.util.printing import Tap


class Opener:
    """Resolves an `Intent` to a run, and opens that run's sink.

    Only the process that opens a sink decides which run this is. Other ranks are told by rank 0.
    """

    def __init__(
        self, options: Options, opening: Opening, recorder: Recorder, notices: Notices, flush: Callable[[], None]
    ) -> None:
        self.options = options
        self.opening = opening
        self.listeners: list[Backend] = []
        self.printed: Tap | None = None
        self.checkpoints = 0
        """How many this process has loaded."""
        self.resumed_at: Place | None = None
        """Where the last of them has put the run."""
        self._recorder = recorder
        self._fetched: set[Path] = set()
        self._notices = notices
        self.flush = flush
        self._intent: Intent | None = None  # put off until it is known whether this process opens a sink

    @property
    def identity(self) -> Identity:
        return self.opening.identity

    @property
    def folder(self) -> Path:
        return self.opening.folder(self.options.root)

    @property
    def is_borrowed(self) -> bool:
        return self.opening.borrowed and not self._recorder.clock.trained

    def is_unused(self, sink: Sink | None) -> bool:
        """Whether nothing is lost, here or on a tracker, if the sink's run is removed."""
        return sink is not None and sink.is_new and not self._recorder.has_values and not sink.summary.adopted

    def check(self) -> None:
        """Raise now for what would keep the run from opening later."""
        options = self.options
        if options.disabled:
            return
        writes = self.opening.joins is None and not launch.may_follow()
        if writes:  # first, since checking another backend's settings may import its SDK
            warm_up(options.backends, options.project, options.name)
        self._deliveries()
        if is_mirrored(options.root):
            remote.check_package(options.root)
        if writes:
            exits.close_dropped(self.folder)
            self._check_bucket()
            check_free(self.folder)
            self._warn_if_id_is_a_name()

    def _check_bucket(self) -> None:
        """A new run can begin while its bucket is down. One with an `id` cannot, since it may have a past there."""
        root = self.options.root
        if is_mirrored(root) and not self._fetched:
            remote.check_usable(root, self.options.timeout)
        try:
            self._fetch()
        except remote.UnreachableError as error:
            raise ValueError(f"{shown(root)} cannot be used. {error}") from None

    def _fetch(self) -> None:
        """Bring the run that `id` names from its bucket, once."""
        if self.options.id == self.identity.id and self.folder not in self._fetched:
            fetch_or_tell(self.folder, self.options.timeout, insists=True)
        self._fetched.add(self.folder)

    def targets(self) -> list[StoredBackend]:
        return self._deliveries().targets()

    def _deliveries(self) -> Deliveries:
        options = self.options
        return Deliveries(options.backends, self._notices, project=options.project, name=options.name, recorded={})

    def _warn_if_id_is_a_name(self) -> None:
        given = self.options.id
        if given is not None and not is_run(self.folder) and (ids := locate.ids_named(self.folder.parent, given)):
            advice = f"To continue the run of that name, give id={ids[-1]!r}."
            self._notices.warn("id", f"No run has the id {given!r}, so this is a new run. {advice}")

    # Choosing and opening

    def choose(self, intent: Intent, sink: Sink | None = None) -> Opening:
        """The run that `intent` leads to. `sink` is what is open now."""
        if intent.checkpoint is None:
            return fresh(self.options)
        trained = self._recorder.clock.trained > 0
        chooser = Chooser(self.options, self.opening, sink, trained, self.is_unused(sink), self._notices)
        if intent.purpose == "train":
            return chooser.for_training(intent.checkpoint)
        return chooser.for_evaluation(intent.checkpoint)

    def put_off(self, intent: Intent) -> None:
        """Keep `intent` for `open_sink`. A process that turns out to follow rank 0 never resolves it."""
        self._intent = intent

    def count_checkpoint(self, place: Place | None) -> None:
        self.checkpoints += 1
        self.resumed_at = place

    def become(self, opening: Opening) -> None:
        self._intent = None
        if opening.identity != self.identity:
            remove_if_empty(self.folder)
        self.opening = opening

    def open(self, opening: Opening, intent: Intent | None) -> Sink:
        """Open the run that was chosen for `intent`."""
        self.become(opening)
        try:
            sink = self._sink_for(opening)
        except AlreadyOpenError:
            if intent is None or not opening.borrowed:
                raise
            self.become(fresh(self.options))  # a job with the same checkpoint has been quicker, so look again
            self.become(self.choose(intent))
            sink = self._sink_for(self.opening)
        self.opening = Opening(sink.identity, borrowed=self.opening.borrowed, joins=self.opening.joins)
        self._recorder.go_on_from(sink.found)
        for listener in self.listeners:
            sink.subscribe(listener)
        return sink

    def _sink_for(self, opening: Opening) -> Sink:
        if self.options.disabled:
            with suppress(OSError, ValueError, ImportError):
                self._fetch()
            return DisabledSink(opening, self.options.root)
        if opening.shares is not None:
            return SharerSink(opening.shares, self._notices)
        if opening.joins is not None:
            return GuestSink(opening.joins, opening.identity, self.options, self._notices)
        self._fetch()
        sink = JournalSink(opening, self.options, self._notices, self.flush, self.printed)
        exits.go_first()  # opening may have imported an SDK
        return sink

    # For the router

    def open_sink(self) -> Sink:
        intent = self._intent
        return self.open(self.opening if intent is None else self.choose(intent), intent)

    def adopt(self, opening: Opening, progress: Progress | None) -> None:
        self._intent = None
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


def fresh(options: Options) -> Opening:
    """The run that the options alone describe."""
    id = options.id or new_id()
    return Opening(Identity(id, options.default_project(), options.name or id))
