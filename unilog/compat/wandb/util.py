"""``wandb.util``."""

import secrets
import string
from typing import Any

from unilog.compat.sdks import real

STANDS_IN_FOR = frozenset({"generate_id"})


def generate_id(length: int = 8) -> str:
    """A new id for a run."""
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(length))


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(real("wandb", f"util.{name}").util, name)
