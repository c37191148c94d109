"""Which CSV files are logs, and which of them make one run."""

from __future__ import annotations

import functools
import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from unilog.importers import yaml_files
from unilog.importers.items import Item, Launch, Numbers, Remarks, SourceRun, digest, stamp_of
from unilog.importers.tables import csv_file

_SUFFIXES = (".csv", ".tsv", ".log")
_LIGHTNING = "metrics.csv"
_WHOLE_FOLDER = ("results.csv", "progress.csv")  # Ultralytics' and Stable-Baselines3's
_START = re.compile(rb"t_start\W{1,8}(\d+(?:\.\d+)?)")


def is_log(path: Path, step: str | None) -> bool:
    """Whether a file that was found in a folder is a log. Most tables there are data."""
    name = path.name.lower()
    if name == _LIGHTNING or _is_monitor(path):
        return True
    if path.suffix.lower() in _SUFFIXES:
        with suppress(OSError, ValueError):
            header = csv_file.header_of(path)
            if header.separator in ",;\t" and header.line == 1 and header.names[0].lower() == "epoch":
                return True
            if name in _WHOLE_FOLDER and header.names[header.axis].lower().endswith(("epoch", "total_timesteps")):
                return True
        return _has_column(path, step)
    return False


def _has_column(path: Path, name: str | None) -> bool:
    with suppress(OSError, ValueError):
        return name is not None and csv_file.header_of(path, name).separator != " "
    return False


def _is_monitor(path: Path) -> bool:
    return path.name.lower().endswith("monitor.csv") and _has_column(path, "l") and _has_column(path, "r")


def find_runs(paths: Iterable[Path], step: str | None, is_named: bool) -> list[tuple[Path, SourceRun]]:
    """Each log, after the path that it is called by. A file that `is_named` by the user must have the column `step`."""
    runs = []
    monitors = defaultdict(list)
    for path in paths:
        column = step if is_named or _has_column(path, step) else None
        if column is None and _is_monitor(path):
            monitors[path.parent].append(path)
            continue
        stamp = stamp_of([path, *yaml_files.beside(path.parent)])
        read = functools.partial(_read, path, column)
        home = path.parent if path.name.lower() in (_LIGHTNING, *_WHOLE_FOLDER) else path.with_suffix("")
        runs.append((home, SourceRun("csv", str(path), path.stem, read, stamp=digest(stamp, column))))
    for home, own in monitors.items():
        read = functools.partial(_read_monitors, own)
        runs.append((home, SourceRun("monitor", str(own[0]), home.name, read, stamp=stamp_of(own))))
    return runs


def fills_its_folder(run: SourceRun) -> bool:
    """Whether its trainer gives each training a folder, so that any other log there is of the same training."""
    return run.kind == "monitor" or (run.kind == "csv" and Path(run.address).name.lower() in _WHOLE_FOLDER)


def _read(path: Path, step: str | None, remarks: Remarks) -> Iterator[Item]:
    yield Launch(path.stat().st_mtime)
    yield from csv_file.read(path, remarks, step)
    yield from yaml_files.configs(yaml_files.beside(path.parent), remarks)


def _read_monitors(paths: Sequence[Path], remarks: Remarks) -> Iterator[Item]:
    """Stable-Baselines3's episodes, of all environments. As in its own plots, each lies on the lengths so far."""
    starts = {path: _start_of(path) for path in paths}
    yield Launch(min(starts.values()))
    steps = 0
    for episode in heapq.merge(*(_episodes(*pair, remarks) for pair in starts.items()), key=lambda one: one.time):
        steps += episode.step
        yield Numbers(steps, episode.time, episode.values | {"l": float(episode.step)})


def _start_of(monitor: Path) -> float:
    with monitor.open("rb") as file:
        found = _START.search(file.read(4_096))
    return float(found[1]) if found else monitor.stat().st_mtime


def _episodes(monitor: Path, start: float, remarks: Remarks) -> Iterator[Numbers]:
    """The episodes, each with its length as its step. ``t`` counts seconds, anew where a later training appends."""
    seconds = 0.0
    for episode in csv_file.read(monitor, remarks, "l"):
        seconds = max(seconds, episode.values.pop("t", seconds))
        yield Numbers(episode.step, start + seconds, episode.values)
