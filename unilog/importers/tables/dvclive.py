"""DVCLive's folder: a table for each series, the latest values, the params, and pictures."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from pathlib import Path

from unilog.importers import decoding, yaml_files
from unilog.importers.items import Item, Launch, Medium, Numbers, Remarks, SourceRun, stamp_of
from unilog.importers.tables import csv_file
from unilog.journal.names import SYSTEM

PLOTS = "plots"
_LATEST = "metrics.json"
_PARAMS = "params.yaml"


def is_home(folder: Path) -> bool:
    return any(_tables(folder)) or (folder.name == "dvclive" and (folder / _LATEST).is_file())


def _tables(home: Path) -> Iterator[Path]:
    return (home / PLOTS / "metrics").rglob("[!.]*.tsv")


def run_of(home: Path) -> SourceRun:
    stamp = stamp_of([home / _LATEST, home / _PARAMS, *sorted((home / PLOTS).rglob("*"))])
    return SourceRun("dvclive", str(home), home.name, functools.partial(_read, home), stamp=stamp)


def _read(home: Path, remarks: Remarks) -> Iterator[Item]:
    tables = {path.relative_to(home / PLOTS / "metrics").as_posix()[:-4]: path for path in sorted(_tables(home))}
    firsts = [point.time for name, path in tables.items() if (point := next(_points(name, path, Remarks()), None))]
    time = min(firsts, default=home.stat().st_mtime)
    yield Launch(time)
    step = 0
    for name, path in tables.items():
        for point in _points(name, path, remarks):
            step = max(step, point.step)
            time = max(time, point.time)
            yield point
    if results := {name: value for name, value in _latest(home / _LATEST, remarks) if name not in tables}:
        yield Numbers(step, time, results)
    yield from _pictures(home / PLOTS / "images", step, time)
    for _ in (home / PLOTS).rglob("*.json"):
        remarks.leave_out("custom plots")
    yield from yaml_files.configs([home / _PARAMS], remarks)


def _points(name: str, table: Path, remarks: Remarks) -> Iterator[Numbers]:
    """The table's last column is the series. One called ``timestamp`` may come first, in milliseconds."""
    try:
        for row in csv_file.read(table, remarks, "step"):
            time = row.values.pop("timestamp", row.time * 1000) / 1000
            for value in row.values.values():
                yield Numbers(row.step, time, {name: value}, system=name.startswith(SYSTEM))
    except ValueError as error:
        remarks.leave_out("unreadable series", str(error))


def _latest(path: Path, remarks: Remarks) -> Iterator[tuple[str, float]]:
    try:
        values = json.loads(path.read_bytes()) if path.is_file() else {}
        if not isinstance(values, dict):
            raise ValueError("it holds no names with values")
        for name, value in decoding.leaves(values):
            if name != "step" and isinstance(value, int | float):
                yield name, float(value)
    except (ValueError, OverflowError, RecursionError) as error:
        remarks.leave_out("sets of results", f"{path} cannot be read as JSON: {error}.")


def _pictures(folder: Path, last_step: int, time: float) -> Iterator[Medium]:
    """One that is saved as ``<name>/<step>.png`` lies on that step, and any other on the last."""
    for path in sorted(filter(Path.is_file, folder.rglob("[!.]*"))):
        relative = path.relative_to(folder)
        load = functools.partial(decoding.of_file, relative.as_posix(), functools.partial(decoding.fetch, folder))
        if path.stem.isdecimal() and len(path.stem) < 19 and path.parent != folder:
            yield Medium(int(path.stem), time, relative.parent.as_posix(), load)
        else:
            yield Medium(last_step, time, relative.with_suffix("").as_posix(), load)
