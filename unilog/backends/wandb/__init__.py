"""The W&B backend. ``adapter.py`` translates, and the other files deal with W&B's SDK."""

from unilog.backends.wandb.adapter import WandB

__all__ = ["WandB"]
