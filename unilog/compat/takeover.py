"""Makes other loggers' own names lead to the stand-ins, in code that nobody edits.

The real modules and classes stay where they are, and serve their own code and unilog's backends as before. Only what
other callers get from them changes. A stand-in is imported when it is first asked for.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import Any

from unilog.util.import_hooks import when_imported

_WRITERS = {
    "torch.utils.tensorboard.writer": "unilog.compat.summary_writer.writer",
    "tensorboardX.writer": "unilog.compat.summary_writer.tensorboardx",
}
_MODULES = {
    "wandb": "unilog.compat.wandb",
    "wandb.plot": "unilog.compat.wandb.plot",
    "wandb.util": "unilog.compat.wandb.util",
    "wandb.sdk.wandb_run": "unilog.compat.wandb.runs",
    "mlflow": "unilog.compat.mlflow",
}
_INSIDERS = ("unilog", "importlib", "wandb", "mlflow")
_CLIENTS = "wandb.integration."  # callbacks for other libraries, which log as a script does
_HOOKS = ("wandb.integration.tensorboard", "wandb.integration.torch", "wandb.integration.sagemaker")

_wishes: list[Callable[[], bool]] = []
_patches: dict[tuple[str, str], object] = {}  # the functions that scripts have put in the place of a logger's


def is_insider(frame: FrameType) -> bool:
    """Whether the code in `frame` needs the real SDK."""
    return _is_inside(frame.f_globals.get("__name__") or "")


@functools.cache
def _is_inside(module: str) -> bool:
    is_client = module.startswith(_CLIENTS) and not module.startswith(_HOOKS)
    return module.partition(".")[0] in _INSIDERS and not is_client


def take_over(module: ModuleType) -> None:
    """For ``unilog run``, which calls this as soon as one of the loggers' modules has been imported."""
    if module.__name__ in _WRITERS:
        take_over_writers(lambda: True)
        return
    module.__class__ = _TakenOver
    if module.__name__ == "mlflow":
        importlib.import_module("unilog.compat.mlflow.sdk").connect(module)


class _TakenOver(ModuleType):
    """A module that gives outsiders the stand-in's version of each name which that has."""

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("__") and not is_insider(sys._getframe(1)):  # noqa: SLF001 (documented, and quick)
            stand_in = _stand_in(self.__name__)
            if name in stand_in.STANDS_IN_FOR:
                return _patches.get((self.__name__, name)) or getattr(stand_in, name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        is_outsider = not name.startswith("__") and not is_insider(sys._getframe(1))  # noqa: SLF001
        if is_outsider and name == "config" and self.__name__ == "wandb":
            vars(_stand_in("wandb"))[name] = value
        elif is_outsider and callable(value) and name in _stand_in(self.__name__).STANDS_IN_FOR:
            # `mock.patch` ends by putting back the real one
            _patches[self.__name__, name] = None if value is vars(self).get(name) else value
        else:
            vars(self)[name] = value

    def __reduce__(self) -> tuple[object, ...]:
        """By name. joblib and Ray pickle the modules that a function uses, but know only plain ones."""
        return importlib.import_module, (self.__name__,)


@functools.cache
def _stand_in(module: str) -> ModuleType:
    return importlib.import_module(_MODULES[module])


def take_over_writers(is_wanted: Callable[[], bool]) -> None:
    """While `is_wanted`, making a `SummaryWriter` of torch's or tensorboardX's gives a stand-in."""
    is_first = not _wishes
    _wishes[:] = [*(wish for wish in _wishes if wish()), is_wanted]
    for name in _WRITERS if is_first else ():
        when_imported(name, _take_over_writer)


def _take_over_writer(module: ModuleType) -> None:
    """The class itself is changed, since scripts have often imported it before they say that they want this."""
    original: Any = module.SummaryWriter
    home = _WRITERS[module.__name__]
    set_up = original.__init__

    def new(cls: type, *args: object, **kwargs: object) -> object:
        caller = sys._getframe(1).f_globals.get("__name__")  # noqa: SLF001
        if caller == module.__name__ or not any(wish() for wish in _wishes):  # it makes a writer for each trial
            return object.__new__(cls)
        ours = importlib.import_module(home).SummaryWriter
        return object.__new__(ours if cls is original else cls if issubclass(cls, ours) else _mixed(cls, ours))

    @functools.wraps(set_up)
    def init(self: object, *args: object, **kwargs: Mapping[str, object]) -> None:
        ours = getattr(sys.modules.get(home), "SummaryWriter", None)  # a subclass may call this by the class's name
        (ours.__init__ if ours is not None and isinstance(self, ours) else set_up)(self, *args, **kwargs)

    original.__new__ = staticmethod(new)
    original.__init__ = init


@functools.cache
def _mixed(users: type, ours: type) -> type:
    """The user's subclass, with the stand-in between it and the original."""
    return type(users.__name__, (users, ours), {"__module__": users.__module__})
