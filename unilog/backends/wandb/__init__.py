"""The W&B backend.

``adapter.py`` and ``rows.py`` translate. A `Session` hands rows to the SDK, either in a process of its own (`OwnRun`,
``host.py``) or in the trainer's (`SharedRun`). `RunStarter`, ``target.py`` and `Account` choose and open the W&B run.
"""

from unilog.backends.wandb.adapter import WandB

__all__ = ["WandB"]
