"""What Python runs as it starts, in each process of a command under ``unilog run``, which puts this folder on the path.

It imports nothing but the standard library: unilog is loaded only once the program imports another logger.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_WATCHED = (
    "wandb",
    "wandb.plot",
    "wandb.util",
    "wandb.sdk.wandb_run",
    "mlflow",
    "torch.utils.tensorboard.writer",
    "tensorboardX.writer",
)
_SDKS = ("wandb", "mlflow")


def _take_over(module: ModuleType) -> None:
    try:
        takeover = importlib.import_module("unilog.compat.takeover")
    except ImportError as error:
        print(
            f"unilog: {sys.executable} cannot import unilog, so {module.__name__} logs as ever ({error}).",
            file=sys.stderr,
        )
    else:
        takeover.take_over(module)


class _WhereMissing:
    """The last finder. It serves ``import wandb`` and ``import mlflow`` where those are not installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        is_only_asked = sys._getframe(2).f_code.co_name != "_find_and_load_unlocked"  # noqa: SLF001
        if name not in _SDKS or is_only_asked or importlib.util.find_spec("unilog") is None:
            return None
        return importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"unilog.compat.{module.__name__}")


def _load(name: str, spec: Any) -> ModuleType:
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if os.environ.get("UNILOG_LAUNCHER"):
        path = os.path.join(_PACKAGE, "util", "import_hooks.py")
        hooks = _load("_unilog_import_hooks", importlib.util.spec_from_file_location("_unilog_import_hooks", path))
        for name in _WATCHED:
            hooks.when_imported(name, _take_over)
        sys.meta_path.append(_WhereMissing())
    if (users := importlib.machinery.PathFinder.find_spec("sitecustomize")) is not None:
        _load("sitecustomize", users)


if __name__ == "sitecustomize":
    _start()
