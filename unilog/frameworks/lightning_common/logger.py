"""The Lightning logger, for both of its import namespaces. A callback does the work: a logger hears too little."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from unilog.driver import Driver, callers_in, calling_modules
from unilog.frameworks.lightning_common.callback import PACKAGES, CallbackBase
from unilog.frameworks.lightning_common.fabric_logger import LoggerBase
from unilog.util.addresses import is_address, is_mirrored

if TYPE_CHECKING:
    from unilog.frameworks.lightning_common.experiment import Experiment

_NEAR = 8  # calls between Lightning's and ours, with room for a subclass's own
_RELAY = "logger_connector.logger_connector"
_ANNOUNCER = "loggers.utilities"
_MONITORS = {"callbacks.lr_monitor", "callbacks.device_stats_monitor"}
_ENDERS = {"trainer.call", "connectors.signal_connector"}


class TrainerLoggerBase(LoggerBase):
    callback_class: ClassVar[type[CallbackBase]]

    def _begin(self, driver: Driver) -> None:
        self._callback = self.callback_class(driver)
        self._remote_root: str | None = None  # the trainer's `default_root_dir`, if that is an address

    @property
    def log_dir(self) -> str:
        """The run's folder or address. A local one gives way to a remote ``default_root_dir``."""
        if not self._callback.is_running:
            for variables in callers_in(*PACKAGES):
                self._note_root(variables.get("trainer") or variables.get("self"))
        folder = self.run.dir
        if self._remote_root is None or is_mirrored(folder):
            return super().log_dir
        return f"{self._remote_root}/{folder.parent.name}/{folder.name}"

    def _note_root(self, trainer: Any) -> None:
        if self in getattr(trainer, "loggers", ()) and is_address(root := getattr(trainer, "default_root_dir", None)):
            self._remote_root = str(root).rstrip("/")

    @property
    def driver(self) -> Driver:
        return self._callback.driver

    @property
    def experiment(self) -> Experiment:
        """A `SummaryWriter` into the run, which also has the usual calls of a W&B run and of MLflow's client."""
        if not self._callback.is_running:  # a logger is never given its trainer, which asks for this before any hook
            for variables in callers_in(*PACKAGES):
                self._join(variables.get("trainer"))
        return super().experiment

    def log_graph(self, model: Any, input_array: object = None) -> None:
        """Only TensorBoard can show a graph. With an `input_array`, it gets one."""
        if input_array is None and _ANNOUNCER in _callers():  # a later chance, should `experiment` not be asked
            self._join(model.trainer)
            self._callback.is_running = True
        super().log_graph(model, input_array)

    def _join(self, trainer: Any) -> None:
        self._note_root(trainer)
        if self in getattr(trainer, "loggers", ()) and self._callback not in trainer.callbacks:
            self._callback.insert_into(trainer)

    def log_metrics(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        """As `Run.log`. What the trainer passes on from ``self.log`` has arrived already, from every step."""
        callers = _callers()
        if self._callback.is_running and callers.count(_RELAY) > 1:  # once if a callback calls it
            return
        if _MONITORS.intersection(callers):
            self._log(metrics, None, "train")  # they count steps from 0
            return
        if any(caller.endswith(".fabric") for caller in callers):
            self.driver.let_calls_step()
        self._log(metrics, step, self._callback.phase)

    def log_hyperparams(
        self, params: object = None, metrics: Mapping[str, object] | None = None, step: int | None = None
    ) -> None:
        """As `Run.log_hparams`. Those that the trainer passes are collected later, once a tuner has set them."""
        if _ANNOUNCER not in _callers():
            super().log_hyperparams(params, metrics, step)

    def finalize(self, status: str) -> None:
        """Flush, unless the trainer asks: then the callback has done so, and knows more of how it ended."""
        if _ENDERS.isdisjoint(_callers()):
            super().finalize(status)


def _callers() -> list[str]:
    """Lightning's modules that the call has just passed through, one for each function, as ``<folder>.<file>``."""
    paths = (name.split(".") for name in calling_modules(_NEAR))
    return [".".join(path[-2:]) for path in paths if path[0] in PACKAGES]
