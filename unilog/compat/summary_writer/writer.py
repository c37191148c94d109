"""The stand-in for torch's `SummaryWriter`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from unilog.compat.summary_writer.base import Location, WriterBase, tensorboard_only
from unilog.compat.summary_writer.log_dir import default_folder

if TYPE_CHECKING:
    _Original = object
else:
    try:  # public code asks `isinstance`, and skips its pictures otherwise
        from torch.utils.tensorboard.writer import SummaryWriter as _Original
    except ImportError:
        _Original = object


class SummaryWriter(WriterBase, _Original):
    """Stands in for ``torch.utils.tensorboard.SummaryWriter``. Tags and steps are kept exactly as they are given.

    `backends` defaults to ``UNILOG_BACKENDS``, else TensorBoard, whose event files lie in `log_dir`. Further options
    are those of `unilog.start`. With `purge_step`, the latest run in `log_dir` goes on from there.
    """

    def __init__(
        self, log_dir: Location | None = None, comment: str = "", purge_step: int | None = None,
        max_queue: int = 10, flush_secs: float = 120, filename_suffix: str = "", *, backends: object = None,
        **options: Any,
    ) -> None:  # fmt: skip
        self.max_queue, self.flush_secs, self.filename_suffix = max_queue, flush_secs, filename_suffix
        self._prepare(log_dir or default_folder(comment), purge_step, backends, options)

    add_custom_scalars = tensorboard_only(_Original, "add_custom_scalars")
    add_custom_scalars_marginchart = tensorboard_only(_Original, "add_custom_scalars_marginchart")
    add_custom_scalars_multilinechart = tensorboard_only(_Original, "add_custom_scalars_multilinechart")
    add_embedding = tensorboard_only(_Original, "add_embedding")
    add_graph = tensorboard_only(_Original, "add_graph")
    add_mesh = tensorboard_only(_Original, "add_mesh")
    add_onnx_graph = tensorboard_only(_Original, "add_onnx_graph")
    add_tensor = tensorboard_only(_Original, "add_tensor")
    add_trial = tensorboard_only(_Original, "add_hparams")

    def _new_file_writer(self) -> Any:
        from torch.utils.tensorboard import FileWriter

        return FileWriter.__new__(FileWriter)
