"""Stable-Baselines3. ``adapter.py`` translates its hooks."""

from unilog.frameworks.stable_baselines3.adapter import UnilogCallback, hook

__all__ = ["UnilogCallback", "hook"]
