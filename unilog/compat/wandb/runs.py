"""What ``wandb.init`` returns."""

from __future__ import annotations

import enum
import threading
from collections.abc import Mapping
from types import TracebackType
from typing import Any, NoReturn

from typing_extensions import Self

from unilog.backends.registry import name_of
from unilog.compat.wandb.dicts import Config, Summary
from unilog.compat.wandb.media import translate
from unilog.driver import StandIn, StandInDriver, guarded
from unilog.loggables import Value, device

_FILES = "Log the file: wandb.log({'name': unilog.File(path)})."
_SWEEPS = "Start the sweep with the real wandb package, and use this stand-in in the trials."
_PLOTS = "Log a matplotlib figure or a wandb.Table."
_READING = "Read runs with unilog.read."
_INSTEAD = {
    **dict.fromkeys(("save", "log_artifact", "log_model", "log_code", "Artifact", "Object3D", "Molecule"), _FILES),
    **dict.fromkeys(("sweep", "agent", "controller"), _SWEEPS),
    **dict.fromkeys(("plot", "plot_table", "Plotly", "sklearn"), _PLOTS),
    **dict.fromkeys(("Api", "restore", "use_artifact", "use_model"), _READING),
    "login": "Remove the call, and set WANDB_API_KEY or run `wandb login` if W&B is a backend.",
    "Settings": "Give init a dict: settings={...}.",
    "util": "For generate_id, leave id= out and keep the run's own: wandb.run.id.",
}


def missing(name: str) -> AttributeError:
    advice = _INSTEAD.get(name, "Use init, log, config, summary, define_metric, watch, alert and finish.")
    return AttributeError(f"unilog's stand-in for wandb has no {name!r}. {advice} For all else: import wandb")


class Error(RuntimeError):
    """A call that W&B refuses too."""


class AlertLevel(enum.Enum):
    """For `alert`."""

    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


class Run(StandIn):
    """Stands in for a W&B run. `run` is unilog's own."""

    def __init__(self, driver: StandInDriver, config: Mapping[str, object], swept: Mapping[str, object]) -> None:
        past = driver.past()
        self.run = driver.run
        self.resumed = past.continued
        self.starting_step = past.next_step
        self.step = past.next_step
        """Where the next values land."""
        self.is_finished = False
        self.driver = driver
        self._notices = driver.notices
        self._lock = threading.RLock()
        self._last: dict[str, object] = dict(past.values)
        self._curves = set(past.curves)
        self._axes: set[str] = set()
        self.summary = Summary(self._last, self._summarise)
        earlier = {key: value for key, value in past.hparams.items() if key.partition(".")[0] not in config}
        self.config = Config({**earlier, **swept}, self.run.log_hparams, locked=swept)
        self.config.update(config)
        self.run.log_hparams(swept)

    @property
    def id(self) -> str:
        """Give it to `init`, with ``resume="allow"``, to continue this run."""
        return self.driver.identity.id

    @property
    def name(self) -> str:
        """The run's name."""
        return self.driver.identity.name

    @name.setter
    def name(self, name: str) -> None:
        self._notices.problem("rename", f"The run keeps the name {self.name!r}. Give name={name!r} to wandb.init.")

    @property
    def project(self) -> str:
        """The run's project."""
        return self.driver.identity.project

    @property
    def dir(self) -> str:
        """The run's folder. Files that you save there stay there, and are sent nowhere."""
        return str(self.run.dir)

    @property
    def url(self) -> None:
        """None, as for an offline run. Each backend prints its own link."""

    @guarded
    def log(self, data: Mapping[str, object], step: int | None = None, commit: bool | None = None) -> None:
        """Add `data` to the open step, where a name's later value replaces its earlier one.

        Without `step`, that ends the step unless ``commit=False``. With it, the step stays open unless ``commit=True``.
        A step that has ended takes no more values.
        """
        if not isinstance(data, Mapping):
            raise TypeError(f"log takes a dict such as {{'loss': loss}}, not a {type(data).__name__}")
        values = translate(data, self._notices)
        with self._lock:
            here = self.step if step is None else self.driver.whole_step(step)
            if here < self.step:
                what = f"Skipped step {here:,} of {', '.join(list(values)[:3])}, since the run is at {self.step:,}."
                advice = "As in W&B, steps only rise. Give step= in every call to log, or in none."
                self._notices.problem("earlier step", f"{what} {advice}")
                return
            ends = step is None if commit is None else commit
            self.step = here + 1 if ends else here
            self._record(values, here)

    def _record(self, values: dict[str, Any], step: int) -> None:
        self._curves.update(values)
        for name, value in values.items():
            if value is not None and not isinstance(value, Value | list):
                self._last[name] = value.detach() if device.is_torch(value) else value
        if axes := {name: values.pop(name) for name in self._axes.intersection(values)}:
            self.driver.record(axes, step, reduce="last")
        self.driver.record(values, step)

    @guarded
    def _summarise(self, changes: Mapping[str, object]) -> None:
        """A summary of a curve must not become a point of it."""
        values = translate(changes, self._notices)
        named = {f"summary/{name}" if name in self._curves else name: value for name, value in values.items()}
        self.driver.record(named, None, reduce="last")

    @guarded
    def define_metric(
        self, name: str, step_metric: str | None = None, step_sync: bool | None = None, hidden: bool | None = None,
        summary: str | None = None, goal: str | None = None, overwrite: bool | None = None,
    ) -> None:  # fmt: skip
        """With ``summary="min"`` or ``"max"``, add the series ``best/<name>``. `name` may end in ``*``."""
        wanted = (summary or "").lower().replace("best", goal[:3] if goal else "best").replace(",", " ").split()
        best = next((word for word in wanted if word in ("min", "max")), None)
        if best is not None:
            self.driver.best(name, best)
        for word in sorted(set(wanted) - {best, "last", "copy", "none"}):
            self._notices.problem(("summary", word), f"summary={word!r} of {name!r} is not kept. One min or max is.")
        if step_metric is not None:
            self._draw_against(step_metric)

    def _draw_against(self, axis: str) -> None:
        """A backend has one x axis, which is chosen when the run starts."""
        self._axes.add(axis)
        if others := [backend for backend in self.driver.backends if backend.x != axis]:
            example = {"type": name_of(type(others[0])), "x": axis}
            advice = f"To draw every curve against it, give init backends=[{example}]."
            self._notices.warn(
                ("axis", axis), f"The step_metric {axis!r} is kept as a series, not as an axis. {advice}"
            )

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

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """End the run: as failed, if `exit_code` is not 0."""
        self.is_finished = True
        self.driver.close(failed=bool(exit_code))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.finish()

    def __getattr__(self, name: str) -> NoReturn:
        raise missing(name)
