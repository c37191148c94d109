"""Rerun recordings, under ``<run.dir>/rerun`` or in a running viewer."""

from __future__ import annotations

import hashlib
import importlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unilog.backends.base import CADENCES, Backend, RunInfo, Traits
from unilog.backends.fallbacks import as_markdown, as_pointer
from unilog.backends.mixins import Addressed, PerRun, Restorable
from unilog.loggables import Histogram, HParams, Image, Record, Table, Text, Video
from unilog.loggables.record import split
from unilog.util.paths import inside
from unilog.util.text import rename


class Rerun(Backend, PerRun, Addressed, Restorable):
    """Writes an ``.rrd`` file. With `viewer` (True, or its URL), sends to a running viewer instead."""

    viewer: bool | str = False

    traits = Traits(sdk="rerun", package="rerun-sdk", never_hangs=True)
    _stream: Any = None
    _timeout: float = 30

    def enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        importlib.import_module("rerun")  # registers an exit hook, after which data is dropped silently

    def destination(self) -> str:
        return f"viewer {self.viewer}" if self.viewer else ""

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in super().stored().items() if key in CADENCES}

    def open(self, run_info: RunInfo) -> None:
        import rerun as rr

        recording = hashlib.sha256(f"{run_info.project}/{run_info.id}".encode()).hexdigest()[:32]
        stream = rr.RecordingStream(rename(run_info.project, r"[^A-Za-z0-9_.-]", 100), recording_id=recording)
        if self.viewer:
            stream.connect_grpc(None if self.viewer is True else self.viewer)
            run_info.link = "the running Rerun viewer"
        else:
            folder = inside(run_info.dir, "rerun")
            folder.mkdir(exist_ok=True)
            stream.save(folder / f"{time.time():.3f}.rrd")  # saving overwrites, so each process has its own file
            run_info.link = f"rerun {folder}/*.rrd"
        stream.send_recording_name(run_info.name)
        self._stream, self._timeout = stream, run_info.timeout

    def write(self, records: Sequence[Record]) -> None:
        import rerun as rr

        stream = self._stream
        stream.flush(timeout_sec=self._timeout)  # an outage shows here, before anything is queued a second time
        points: dict[str, list[tuple[int, int, float, float]]] = defaultdict(list)
        for record in records:
            numbers, objects = split(record)
            for name, number in numbers.items():
                points[name].append((record.step, record.epoch, record.time, number))
            for name, value in objects.items():
                stream.set_time("step", sequence=record.step)
                stream.set_time("epoch", sequence=record.epoch)
                stream.set_time("time", timestamp=record.time)
                stream.log(_path(name), _archetype(value))
        for name, rows in points.items():
            steps, epochs, times, values = zip(*rows, strict=True)
            timelines = [
                rr.TimeColumn("step", sequence=steps),
                rr.TimeColumn("epoch", sequence=epochs),
                rr.TimeColumn("time", timestamp=np.array(times)),
            ]
            stream.send_columns(_path(name), timelines, rr.Scalars.columns(scalars=values))
        stream.flush(timeout_sec=self._timeout)

    def close(self, status: str) -> None:
        import rerun as rr

        self._stream.send_property("run", rr.AnyValues(status=status))
        self._stream.flush(timeout_sec=self._timeout)
        self._stream.disconnect()


def _path(name: str) -> str:
    import rerun as rr

    # Rerun drops empty parts of a path, and reserves those that start with two underscores.
    return str(rr.new_entity_path(rename(name, r"^/|^__|/$|(?<=/)/", 2_000, "-").split("/")))


def _archetype(value: Any) -> Any:
    import rerun as rr

    if isinstance(value, Text):
        return rr.TextLog(value.text)
    if isinstance(value, Histogram):
        edges = np.array(value.edges)
        return rr.BarChart(np.array(value.counts), abscissa=edges[:-1], widths=np.diff(edges))
    if isinstance(value, Image):
        return rr.EncodedImage(contents=value.data, media_type="image/png")
    if isinstance(value, Video) and value.suffix == ".mp4":
        return rr.AssetVideo(contents=value.data, media_type="video/mp4")
    if isinstance(value, HParams):
        return rr.TextDocument(json.dumps(value.values, indent=2, ensure_ascii=False), media_type="text/plain")
    if isinstance(value, Table):
        return rr.TextDocument(as_markdown(value), media_type="text/markdown")
    return rr.TextLog(as_pointer(value))
