"""The stand-in for torch's `SummaryWriter`."""

from unilog.compat.summary_writer.writer import SummaryWriter

__all__ = ["SummaryWriter"]
