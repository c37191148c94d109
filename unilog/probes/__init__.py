"""Things that produce values on a schedule: histograms of a model, traces and learning rates."""

from unilog.probes.schedule import Probes
from unilog.probes.traces import Context

__all__ = ["Context", "Probes"]
