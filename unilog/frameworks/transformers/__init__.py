"""Hugging Face's `Trainer`. Importing this makes ``report_to="unilog"`` work."""

from unilog.frameworks.transformers.adapter import UnilogReporter, hook

__all__ = ["UnilogReporter", "hook"]
