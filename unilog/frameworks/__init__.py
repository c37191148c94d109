"""`attach`, and one thin file for each framework. Importing this imports none of them."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from unilog.api import Run
from unilog.frameworks.driver import Setup
from unilog.run.options import Options

# Module, class, our file, and the arguments that only some frameworks take. A Keras model can be a torch module too.
_FRAMEWORKS = (
    ("lightning.pytorch", "Trainer", "lightning", ()),
    ("pytorch_lightning", "Trainer", "pytorch_lightning", ()),
    ("keras", "Model", "keras", ()),
    ("transformers.trainer", "Trainer", "transformers", ()),
    ("ignite.engine", "Engine", "ignite", ("optimizer", "model", "evaluator", "output")),
    ("accelerate", "Accelerator", "accelerate", ()),
    ("torch.nn", "Module", "torch", ("optimizer",)),
)
_attached: dict[int, Run] = {}  # by the id of the target, which the run keeps alive until it is closed


def attach(
    target: Any,
    backends: Any = None,
    *,
    hparams: Any = None,
    project: str | None = None,
    name: str | None = None,
    id: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    tags: Mapping[str, Any] | Iterable[str] | None = None,
    reduce: Mapping[str, str] | None = None,
    timeout: float = 30,
    per_rank: bool = False,
    val_batches: bool = False,
    watch: Any = False,
    traces: Mapping[str, Any] | None = None,
    **extras: Any,
) -> Run:
    """Start a run as `start` does, and hook it into a trainer, engine, accelerator or model.

    `watch` is True for weights and gradients, or a dict of `Run.watch`'s arguments. `traces` maps names to a
    function, or to a function and its `every`. A torch module also takes ``optimizer=``; an Ignite engine takes
    ``model=``, ``optimizer=``, ``evaluator=`` and ``output=``.
    """
    file, known = _framework_of(target)
    extras = {option: value for option, value in extras.items() if value is not None}
    for option in extras.keys() - known:
        raise TypeError(f"attach takes no {option}= for a {type(target).__name__}.")
    options = Options.parse(
        backends, project=project, name=name, id=id, dir=dir, tags=tags, reduce=reduce, timeout=timeout,
        per_rank=per_rank, val_batches=val_batches,
    )  # fmt: skip
    return _attach(file, target, Setup(options, hparams, watch, traces), extras)


def _attach(file: str, target: Any, setup: Setup, extras: dict[str, Any]) -> Run:
    if (earlier := _attached.get(id(target))) is not None:
        earlier._close("finished", unused_ok=True)
    run = setup.run
    if not run._disabled:
        try:
            importlib.import_module(f"{__name__}.{file}").hook(target, setup, **extras)
        except BaseException:
            run._close("failed", unused_ok=True)
            raise
        _attached[id(target)] = run
        run._on_close.append(lambda: _attached.pop(id(target), None))
    return run


def _framework_of(target: Any) -> tuple[str, tuple[str, ...]]:
    for module, kind, file, known in _FRAMEWORKS:
        if isinstance(target, getattr(sys.modules.get(module), kind, ())):
            if any(base.__name__ == "LightningModule" for base in type(target).__mro__):
                raise TypeError("attach takes Lightning's Trainer, not the LightningModule.")
            return file, known
    raise TypeError(
        f"Cannot attach to a {type(target).__name__}. attach takes a Lightning or Hugging Face Trainer, a Keras "
        "model, an Ignite Engine, an Accelerator or a torch module. For any other loop, use unilog.start."
    )
