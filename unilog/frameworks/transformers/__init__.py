"""Hugging Face's `Trainer`. ``adapter.py`` translates its hooks. Importing this makes ``report_to="unilog"`` work."""

from unilog.frameworks.transformers.attaching import UnilogReporter, hook

__all__ = ["UnilogReporter", "hook"]
