"""What ``wandb.init`` returns."""

from __future__ import annotations

import enum
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import IO, Any, NoReturn

from typing_extensions import Self

from unilog.backends import WandB
from unilog.compat.sdks import real
from unilog.compat.wandb.dicts import Config, Summary, in_sections
from unilog.compat.wandb.files import Artifact, Location, SavedFiles, code_in, tell_of_link
from unilog.compat.wandb.media import translate
from unilog.compat.wandb.metrics import Metrics
from unilog.driver import StandIn, StandInDriver, guarded
from unilog.loggables import Value, device

STANDS_IN_FOR = frozenset({"Run"})


class Error(RuntimeError):
    """A call that W&B refuses too."""


class AlertLevel(enum.Enum):
    """For `alert`."""

    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


@dataclass
class Given:
    """What `init` was told of a run, or has found."""

    config: dict[str, object] = field(default_factory=dict)
    swept: dict[str, object] = field(default_factory=dict)
    """What a sweep has chosen. It wins over the script's values."""
    project: str | None = None
    name: str | None = None
    entity: str | None = None
    group: str | None = None
    job_type: str | None = None
    notes: str | None = None
    tags: tuple[str, ...] = ()
    mode: str = "online"
    settings: dict[str, object] = field(default_factory=dict)
    trial: tuple[str | None, ...] = ()
    """The sweep's id, and what tells this trial from the next."""


class Run(StandIn):
    """Stands in for a W&B run. `run` is unilog's own."""

    def __init__(self, driver: StandInDriver, given: Given) -> None:
        past = driver.past()
        self.run = driver.run
        self.driver = driver
        self.given = given
        self.resumed = past.continued or driver.checkpoints_loaded > 0
        self.start_time = time.time()
        self._notices = driver.notices
        self._lock = threading.RLock()
        self._step = past.next_step
        self._loaded = 0
        self._calls = 0
        self._last: dict[str, object] = dict(past.values)
        self._curves = set(past.curves)
        self._metrics = Metrics(driver)
        self._files = SavedFiles(driver)
        self._artifacts: dict[str, Artifact] = {}  # the latest of each name
        self._has_ended = False
        self.starting_step = self.step
        self.summary = Summary(self._last, self._summarise, self._worked_out)
        self._config = Config({**in_sections(past.hparams), **given.swept}, self.run.log_hparams, locked=given.swept)
        self._config.update(given.config)
        self.run.log_hparams(given.swept)
        driver.before_close(self._end)

    # What it tells of itself

    @property
    def id(self) -> str:
        """Give it to `init`, with ``resume="allow"``, to continue this run."""
        return self.driver.identity.id

    @property
    def name(self) -> str:
        """The run's name."""
        return self.given.name or self.driver.identity.name

    @name.setter
    def name(self, name: str) -> None:
        self.given.name = name
        self.driver.tag({"name": name, "mlflow.runName": name})
        message = f"MLflow shows the run's new name. Elsewhere that is a tag of {self.driver.identity.name!r}."
        self._notices.warn("rename", f"{message} To name it everywhere, give name= to wandb.init.")

    @property
    def project(self) -> str:
        """The run's project."""
        return self.given.project or self.driver.identity.project

    @property
    def tags(self) -> tuple[str, ...]:
        """Assign to it to add some."""
        return self.given.tags

    @tags.setter
    def tags(self, tags: Iterable[str]) -> None:
        self.given.tags = tuple(tags)
        self.driver.tag(dict.fromkeys(self.given.tags, ""))

    @property
    def notes(self) -> str | None:
        """They are kept as a tag."""
        return self.given.notes

    @notes.setter
    def notes(self, notes: str) -> None:
        self.given.notes = notes
        self.driver.tag({"notes": notes})

    @property
    def config(self) -> Config:
        """The hyperparameters."""
        return self._config

    @config.setter
    def config(self, config: object) -> None:
        self._config.update(config)

    @property
    def step(self) -> int:
        """Where the next values land. After a checkpoint has been loaded, that is the step after the checkpoint's."""
        with self._lock:
            if self._loaded != self.driver.checkpoints_loaded:
                self._loaded = self.driver.checkpoints_loaded
                self._step = self.driver.step + 1
            return self._step

    @property
    def dir(self) -> str:
        """The run's folder. Files that you save there are logged when the run ends."""
        return str(self.run.dir)

    @property
    def url(self) -> str | None:
        """The run's page on W&B, once that has opened it. None if W&B is no backend, or is offline."""
        link = self.run.links.get("wandb") if any(isinstance(one, WandB) for one in self.driver.backends) else None
        return link.url if link and link.url.startswith("http") else None

    @property
    def project_url(self) -> str | None:
        """The project's page on W&B."""
        return url.partition("/runs/")[0] if (url := self.url) else None

    @property
    def entity(self) -> str:
        """The one that was given, or else the one that W&B has chosen."""
        return self.given.entity or (url.split("/")[-2] if (url := self.project_url) else "")

    @property
    def path(self) -> str:
        """``entity/project/id``."""
        return "/".join(filter(None, (self.entity, self.project, self.id)))

    @property
    def settings(self) -> SimpleNamespace:
        """The few that scripts read."""
        return SimpleNamespace(**{
            **self.given.settings, "mode": self.given.mode, "files_dir": self.dir, "sync_dir": self.dir,
            "run_id": self.id, "run_name": self.name, "project": self.project, "entity": self.given.entity,
            "sweep_id": self.sweep_id, "_offline": self.offline, "_noop": self.disabled,
        })  # fmt: skip

    @property
    def sweep_url(self) -> str | None:
        """The page of the sweep whose trial this is."""
        return f"{url}/sweeps/{self.sweep_id}" if self.sweep_id and (url := self.project_url) else None

    group = property(lambda self: self.given.group or "", doc="The group, or an empty text.")
    job_type = property(lambda self: self.given.job_type or "", doc="The job's type, or an empty text.")
    sweep_id = property(lambda self: next(iter(self.given.trial), None), doc="The sweep whose trial this is, or None.")
    offline = property(lambda self: self.given.mode in ("offline", "dryrun"), doc="Whether the mode is offline.")
    disabled = property(lambda self: self.driver.is_disabled, doc="Whether nothing is kept.")
    is_finished = property(lambda self: self.driver.has_left, doc="Whether it has been finished.")
    config_static = property(lambda self: SimpleNamespace(**self.config), doc="A copy of the config, with attributes.")
    sync_dir = dir
    _settings = settings  # W&B's own integrations read it

    def get_url(self) -> str | None:
        """As `url`."""
        return self.url

    def get_project_url(self) -> str | None:
        """As `project_url`."""
        return self.project_url

    def project_name(self) -> str:
        """As `project`."""
        return self.project

    # Values

    @guarded
    def log(
        self, data: Mapping[str, object], step: int | None = None, commit: bool | None = None, sync: object = None
    ) -> None:
        """Add `data` to the open step, where a name's later value replaces its earlier one.

        Without `step`, that ends the step unless ``commit=False``. With it, the step stays open unless ``commit=True``.
        Values for an earlier step are kept there.
        """
        if not isinstance(data, Mapping):
            raise TypeError(f"log takes a dict such as {{'loss': loss}}, not a {type(data).__name__}")
        values = translate(data, self._notices)
        with self._lock:
            open_step = self.step
            here = open_step if step is None else self.driver.whole_step(step)
            reached = self.driver.step
            self._record(values, here)
            if here >= open_step or self.driver.step < reached:  # or a resumed run has gone back
                self._step = here + (step is None if commit is None else commit)
            self._calls += 1
        if not self._calls & (self._calls - 1):  # ever more rarely: most such changes come at the beginning
            self._config.look_for_changes()

    def _record(self, values: dict[str, Any], step: int) -> None:
        self._curves.update(values)
        for name, value in values.items():
            if value is not None and not isinstance(value, Value | list):
                self._last[name] = value.detach() if device.is_torch(value) else value
        axes = self._metrics.axes_among(values, self._last)
        self.driver.record(values, step)
        if axes:
            self.driver.record(axes, step, reduce="last")

    def _worked_out(self, name: str) -> object:
        """W&B's own entries in the summary, and the figures that `define_metric` has asked for."""
        own = {"_step": self.driver.step, "_timestamp": time.time(), "_runtime": time.time() - self.start_time}
        return own[name] if name in own and self._last else self._metrics.figures(name)

    @guarded
    def _summarise(self, changes: Mapping[str, object]) -> None:
        """A summary of a curve must not become a point of it."""
        values = translate(changes, self._notices)
        named = {f"summary/{name}" if name in self._curves else name: value for name, value in values.items()}
        self.driver.record(named, None, reduce="last")

    def define_metric(
        self, name: str, step_metric: Any = None, step_sync: bool | None = None, hidden: bool | None = None,
        summary: str | None = None, goal: str | None = None, overwrite: bool | None = None,
    ) -> SimpleNamespace:  # fmt: skip
        """Give `name`, which may end in ``*``, an x axis of its own, or figures such as ``"min"`` in the summary.

        What it returns can be another's `step_metric`.
        """
        with self._notices.guard("A call to define_metric"), self._lock:
            self._metrics.define(name, getattr(step_metric, "name", step_metric), step_sync, summary, goal)
        return SimpleNamespace(name=name)

    @guarded
    def watch(
        self, models: object, criterion: object = None, log: str | None = "gradients", log_freq: int = 1000,
        idx: int | None = None, log_graph: bool = False,
    ) -> None:  # fmt: skip
        """Log histograms of ``gradients``, ``parameters`` or ``all``, every `log_freq` steps of the run."""
        if log_graph:
            self._notices.problem("graph", "watch does not keep the model's graph. Leave out log_graph=.")
        if log is not None:
            for model in models if isinstance(models, list | tuple) else [models]:
                self.run.watch(model, ("weights", "gradients") if log == "all" else log, log_freq)

    @guarded
    def alert(self, title: str, text: str, level: object = None, wait_duration: object = None) -> None:
        """Give a warning, a point in the text series ``alerts``, and W&B's own alert."""
        self.run.alert(f"{title}: {text}")

    @guarded
    def write_logs(self, text: str) -> None:
        """Add a point to the text series ``logs``."""
        self.driver.record({"logs": text}, None)

    def _unheeded(self, *args: object, **kwargs: object) -> None:
        """There is nothing to do: it is for W&B's own pages and bookkeeping, or it happens when the run ends."""

    unwatch = mark_preempting = pin_config_keys = display = _label = _telemetry_callback = _unheeded

    # Files

    def save(
        self, glob_str: Location | None = None, base_path: Location | None = None, policy: str = "live"
    ) -> list[str]:
        """Log the files that match. Unless the `policy` is ``"now"``, those that change are logged again at the end."""
        with self._notices.guard("A call to save"):
            return [] if glob_str is None else self._files.save(glob_str, base_path, policy)
        return []

    def log_artifact(
        self, artifact_or_path: Any, name: str | None = None, type: str | None = None,
        aliases: str | Iterable[str] | None = None, tags: object = None,
    ) -> Any:  # fmt: skip
        """Log an `Artifact`, a file or a folder as the series ``artifacts/<name>``. On W&B it is an artifact again."""
        with self._notices.guard("A call to log_artifact"):
            artifact = Artifact.of(artifact_or_path, name, type)
            artifact.aliases = list(
                dict.fromkeys([*([aliases] if isinstance(aliases, str) else aliases or ()), "latest"])
            )
            artifact.is_logged = True
            self.driver.keep(artifact.folder, artifact.filing(artifact.aliases))
            self._artifacts[f"{artifact.name}:latest"] = artifact
            return artifact
        return artifact_or_path

    upsert_artifact = finish_artifact = log_artifact

    def log_model(self, path: Location, name: str | None = None, aliases: Iterable[str] | None = None) -> None:
        """As `log_artifact`, with the type ``model``."""
        self.log_artifact(path, name or f"run-{self.id}-{Path(path).name}", "model", aliases)

    def link_model(
        self, path: Location, registered_model_name: str, name: str | None = None, aliases: Iterable[str] | None = None
    ) -> None:
        """As `log_model`, under the registry's name."""
        self.log_model(path, name or registered_model_name, aliases)
        self.link_artifact(None, registered_model_name)

    def link_artifact(self, artifact: object, target_path: str, aliases: object = None) -> None:
        """Only W&B can link, once it has the artifact."""
        tell_of_link(target_path, self._notices)

    def log_code(
        self, root: Location | None = ".", name: str | None = None, include_fn: Callable[..., bool] | None = None,
        exclude_fn: Callable[..., bool] | None = None,
    ) -> Artifact | None:  # fmt: skip
        """Log the source files under `root`, as an artifact of the type ``code``."""
        with self._notices.guard("A call to log_code"):
            artifact = Artifact(name or f"source-{self.project}", "code")
            for path in code_in(root or ".", include_fn, exclude_fn):
                artifact.add_file(path, os.path.relpath(path, root or "."))
            self.log_artifact(artifact)
            return artifact
        return None

    def use_artifact(
        self, artifact_or_name: Any, type: str | None = None, aliases: Any = None, use_as: object = None
    ) -> Any:
        """The latest that this run has logged under the name, or else W&B's. Its use is noted in a tag."""
        if not isinstance(artifact_or_name, str):
            is_new = isinstance(artifact_or_name, Artifact) and not artifact_or_name.is_logged
            return self.log_artifact(artifact_or_name, aliases=aliases) if is_new else artifact_or_name
        name = artifact_or_name if ":" in artifact_or_name else f"{artifact_or_name}:latest"
        self.driver.tag({f"uses.{name.rpartition('/')[2].partition(':')[0]}": name})
        if name in self._artifacts:
            return self._artifacts[name]
        scope = {"project": self.project, **({"entity": self.given.entity} if self.given.entity else {})}
        return real("wandb", "use_artifact").Api(overrides=scope).artifact(name, type)

    def use_model(self, name: str) -> str:
        """The path of a model's file or folder, once it has been downloaded."""
        folder = Path(self.use_artifact(name).download())
        files = list(folder.iterdir())
        return str(files[0] if len(files) == 1 else folder)

    def restore(
        self, name: str, run_path: str | None = None, replace: bool = False, root: str | None = None
    ) -> IO[str] | None:
        """One of a run's files: from this run's folder if it is there, and else from W&B."""
        history = self.driver.history() if run_path is None else None
        if history is not None and os.path.isfile(own := os.path.join(self.dir, name)):
            return open(own)
        if history is not None and f"files/{name}" in history.names:
            saved: Any = history.media(f"files/{name}")[-1][1]
            return open(saved.path)
        restored: IO[str] | None = real("wandb", "restore").restore(
            name, run_path or self.path, replace, root or self.dir
        )
        return restored

    # The end

    def _end(self) -> None:
        if not self._has_ended and self.driver.is_active:
            self._has_ended = True
            with self._notices.guard("Logging what is left at the end"):
                self._config.look_for_changes()
                self.summary.look_for_changes()
                self.driver.record(self._metrics.further_figures(self._curves), None, reduce="last")
                self._files.finish()

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """End the run: as failed, if `exit_code` is not 0."""
        self._end()
        self.driver.close("failed" if exit_code else "finished")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._end()
        self.driver.close(error=error)

    def __deepcopy__(self, memo: object) -> Run:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A copy in another process or a checkpoint tells of the run, and logs nothing."""
        return _copy, (self.run, self.given, dict(self.config))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"unilog's stand-in for a W&B run has no {name!r}.")


def _copy(run: Any, given: Given, config: dict[str, object]) -> Run:
    copy = Run(StandInDriver(run), Given(**{**vars(given), "config": {}, "swept": {}}))
    vars(copy)["_config"] = Config(config)
    return copy
