"""Rerun recordings, under ``<run.dir>/rerun`` or in a running viewer."""

from __future__ import annotations

import hashlib
import importlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from unilog.backends.base import CADENCES, PLAIN_KINDS, Backend, RunInfo, Traits
from unilog.backends.fallbacks import as_text
from unilog.backends.mixins import Addressed, PerRun, Restorable
from unilog.backends.replacing import SUPERSEDED, Replaceable, TakenBack, superseded_name
from unilog.loggables import Artifact, Histogram, HParams, Image, Loggable, Record, Table, Video
from unilog.loggables.record import split
from unilog.util.paths import inside
from unilog.util.processes import command_line
from unilog.util.text import rename

if TYPE_CHECKING:
    import rerun as rr

_PAUSE = 0.5  # seconds between two clips


@dataclass(frozen=True, slots=True)
class _Point:
    record: Record
    value: float


class Rerun(Backend, PerRun, Addressed, Restorable, Replaceable):
    """Writes an ``.rrd`` file. With `viewer` (True, or its URL), sends to a running viewer instead."""

    viewer: bool | str = False

    kinds = (*PLAIN_KINDS, Artifact)
    traits = Traits(sdk="rerun", package="rerun-sdk", never_hangs=True)
    _stream: rr.RecordingStream
    _info: RunInfo

    def enter(self, run_info: RunInfo, flush: Callable[[], None]) -> None:
        importlib.import_module("rerun")  # registers an exit hook, after which data is dropped silently

    def destination(self) -> str:
        return f"viewer {self.viewer}" if self.viewer else ""

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in super().stored().items() if key in {*CADENCES, "on_rewind"}}

    def open(self, run_info: RunInfo) -> None:
        import rerun as rr

        application = rename(run_info.project, r"[^A-Za-z0-9_.-]", 100)
        run_info.tracker_id = _recording_id(run_info)
        stream = rr.RecordingStream(application, recording_id=run_info.tracker_id)
        if self.viewer:
            stream.connect_grpc(None if self.viewer is True else self.viewer)
            run_info.link = "the running Rerun viewer"
        else:
            folder = inside(run_info.dir, "rerun")
            folder.mkdir(exist_ok=True)
            stream.save(folder / f"{time.time():.3f}.rrd")  # saving overwrites, so each process has its own file
            run_info.link = command_line("rerun", folder) + "/*.rrd"
        stream.send_recording_name(run_info.name)
        self._stream = stream
        self._info = run_info

    def write(self, records: Sequence[Record]) -> None:
        self._flush()  # an outage shows here, before anything is queued a second time
        series: dict[str, list[_Point]] = defaultdict(list)
        for record in records:
            numbers, objects = split(record)
            for name, number in numbers.items():
                series[name].append(_Point(record, number))
            for name, value in objects.items():
                self._log(record, name, value)
        for name, points in series.items():
            self._send_points(name, points)
        self._flush()

    def _send_points(self, name: str, points: Sequence[_Point]) -> None:
        import rerun as rr

        timelines = [
            rr.TimeColumn("step", sequence=[point.record.step for point in points]),
            rr.TimeColumn("epoch", sequence=[point.record.epoch for point in points]),
            rr.TimeColumn("time", timestamp=np.array([point.record.time for point in points])),
        ]
        values = rr.Scalars.columns(scalars=[point.value for point in points])
        self._stream.send_columns(_path(name), timelines, values)

    def _log(self, record: Record, name: str, value: Loggable) -> None:
        stream = self._stream
        stream.reset_time()
        stream.set_time("step", sequence=record.step)
        stream.set_time("epoch", sequence=record.epoch)
        stream.set_time("time", timestamp=record.time)
        if not (isinstance(value, Video) and value.suffix == ".mp4" and self._log_clip(name, value)):
            stream.log(_path(name), _archetype(value))

    def _log_clip(self, name: str, video: Video) -> bool:
        """A step shows the clip's first frame, and a name's clips play in turn on the timeline ``clip``.

        Returns False for a file in which Rerun finds no frames.
        """
        import rerun as rr

        asset = rr.AssetVideo(contents=video.data, media_type="video/mp4")
        try:
            frames = asset.read_frame_timestamps_nanos()
        except RuntimeError:
            return False
        if not len(frames):
            return False
        ends = self._info.state.setdefault("clips", {})
        times = ends.get(name, 0.0) + (frames - frames[0]) * 1e-9
        self._stream.set_time("clip", duration=times[0])
        self._stream.log(_path(name), asset, rr.VideoFrameReference(nanoseconds=int(frames[0])))
        references = rr.VideoFrameReference.columns_nanos(frames)
        self._stream.send_columns(_path(name), [rr.TimeColumn("clip", duration=times)], references)
        ends[name] = float(times[-1]) + _PAUSE
        return True

    def close(self, status: str) -> None:
        import rerun as rr

        self._stream.send_property("run", rr.AnyValues(status=status))
        self._flush()
        self._stream.disconnect()

    def read(self, run: str) -> Sequence[Record]:
        """A recording holds only what this journal gave it."""
        return ()

    def start_successor(self) -> None:
        import rerun as rr

        info = self._info
        old = _recording_id(info)
        new = hashlib.sha256(f"{old} replaced".encode()).hexdigest()[:32]
        self._stream.send_recording_name(superseded_name(info.name))
        self._stream.send_property("succession", rr.AnyValues(replaced_by=new, superseded=True))
        self._flush()
        self._stream.disconnect()
        for path in () if self.viewer else list(info.dir.glob("rerun/*.rrd")):
            inside(path.parent, SUPERSEDED).mkdir(exist_ok=True)
            path.replace(path.parent / SUPERSEDED / path.name)
        info.state.clear()
        info.state["recording"] = new
        self.open(info)

    def hand_over(self, old: str, taken: TakenBack, names: Sequence[str] | None) -> None:
        import rerun as rr

        self._stream.send_property("succession", rr.AnyValues(replaces=old))

    def _flush(self) -> None:
        self._stream.flush(timeout_sec=self._info.timeout)


def _recording_id(info: RunInfo) -> str:
    """A viewer merges all that has one id, so two runs of the same `id` differ by their start."""
    name = f"{info.project}/{info.id}"
    if not any(info.dir.glob("rerun/*.rrd")):  # files with no state beside them have the id without the start
        name += f"/{info.start_time:.3f}"
    return str(info.state.setdefault("recording", hashlib.sha256(name.encode()).hexdigest()[:32]))


def _path(name: str) -> str:
    import rerun as rr

    # Rerun drops empty parts of a path, and reserves those that start with two underscores.
    return str(rr.new_entity_path(rename(name, r"^/|^__|/$|(?<=/)/", 2_000, "-").split("/")))


def _archetype(value: Loggable) -> rr.AsComponents:
    import rerun as rr

    if isinstance(value, Histogram):
        edges = np.array(value.edges)
        return rr.BarChart(np.array(value.counts), abscissa=edges[:-1], widths=np.diff(edges))
    if isinstance(value, Image):
        return rr.EncodedImage(contents=value.data, media_type="image/png")
    if isinstance(value, HParams | Table):
        return rr.TextDocument(as_text(value), media_type="text/markdown" if isinstance(value, Table) else "text/plain")
    return rr.TextLog(as_text(value))
