"""Where a run stands: a fold over its journal, cached in ``summary.json`` so that only the tail need be read."""

from __future__ import annotations

import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from unilog.journal.accumulator import Accumulator, Part
from unilog.journal.entries import FORMAT, Series, Start, Status, Target
from unilog.journal.folder import is_run, journal_size, try_lock
from unilog.journal.reader import Reader
from unilog.journal.rewinds import Rewind, surviving
from unilog.loggables.hparams import Leaf
from unilog.util.paths import inside, write_whole

HEARTBEAT = 5.0
_SILENCE = 60.0  # after which a run on another machine counts as dead
_FILE = "summary.json"


class Summary(BaseModel):
    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="strings")

    format: Literal[1] = 1
    offset: int = 0
    start: Start | None = None  # the latest
    created: float = 0
    updated: float = 0
    beat: float = 0
    step: int = 0
    epoch: int = 0
    reach: int = 0  # the furthest step with anything on it
    val_batches: int = 0
    total_steps: int | None = None
    lost: int = 0
    ended: bool = False
    adopted: bool = False  # it goes on from a checkpoint whose folder is gone, so trackers may have its beginning
    marked: Status | None = None
    epoch_ends: dict[int, int] = Field(default_factory=dict)  # finished epochs -> step
    hparams: dict[str, Leaf] = Field(default_factory=dict)
    chosen: set[str] = Field(default_factory=set)  # the hyperparameters that the user gave
    series: dict[str, Series] = Field(default_factory=dict)
    reducers: dict[str, str] = Field(default_factory=dict)
    backends: dict[str, Target] = Field(default_factory=dict)
    rewinds: list[Rewind] = Field(default_factory=list)
    earlier: dict[str, float] = Field(default_factory=dict)  # each series' latest value before `recent`
    recent: list[Part] = Field(default_factory=list)
    recent_step: int = 0
    recent_media: set[str] = Field(default_factory=set)  # the media logged at `reach`

    @classmethod
    def load(cls, folder: Path) -> Summary:
        if not is_run(folder):
            raise FileNotFoundError(f"{folder} is not a run's folder: it holds no journal.")
        first = Reader(folder).read(limit=1)  # refuses a newer format
        try:
            summary = cls.model_validate_json(inside(folder, _FILE).read_bytes())
        except (OSError, ValueError):
            return cls.scan(folder)
        if not first or summary.format != FORMAT or summary.offset > journal_size(folder):
            return cls.scan(folder)
        known = len(summary.rewinds)
        summary._read(folder, ())
        if len(summary.rewinds) > known:
            return cls.scan(folder, summary.rewinds).model_copy(update={"beat": summary.beat})
        return summary

    @classmethod
    def scan(cls, folder: Path, cuts: Sequence[Rewind] = ()) -> Summary:
        summary = cls()
        summary._read(folder, cuts)
        return summary if len(summary.rewinds) <= len(cuts) else cls.scan(folder, summary.rewinds)

    def save(self, folder: Path) -> None:
        self.beat = time.time()
        write_whole(folder / _FILE, self.model_dump_json().encode())

    def _read(self, folder: Path, cuts: Sequence[Rewind]) -> None:
        reader = Reader(folder, self.offset)
        while (found := reader.read()) is not None:
            kept = ((offset, surviving(cuts, offset, entry) if cuts else entry) for offset, entry in found)
            self._fold([(offset, entry) for offset, entry in kept if entry])
        self.offset = reader.offset

    def apply(self, entries: Sequence[Any], lines: Sequence[bytes]) -> None:
        """Take in lines that were just appended."""
        located, offset = [], self.offset
        for entry, line in zip(entries, lines, strict=True):
            located.append((offset, entry))
            offset += len(line)
        self._fold(located)
        self.offset = offset

    def _fold(self, located: Sequence[tuple[int, Any]]) -> None:
        state = self.__dict__  # assignment through pydantic would cost more than writing the line
        for offset, entry in located:
            kind = entry["t"]
            if kind == "series":
                self.series[entry["name"]] = entry
                self.reducers[entry["name"]] = entry["reduce"]
                continue
            state["updated"] = entry["time"]
            if kind != "scalars" and kind != "media":
                self._event(offset, entry)
                continue
            step = entry.get("at", entry["step"])
            if step > state["reach"]:
                state["reach"] = state["step"] = step
                state["recent_media"].clear()
            if kind == "media":
                self.recent_media.add(entry["name"])
                continue
            if "at" in entry:  # on another axis, so it does not end the step that `recent` holds
                self._fold_aside(entry)
                continue
            recent = state["recent"]
            if entry["step"] != state["recent_step"]:
                state["earlier"].update(recent[0][0] if len(recent) == 1 else self._tally().result())
                state["recent"], state["recent_step"] = [], entry["step"]
            elif len(recent) >= 64:
                state["recent"] = self._tally().parts()[:63]
            state["recent"].append((entry["values"], entry.get("weight", 1.0)))

    def _fold_aside(self, entry: Any) -> None:
        self.earlier.update(entry["values"])
        if next(iter(entry["values"]), "").startswith("val_batch/"):
            self.val_batches = entry["step"]

    def _event(self, offset: int, entry: Any) -> None:
        kind = entry["t"]
        if kind == "start":
            self.created = self.created or entry["time"]
            self.start, self.ended, self.marked = entry, False, None
            self.backends.update({target["key"]: target for target in entry["backends"]})
        elif kind == "hparams":
            self.hparams.update(entry["values"])
            self.chosen.update(() if entry.get("auto") else entry["values"])
        elif kind == "epoch":
            self.step, self.epoch = entry["step"], entry["epoch"] + 1
            self.reach = max(self.reach, self.step)
            self.epoch_ends[self.epoch] = self.step
        elif kind in ("flush", "end"):
            self.step, self.ended, self.marked = entry["step"], kind == "end", entry.get("status")
        elif kind in ("seek", "rewind"):
            self.step, self.epoch = entry["step"], entry["epoch"]
            if kind == "rewind":
                self.rewinds.append(Rewind.of(offset, entry))
                self.reach = min(self.reach, entry["step"])
        elif kind == "plan":
            self.total_steps = entry["count"]
        elif kind == "lost":
            self.lost += entry["count"]

    def _tally(self) -> Accumulator:
        tally = Accumulator(self.reducers)
        for values, weight in self.recent:
            tally.add(values, weight)
        return tally

    @property
    def tags(self) -> dict[str, str]:
        """The run's tags as they stand."""
        return self.start["tags"] if self.start else {}

    @property
    def end_time(self) -> float:
        """When the run last trained or ended."""
        return self.updated

    def latest(self) -> dict[str, float]:
        """Each series' last value."""
        return {**self.earlier, **self._tally().result()}

    def names_at(self, step: int) -> set[str]:
        """The series with a value at `step`, if that is the run's last."""
        names = {name for values, _ in self.recent for name in values} if self.recent_step == step else set()
        return names | self.recent_media if self.reach == step else names

    def leading_keys(self) -> list[str]:
        """The user's keys of the training series that the last step had."""
        latest = (self.series.get(name) for values, _ in self.recent for name in values)
        return [series["key"] for series in latest if series and series["role"] == "train"]

    def is_alive(self, folder: Path) -> bool:
        """Whether a process is writing the run. Locks may not reach across machines, so its heartbeat counts too."""
        if self.ended:
            return False
        beating = time.time() - max(self.beat, self.updated) < _SILENCE
        try:
            lock = try_lock(folder, "journal", wait=0.1)
        except OSError:  # a folder that we may only read
            return beating
        if lock is None:
            return True
        lock.release()
        return beating and self.start is not None and self.start["host"] != socket.gethostname()

    def status(self, folder: Path) -> str:
        return self.marked or ("running" if self.is_alive(folder) else "killed")
