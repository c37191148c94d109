"""The stand-in for tensorboardX's `SummaryWriter`, where that differs from torch's."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from unilog.compat.summary_writer.base import Location, WriterBase, tensorboard_only
from unilog.compat.summary_writer.log_dir import default_folder
from unilog.driver import guarded
from unilog.loggables import device

if TYPE_CHECKING:
    _Original = object
else:
    from tensorboardX.writer import SummaryWriter as _Original


class SummaryWriter(WriterBase, _Original):
    """Stands in for ``tensorboardX.SummaryWriter``."""

    _comet_logger = None
    _comet_config = {"disabled": True}  # noqa: RUF012 (the library reads these two)
    _usual: tuple[object, float | None] = (None, None)

    def __init__(
        self, logdir: Location | None = None, comment: str = "", purge_step: int | None = None, max_queue: int = 10,
        flush_secs: float = 120, filename_suffix: str = "", write_to_disk: bool = True,
        log_dir: Location | None = None, comet_config: object = None, **_: object,
    ) -> None:  # fmt: skip
        self._charted: set[str] = set()
        self._prepare(logdir or log_dir or default_folder(comment), purge_step, None, {})
        if not write_to_disk:
            self._keep_nothing()

    @property
    def logdir(self) -> Location:
        """Where the event files lie."""
        return self.log_dir

    @contextmanager
    def use_metadata(self, *, global_step: object = None, walltime: float | None = None) -> Iterator[SummaryWriter]:
        """Within this, calls that name no step or time have these."""
        outer = self._usual
        self._usual = (outer[0] if global_step is None else global_step, walltime or outer[1])
        try:
            yield self
        finally:
            self._usual = outer

    def _record(self, values: Mapping[str, object], step: object, walltime: float | None) -> None:
        super()._record(values, self._usual[0] if step is None else step, walltime or self._usual[1])

    def add_scalar(  # type: ignore[override]
        self, tag: str, scalar_value: object, global_step: object = None, walltime: float | None = None,
        display_name: str = "", summary_description: str = "",
    ) -> None:  # fmt: skip
        """Log a number, or a tensor that holds one."""
        super().add_scalar(tag, scalar_value, global_step, walltime)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, object], global_step: object = None,
        walltime: float | None = None,
    ) -> None:  # fmt: skip
        """Log the series ``<main_tag>/<key>``, which TensorBoard draws in one chart."""
        super().add_scalars(main_tag, tag_scalar_dict, global_step, walltime)
        self._charted.update(f"{main_tag}/{key}" for key in tag_scalar_dict)

    @guarded
    def export_scalars_to_json(self, path: Location) -> None:
        """Write the time, step and value of each point that `add_scalars` has logged."""
        history = self.driver.history()
        found = {} if history is None else history.contents.curves()
        curves = {
            f"{self.log_dir}/{name}": list(
                zip(one.times.tolist(), one.steps.tolist(), one.values.tolist(), strict=True)
            )
            for name in sorted(self._charted)
            if (one := found.get(name)) is not None
        }
        Path(path).write_text(json.dumps(curves), encoding="utf-8")

    def add_hparams(  # type: ignore[override]
        self, hparam_dict: Mapping[str, object], metric_dict: Mapping[str, object], name: str | None = None,
        global_step: object = None,
    ) -> None:  # fmt: skip
        """Log the run's hyperparameters and results. Other values for the same names are a trial in TensorBoard."""
        super().add_hparams(hparam_dict, metric_dict, None, name, global_step)

    def add_trial(self, hparams: object, results: object, domains: object, name: object, step: object) -> None:
        self._add_trial(hparams, results, name, step)

    def add_image_with_boxes(  # type: ignore[override]
        self, tag: str, img_tensor: object, box_tensor: object, global_step: object = None,
        walltime: float | None = None, dataformats: str = "CHW", labels: Sequence[str] | None = None, **_: object,
    ) -> None:  # fmt: skip
        """Log a picture with red boxes on it."""
        super().add_image_with_boxes(tag, img_tensor, box_tensor, global_step, walltime, 1, dataformats, labels)

    @guarded
    def add_images(
        self, tag: str, img_tensor: object, global_step: object = None, walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:  # fmt: skip
        """Log a batch, or a list of pictures, as one picture."""
        if isinstance(img_tensor, list):
            img_tensor, dataformats = device.joined(img_tensor), "N" + dataformats.upper().removeprefix("N")
        super().add_images(tag, img_tensor, global_step, walltime, dataformats)

    @guarded
    def add_video(
        self, tag: str, vid_tensor: object, global_step: object = None, fps: float = 4, walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:  # fmt: skip
        """Log clips, side by side."""
        if dataformats.upper() != "NTCHW":
            vid_tensor = np.einsum(f"{dataformats.upper()}->NTCHW", device.to_numpy(vid_tensor))
        super().add_video(tag, vid_tensor, global_step, fps, walltime)

    add_custom_scalars = tensorboard_only(_Original, "add_custom_scalars")
    add_custom_scalars_marginchart = tensorboard_only(_Original, "add_custom_scalars_marginchart")
    add_custom_scalars_multilinechart = tensorboard_only(_Original, "add_custom_scalars_multilinechart")
    add_embedding = tensorboard_only(_Original, "add_embedding")
    add_graph = tensorboard_only(_Original, "add_graph")
    add_mesh = tensorboard_only(_Original, "add_mesh")
    add_onnx_graph = tensorboard_only(_Original, "add_onnx_graph")
    add_openvino_graph = tensorboard_only(_Original, "add_openvino_graph")
    _add_trial = tensorboard_only(_Original, "add_hparams")

    def _new_file_writer(self) -> Any:
        from tensorboardX.writer import FileWriter

        writer = FileWriter.__new__(FileWriter)
        vars(writer)["_default_metadata"] = {}
        return writer
