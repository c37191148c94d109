"""Lightning, imported as ``lightning.pytorch``."""

from typing import Any

from lightning.pytorch import Callback

from unilog.driver import Driver
from unilog.frameworks.lightning_callback import CallbackBase


class UnilogCallback(CallbackBase, Callback):  # type: ignore[misc]
    """For ``Trainer(callbacks=[...])``, in place of `unilog.attach`."""


def hook(trainer: Any, driver: Driver) -> None:
    UnilogCallback(driver).install(trainer)
