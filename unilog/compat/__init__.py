"""Stand-ins for other loggers: ``from unilog.compat import SummaryWriter``, or ``from unilog.compat import wandb``."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unilog.compat.summary_writer import SummaryWriter

__all__ = ["SummaryWriter"]


def __getattr__(name: str) -> object:
    if name == "SummaryWriter":  # on demand, since it imports torch's
        from unilog.compat.summary_writer import SummaryWriter

        return SummaryWriter
    raise AttributeError(f"unilog.compat has no {name!r}. It has SummaryWriter and wandb.")
