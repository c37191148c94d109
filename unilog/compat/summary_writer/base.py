"""What torch's and tensorboardX's `SummaryWriter` have in common, with the signatures of torch's."""

from __future__ import annotations

import functools
import logging
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from typing_extensions import Self

from unilog.backends import TensorBoard
from unilog.backends.configured import chosen_backends
from unilog.compat import torch_media
from unilog.compat.summary_writer import log_dir as folders
from unilog.driver import Member, StandIn, StandInDriver, guarded
from unilog.loggables import PRCurve, Text
from unilog.loggables.histograms.kind import counted
from unilog.run.api import Run
from unilog.run.options import is_disabled
from unilog.util import remote
from unilog.util.addresses import is_mirrored, path_of
from unilog.util.notices import describe, tell

Location = str | os.PathLike[str]


def tensorboard_only(original: type, name: str) -> Callable[..., None]:
    """The `original` class's own method `name`, which writes into `log_dir` at once."""
    method = getattr(original, name, None)

    def call(self: WriterBase, /, *args: object, **kwargs: object) -> None:
        if method is None:
            self.driver.notices.problem(name, f"{name} is not kept. It needs: pip install torch tensorboard")
        elif self.driver.is_heard and not self.driver.is_disabled:
            self.giving = f"what {name} gives"
            try:
                method(self, *args, **kwargs)
                self.tell_others()
            finally:
                self.giving = WriterBase.giving

    call.__name__ = name
    return guarded(functools.wraps(method or call)(call))


class WriterBase(StandIn):
    """A writer's methods. A subclass adds those that only TensorBoard can serve."""

    giving = "what is written through file_writer"
    """What the events that now go past the journal are called."""
    _driver: StandInDriver | None
    add_trial: Callable[..., None]

    def _prepare(self, log_dir: Location, purge_step: int | None, backends: object, options: Mapping[str, Any]) -> None:
        """A writer with no options of ours opens its run at the first call, since another stand-in may yet name it."""
        folder = path_of(log_dir)
        if is_mirrored(folder) and not is_disabled():
            remote.check_usable(folder, remote.PATIENCE)
        folder.mkdir(parents=True, exist_ok=True)
        aimed = [folders.aimed_at(folder, backend) for backend in chosen_backends(backends, "tensorboard")]
        self._begin(None, log_dir)
        self.purge_step = purge_step
        self._start = functools.partial(folders.start_run, folder, aimed, options)
        if backends is not None or options or purge_step is not None:
            self._driver = self._start(purge_step)

    @classmethod
    def wrapping(cls, run: Run, log_dir: Location | None = None) -> Self:
        """A writer into a run that someone else drives and closes. A call without a step lands on the run's own."""
        writer = object.__new__(cls)
        cls._begin(writer, StandInDriver(run), log_dir)
        return writer

    def _begin(self, driver: StandInDriver | None, log_dir: Location | None) -> None:
        self._driver = driver
        self._log_dir = log_dir
        self._folder = path_of(log_dir) if log_dir else None
        self._hparams: dict[str, object] = {}
        self._last_steps: dict[str, object] = {}
        self._file_writer: object = None
        self._closed = False
        self._opening = threading.RLock()

    def __getstate__(self) -> dict[str, object]:
        """A copy writes a run of its own into the same folder, as the libraries' would write a file of its own."""
        driver = None if self._driver is None or self._driver.owns else self._driver
        return {**vars(self), "_driver": driver, "_file_writer": None, "_opening": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _opening=threading.RLock())

    @property
    def driver(self) -> StandInDriver:
        if self._driver is None:
            with self._opening:
                self._driver = self._driver or self._started()
        return self._driver

    def _started(self) -> StandInDriver:
        try:
            return self._start(None)
        except (OSError, ValueError, ImportError) as error:
            tell(logging.WARNING, f"Nothing that is written to {self.log_dir} is kept. {describe(error)}")
            return self._keep_nothing()

    def _keep_nothing(self) -> StandInDriver:
        self._driver = StandInDriver.start(Member("tensorboard"), [], {}, disabled=True)
        return self._driver

    @property
    def run(self) -> Run:
        """The run that is written."""
        return self.driver.run

    @property
    def log_dir(self) -> Location:
        """Where the event files lie."""
        return self._log_dir or str(self.run.dir / "tensorboard")

    @log_dir.setter
    def log_dir(self, log_dir: Location) -> None:
        self._log_dir = log_dir

    def get_logdir(self) -> Location:
        """Where the event files lie."""
        return self.log_dir

    def _open_driver(self) -> StandInDriver:
        """After `close` the run is continued. If another stand-in has ended it, the writer goes on in the next."""
        if self.driver.has_left:
            with self._opening:
                if self.driver.has_left:
                    self._driver = self.driver.reopened() if self._closed else self._started()
        self._closed = False
        return self.driver

    def _record(self, values: Mapping[str, object], step: object, walltime: float | None) -> None:
        driver = self._open_driver()
        driver.record(values, 0 if step is None and driver.owns else step, walltime)
        for name in values:
            self._last_steps[name] = step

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
            self.add_trial(hparam_dict, metric_dict, hparam_domain_discrete, run_name, global_step)
            return
        self._hparams.update(hparam_dict)
        for name, value in metric_dict.items():  # a result is no point of the curve that has its name
            is_curve = global_step is None and self._last_steps.get(name) is not None
            step = self._last_steps[name] if is_curve else global_step
            self._record({f"summary/{name}" if is_curve else name: _number(value)}, step, None)
        self._log_hparams(hparam_dict)

    def _log_hparams(self, hparams: Mapping[str, object]) -> None:
        self._open_driver().run.log_hparams(hparams)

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

    def tell_others(self) -> None:
        """Say once that the other backends lack what is being given."""
        if not all(isinstance(backend, TensorBoard) for backend in self.driver.backends):
            self.driver.notices.warn(
                ("tensorboard only", self.giving),
                f"Only TensorBoard can show {self.giving}, so others skip it. Run: tensorboard --logdir {self.log_dir}",
            )

    def _new_file_writer(self) -> Any:
        """An instance of the library's FileWriter that has not been set up."""
        raise NotImplementedError

    def _get_file_writer(self) -> object:
        """The name is the libraries', whose methods write through it."""
        if self._file_writer is None:
            writer = self._new_file_writer()
            folder = self._folder or Path(self.log_dir)
            writer.event_writer = folders.PassingEvents(folder, self._log_hparams, self.tell_others)
            self._file_writer = writer
        return self._file_writer

    @property
    def file_writer(self) -> object:
        """The library's FileWriter, for events of your own. They reach only TensorBoard. None once it is closed."""
        return None if self._closed and self._file_writer is None else self._get_file_writer()

    @property
    def all_writers(self) -> dict[str, object] | None:
        """`file_writer`, by its folder."""
        return None if (writer := self.file_writer) is None else {str(self.log_dir): writer}

    def flush(self) -> None:
        """Send what has been logged. Frequent calls are thinned out: values go out within seconds anyway."""
        if self._driver is not None:
            self._flush()

    @guarded
    def _flush(self) -> None:
        self.driver.flush()

    def close(self) -> None:
        """End the run. A later call continues it."""
        self._file_writer = None
        if self._driver is None or (self._driver.owns and not self._driver.has_left):
            self._closed = True
        if self._driver is not None:
            self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


def _number(value: object) -> object:
    if value is None or isinstance(value, Mapping):
        raise TypeError(f"it takes a number, not {type(value).__name__}")
    return float(value) if isinstance(value, str) else value
