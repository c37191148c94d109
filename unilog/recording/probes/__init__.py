"""Things that produce values on a schedule: histograms of a model, traces and learning rates."""

from unilog.recording.probes.schedule import Probes
from unilog.recording.probes.traces import Context

__all__ = ["Context", "Probes"]
