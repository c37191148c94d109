"""Keras 3. ``adapter.py`` translates its hooks."""

from unilog.frameworks.keras.adapter import UnilogCallback
from unilog.frameworks.keras.attaching import hook

__all__ = ["UnilogCallback", "hook"]
