"""TensorBoard event files, under ``<run.dir>/tensorboard``. Neither torch nor TensorFlow is imported."""

from __future__ import annotations

import itertools
import struct
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from unilog.backends.base import Backend, RunInfo, Traits
from unilog.backends.fallbacks import as_code, as_markdown, as_pointer
from unilog.backends.files import Ledger
from unilog.backends.mixins import Addressed, PerRun, Rewritable
from unilog.loggables import Audio, Blob, Histogram, HParams, Image, Record, Table, Text, Video
from unilog.loggables.record import split
from unilog.util.paths import write_whole

# Readers keep only a run's first hparams event, so the whole set lives in a file of its own that sorts first.
_HPARAMS = "events.out.tfevents.0000000000.hparams"


class TensorBoard(Backend, PerRun, Addressed, Rewritable):
    """Writes event files for ``tensorboard --logdir runs``."""

    traits = Traits(sdk="tensorboard", never_hangs=True)
    _info: RunInfo
    _ledger: Ledger

    def open(self, run_info: RunInfo) -> None:
        self._info = run_info
        self._ledger = Ledger(run_info, "tensorboard")
        self._ledger.check()
        if not self._ledger.sizes:
            for stale in self._ledger.folder.glob("events.out.tfevents.*.unilog"):
                stale.unlink()
            self._ledger.append({_new_name(): self._opening()})
        run_info.link = f"tensorboard --logdir {self._ledger.folder}"

    def still_has(self, run_info: RunInfo) -> bool:
        return Ledger(run_info, "tensorboard").is_whole()

    def write(self, records: Sequence[Record]) -> None:
        self._ledger.check()
        self._ledger.append({next(iter(self._ledger.sizes)): self._render(records)})

    def replace(self, batches: Iterable[Sequence[Record]]) -> None:
        name = _new_name()  # a running TensorBoard would go on reading the old file under an old name
        self._ledger.replace({name: data} for data in itertools.chain([self._opening()], map(self._render, batches)))

    def _opening(self) -> bytes:
        return _frame(wall_time=self._info.start_time, file_version="brain.Event:2")

    def _render(self, records: Sequence[Record]) -> bytes:
        frames = []
        for record in records:
            numbers, objects = split(record)
            values: list[dict[str, object]] = [
                {"tag": self._tag(name, "scalar"), "simple_value": value} for name, value in numbers.items()
            ]
            for name, value in objects.items():
                if isinstance(value, HParams):
                    self._write_hparams(value)
                else:
                    content = _content(value)
                    values.append({"tag": self._tag(name, content.plugin), **content.fields})
            if values:
                frames.append(_frame(wall_time=record.time, step=record.step, summary={"value": values}))
        return b"".join(frames)

    def _tag(self, name: str, plugin: str) -> str:
        """A tag belongs to the first kind written under it."""
        first = self._info.state.setdefault("kinds", {}).setdefault(name, plugin)
        return name if first == plugin else f"{name} ({plugin})"

    def _write_hparams(self, hparams: HParams) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        values = {name: "None" if value is None else value for name, value in hparams.values.items()}
        summary = hparams_pb(values, trial_id=self._info.id, start_time_secs=self._info.start_time)
        data = self._opening() + _frame(wall_time=self._info.start_time, summary=summary)
        write_whole(self._ledger.folder / _HPARAMS, data)


def _new_name() -> str:
    return f"events.out.tfevents.{time.time():.6f}.unilog"


@dataclass(frozen=True)
class _Content:
    """The fields of a summary value, and the dashboard that shows them."""

    plugin: str
    fields: dict[str, object]


def _content(value: Histogram | Table | Text | Blob) -> _Content:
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
    if isinstance(value, Table):
        text = as_markdown(value)
    else:
        text = as_code(value.text if isinstance(value, Text) else as_pointer(value))
    return _tensor("text", {"dtype": "DT_STRING", "string_val": [text.encode()]})


def _tensor(plugin: str, tensor: dict[str, object]) -> _Content:
    return _Content(plugin, {"metadata": {"plugin_data": {"plugin_name": plugin}}, "tensor": tensor})


def _frame(**event: object) -> bytes:
    """One event in the TFRecord framing. TensorBoard's own writer would add a thread and hide its errors."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    data = Event(**event).SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))
