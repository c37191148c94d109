"""Stand-ins for other loggers: ``from unilog.compat import SummaryWriter``, or ``wandb``, or ``mlflow``."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unilog.compat import mlflow, wandb
    from unilog.compat.summary_writer.writer import SummaryWriter

__all__ = ["SummaryWriter", "mlflow", "wandb"]


def __getattr__(name: str) -> object:
    if name == "SummaryWriter":  # on demand, since it imports torch's
        from unilog.compat.summary_writer.writer import SummaryWriter

        return SummaryWriter
    if name in __all__:
        return importlib.import_module(f"unilog.compat.{name}")
    raise AttributeError(f"unilog.compat has no {name!r}. It has SummaryWriter, mlflow and wandb.")
