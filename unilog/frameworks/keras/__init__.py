"""Keras 3. ``adapter.py`` translates its hooks."""

from unilog.frameworks.keras.adapter import UnilogCallback, hook

__all__ = ["UnilogCallback", "hook"]
