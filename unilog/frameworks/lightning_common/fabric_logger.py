"""What Lightning's and Fabric's loggers have in common: the calls that code makes to its logger directly."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unilog.compat.wandb import media as wandb_media
from unilog.driver import Driver, Setup, StandIn, guarded
from unilog.run.api import Run
from unilog.util.addresses import shown

if TYPE_CHECKING:
    from unilog.frameworks.lightning_common.experiment import Experiment


class LoggerBase(StandIn):
    """A logger's methods. Each logger is a `TensorBoardLogger` too, since much code logs its media only to those."""

    def __init__(
        self,
        backends: list[str | dict[str, Any]] | dict[str, Any] | str | None = None,
        *,
        hparams: Any = None,
        project: str | None = None,
        name: str | None = None,
        id: str | None = None,
        dir: str | Path | None = None,
        save_dir: str | Path | None = None,
        tags: dict[str, Any] | list[str] | None = None,
        group: str | None = None,
        fork: bool | None = None,
        reduce: dict[str, Any] | None = None,
        best: dict[str, str] | None = None,
        watch: Any = False,
        log_model: bool | str = False,
        **options: Any,
    ) -> None:
        """Takes the arguments of `unilog.attach`. `save_dir` is other loggers' word for `dir`.

        `log_model` is theirs for `checkpoints`: True keeps the best and the last, and ``"all"`` every one.
        """
        if log_model:
            options.setdefault("checkpoints", "all" if log_model == "all" else ["best", "last"])
        setup = Setup.of(
            backends, hparams, watch, project=project, name=name, id=id, dir=dir or save_dir, tags=tags, group=group,
            fork=fork, reduce=reduce, best=best, **options,
        )  # fmt: skip
        self._writer: Experiment | None = None
        self._begin(Driver(setup))

    def _begin(self, driver: Driver) -> None:
        self._driver = driver
        driver.let_travel()
        driver.start_if_continued()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_writer": None}

    @property
    def driver(self) -> Driver:
        self._driver.handover.arrive()
        return self._driver

    @property
    def run(self) -> Run:
        """The run that is written."""
        return self.driver.run

    @property
    def run_id(self) -> str:
        """The id of the run on MLflow, once that has opened it. Without MLflow, unilog's own."""
        link = self.run.links.get("mlflow") if "mlflow" in self.driver.backend_names else None
        return link.id if link and link.id else self.run.id

    @property
    def experiment(self) -> Experiment:
        """A `SummaryWriter` into the run, which also has the usual calls of a W&B run and of MLflow's client."""
        from unilog.frameworks.lightning_common.experiment import Experiment  # it imports TensorBoard

        if self._writer is None or self._writer.run is not self.run:
            self._writer = Experiment.of(self)
        return self._writer

    # Lightning puts checkpoints under save_dir/name/version, which is the run's folder.

    @property
    def save_dir(self) -> str:
        """The folder that holds the projects."""
        return os.path.dirname(self.root_dir)

    @property
    def root_dir(self) -> str:
        """The project's folder."""
        return os.path.dirname(self.log_dir)

    @property
    def log_dir(self) -> str:
        """The run's folder, or its address."""
        return shown(self.run.dir)

    @property
    def name(self) -> str:
        """The project, as its folder is called."""
        return os.path.basename(self.root_dir)

    @property
    def version(self) -> str:
        """The run's id, as its folder is called."""
        return os.path.basename(self.log_dir)

    @property
    def sub_dir(self) -> None:
        """There is none."""

    def log_metrics(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        """As `Run.log`. It takes W&B's pictures, tables and histograms too."""
        self._log(metrics, step, "train")

    def _log(self, metrics: Mapping[str, object], step: int | None, phase: str) -> None:
        with self.driver.notices.guard("A call to log_metrics"):
            self.run.log(wandb_media.translate(metrics, self.driver.notices), step=step, phase=phase)

    @guarded
    def log_hyperparams(
        self, params: object = None, metrics: Mapping[str, object] | None = None, step: int | None = None
    ) -> None:
        """As `Run.log_hparams`. `metrics` are logged too."""
        self.run.log_hparams({} if params is None else params)
        if metrics:
            self.log_metrics(metrics, self.run.step if step is None else step)

    @guarded
    def log_image(self, key: str, images: Sequence[object], step: int | None = None, **each: Sequence[object]) -> None:
        """Log pictures as ``<key>/0``, ``<key>/1`` and so on, or one as `key`. `caption` is a list as well."""
        self._log_media(wandb_media.Image, key, images, step, each)

    @guarded
    def log_audio(self, key: str, audios: Sequence[object], step: int | None = None, **each: Sequence[object]) -> None:
        """As `log_image`. Arrays need a list `sample_rate`."""
        self._log_media(wandb_media.Audio, key, audios, step, each)

    @guarded
    def log_video(self, key: str, videos: Sequence[object], step: int | None = None, **each: Sequence[object]) -> None:
        """As `log_image`, for files or frames in the layout TCHW."""
        self._log_media(wandb_media.Video, key, videos, step, each)

    def _log_media(
        self, kind: Any, key: str, items: Sequence[object], step: int | None, each: Mapping[str, Sequence[object]]
    ) -> None:
        rows = zip(items, *each.values(), strict=True)
        media = [kind(item, **dict(zip(each, options, strict=True))) for item, *options in rows]
        self.log_metrics({key: media[0] if len(media) == 1 else media}, step)

    @guarded
    def log_table(
        self, key: str, columns: Sequence[str] | None = None, data: object = None, dataframe: object = None,
        step: int | None = None,
    ) -> None:  # fmt: skip
        """Log a table, from `columns` and rows of `data`, or from a `dataframe`."""
        self.log_metrics({key: wandb_media.Table(columns, data, dataframe=dataframe)}, step)

    log_text = log_table

    @guarded
    def watch(self, model: object, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True) -> None:
        """Log histograms of ``gradients``, ``parameters`` or ``all``, every `log_freq` steps."""
        if log is not None:
            self.run.watch(model, ("weights", "gradients") if log == "all" else log, log_freq)

    def log_graph(self, model: object, input_array: object = None) -> None:
        """Only TensorBoard can show a graph. With an `input_array`, it gets one."""
        if input_array is not None:
            self.experiment.add_graph(model, input_array)

    def save(self) -> None:
        """Values are on their way already."""

    def finalize(self, status: str) -> None:
        """Flush. The run stays open, and ends as failed if `status` says so."""
        self.driver.finish(RuntimeError(status) if status == "failed" else None)
