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

from unilog.importers import decoding
from unilog.importers.items import Config, Ending, Item, Launch, Medium, Numbers, Remarks, SourceRun, TakeBack, stamp_of
from unilog.importers.wandb.history import History, Row, tags_of
from unilog.journal.entries import Status

if TYPE_CHECKING:
    from wandb.proto.wandb_internal_pb2 import Record, RunRecord

SUFFIX = ".wandb"
FILES = "files"
"""The folder beside it."""
_MAGIC = b":W&B"
_BLOCK = 2**15
_HEAD = struct.Struct("<IHB")  # a fragment's checksum, length and kind; the file's own header is as long
_ENDS_RECORD = (1, 4)
_STATUSES: dict[int, Status] = {0: "finished", 130: "killed", 137: "killed", 143: "killed", 255: "killed"}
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
    """As it was begun."""
    latest: RunRecord
    """With the name, tags and notes that were set since."""

    @property
    def began(self) -> float:
        return float(self.run.start_time.ToMicroseconds() / 1e6)

    @property
    def rewinds_to(self) -> float | None:
        """The last `_step` that stays, if this launch rewinds the run."""
        point = self.run.branch_point
        return point.value if point.run == self.run.run_id else None


def find_runs(paths: Iterable[Path]) -> list[SourceRun]:
    """The runs in the files. A resumed one has a file for each launch. Of a file's copies, the longest counts."""
    launches: dict[tuple[str, str], dict[float, _File]] = defaultdict(dict)
    unreadable = []
    for path in sorted(paths, key=lambda path: path.stat().st_size):
        try:
            file = _described(path)
            launches[file.run.project, file.run.run_id][file.began] = file
        except (OSError, ValueError) as error:
            unreadable.append(SourceRun("wandb", str(path), path.stem, functools.partial(_refuse, error), path.stem))
    ordered = [sorted(files.values(), key=_order) for files in launches.values()]
    return [_run(files) for files in sorted(ordered, key=lambda files: _order(files[0]))] + unreadable


def _order(file: _File) -> tuple[str, float]:
    """A launch's place: by the time in its folder's name first, since a resume may set its start time back."""
    return file.path.parent.name.removeprefix("offline-")[: len("run-20260101_000000")], file.began


def _refuse(error: Exception, remarks: Remarks) -> Iterator[Item]:
    raise error


def _described(path: Path) -> _File:
    runs = [record.run for record in _records(path, Remarks()) if record.HasField("run")]
    if not runs:
        raise ValueError(f"{path} ends before it says which run it holds.")
    return _File(path, runs[0], runs[-1])


def _run(files: Sequence[_File]) -> SourceRun:
    run = files[-1].run
    latest = files[-1].latest
    return SourceRun(
        "wandb",
        str(files[0].path),
        next((file.latest.display_name for file in reversed(files) if file.latest.display_name), run.run_id),
        functools.partial(_read, files),
        id=run.run_id,
        project=run.project or None,
        tags=tags_of(
            latest.tags,
            group=latest.run_group or run.run_group,
            job_type=run.job_type,
            notes=latest.notes,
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
    trail = _Trail() if any(file.rewinds_to is not None for file in files) else None
    for file in files:
        yield Launch(file.began)
        if trail is not None and file.rewinds_to is not None and (taken := trail.rewind(file.rewinds_to)):
            history.go_back(trail.reach)
            yield TakeBack(file.began, taken)
        for item in _read_launch(file, history, remarks):
            if trail is not None and isinstance(item, Numbers | Medium):
                trail.add(history.own_step, item)
            yield item


class _Trail:
    """The step of each point beside its row's `_step`, since a rewind names the one and takes back the other."""

    def __init__(self) -> None:
        self._points: dict[str, list[tuple[int, int]]] = defaultdict(list)

    @property
    def reach(self) -> int:
        return max((step for points in self._points.values() for _, step in points), default=0)

    def add(self, row: int, item: Numbers | Medium) -> None:
        for name in item.values if isinstance(item, Numbers) else [item.name]:
            self._points[name].append((row, item.step))

    def rewind(self, last_row: float) -> dict[str, int]:
        """Forget the later rows. Returns the first step that each series loses."""
        taken: dict[str, int] = {}
        for name, points in self._points.items():
            while points and points[-1][0] > last_row:
                _, step = points.pop()
                taken[name] = min(step, taken.get(name, step))
        return taken


def _all_records(files: Sequence[_File]) -> Iterator[Record]:
    return itertools.chain.from_iterable(_records(file.path, Remarks()) for file in files)


def _read_launch(file: _File, history: History, remarks: Remarks) -> Iterator[Item]:
    fetch = functools.partial(decoding.fetch, file.path.parent / FILES)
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
            ending = Ending(file.began + record.exit.runtime, _STATUSES.get(record.exit.exit_code, "failed"))
        elif kind == "files":
            saved.update(one.path for one in record.files.files if not _OWN_FILE.match(one.path))
        elif kind in _LEFT_OUT:
            remarks.leave_out(_LEFT_OUT[kind])
    if saved:
        remarks.left_out["saved files"] += len(saved)
    yield from history.results(summary, ending.time)
    yield ending


def _row(record: Record) -> Row:
    step = record.history.step.num if record.history.HasField("step") else None
    return {"_step": step, **_nested(record.history.item)}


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


def _records(path: Path, remarks: Remarks) -> Iterator[Record]:
    """A file's records, up to the first that is damaged. After its header, they lie in fragments within blocks."""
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
