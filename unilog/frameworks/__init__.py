"""`attach`, and one thin adapter for each framework. Importing this imports none of them."""

from __future__ import annotations

import importlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unilog.driver import Driver, Setup
from unilog.run.api import Run


@dataclass(frozen=True)
class _Framework:
    module: str
    class_name: str
    adapter: str
    """The file here whose ``hook(target, driver, **extras)`` attaches."""
    extras: tuple[str, ...] = ()
    """The arguments of `attach` that only some frameworks take."""
    saves: bool = False
    """Whether it takes `checkpoints`."""


# A Keras model can be a torch module too, so the order counts.
_FRAMEWORKS = (
    _Framework("lightning.pytorch", "Trainer", "lightning", saves=True),
    _Framework("pytorch_lightning", "Trainer", "pytorch_lightning", saves=True),
    _Framework("keras", "Model", "keras", saves=True),
    _Framework("transformers.trainer", "Trainer", "transformers", saves=True),
    _Framework("ignite.engine", "Engine", "ignite", ("optimizer", "model", "evaluator", "output")),
    _Framework("accelerate", "Accelerator", "accelerate"),
    _Framework("stable_baselines3.common.base_class", "BaseAlgorithm", "stable_baselines3", saves=True),
    _Framework("xgboost", "XGBModel", "xgboost"),
    _Framework("lightgbm", "LGBMModel", "lightgbm"),
    _Framework("torch.nn", "Module", "torch", ("optimizer",)),
)
_attached: weakref.WeakValueDictionary[int, Driver] = weakref.WeakValueDictionary()  # by the id of the target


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
    group: str | None = None,
    fork: bool | None = None,
    reduce: Mapping[str, str | Sequence[str]] | None = None,
    best: Mapping[str, str] | None = None,
    timeout: float | None = None,
    per_rank: bool | None = None,
    val_batches: bool | None = None,
    capture: Iterable[str] | None = None,
    stall: float | None = None,
    on_alert: Callable[[str], object] | None = None,
    axes: Mapping[str, str] | None = None,
    spikes: bool | Mapping[str, Any] | None = None,
    watch: Any = False,
    traces: Mapping[str, Any] | None = None,
    checkpoints: str | Sequence[str] | None = None,
    **extras: Any,
) -> Run:
    """Start a run that logs a framework's training, as in ``unilog.attach(trainer, ["mlflow", "wandb"])``.

    Call it before you train. The options from `hparams` to `spikes` are those of `unilog.start`.

    Args:
        target: A Lightning or Hugging Face Trainer, a Keras model, an Ignite Engine, an Accelerator, a torch module,
            a Stable-Baselines3 algorithm, or an XGBoost or LightGBM estimator.
        backends: One backend or a list. Each is a name such as ``"wandb"``, a dict with a ``type``, or a `Backend`.
            The default is ``UNILOG_BACKENDS``, the config file's, or else CSV.
        watch: True logs histograms of the weights and gradients. A dict gives the arguments of `Run.watch`.
        traces: Maps names to a function for `Run.trace`, or to a pair of a function and its `every`.
        checkpoints: Which of the framework's checkpoints to keep: ``best``, ``last``, ``all``, or a list of those.
        extras: A torch module takes ``optimizer=``. An Ignite Engine also takes ``model=``, ``evaluator=`` and
            ``output=``.
    """
    framework = _framework_of(target)
    extras = {option: value for option, value in extras.items() if value is not None}
    for option in extras.keys() - framework.extras:
        raise TypeError(f"attach takes no {option}= for a {type(target).__name__}.")
    setup = Setup.of(
        backends, hparams, watch, traces, project=project, name=name, id=id, dir=dir, tags=tags, group=group, fork=fork,
        reduce=reduce, best=best, timeout=timeout, per_rank=per_rank, val_batches=val_batches,
        capture=capture, stall=stall, on_alert=on_alert, axes=axes, spikes=spikes, checkpoints=checkpoints,
    )  # fmt: skip
    if setup.checkpoints and not framework.saves:
        raise TypeError(f"attach takes no checkpoints= for a {type(target).__name__}. Log a unilog.Artifact instead.")
    return _attach(framework, target, setup, extras)


def _attach(framework: _Framework, target: object, setup: Setup, extras: Mapping[str, object]) -> Run:
    if (earlier := _attached.get(id(target))) is not None:
        earlier.abandon()
    driver = Driver(setup)
    try:
        importlib.import_module(f"{__name__}.{framework.adapter}").hook(target, driver, **extras)
    except BaseException as error:
        driver.abandon(error)
        raise
    _attached[id(target)] = driver
    # While the run is open, this keeps the driver alive with its `Run`, and the target's id from being reused.
    driver.on_close(lambda: _attached.pop(id(target), driver))
    return driver.run


def _framework_of(target: object) -> _Framework:
    for framework in _FRAMEWORKS:
        if isinstance(target, getattr(sys.modules.get(framework.module), framework.class_name, ())):
            if any(base.__name__ == "LightningModule" for base in type(target).__mro__):
                raise TypeError("attach takes Lightning's Trainer, not the LightningModule.")
            return framework
    raise TypeError(
        f"Cannot attach to a {type(target).__name__}. attach takes a Lightning or Hugging Face Trainer, a Keras "
        "model, an Ignite Engine, an Accelerator, a torch module, a Stable-Baselines3 algorithm, or an XGBoost or "
        "LightGBM estimator. For any other loop, use unilog.start."
    )
