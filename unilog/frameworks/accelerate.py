"""An Accelerate `Accelerator`: a plain loop whose ``accelerator.log`` calls arrive, from every rank."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unilog.driver import Driver, guarded

_FILE = "unilog.json"
_ARGUMENTS = ("gradient_accumulation_steps", "mixed_precision", "num_processes")


class _Hooks:
    """These wrap the methods themselves, since a tracker hears only from the main process."""

    def __init__(self, accelerator: Any, driver: Driver) -> None:
        self.driver = driver
        self._accelerator = accelerator

    @guarded
    def follow_prepared(self) -> None:
        # Private, but the only record of what was prepared before `attach`.
        models = self._accelerator._models  # noqa: SLF001
        optimizers = self._accelerator._optimizers  # noqa: SLF001
        self.driver.follow(self._accelerator.unwrap_model(models[0]) if models else None, optimizers)

    def prepare(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        prepared = original(*args, **kwargs)
        self.follow_prepared()
        return prepared

    def log(self, values: Mapping[str, object], step: int | None = None, log_kwargs: object = None) -> None:
        self.driver.run.log(values, step=step)

    @guarded
    def init_trackers(self, project_name: str, config: object = None, init_kwargs: object = None) -> None:
        self.driver.hparams(config or {})

    def end_training(self) -> None:
        self.driver.run.close()

    @guarded
    def save(self, models: object, weights: object, folder: str) -> None:
        if self._accelerator.is_local_main_process:
            Path(folder, _FILE).write_text(json.dumps(self.driver.run.state_dict()))

    @guarded
    def load(self, models: object, folder: str) -> None:
        if Path(folder, _FILE).exists():
            self.driver.run.load_state_dict(json.loads(Path(folder, _FILE).read_bytes()))


def _ahead_of(original: Callable[..., object], ours: Callable[..., None]) -> Callable[..., object]:
    @functools.wraps(original)
    def both(*args: object, **kwargs: object) -> object:
        ours(*args, **kwargs)
        return original(*args, **kwargs)

    return both


def hook(accelerator: Any, driver: Driver) -> None:
    ours = _Hooks(accelerator, driver)
    driver.start()
    driver.hparams({"trainer": {name: getattr(accelerator, name) for name in _ARGUMENTS}})
    ours.follow_prepared()
    driver.patch(accelerator, "prepare", functools.partial(ours.prepare, accelerator.prepare))
    for name in ("log", "init_trackers", "end_training"):
        driver.patch(accelerator, name, _ahead_of(getattr(accelerator, name), getattr(ours, name)))
    driver.on_close(accelerator.register_save_state_pre_hook(ours.save).remove)
    driver.on_close(accelerator.register_load_state_pre_hook(ours.load).remove)
