"""The real SDKs, for what a stand-in cannot answer."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType

from unilog.backends import Backend
from unilog.backends.configured import chosen_backends
from unilog.run.ending.launcher import is_launched


def loaded(sdk: str) -> ModuleType | None:
    """The SDK, if it has been imported. Under ``unilog run``, a stand-in may have the name of a missing one."""
    module = sys.modules.get(sdk)
    return module if getattr(module, "__name__", None) == sdk else None


def is_installed(sdk: str) -> bool:
    return loaded(sdk) is not None if sdk in sys.modules else importlib.util.find_spec(sdk) is not None


def real(sdk: str, name: str) -> ModuleType:
    """The SDK, whose `name` is needed."""
    if not is_installed(sdk):
        raise AttributeError(f"{sdk}.{name} is not a part of unilog's stand-in. It needs: pip install {sdk}")
    return importlib.import_module(sdk)


def backends_for(sdk: str, given: object) -> list[Backend]:
    """Unless the user has chosen, a stand-in logs to its own tracker. ``unilog run`` makes do with CSV without it."""
    return chosen_backends(given, sdk if is_installed(sdk) or not is_launched() else "csv")
