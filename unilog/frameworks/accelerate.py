"""An Accelerate `Accelerator`: a plain loop whose ``accelerator.log`` calls arrive, from every rank."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unilog.frameworks.driver import Setup, guarded, note_hparams, patch
from unilog.frameworks.torch import as_optimizers, follow

_FILE = "unilog.json"
_ARGUMENTS = ("gradient_accumulation_steps", "mixed_precision", "num_processes")


class _Hooks:
    """These wrap the methods themselves, since a tracker hears only from the main process."""

    def __init__(self, accelerator: Any, setup: Setup) -> None:
        self.run, self._setup, self._accelerator = setup.run, setup, accelerator
        self._watched: Any = None

    @guarded
    def prepared(self, *_: Any, **__: Any) -> None:
        models = self._accelerator._models  # private, but the only record of what was prepared before `attach`
        model = self._accelerator.unwrap_model(models[0]) if models else None
        follow(self.run, model, as_optimizers(self._accelerator._optimizers))
        if model is not self._watched:
            self._watched = model
            self._setup.add_watch(model)

    def log(self, values: Any, step: int | None = None, log_kwargs: Any = None) -> None:
        self.run.log(values, step=step)

    @guarded
    def init_trackers(self, project_name: str, config: Any = None, init_kwargs: Any = None) -> None:
        note_hparams(self.run, config or {})

    def end_training(self) -> None:
        self.run.close()

    @guarded
    def save(self, models: Any, weights: Any, folder: str) -> None:
        if self._accelerator.is_local_main_process:
            Path(folder, _FILE).write_text(json.dumps(self.run.state_dict()))

    @guarded
    def load(self, models: Any, folder: str) -> None:
        if Path(folder, _FILE).exists():
            self.run.load_state_dict(json.loads(Path(folder, _FILE).read_bytes()))


def _then(first: Callable[..., Any], second: Callable[..., Any], returned: int) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        return (first(*args, **kwargs), second(*args, **kwargs))[returned]

    return functools.wraps((first, second)[returned])(both)


def hook(accelerator: Any, setup: Setup) -> None:
    run, ours = setup.run, _Hooks(accelerator, setup)
    run._start()
    note_hparams(run, {"trainer": {name: getattr(accelerator, name) for name in _ARGUMENTS}})
    setup.add_traces()
    ours.prepared()
    patch(run, accelerator, "prepare", _then(accelerator.prepare, ours.prepared, returned=0))
    for name in ("log", "init_trackers", "end_training"):
        patch(run, accelerator, name, _then(getattr(ours, name), getattr(accelerator, name), returned=1))
    run._on_close.append(accelerator.register_save_state_pre_hook(ours.save).remove)
    run._on_close.append(accelerator.register_load_state_pre_hook(ours.load).remove)
