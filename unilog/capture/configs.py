"""The config that Hydra has composed for the job in progress."""

from __future__ import annotations

import sys

from unilog.loggables.hparams import Leaf, flatten


def of_hydra() -> dict[str, Leaf]:
    """Resolved, and without Hydra's own settings. Empty outside ``hydra.main``."""
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra is None or not hydra.initialized():
        return {}
    config = hydra.get()._get_root()  # noqa: SLF001 (Hydra hands the job's config only to the task function)
    return {name: value for name, value in flatten(config).items() if not name.startswith("hydra.")}
