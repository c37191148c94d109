"""Acts on a module once somebody imports it. It serves a start-up hook too, so it imports nothing of unilog."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, done: Action) -> None:
        self._loader = loader
        self._done = done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._done(module)


class _Watcher:
    """A finder that finds nothing by itself."""

    def __init__(self, name: str, action: Action) -> None:
        self.name = name
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader, self._done)
                return spec  # type: ignore[no-any-return]
        return None

    def _done(self, module: ModuleType) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # another thread may be in the list
        self._action(module)


def when_imported(name: str, action: Action) -> None:
    """Call `action` with the module `name`: now if it has been imported, and else as soon as it has run."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path = [_Watcher(name, action), *sys.meta_path]
