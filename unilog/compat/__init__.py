"""Stand-ins for other loggers: ``from unilog.compat import SummaryWriter``, or ``from unilog.compat import wandb``."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unilog.compat import wandb
    from unilog.compat.summary_writer.writer import SummaryWriter

__all__ = ["SummaryWriter", "wandb"]


def __getattr__(name: str) -> object:
    if name == "SummaryWriter":  # on demand, since it imports torch's
        from unilog.compat.summary_writer.writer import SummaryWriter

        return SummaryWriter
    if name == "wandb":
        return importlib.import_module("unilog.compat.wandb")
    raise AttributeError(f"unilog.compat has no {name!r}. It has SummaryWriter and wandb.")
