"""Where a run stands: a fold over its journal, cached in ``summary.json`` so that only the tail need be read."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from unilog.journal import lines
from unilog.journal.attempts import Attempt, AttemptSoFar
from unilog.journal.blocks import Block
from unilog.journal.curves.last_values import replay_last_values
from unilog.journal.entries import (
    Entry,
    FlushLine,
    HParamsLine,
    Media,
    Scalars,
    SeekLine,
    Series,
    Start,
    Status,
    StoredBackend,
)
from unilog.journal.folder import SUMMARY, Stamp, is_locked, is_run, last_heard
from unilog.journal.identity import Parent, Place, Progress
from unilog.journal.lines import AXIS, SHARED
from unilog.journal.marks import tail
from unilog.journal.names import VAL_BATCH
from unilog.journal.packing import Located
from unilog.journal.position import Position, Reach
from unilog.journal.reader import Reader, first_start
from unilog.journal.rewinds import Rewind
from unilog.loggables.hparams import Leaf
from unilog.util.paths import inside, write_whole

HEARTBEAT = 5.0
SILENCE = 60.0  # after which a run on another machine counts as dead
_PROBE = 0.1  # seconds, for which another reader may hold the lock of a run that is dead


@dataclass
class Label:
    """What the run is called, and where it comes from."""

    start: Start | None = None
    """The latest."""
    tags: dict[str, str] = field(default_factory=dict)
    parent: Parent | None = None
    adopted: bool = False

    def add_tags(self, tags: Mapping[str, str]) -> None:
        self.tags = {**self.tags, **tags}  # a new dict, since the old one is also the start line's


@dataclass
class StoredHParams:
    """The run's hyperparameters."""

    values: dict[str, Leaf] = field(default_factory=dict)
    chosen: set[str] = field(default_factory=set)
    """Those that the user gave."""

    def fold(self, line: HParamsLine) -> None:
        self.values.update(line["values"])
        self.chosen.update(() if line.get("auto") else line["values"])

    def is_news(self, name: str, value: Leaf, auto: bool) -> bool:
        """A value that was found unasked never replaces the user's."""
        differs = repr(self.values.get(name, ...)) != repr(value)
        return differs and name not in self.chosen if auto else differs or name not in self.chosen


@dataclass
class LastKnown:
    """Each series' last value in the lines before `offset`."""

    offset: int = 0
    values: dict[str, float] = field(default_factory=dict)


class Coverage(BaseModel):
    """How much of the journal a summary has taken in."""

    offset: int = 0
    tail: int | None = None
    """A checksum of the journal's last bytes before `offset`, as of the last save."""
    stamp: Stamp | None = None
    """The journal's, when the summary was last brought up to its end."""
    is_stored: bool = Field(default=False, exclude=True)
    """Whether the summary was loaded from a file that covers the whole journal."""


class Summary(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    format: Literal[3] = 3
    """Of this cache. One of another format is built anew from the journal."""
    coverage: Coverage = Field(default_factory=Coverage)
    beat: float = 0
    updated: float = 0
    lost: int = 0
    label: Label = Field(default_factory=Label)
    position: Position = Field(default_factory=Position)
    attempts: list[AttemptSoFar] = Field(default_factory=list)
    settings: StoredHParams = Field(default_factory=StoredHParams)
    series: dict[str, Series] = Field(default_factory=dict)
    axes: dict[str, str] = Field(default_factory=dict)
    """The series' own x axes, by names or globs."""
    reach: Reach = Field(default_factory=Reach)
    last: LastKnown = Field(default_factory=LastKnown)
    backends: dict[str, StoredBackend] = Field(default_factory=dict)
    incidents: dict[int, int] = Field(default_factory=dict)
    """The step of each one that stands, by the offset of its line."""
    rewinds: list[Rewind] = Field(default_factory=list)
    guests: dict[str, int] = Field(default_factory=dict)
    """How much of each guest's file is in the journal."""
    cursors: dict[str, str] | None = Field(default=None, exclude=True)
    """The files in ``delivery/``, if this comes from a bucket and the run has not been fetched."""

    @classmethod
    def load(cls, folder: Path) -> Summary:
        if not is_run(folder):
            raise FileNotFoundError(f"{folder} is not a run's folder: it holds no journal.")
        try:
            summary = cls.model_validate_json(inside(folder, SUMMARY).read_bytes())
        except (OSError, ValueError):
            return cls.scan(folder)
        stamp = Stamp.of(folder)
        if summary.coverage.stamp == stamp:
            summary.coverage.is_stored = True
            return summary
        first = first_start(folder)
        if first is None or first["time"] != summary.created or summary.offset > stamp.size:
            return cls.scan(folder)
        if summary.coverage.tail not in (None, tail(folder, summary.offset)):  # another copy has replaced the journal
            return cls.scan(folder)
        summary.catch_up(folder)
        return summary

    @classmethod
    def scan(cls, folder: Path, limit: int | None = None) -> Summary:
        """From the journal alone: from its lines that start before `limit`."""
        summary = cls()
        summary.catch_up(folder, limit)
        return summary

    def catch_up(self, folder: Path, limit: int | None = None) -> None:
        self.coverage.stamp = Stamp.of(folder) if limit is None else None  # first, since the journal may grow meanwhile
        reader = Reader(folder, self.offset)
        while (found := reader.read(limit)) is not None:
            self.apply(found, reader.offset)

    def save(self, folder: Path) -> None:
        """For the journal's writer."""
        if not self.is_from_elsewhere:  # a guest on this machine says nothing of a process on another
            self.beat = time.time()
        stamp = Stamp.of(folder)
        self.coverage.stamp = stamp if stamp.size == self.offset else None
        self._write(folder)

    def _write(self, folder: Path) -> None:
        self.coverage.tail = tail(folder, self.offset)
        write_whole(folder / SUMMARY, self.model_dump_json().encode())

    def refresh(self, folder: Path) -> None:
        """For a reader of a run that nobody is writing: spare the next one the work, if the folder allows it."""
        is_complete = self.last.offset == self.offset
        if (is_complete and self.coverage.is_stored) or self.start is None or not os.access(folder, os.W_OK):
            return
        with suppress(OSError):
            self.last_values(folder)
            if self.coverage.stamp == Stamp.of(folder):
                self._write(folder)

    def apply(self, located: Sequence[Located], end: int) -> None:
        """Take in the next lines, which end at the offset `end`."""
        updated = self.updated  # assigning through pydantic for each line would cost more than writing it
        for offset, entry in _telling(located):
            if entry["t"] == "series":
                self.series[entry["name"]] = entry
                continue
            if lines.is_beside(entry):
                continue
            if entry["t"] == "scalars" or entry["t"] == "media":
                self._fold_values(entry)
            else:
                self._fold_event(offset, entry)
            if (copied := lines.copied_by(entry)) is not None:
                self.guests[copied[0]] = copied[1]
            if lines.is_runs_own(entry):  # a guest does not keep the run alive
                updated = max(updated, entry["time"]) if entry["t"] != "start" else entry["time"]
                if self.attempts:
                    self.attempts[-1].end_time = updated
        self.updated = updated
        self.coverage.offset = end

    def _fold_values(self, line: Scalars | Media) -> None:
        position = self.position
        step = lines.run_step(line)
        on_axis = lines.stream_of(line) == AXIS
        if step > position.reach:
            position.reach = step
            position.step = step if on_axis else max(position.step, step)
        if not on_axis and lines.stream_of(line) == SHARED:
            position.shared_reach = max(position.shared_reach, lines.judged_step(line))
        self.reach.add(line)
        if line["t"] == "media":
            return
        if not on_axis:
            if next(iter(line["values"]), "").startswith(VAL_BATCH) and lines.copied_by(line) is None:
                position.val_batches = line["step"]
        elif self.attempts and step > self.attempts[-1].last_step:
            self._fold_new_step(self.attempts[-1], line)

    def _fold_new_step(self, attempt: AttemptSoFar, line: Scalars) -> None:
        if attempt.first_step is None:
            if all(name in self.series and self.series[name]["role"] == "point" for name in line["values"]):
                return
            attempt.first_step = line["step"]
            self.label.add_tags(attempt.origin)
        attempt.last_step = line["step"]

    def _fold_event(self, offset: int, entry: Entry) -> None:
        assert entry["t"] != "series"
        self.label.add_tags(lines.tags_of(entry))
        self.backends.update({target["key"]: target for target in lines.backends_of(entry)})
        if entry["t"] == "start":
            self._fold_start(offset, entry)
        elif entry["t"] == "hparams":
            self.settings.fold(entry)
        elif entry["t"] == "epoch":
            self.position.end_epoch(entry["epoch"], entry["step"])
        elif entry["t"] == "flush" or entry["t"] == "end":
            self._fold_flush(offset, entry)
        elif entry["t"] == "plan":
            self.position.total_steps = entry["count"]
        elif entry["t"] == "axes":
            self.axes.update(entry["axes"])
        elif entry["t"] == "incident":
            self.incidents[offset] = entry["step"]
        elif entry["t"] == "carried":
            self.position.carried_at = entry["step"]
        elif entry["t"] == "lost":
            self.lost += entry["count"]
        elif (rewind := Rewind.of(offset, entry)) is not None:
            self.rewinds.append(rewind)
            self.reach.take_back(rewind)
            self.incidents = {at: step for at, step in self.incidents.items() if not rewind.takes_step(step)}
            self.position.take_back(rewind, self.reach.furthest())
            self.position.shared_reach = min(self.position.shared_reach, rewind.step)
        if lines.moves_run(entry):
            self._go_to(Place(entry["step"], entry["epoch"]))
        if entry["t"] == "seek" and "parent" in entry:
            self._fold_parent(entry)

    def _fold_start(self, offset: int, start: Start) -> None:
        self.attempts.append(AttemptSoFar.of(offset, start))
        self.label.start = start
        self.label.tags = start["tags"]
        self.label.adopted |= start.get("adopted", False)

    def _fold_flush(self, offset: int, line: FlushLine) -> None:
        if lines.is_pause(line):
            return
        self.position.step = line["step"]
        if self.attempts:
            self.attempts[-1].marked = line.get("status")
            self.attempts[-1].end_offset = offset if line["t"] == "end" else None

    def _go_to(self, place: Place) -> None:
        self.position.step = place.step
        self.position.epoch = place.epoch
        if self.attempts:
            attempt = self.attempts[-1]
            attempt.last_step = place.step
            if attempt.first_step is not None:
                attempt.first_step = min(attempt.first_step, place.step + 1)

    def _fold_parent(self, line: SeekLine) -> None:
        self.label.parent = Parent(*line["parent"])
        self.label.add_tags(self.label.parent.tags())
        if self.attempts:  # what a fork has copied was not trained by this attempt
            self.attempts[-1].first_step = None

    @property
    def offset(self) -> int:
        """Where the journal's lines that are taken in end."""
        return self.coverage.offset

    @property
    def start(self) -> Start | None:
        return self.label.start

    @property
    def tags(self) -> dict[str, str]:
        """The run's tags as they stand."""
        return self.label.tags

    @property
    def hparams(self) -> dict[str, Leaf]:
        return self.settings.values

    @property
    def adopted(self) -> bool:
        """Whether the run goes on from a checkpoint whose folder is gone, so that trackers may have its beginning."""
        return self.label.adopted

    @property
    def step(self) -> int:
        return max(self.position.step, self.position.floor)

    @property
    def epoch(self) -> int:
        if self.position.floor > self.position.step:
            return max([self.position.epoch, *self.position.epoch_ends])
        return self.position.epoch

    @property
    def created(self) -> float:
        return self.attempts[0].start_time if self.attempts else 0.0

    @property
    def ended(self) -> bool:
        """Whether the latest attempt has closed the run."""
        return bool(self.attempts) and self.attempts[-1].end_offset is not None

    def _deciding(self) -> AttemptSoFar | None:
        """The attempt that gives the run its status: the latest that trained a step, or else the first."""
        trained = [attempt for attempt in self.attempts if attempt.first_step is not None]
        return trained[-1] if trained else next(iter(self.attempts), None)

    @property
    def deciding_attempt(self) -> int:
        """Its number, counted from 1."""
        deciding = self._deciding()
        return 1 if deciding is None else self.attempts.index(deciding) + 1

    @property
    def marked(self) -> Status | None:
        """The run's status, unless that depends on whether its process is alive."""
        deciding = self._deciding()
        if deciding is None:
            return None
        return deciding.marked or (None if deciding is self.attempts[-1] else "killed")

    @property
    def end_time(self) -> float:
        """When the run last trained or ended."""
        deciding = self._deciding()
        return self.updated if deciding is None else deciding.end_time

    def status(self, folder: Path) -> str:
        return self.marked or ("running" if self.is_alive(folder) else "killed")

    def list_attempts(self, alive: bool) -> list[Attempt]:
        return [attempt.seen(running=alive and attempt is self.attempts[-1]) for attempt in self.attempts]

    def progress(self) -> Progress:
        ends = self.reach.ends_on_axis()
        rising = [one for one in self.series.values() if one["role"] == "train" or one.get("repeats") == "replaced"]
        key_ends = {one["key"]: ends[one["name"]] for one in rising if one["name"] in ends}
        position = self.position
        return Progress(Place(self.step, self.epoch), position.val_batches, dict(position.epoch_ends), key_ends)

    def last_values(self, folder: Path) -> dict[str, float]:
        """Each series' last value. Unless the writer has just noted them, they are replayed from the last mark."""
        if self.last.offset != self.offset:
            replay = replay_last_values(folder, self.rewinds, self.offset)
            while replay.advance(self.offset):
                pass
            self.last = LastKnown(self.offset, replay.state.fold.ended().values)
        return self.last.values

    def is_alive(self, folder: Path, at_a_glance: bool = False) -> bool:
        """Whether a process is writing the run. Locks may not reach across machines, so its heartbeat counts too.

        `at_a_glance`, a held lock and a fresh heartbeat suffice, although the holder could be another reader.
        """
        if self.ended:
            return False
        if (heard := last_heard(folder)) is not None:
            return time.time() - heard < SILENCE
        silence = time.time() - max(self.beat, self.updated)
        try:
            wait = 0 if at_a_glance and silence < 3 * HEARTBEAT else _PROBE
            return (silence < SILENCE and self.is_from_elsewhere) or is_locked(folder, wait)
        except OSError:  # a folder that we may only read
            return silence < SILENCE

    @property
    def is_from_elsewhere(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].host != socket.gethostname()


def _telling(located: Sequence[Located]) -> Iterator[tuple[int, Entry]]:
    """The lines that leave a trace in a summary. Of a block, those are its first and its last."""
    for offset, line in located:
        if isinstance(line, Block):
            yield from ((offset, line.line(0)), (line.offsets[-1], line.line(-1)))
        else:
            yield offset, line
