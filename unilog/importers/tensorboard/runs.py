"""TensorBoard's folders: which of them make one run, and what a restart takes back."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from unilog.importers import yaml_files
from unilog.importers.items import Config, Item, Launch, Medium, Numbers, Remarks, SourceRun, TakeBack, stamp_of
from unilog.importers.tensorboard.events import read_events
from unilog.importers.tensorboard.values import HPARAMS_TAG, EventValues

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_PHASES = ("train", "validation", "val", "valid", "eval", "test")
_BY_TIME = re.compile(r"\d{9,}\.\d+")  # the folder that add_hparams makes
_NUMBERED = re.compile(r"train-?\d+")  # the runs that follow Ultralytics' first
_OPENING = 5  # events, among which a file's first value lies


@dataclass(frozen=True)
class _Part:
    """One folder of a run. Its tags become ``<prefix><tag><suffix>``."""

    files: Sequence[Path]
    prefix: str = ""
    suffix: str = ""
    is_result: bool = False
    """It holds the run's hyperparameters, with metrics that lie on step 0."""


def find_runs(files: Mapping[Path, Sequence[Path]], root: Path) -> dict[Path, SourceRun]:
    """The runs by their folders. `files` has the event files of each folder at or below `root`."""
    parts: dict[Path, list[_Part]] = defaultdict(list)
    trials = Counter(folder.parent for folder in files if _BY_TIME.fullmatch(folder.name))
    numbered = {folder.parent for folder in files if _NUMBERED.fullmatch(folder.name)}
    phased = {one.parent for one in files if one.name == "train" and one != root and _is_phase(one, files)} - numbered
    for folder in sorted(files, key=lambda folder: (len(folder.parts), folder.name != "train", folder)):
        home, part = _home_of(folder, files, phased, trials)
        parts[home].append(part)
    return {home: _run(home, own) for home, own in parts.items()}


def _is_phase(train: Path, files: Mapping[Path, Sequence[Path]]) -> bool:
    """Whether a folder called ``train`` is a part of a run, as Keras's is. Ultralytics calls a whole run so."""
    if (train / "args.yaml").exists():
        return False
    tags = (value.tag for event in _opening(files[train][0]) for value in event.summary.value)
    return any(train.with_name(name) in files for name in _PHASES[1:]) or not any(t.startswith("train/") for t in tags)


def _home_of(
    folder: Path, files: Mapping[Path, Sequence[Path]], phased: set[Path], trials: Counter[Path]
) -> tuple[Path, _Part]:
    """The run's folder, and what `folder` is to that.

    The `phased` folders have a subfolder for each phase, and `trials` counts those that `add_hparams` made in each.
    """
    part = _Part(files[folder])
    if folder.name in _PHASES and folder.parent in phased:
        return folder.parent, replace(part, prefix=f"{folder.name}/")
    above = next((parent for parent in folder.parents if parent in files), None)
    if above is None:
        return folder, part
    tags = [value.tag for event in _opening(part.files[0]) for value in event.summary.value]
    relative = folder.relative_to(above).as_posix()
    for chart in tags[:1]:  # add_scalars keeps a line's name only in its folder's
        for start in (chart.replace("/", "_") + "_", chart + "/"):
            if relative.startswith(start):
                return above, replace(part, suffix="/" + relative.removeprefix(start))
    if HPARAMS_TAG in tags and _BY_TIME.fullmatch(relative) and trials[above] == 1:
        return above, replace(part, is_result=True)
    return folder, part


def _opening(path: Path) -> list[Event]:
    try:
        return list(itertools.islice(read_events(path, Remarks()), _OPENING))
    except OSError:  # the import of its run will say so
        return []


def _run(home: Path, parts: Sequence[_Part]) -> SourceRun:
    files = [path for part in parts for path in part.files]
    stamp = stamp_of([*files, *yaml_files.beside(home)])
    return SourceRun("tensorboard", str(home), home.name, functools.partial(_read, home, parts), stamp=stamp)


def _read(home: Path, parts: Sequence[_Part], remarks: Remarks) -> Iterator[Item]:
    """A run's items. Lightning's events repeat its hyperparameters, as text and with names joined by slashes."""
    configs = list(yaml_files.configs(yaml_files.beside(home), remarks))
    for item in _read_parts(parts, remarks):
        if configs and isinstance(item, Config):
            item.values = {name.replace("/", "."): value for name, value in item.values.items()}
        yield item
    yield from configs


def _read_parts(parts: Sequence[_Part], remarks: Remarks) -> Iterator[Item]:
    curves = [part for part in parts if not part.is_result]
    readers = [_PartReader(part, remarks, leads=part is curves[0]) for part in curves]
    streams = [reader.items() for reader in readers]
    yield from itertools.islice(streams[0], 1)  # the first launch
    yield from heapq.merge(*streams, key=lambda item: getattr(item, "time", 0.0))
    names = {name for reader in readers for name in reader.reach}
    for part in parts:
        if part.is_result:
            for item in _PartReader(part, remarks, leads=False).items():
                if isinstance(item, Numbers):  # a final result must not land on step 0 of the curve of that name
                    item.values = {f"hparams/{n}" if n in names else n: value for n, value in item.values.items()}
                yield item


class _PartReader:
    """Reads a folder's files in the order in which they were begun. The one that `leads` tells the run's launches."""

    def __init__(self, part: _Part, remarks: Remarks, leads: bool) -> None:
        self.reach: dict[str, int] = {}
        """Each series' furthest step."""
        self._part = part
        self._remarks = remarks
        self._leads = leads
        self._values = EventValues(remarks)
        self._last_time = -math.inf
        self._from_before: set[str] = set()  # the series that have not been logged since the last restart

    def items(self) -> Iterator[Item]:
        times = {path: [event.wall_time for event in _opening(path)] or [math.inf] for path in self._part.files}
        for number, path in enumerate(sorted(times, key=lambda path: (times[path][0], path))):
            began = times[path][0]
            is_restart = number > 0 and began > self._last_time and _has_steps(path)
            self._from_before = set(self.reach) if is_restart else set()
            if self._leads and number == 0 and math.isfinite(began):
                yield Launch(min(times[path]))
            elif self._leads and is_restart:
                yield Launch(began)
            for event in read_events(path, self._remarks):
                yield from self._of_event(event)

    def _of_event(self, event: Event) -> Iterator[Item]:
        kind = event.WhichOneof("what")
        if not math.isfinite(event.wall_time):
            event.wall_time = max(self._last_time, 0.0)
        if kind == "summary":
            self._last_time = max(self._last_time, event.wall_time)
            for value in event.summary.value:
                for item in self._values.items(event, value, self._part.prefix + value.tag + self._part.suffix):
                    if isinstance(item, Numbers | Medium) and (taken := self._follow(item)):
                        yield taken
                    yield item
        elif kind == "session_log" and event.session_log.status == event.session_log.START:
            if purged := {name: event.step for name, reach in self.reach.items() if reach >= event.step}:
                self.reach.update(dict.fromkeys(purged, event.step - 1))
                yield TakeBack(event.wall_time, purged)
        elif kind in ("graph_def", "meta_graph_def"):
            self._remarks.leave_out("graphs")
        elif kind == "tagged_run_metadata":
            self._remarks.leave_out("profiles")

    def _follow(self, item: Numbers | Medium) -> TakeBack | None:
        """Note a point's step. Its series goes back if a restart takes it up before its furthest step."""
        (name,) = item.values if isinstance(item, Numbers) else [item.name]
        reach = self.reach.get(name, item.step)
        goes_back = name in self._from_before and item.step < reach
        self._from_before.discard(name)
        self.reach[name] = item.step if goes_back else max(reach, item.step)
        return TakeBack(item.time, {name: item.step}) if goes_back else None


def _has_steps(path: Path) -> bool:
    """Whether a file holds training. One with everything on step 0 holds results or settings."""
    return any(event.step or event.HasField("session_log") for event in read_events(path, Remarks()))
