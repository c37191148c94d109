"""Lightning, imported as ``pytorch_lightning``."""

from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import TensorBoardLogger

from unilog.driver import Driver
from unilog.frameworks.lightning_common.callback import CallbackBase
from unilog.frameworks.lightning_common.logger import TrainerLoggerBase


class UnilogCallback(CallbackBase, Callback):  # type: ignore[misc]
    """For ``Trainer(callbacks=[...])``. It takes the arguments of `unilog.attach`, and `run` is the `Run`."""


class UnilogLogger(TrainerLoggerBase, TensorBoardLogger):  # type: ignore[misc]
    """For ``Trainer(logger=...)``, in place of another logger. It logs all that `unilog.attach` does.

    It takes the arguments of `unilog.attach`, and `run` is the `Run`.
    """

    callback_class = UnilogCallback


def hook(trainer: Any, driver: Driver) -> None:
    UnilogCallback(driver).install(trainer)
