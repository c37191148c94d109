"""The Trackio backend."""

from unilog.backends.trackio.adapter import Trackio

__all__ = ["Trackio"]
