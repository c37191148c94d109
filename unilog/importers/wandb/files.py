"""W&B's ``.wandb`` files, which every run leaves, online or offline."""

from __future__ import annotations

import functools
import itertools
import json
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unilog.importers.items import Config, Ending, Item, Launch, Remarks, SourceRun, stamp_of
from unilog.importers.wandb.history import History, Row, tags_of
from unilog.util import limits

if TYPE_CHECKING:
    from wandb.proto.wandb_internal_pb2 import Record, RunRecord

SUFFIX = ".wandb"
FILES = "files"
"""The folder beside it."""
_MAGIC = b":W&B"
_BLOCK = 2**15
_HEAD = struct.Struct("<IHB")  # a fragment's checksum, length and kind; the file's own header is as long
_ENDS_RECORD = (1, 4)
_OPENING = 100  # records, among which the one that describes the run lies
_OWN_FILE = re.compile(r"media[/\\]|wandb-|config\.yaml$|requirements\.txt$|output\.log$")
_LEFT_OUT = {
    "stats": "samples of system metrics",
    "artifact": "artifacts",
    "alert": "alerts",
    "output": "pieces of printed output",
    "output_raw": "pieces of printed output",
    "output_logger": "pieces of printed output",
}


@dataclass(frozen=True)
class _File:
    path: Path
    run: RunRecord

    @property
    def began(self) -> float:
        return float(self.run.start_time.ToMicroseconds() / 1e6)


def find_runs(paths: Iterable[Path]) -> list[SourceRun]:
    """A run that was resumed has a file for each launch. Of a file's copies, the longest counts."""
    launches: dict[tuple[str, str], dict[float, _File]] = defaultdict(dict)
    unreadable = []
    for path in sorted(paths, key=lambda path: path.stat().st_size):
        try:
            file = _File(path, _description(path))
            launches[file.run.project, file.run.run_id][file.began] = file
        except (OSError, ValueError) as error:
            unreadable.append(SourceRun("wandb", str(path), path.stem, functools.partial(_refuse, error), path.stem))
    ordered = [sorted(files.values(), key=_order) for files in launches.values()]
    return [_run(files) for files in sorted(ordered, key=lambda files: _order(files[0]))] + unreadable


def _order(file: _File) -> tuple[str, float]:
    """By the time in its folder's name first, since a resumed run's start time may be set back."""
    return file.path.parent.name.removeprefix("offline-")[: len("run-20260101_000000")], file.began


def _refuse(error: Exception, remarks: Remarks) -> Iterator[Item]:
    raise error


def _description(path: Path) -> RunRecord:
    for record in itertools.islice(_records(path, Remarks()), _OPENING):
        if record.HasField("run"):
            return record.run
    raise ValueError(f"{path} ends before it says which run it holds.")


def _run(files: Sequence[_File]) -> SourceRun:
    run = files[-1].run
    return SourceRun(
        "wandb",
        str(files[0].path),
        next((file.run.display_name for file in reversed(files) if file.run.display_name), run.run_id),
        functools.partial(_read, files),
        id=run.run_id,
        project=run.project or None,
        tags=tags_of(
            run.tags,
            group=run.run_group,
            job_type=run.job_type,
            notes=run.notes,
            sweep=run.sweep_id,
            git_commit=run.git.commit,
        ),
        stamp=stamp_of(file.path for file in files),
    )


def _read(files: Sequence[_File], remarks: Remarks) -> Iterator[Item]:
    axes = {}
    for record in _all_records(files):
        if record.metric.step_metric:
            axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
    history = History(axes, (_row(record) for record in _all_records(files) if record.HasField("history")), remarks)
    for file in files:
        yield Launch(file.began)
        yield from _read_launch(file, history, remarks)


def _all_records(files: Sequence[_File]) -> Iterator[Record]:
    return itertools.chain.from_iterable(_records(file.path, Remarks()) for file in files)


def _read_launch(file: _File, history: History, remarks: Remarks) -> Iterator[Item]:
    fetch = functools.partial(_fetch, file.path.parent / FILES)
    summary: dict[str, Any] = {}
    saved: set[str] = set()
    ending = Ending(0.0, "killed")
    for record in _records(file.path, remarks):
        kind = record.WhichOneof("record_type")
        if kind == "history":
            yield from history.items({"_timestamp": file.began, **_row(record)}, fetch)
        elif kind in ("run", "config"):
            config = _nested((record.run.config if kind == "run" else record.config).update)
            yield Config({name: value for name, value in config.items() if name != "_wandb"})
        elif kind == "summary":
            _nested(record.summary.update, summary)
        elif kind == "exit":
            ending = Ending(file.began + record.exit.runtime, "failed" if record.exit.exit_code else "finished")
        elif kind == "files":
            saved.update(one.path for one in record.files.files if not _OWN_FILE.match(one.path))
        elif kind in _LEFT_OUT:
            remarks.leave_out(_LEFT_OUT[kind])
    if saved:
        remarks.left_out["saved files"] += len(saved)
    if ending.status != "killed":
        yield from history.results(summary, ending.time)
    yield ending


def _row(record: Record) -> Row:
    return {"_step": record.history.step.num, **_nested(record.history.item)}


def _nested(items: Iterable[Any], into: dict[str, Any] | None = None) -> dict[str, Any]:
    """Items with a `key` or a `nested_key`, as dicts within a dict."""
    tree = {} if into is None else into
    for item in items:
        *parents, last = item.nested_key or [item.key]
        branch = tree
        for parent in parents:
            if not isinstance(branch.get(parent), dict):
                branch[parent] = {}
            branch = branch[parent]
        branch[last] = json.loads(item.value_json or "null")
    return tree


def _fetch(folder: Path, relative: str) -> bytes:
    path = folder / relative.replace("\\", "/")
    if not path.resolve().is_relative_to(folder.resolve()):
        raise OSError(f"{path} leads out of the run's files, so it is not followed")
    limits.check(path.stat().st_size, limits.VALUE_BYTES, "bytes")
    return path.read_bytes()


def _records(path: Path, remarks: Remarks) -> Iterator[Record]:
    """The file is a header, then fragments of records in blocks. It is read up to the first that is damaged."""
    try:
        from wandb.proto.wandb_internal_pb2 import Record
    except ImportError:
        raise ImportError("Reading .wandb files needs W&B's package. Run: pip install wandb") from None

    with path.open("rb") as file:
        if not file.read(_HEAD.size).startswith(_MAGIC):
            raise ValueError(f"{path} is empty, or is no file of W&B's.")
        offset = _HEAD.size
        complete = offset  # where the last whole record ends
        fragments = []
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            checksum, length, kind = _HEAD.unpack(head)
            data = file.read(length)
            if zlib.crc32(data, zlib.crc32(head[-1:])) != checksum:
                break
            fragments.append(data)
            offset += _HEAD.size + length
            if (padding := -offset % _BLOCK) < _HEAD.size:
                offset += len(file.read(padding))
            if kind in _ENDS_RECORD:
                yield Record.FromString(b"".join(fragments))
                fragments.clear()
                complete = offset
    if complete < path.stat().st_size:
        remarks.cut(path, complete)
