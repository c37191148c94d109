"""Hugging Face's ``trainer_state.json``."""

from __future__ import annotations

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from unilog.importers import decoding
from unilog.importers.items import Config, Item, Launch, Medium, Numbers, Remarks, SourceRun, stamp_of, whole
from unilog.util import limits

FILE = "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_SETTINGS = ("train_batch_size", "num_train_epochs", "max_steps", "logging_steps", "eval_steps", "save_steps")


@dataclass(frozen=True)
class _State:
    path: Path
    fields: dict[str, Any]
    is_cut: bool

    @property
    def rows(self) -> list[object]:
        rows: list[object] = self.fields["log_history"]
        ends_in_rows = self.is_cut and next(reversed(self.fields)) == "log_history"
        return rows[:-1] if ends_in_rows else rows  # the last one's numbers may lack digits


def find_runs(files: Iterable[Path]) -> dict[Path, SourceRun]:
    """The runs by their output folders. Each checkpoint holds the whole history so far, so all are one run."""
    states = defaultdict(list)
    for path in files:
        states[path.parents[1] if _CHECKPOINT.fullmatch(path.parent.name) else path.parent].append(path)
    return {home: _run(home, paths) for home, paths in states.items()}


def _run(home: Path, paths: list[Path]) -> SourceRun:
    address = home if paths[0].name == FILE else paths[0]
    return SourceRun("trainer_state", str(address), home.name, functools.partial(_read, paths), stamp=stamp_of(paths))


def _step_in_name(path: Path) -> float:
    named = _CHECKPOINT.fullmatch(path.parent.name)
    return int(named[1]) if named else float("inf")


def _furthest(paths: list[Path], remarks: Remarks) -> _State:
    """The state with the longest history. A job that was killed while it saved leaves the last one cut or empty."""
    found = []
    failure = None
    for path in sorted(paths, key=_step_in_name, reverse=True):
        try:
            state = _load(path)
        except ValueError as error:
            failure = failure or error
            continue
        found.append(state)
        if state.is_cut:
            remarks.faults.append(f"{path} is cut short.")
        elif _CHECKPOINT.fullmatch(path.parent.name):
            break
    if failure is not None:
        if not found:
            raise failure
        remarks.faults.append(str(failure))
    return max(found, key=lambda state: len(state.rows))


def _load(path: Path) -> _State:
    try:
        limits.check(path.stat().st_size, limits.VALUE_BYTES, "bytes")
        text = path.read_text(encoding="utf-8-sig")
        try:
            fields = from_json(text)
            is_cut = False
        except ValueError as error:
            if not str(error).startswith("EOF"):
                raise
            fields = from_json(text, allow_partial=True)
            is_cut = True
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("log_history"), list):
        raise ValueError(f"{path} has no list log_history, so it is no state of Hugging Face's Trainer.")
    return _State(path, fields, is_cut)


def _read(paths: list[Path], remarks: Remarks) -> Iterator[Item]:
    """The furthest state's items. The format has no times, so all lies at the time of the file."""
    state = _furthest(paths, remarks)
    time = state.path.stat().st_mtime
    yield Launch(time)
    for number, row in enumerate(state.rows, 1):
        step = whole(_number(row.get("step"))) if isinstance(row, dict) else None
        if isinstance(row, dict) and step is not None:
            yield from _of_row(row, step, time, remarks)
        else:
            remarks.leave_out("rows with no step", f"Row {number:,} of {state.path} has no whole number as its step.")
    yield from _configs(state, remarks)
    if state.path.with_name("training_args.bin").exists():
        remarks.leave_out("pickles (training_args.bin)")


def _of_row(row: Mapping[str, object], step: int, time: float, remarks: Remarks) -> Iterator[Item]:
    values = {}
    for name, value in decoding.leaves({name: value for name, value in row.items() if name != "step"}):
        if (number := _number(value)) is not None:
            values[name] = number
        elif isinstance(value, str) and re.fullmatch(r"[\d\s.,+%-]+", value):
            remarks.leave_out("unclear numbers", f"{name} at step {step:,} is {value!r:.40}, which is no JSON number.")
        elif isinstance(value, str) and value.strip():
            yield Medium(step, time, name, functools.partial(decoding.text, value))
    if values:
        yield Numbers(step, time, values, max(whole(values.get("epoch", 0) // 1) or 0, 0))


def _number(value: object) -> float | None:
    try:
        return float(value) if isinstance(value, int | float | str) else None
    except (ValueError, OverflowError):
        return None


def _configs(state: _State, remarks: Remarks) -> Iterator[Config]:
    yield Config({name: state.fields[name] for name in _SETTINGS if state.fields.get(name) is not None})
    if isinstance(trial := state.fields.get("trial_params"), dict):
        yield Config(trial)
    for name, prefix in (("config.json", "model"), ("adapter_config.json", "adapter")):
        if (path := state.path.with_name(name)).is_file():
            try:
                yield Config({prefix: json.loads(path.read_bytes())})
            except (ValueError, RecursionError) as error:
                remarks.leave_out("sets of hyperparameters", f"{path} cannot be read as JSON: {error}.")
