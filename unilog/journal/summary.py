"""Where a run stands: a fold over its journal, cached in ``summary.json`` so that only the tail need be read."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from unilog.journal.attempts import Attempt, AttemptSoFar
from unilog.journal.curves.latest import Latest
from unilog.journal.curves.recall import Recall, Recalled
from unilog.journal.curves.tally import Tally
from unilog.journal.entries import (
    CAPTURED,
    Entry,
    FlushLine,
    Media,
    Scalars,
    SeekLine,
    Series,
    Start,
    Status,
    Target,
    run_step,
)
from unilog.journal.folder import Stamp, is_locked, is_run
from unilog.journal.identity import Parent, Place, Progress
from unilog.journal.reader import Located, Reader, first_start
from unilog.journal.rewinds import Rewind
from unilog.journal.standing import Axis, Label, Settings
from unilog.loggables.hparams import Leaf
from unilog.util.paths import inside, write_whole

HEARTBEAT = 5.0
_SILENCE = 60.0  # after which a run on another machine counts as dead
_QUICK_RECOUNT = 2**24  # bytes; more of them would hold up the lines of a run that is going
_FILE = "summary.json"


class Coverage(BaseModel):
    """How much of the journal a summary has taken in."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    offset: int = 0
    stamp: Stamp | None = None
    """The journal's, when the summary was last brought up to its end."""
    recalled: Recalled | None = None
    """The last values, where a rewind made it necessary to look them up. They hold while the offset stays."""
    is_stored: bool = Field(default=False, exclude=True)
    """Whether the summary was loaded from a file that covers the whole journal."""


class Summary(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    format: Literal[2] = 2
    """Of this cache. One of another format is built anew from the journal."""
    coverage: Coverage = Field(default_factory=Coverage)
    beat: float = 0
    updated: float = 0
    lost: int = 0
    label: Label = Field(default_factory=Label)
    axis: Axis = Field(default_factory=Axis)
    attempts: list[AttemptSoFar] = Field(default_factory=list)
    settings: Settings = Field(default_factory=Settings)
    series: dict[str, Series] = Field(default_factory=dict)
    latest: Latest = Field(default_factory=Latest)
    tally: Tally = Field(default_factory=Tally)
    backends: dict[str, Target] = Field(default_factory=dict)
    rewinds: list[Rewind] = Field(default_factory=list)
    guests: dict[str, int] = Field(default_factory=dict)
    """How much of each guest's file is in the journal."""

    @classmethod
    def load(cls, folder: Path) -> Summary:
        if not is_run(folder):
            raise FileNotFoundError(f"{folder} is not a run's folder: it holds no journal.")
        try:
            summary = cls.model_validate_json(inside(folder, _FILE).read_bytes())
        except (OSError, ValueError):
            return cls.scan(folder)
        stamp = Stamp.of(folder)
        if summary.coverage.stamp == stamp:
            summary.coverage.is_stored = True
            return summary
        first = first_start(folder)
        if first is None or first["time"] != summary.created or summary.offset > stamp.size:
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
            self._fold(found)
        self.coverage.offset = reader.offset

    def save(self, folder: Path) -> None:
        """For the journal's writer."""
        if self.ended or self.offset - self.tally.counted_to < _QUICK_RECOUNT:  # once, and not by each reader
            self.tally.recount(folder, self.rewinds, self.offset, self.series)
        if not self.is_from_elsewhere:  # a guest on this machine says nothing of a process on another
            self.beat = time.time()
        is_in_doubt = self.ended and self._known_last_values() is None
        if is_in_doubt and Recall(folder, self.rewinds).distance(self.offset) < _QUICK_RECOUNT:
            self.last_values(folder)
        stamp = Stamp.of(folder)
        self.coverage.stamp = stamp if stamp.size == self.offset else None
        write_whole(folder / _FILE, self.model_dump_json().encode())

    def refresh(self, folder: Path) -> None:
        """For a reader of a run that nobody is writing: spare the next one the work, if the folder allows it."""
        is_complete = self.tally.count is not None and self._known_last_values() is not None
        if (is_complete and self.coverage.is_stored) or self.start is None or not os.access(folder, os.W_OK):
            return
        with suppress(OSError):
            self.last_values(folder)
            if self.coverage.stamp == Stamp.of(folder):
                write_whole(folder / _FILE, self.model_dump_json().encode())

    def leave_mark(self, folder: Path) -> int:
        """After a rewind, the last values are then found from here on. Returns the mark's size."""
        reach = max([self.axis.reach, *self.latest.reached.values()])
        return Recall(folder, self.rewinds).leave_mark(self.offset, reach, self.latest)

    def apply(self, entries: Sequence[Entry | None], lines: Sequence[bytes]) -> None:
        """Take in lines that were just appended. Where the entry is None, only the line's length counts."""
        located = []
        offset = self.offset
        for entry, line in zip(entries, lines, strict=True):
            if entry is not None:
                located.append((offset, entry))
            offset += len(line)
        self._fold(located)
        self.coverage.offset = offset

    def _fold(self, located: Sequence[Located]) -> None:
        updated = self.updated  # assigning through pydantic for each line would cost more than writing it
        tally = self.tally
        for following, (offset, entry) in enumerate(located, 1):
            if entry["t"] == "series":
                self.series[entry["name"]] = entry
                self.latest.declare(entry)
                tally.declare(entry, self.series, has_values=entry.get("best_of") in self.latest.reached)
                continue
            if entry.get("writer") == CAPTURED:  # it says nothing of where the run stands
                continue
            if tally.in_use:
                tally.fold(offset, entry, self.series)
            if following < len(located) and self._is_outdone(entry, located[following][1]):
                continue
            if entry["t"] == "scalars" or entry["t"] == "media":
                self._fold_values(entry)
            else:
                self._fold_event(offset, entry)
            if entry.get("writer"):  # a guest does not keep the run alive
                continue
            updated = max(updated, entry["time"]) if entry["t"] != "start" else entry["time"]
            if self.attempts:
                self.attempts[-1].end_time = updated
        self.updated = updated

    def _is_outdone(self, entry: Entry, following: Entry) -> bool:
        """Whether the next line leaves no trace of this one. That holds for most steps, and saves most of the work."""
        if entry["t"] != "scalars" or following["t"] != "scalars" or "at" in entry or "at" in following:
            return False
        covered = following["step"] > entry["step"] and entry["values"].keys() <= following["values"].keys()
        return covered and bool(self.attempts) and self.attempts[-1].first_step is not None

    def _fold_values(self, line: Scalars | Media) -> None:
        axis = self.axis
        step = run_step(line)
        if step > axis.reach:
            axis.reach = step
            axis.step = max(axis.step, step) if "at" in line else step
        if "offset" in line:
            self.guests[line.get("writer", "")] = line["offset"]
        if line["t"] == "media":
            self.latest.add_media(line)
            return
        self.latest.add_scalars(line)
        if "at" in line:
            if next(iter(line["values"]), "").startswith("val_batch/") and "offset" not in line:
                axis.val_batches = line["step"]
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
        axis = self.axis
        self.latest.add_event(entry)
        if entry["t"] == "start":
            self._fold_start(offset, entry)
        elif entry["t"] == "hparams":
            self.settings.fold(entry)
            self.label.add_tags(entry.get("tags", {}))
            if "offset" in entry:
                self.guests[entry.get("writer", "")] = entry["offset"]
        elif entry["t"] == "epoch":
            axis.end_epoch(entry["epoch"], entry["step"])
        elif entry["t"] == "flush" or entry["t"] == "end":
            self._fold_flush(offset, entry)
        elif entry["t"] == "plan":
            axis.total_steps = entry["count"]
        elif entry["t"] == "lost":
            self.lost += entry["count"]
        elif (rewind := Rewind.of(offset, entry)) is not None:
            self._fold_rewind(rewind)
        if entry["t"] == "rewind" or (entry["t"] == "seek" and "again" not in entry):
            self._go_to(Place(entry["step"], entry["epoch"]))
        if entry["t"] == "seek" and "parent" in entry:
            self._fold_parent(entry)

    def _fold_start(self, offset: int, start: Start) -> None:
        self.attempts.append(AttemptSoFar.of(offset, start))
        self.backends.update({target["key"]: target for target in start["backends"]})
        self.label.start = start
        self.label.tags = start["tags"]
        self.label.adopted |= start.get("adopted", False)

    def _fold_flush(self, offset: int, line: FlushLine) -> None:
        if line.get("quiet"):
            return
        self.axis.step = line["step"]
        self.label.add_tags(line.get("tags", {}))
        if self.attempts:
            self.attempts[-1].marked = line.get("status")
            self.attempts[-1].end_offset = offset if line["t"] == "end" else None

    def _fold_rewind(self, rewind: Rewind) -> None:
        self.rewinds.append(rewind)
        self.latest.take_back(rewind)
        self.tally.take_back(rewind)
        self.axis.take_back(rewind, self.latest.furthest())

    def _go_to(self, place: Place) -> None:
        self.axis.step = place.step
        self.axis.epoch = place.epoch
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
        return max(self.axis.step, self.axis.floor)

    @property
    def epoch(self) -> int:
        if self.axis.floor > self.axis.step:
            return max([self.axis.epoch, *self.axis.epoch_ends])
        return self.axis.epoch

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
        ends = self.latest.ends_on_axis()
        key_ends = {
            one["key"]: ends[name] for name, one in self.series.items() if name in ends and one["role"] == "train"
        }
        return Progress(Place(self.step, self.epoch), self.axis.val_batches, dict(self.axis.epoch_ends), key_ends)

    def last_values(self, folder: Path) -> dict[str, float]:
        """Each series' last value. Reads the journal only if a rewind has taken one of them back."""
        values = self._known_last_values()
        if values is None:
            self.coverage.recalled = Recall(folder, self.rewinds).up_to(self.offset)
            values = self.coverage.recalled.values
        self.tally.recount(folder, self.rewinds, self.offset, self.series)
        running = self.tally.result(self.series)
        return {**values, **{n: value for n, value in running.items() if n in values or "best_of" in self.series[n]}}

    def _known_last_values(self) -> Mapping[str, float] | None:
        recalled = self.coverage.recalled
        if recalled is not None and recalled.offset == self.offset:
            return recalled.values
        return self.latest.result()

    def is_alive(self, folder: Path) -> bool:
        """Whether a process is writing the run. Locks may not reach across machines, so its heartbeat counts too."""
        if self.ended:
            return False
        beating = time.time() - max(self.beat, self.updated) < _SILENCE
        try:
            return is_locked(folder, wait=0.1) or (beating and self.is_from_elsewhere)
        except OSError:  # a folder that we may only read
            return beating

    @property
    def is_from_elsewhere(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].host != socket.gethostname()
