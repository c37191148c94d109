"""Lightning Fabric."""

from lightning.fabric.loggers import TensorBoardLogger

from unilog.driver import UpdateSteps, as_optimizers
from unilog.frameworks.lightning_common.fabric_logger import LoggerBase


class UnilogLogger(LoggerBase, TensorBoardLogger):  # type: ignore[misc]
    """For ``Fabric(loggers=...)``. Each `fabric.log_dict` is a `Run.log`, from every rank. The run is in `run`."""

    _steps: UpdateSteps | None = None

    def follow(self, model: object, optimizer: object = None) -> None:
        """Make each update of `optimizer` a step, add hyperparameters and rates, and say what `watch=` is to watch."""
        if optimizers := as_optimizers(optimizer):
            if self._steps is not None:
                self._steps.stop()
            self._steps = UpdateSteps(self.driver, optimizers)
        self.driver.follow(model, optimizers)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_steps": None}
