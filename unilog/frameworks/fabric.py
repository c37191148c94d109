"""Lightning Fabric."""

from lightning.fabric.loggers import TensorBoardLogger

from unilog.frameworks.lightning_common.fabric_logger import LoggerBase


class UnilogLogger(LoggerBase, TensorBoardLogger):  # type: ignore[misc]
    """For ``Fabric(loggers=...)``. Each `fabric.log_dict` is a `Run.log`, from every rank. The run is in `run`."""

    def follow(self, model: object, optimizer: object = None) -> None:
        """Add their hyperparameters and learning rates, and say what `watch=` is to watch. Fabric tells no logger."""
        self.driver.follow(model, optimizer)
