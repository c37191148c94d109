"""TensorBoard event files, under ``<run.dir>/tensorboard``. Neither torch nor TensorFlow is imported."""

from __future__ import annotations

import hashlib
import importlib
import itertools
import posixpath
import re
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from pydantic import PrivateAttr
from typing_extensions import Self

from unilog.backends.base import PLAIN_KINDS, Backend, RunInfo, Traits
from unilog.backends.errors import StartOver
from unilog.backends.fallbacks import as_code, as_text, plainer
from unilog.backends.files import AppendedFiles, remove
from unilog.backends.mixins import Addressed, PerRun, Restorable, Truncatable
from unilog.loggables import Artifact, Audio, Histogram, HParams, Image, PRCurve, Record, Table, Text, Value, Video
from unilog.loggables.counts.curves import THRESHOLDS
from unilog.loggables.device import Array
from unilog.loggables.record import split
from unilog.util import remote
from unilog.util.addresses import is_mirrored, path_of, shown
from unilog.util.paths import write_whole
from unilog.util.processes import command_line

# Readers keep only a run's first hparams event, so the whole set lives in a file of its own that sorts first.
_HPARAMS = "events.out.tfevents.0000000000.hparams"
_CURVES = 20  # classes, each of which gets a chart of its own
_PREFIX = "events.out.tfevents."


class TensorBoard(Backend, PerRun, Addressed, Restorable, Truncatable):
    """Writes event files for ``tensorboard --logdir runs``, or into `log_dir`.

    With `markdown`, text is rendered, under the tag that torch gives it, instead of being shown as it is.
    """

    log_dir: Path | None = None
    markdown: bool = False

    kinds = (*PLAIN_KINDS, Artifact, PRCurve)
    traits = Traits(sdk="tensorboard", never_hangs=True)
    _info: RunInfo
    _files: AppendedFiles
    _lines: dict[str, _Line] = PrivateAttr(default_factory=dict)

    def share_chart(self, name: str, chart: str, line: str) -> None:
        """Draw the series `name` as one line of `chart`. TensorBoard needs a subfolder for each such line."""
        if name not in self._lines:
            self._lines[name] = _Line(chart=chart, folder=re.sub(r"[/\\\0]", "_", f"{chart}_{line}")[:200])

    def for_run(self, project: str | None, name: str | None) -> Self:
        return self.model_copy(update={"log_dir": self.log_dir and path_of(self.log_dir)})

    def enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        if self.log_dir and is_mirrored(self.log_dir):
            remote.check_package(self.log_dir)
            self.log_dir.mkdir(parents=True, exist_ok=True)  # the run's mirror sends what lies there
        importlib.import_module("concurrent.futures.thread")  # the SDK needs it, and at exit it cannot be imported

    def destination(self) -> str:
        return str(self.log_dir or "")

    @classmethod
    def restore(cls, settings: Mapping[str, Any], named: bool) -> Self:
        """A run that was moved to another machine gets its event files in its own folder."""
        backend = cls(**settings)
        return backend if backend.log_dir and backend.log_dir.is_dir() else backend.model_copy(update={"log_dir": None})

    def open(self, run_info: RunInfo) -> None:
        self._info = run_info
        self._files = self._files_of(run_info)
        self._files.check()
        if not self._files.sizes:
            own = f"{_PREFIX}*{self._suffix(run_info)}"
            for stale in [*self._files.folder.glob(own), *self._files.folder.glob(f"*/{own}")]:
                remove(stale)
            self._files.append({self._new_name(): self._opening()})
        run_info.link = command_line(
            "tensorboard", "--logdir", shown(self._files.folder) if self.log_dir else self._files.folder
        )

    def still_has(self, run_info: RunInfo) -> bool:
        return self._files_of(run_info).is_whole()

    def _files_of(self, run_info: RunInfo) -> AppendedFiles:
        """Other files lie in a `log_dir` too, so only names of this run's are accepted from the saved state."""
        files = AppendedFiles(run_info, self.log_dir or "tensorboard")
        if self.log_dir and not all(name.endswith(self._suffix(run_info)) for name in files.sizes):
            files.sizes.clear()
            raise StartOver
        return files

    def _suffix(self, run_info: RunInfo) -> str:
        if self.log_dir is None:
            return ".unilog"
        run = f"{run_info.id} {run_info.start_time}".encode()
        return f".{hashlib.sha256(run).hexdigest()[:10]}.unilog"

    def _new_name(self) -> str:
        return f"{_PREFIX}{time.time():.6f}{self._suffix(self._info)}"

    def write(self, records: Sequence[Record]) -> None:
        self._files.check()
        self._files.append(self._render(next(iter(self._files.sizes)), records))

    def replace(self, batches: Iterable[Sequence[Record]]) -> None:
        name = self._new_name()  # a running TensorBoard would go on reading the old file under an old name
        rendered = (self._render(name, records) for records in batches)
        self._files.replace(itertools.chain([{name: self._opening()}], rendered))

    def truncate(self, state: Mapping[str, Any]) -> None:
        """What stands is copied to a new name, as in `replace`."""
        files = self._files
        files.check()
        old = next(iter(files.sizes))
        new = self._new_name()
        folders = {posixpath.dirname(name): size for name, size in state["sizes"].items()}
        files.replace(
            {posixpath.join(folder, new): piece}
            for folder, size in folders.items()
            for piece in files.beginning(posixpath.join(folder, old), size)
        )

    def _opening(self) -> bytes:
        return _event(wall_time=self._info.start_time, file_version="brain.Event:2")

    def _render(self, file: str, records: Sequence[Record]) -> dict[str, bytes]:
        """What to add to `file`, and to its namesakes in subfolders."""
        self._info.state["lines"] = self._info.state.get("lines", {}) | self._lines  # for a later attempt's rewind
        frames = defaultdict(list)
        for record in records:
            for path, values in self._values(file, record).items():
                frames[path].append(_event(wall_time=record.time, step=record.step, summary={"value": values}))
        return {path: b"".join(added) for path, added in frames.items()}

    def _values(self, file: str, record: Record) -> dict[str, list[dict[str, object]]]:
        values: dict[str, list[dict[str, object]]] = defaultdict(list)
        numbers, objects = split(record)
        lines: dict[str, _Line] = self._info.state["lines"]
        for name, number in numbers.items():
            if line := lines.get(name):
                values[f"{line['folder']}/{file}"].append({"tag": line["chart"], "simple_value": number})
            else:
                values[file].append({"tag": self._tag(name, "scalar"), "simple_value": number})
        for name, value in objects.items():
            if isinstance(value, HParams):
                self._write_hparams(value)
            elif isinstance(value, Text) and self.markdown:
                values[file].append({"tag": f"{name}/text_summary", **_text(value.text).fields})
            else:
                for series, content in _contents(name, value).items():
                    values[file].append({"tag": self._tag(series, content.plugin), **content.fields})
        return values

    def _tag(self, name: str, plugin: str) -> str:
        """A tag belongs to the first kind written under it."""
        first = self._info.state.setdefault("kinds", {}).setdefault(name, plugin)
        return name if first == plugin else f"{name} ({plugin})"

    def _write_hparams(self, hparams: HParams) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        values = {name: "None" if value is None else value for name, value in hparams.values.items()}
        summary = hparams_pb(values, trial_id=self._info.id, start_time_secs=self._info.start_time)
        data = self._opening() + _event(wall_time=self._info.start_time, summary=summary)
        write_whole(self._files.folder / _HPARAMS, data)


class _Line(TypedDict):
    chart: str
    folder: str


@dataclass(frozen=True)
class _Content:
    """The fields of a summary value, and the dashboard that shows them."""

    plugin: str
    fields: dict[str, object]


def _contents(name: str, value: Value) -> dict[str, _Content]:
    if not isinstance(value, PRCurve):
        return {name: _content(value)}
    tally = value.tally()
    thresholds = np.array(tally.thresholds)
    if len(tally.classes) > _CURVES or tally.counts[..., (thresholds < 0) | (thresholds > 1)].any():
        return {series: _content(form) for series, form in plainer(name, value, PLAIN_KINDS).items()}
    even = np.linspace(0, 1, 201 if tally.thresholds == THRESHOLDS else sum(0 <= one <= 1 for one in thresholds))
    totals = tally.counts[..., ::-1].cumsum(-1)[..., ::-1]
    totals = np.pad(totals, [(0, 0), (0, 0), (0, 1)])[..., np.searchsorted(thresholds, even - 1e-6)]
    names = [name] if len(totals) == 1 else [f"{name}/{one}" for one in tally.classes]
    return {series: _pr_curve(*counts) for series, counts in zip(names, totals, strict=True)}


def _pr_curve(hits: Array, misses: Array) -> _Content:
    """From the true and the false positives at even thresholds from 0 to 1, which are all that TensorBoard knows."""
    from tensorboard.plugins.pr_curve.plugin_data_pb2 import PrCurvePluginData

    precision, recall = hits / np.maximum(hits + misses, 1), hits / max(hits[0], 1)
    rows = np.stack([hits, misses, misses[0] - misses, hits[0] - hits, precision, recall])
    shape = {"dim": [{"size": size} for size in rows.shape]}
    tensor = {"dtype": "DT_FLOAT", "tensor_shape": shape, "float_val": rows.ravel().tolist()}
    return _tensor("pr_curves", tensor, PrCurvePluginData(num_thresholds=len(hits)).SerializeToString())


def _content(value: Value) -> _Content:
    if isinstance(value, Image):
        image = {"height": value.height, "width": value.width, "encoded_image_string": value.data}
        return _Content("image", {"image": image})
    if isinstance(value, Video) and value.suffix == ".gif":
        return _Content("image", {"image": {"encoded_image_string": value.data}})
    if isinstance(value, Audio):
        audio = {"sample_rate": value.sample_rate, "content_type": "audio/wav", "encoded_audio_string": value.data}
        return _Content("audio", {"audio": audio})
    if isinstance(value, Histogram):  # as a tensor, since readers move the outer edges of a HistogramProto
        rows = np.column_stack([value.edges[:-1], value.edges[1:], value.counts])
        shape = {"dim": [{"size": size} for size in rows.shape]}
        return _tensor("histograms", {"dtype": "DT_DOUBLE", "tensor_shape": shape, "double_val": rows.ravel().tolist()})
    return _text(as_text(value) if isinstance(value, Table) else as_code(as_text(value)))


def _text(markdown: str) -> _Content:
    return _tensor("text", {"dtype": "DT_STRING", "string_val": [markdown.encode()]})


def _tensor(plugin: str, tensor: dict[str, object], settings: bytes = b"") -> _Content:
    return _Content(
        plugin, {"metadata": {"plugin_data": {"plugin_name": plugin, "content": settings}}, "tensor": tensor}
    )


def _event(**fields: object) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event

    return frame(Event(**fields).SerializeToString())


def frame(event: bytes) -> bytes:
    """One event in the TFRecord framing. TensorBoard's own writer would add a thread and hide its errors."""
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    length = struct.pack("<Q", len(event))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, event))
