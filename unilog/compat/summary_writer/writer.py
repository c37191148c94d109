"""`SummaryWriter`, with the signatures of torch's."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import Self

from unilog.backends import TensorBoard
from unilog.compat import torch_media
from unilog.compat.summary_writer import log_dir as folders
from unilog.driver import StandIn, StandInDriver, guarded
from unilog.loggables import PRCurve, Text
from unilog.loggables.histograms.kind import counted
from unilog.run.api import Run
from unilog.run.options import chosen_backends, is_disabled
from unilog.util import remote
from unilog.util.addresses import is_mirrored, path_of

if TYPE_CHECKING:
    _TorchWriter = object
else:
    try:  # public code asks `isinstance`, and skips its pictures otherwise
        from torch.utils.tensorboard import SummaryWriter as _TorchWriter
    except ImportError:
        _TorchWriter = object


def _tensorboard_only(name: str) -> Callable[..., None]:
    """torch's own method `name`, which writes into `log_dir` at once."""
    method = getattr(_TorchWriter, name, None)

    def call(self: SummaryWriter, /, *args: object, **kwargs: object) -> None:
        if method is None:
            self.driver.notices.problem(name, f"{name} is not kept. It needs: pip install torch tensorboard")
        elif self.driver.is_heard and not self.driver.is_disabled:
            method(self, *args, **kwargs)
            self._tell_others(f"what {name} gives")

    call.__name__ = name
    return guarded(functools.wraps(method or call)(call))


class SummaryWriter(StandIn, _TorchWriter):
    """Stands in for ``torch.utils.tensorboard.SummaryWriter``. Tags and steps are kept exactly as they are given.

    `backends` defaults to ``UNILOG_BACKENDS``, else TensorBoard, whose event files lie in `log_dir`. Further options
    are those of `unilog.start`. With `purge_step`, the latest run in `log_dir` goes on from there.
    """

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, comment: str = "", purge_step: int | None = None,
        max_queue: int = 10, flush_secs: float = 120, filename_suffix: str = "", *, backends: object = None,
        **options: Any,
    ) -> None:  # fmt: skip
        log_dir = log_dir or folders.default_folder(comment)
        folder = path_of(log_dir)
        if is_mirrored(folder) and not is_disabled():
            remote.check_usable(folder, remote.PATIENCE)
        folder.mkdir(parents=True, exist_ok=True)
        aimed = [folders.aimed_at(folder, backend) for backend in chosen_backends(backends, "tensorboard")]
        self._begin(folders.start_run(folder, aimed, options, purge_step), log_dir)

    @classmethod
    def wrapping(cls, run: Run, log_dir: str | os.PathLike[str] | None = None) -> Self:
        """A writer into a run that someone else drives and closes. A call without a step lands on the run's own."""
        writer = cls.__new__(cls)
        cls._begin(writer, StandInDriver(run), log_dir)
        return writer

    def _begin(self, driver: StandInDriver, log_dir: str | os.PathLike[str] | None) -> None:
        self.driver = driver
        self._log_dir = log_dir
        self._folder = path_of(log_dir) if log_dir else None
        self._hparams: dict[str, object] = {}
        self._file_writer: object = None
        self._closed = False

    @property
    def run(self) -> Run:
        """The run that is written."""
        return self.driver.run

    @property
    def log_dir(self) -> str | os.PathLike[str]:
        """Where the event files lie."""
        return self._log_dir or str(self.run.dir / "tensorboard")

    def get_logdir(self) -> str | os.PathLike[str]:
        """Where the event files lie."""
        return self.log_dir

    def _record(self, values: Mapping[str, object], step: object, walltime: float | None) -> None:
        if self._closed and self.driver.owns:
            self._closed = False
            self.driver = self.driver.reopened()
        self.driver.record(values, 0 if step is None and self.driver.owns else step, walltime)

    @guarded
    def add_scalar(
        self, tag: str, scalar_value: object, global_step: object = None, walltime: float | None = None,
        new_style: bool = False, double_precision: bool = False,
    ) -> None:  # fmt: skip
        """Log a number, or a tensor that holds one, without waiting for its device."""
        self._record({tag: _number(scalar_value)}, global_step, walltime)

    @guarded
    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, object], global_step: object = None,
        walltime: float | None = None,
    ) -> None:  # fmt: skip
        """Log the series ``<main_tag>/<key>``, which TensorBoard draws in one chart."""
        values = {}
        for key, value in tag_scalar_dict.items():
            values[f"{main_tag}/{key}"] = _number(value)
            for backend in self.driver.backends:
                if isinstance(backend, TensorBoard) and backend.log_dir is not None:
                    backend.share_chart(f"{main_tag}/{key}", main_tag, str(key))
        self._record(values, global_step, walltime)

    @guarded
    def add_hparams(
        self, hparam_dict: Mapping[str, object], metric_dict: Mapping[str, object],
        hparam_domain_discrete: object = None, run_name: str | None = None, global_step: object = None,
    ) -> None:  # fmt: skip
        """Log the run's hyperparameters and results. Other values for the same names are a trial in TensorBoard."""
        if any(repr(self._hparams.get(name, value)) != repr(value) for name, value in hparam_dict.items()):
            self._add_trial(hparam_dict, metric_dict, hparam_domain_discrete, run_name, global_step)
            return
        self._hparams.update(hparam_dict)
        self._record({name: _number(value) for name, value in metric_dict.items()}, global_step, None)
        self.run.log_hparams(hparam_dict)

    @guarded
    def add_text(self, tag: str, text_string: str, global_step: object = None, walltime: float | None = None) -> None:
        """Log text, which TensorBoard renders as Markdown."""
        self._record({tag: Text(text_string)}, global_step, walltime)

    @guarded
    def add_histogram(
        self, tag: str, values: object, global_step: object = None, bins: object = "tensorflow",
        walltime: float | None = None, max_bins: int | None = None,
    ) -> None:  # fmt: skip
        """Log the distribution of `values`."""
        self._record({tag: torch_media.histogram(values, bins, max_bins)}, global_step, walltime)

    @guarded
    def add_histogram_raw(
        self, tag: str, min: float, max: float, num: int, sum: float, sum_squares: float,
        bucket_limits: Sequence[float], bucket_counts: Sequence[float], global_step: object = None,
        walltime: float | None = None,
    ) -> None:  # fmt: skip
        """Log a histogram that is counted already. `bucket_limits` are the upper edges."""
        edges = np.clip([float(min), *map(float, bucket_limits)], float(min), float(max))
        mean = float(sum / num)
        std = math.sqrt(abs(float(sum_squares / num) - mean**2))
        histogram = counted(edges, bucket_counts, min=float(min), max=float(max), mean=mean, std=std)
        self._record({tag: histogram}, global_step, walltime)

    @guarded
    def add_image(
        self, tag: str, img_tensor: object, global_step: object = None, walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:  # fmt: skip
        """Log a picture. Values that are not uint8 are multiplied by 255 and clipped."""
        self._record({tag: torch_media.image(img_tensor, dataformats)}, global_step, walltime)

    @guarded
    def add_images(
        self, tag: str, img_tensor: object, global_step: object = None, walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:  # fmt: skip
        """Log a batch as one picture, in rows of eight."""
        self._record({tag: torch_media.image(img_tensor, dataformats)}, global_step, walltime)

    @guarded
    def add_image_with_boxes(
        self, tag: str, img_tensor: object, box_tensor: object, global_step: object = None,
        walltime: float | None = None, rescale: float = 1, dataformats: str = "CHW",
        labels: str | Sequence[str] | None = None,
    ) -> None:  # fmt: skip
        """Log a picture with red boxes on it."""
        names = [labels] if isinstance(labels, str) else list(labels or ())
        picture = torch_media.image_with_boxes(img_tensor, dataformats, box_tensor, names, rescale)
        self._record({tag: picture}, global_step, walltime)

    @guarded
    def add_figure(
        self, tag: str, figure: object, global_step: object = None, close: bool = True, walltime: float | None = None
    ) -> None:
        """Log a matplotlib figure, or a list of them."""
        self._record({tag: torch_media.figures(figure, close)}, global_step, walltime)

    @guarded
    def add_video(
        self, tag: str, vid_tensor: object, global_step: object = None, fps: float = 4, walltime: float | None = None
    ) -> None:
        """Log clips in the layout NTCHW, side by side."""
        self._record({tag: torch_media.video(vid_tensor, fps)}, global_step, walltime)

    @guarded
    def add_audio(
        self, tag: str, snd_tensor: object, global_step: object = None, sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:  # fmt: skip
        """Log a sound, clipped to -1..1."""
        self._record({tag: torch_media.audio(snd_tensor, sample_rate)}, global_step, walltime)

    @guarded
    def add_pr_curve(
        self, tag: str, labels: object, predictions: object, global_step: object = None, num_thresholds: int = 127,
        weights: object = None, walltime: float | None = None,
    ) -> None:  # fmt: skip
        """Log a `PRCurve`, at TensorBoard's thresholds. Weights are rounded once they are added up."""
        self._record({tag: torch_media.pr_curve(labels, predictions, num_thresholds, weights)}, global_step, walltime)

    @guarded
    def add_pr_curve_raw(
        self, tag: str, true_positive_counts: Any, false_positive_counts: Any, true_negative_counts: object,
        false_negative_counts: object, precision: object, recall: object, global_step: object = None,
        num_thresholds: int = 127, weights: object = None, walltime: float | None = None,
    ) -> None:  # fmt: skip
        """Log a `PRCurve` that is counted already. The first two counts determine the rest."""
        thresholds = np.linspace(0, 1, len(true_positive_counts))
        curve = PRCurve.of_totals(thresholds, true_positive_counts, false_positive_counts)
        self._record({tag: curve}, global_step, walltime)

    add_custom_scalars = _tensorboard_only("add_custom_scalars")
    add_custom_scalars_marginchart = _tensorboard_only("add_custom_scalars_marginchart")
    add_custom_scalars_multilinechart = _tensorboard_only("add_custom_scalars_multilinechart")
    add_embedding = _tensorboard_only("add_embedding")
    add_graph = _tensorboard_only("add_graph")
    add_mesh = _tensorboard_only("add_mesh")
    add_onnx_graph = _tensorboard_only("add_onnx_graph")
    add_tensor = _tensorboard_only("add_tensor")
    _add_trial = _tensorboard_only("add_hparams")

    def _tell_others(self, what: str) -> None:
        if not all(isinstance(backend, TensorBoard) for backend in self.driver.backends):
            self.driver.notices.warn(
                ("tensorboard only", what),
                f"Only TensorBoard can show {what}, so others skip it. Run: tensorboard --logdir {self.log_dir}",
            )

    def _get_file_writer(self) -> object:
        """The name is torch's, whose methods write through it."""
        if self._file_writer is None:
            from torch.utils.tensorboard import FileWriter

            writer = FileWriter.__new__(FileWriter)
            writer.event_writer = folders.DirectEvents(self._folder or Path(self.log_dir))
            self._file_writer = writer
        return self._file_writer

    @property
    def file_writer(self) -> object:
        """torch's FileWriter, for events of your own. They reach only TensorBoard."""
        self._tell_others("what is written through file_writer")
        return self._get_file_writer()

    @property
    def all_writers(self) -> dict[str, object]:
        """`file_writer`, by its folder."""
        return {str(self.log_dir): self.file_writer}

    @guarded
    def flush(self) -> None:
        """Send what has been logged. Frequent calls are thinned out: values go out within seconds anyway."""
        self.driver.flush()

    def close(self) -> None:
        """End the run. A later call continues it."""
        self._closed = True
        self.driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


def _number(value: object) -> object:
    if value is None or isinstance(value, Mapping):
        raise TypeError(f"it takes a number, not {type(value).__name__}")
    return float(value) if isinstance(value, str) else value
