"""Lets a package offer names whose modules are imported when they are first used."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping


def offer(package: str, homes: Mapping[str, str]) -> None:
    """`homes` gives the module of each name."""
    names = vars(sys.modules[package])

    def find(name: str) -> object:
        if name in homes:
            return names.setdefault(name, getattr(importlib.import_module(homes[name]), name))
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    names["__getattr__"] = find
    names["__dir__"] = lambda: sorted({*names, *homes})
