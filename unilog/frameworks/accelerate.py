"""An Accelerate `Accelerator`: a plain loop whose ``accelerator.log`` calls arrive, from every rank.

Importing this makes ``log_with="unilog"`` work from Accelerate 1.15 on. Older releases take an instance:
``log_with=UnilogTracker(project)``.
"""

from __future__ import annotations

import functools
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, tracking

from unilog.compat.wandb import media
from unilog.driver import Driver, Setup, State, callers_in, guarded, hook_forwards
from unilog.run.api import Run

_FILE = "unilog.json"
_ARGUMENTS = ("gradient_accumulation_steps", "mixed_precision", "num_processes")
_STATE_HOOKS = ("_save_model_state_pre_hook", "_load_model_state_pre_hook")
_TRACKERS_METHODS = ("log", "init_trackers", "end_training")


class _Hooks:
    """What comes ahead of the accelerator's methods. A tracker would hear only from the main process."""

    def __init__(self, accelerator: Any, driver: Driver) -> None:
        self.driver = driver
        self._accelerator = accelerator
        self._model: Any = None
        self._undecided: State | None = None  # an earlier state of this run, loaded to be evaluated or trained
        self._stop_listening: Callable[[], None] = lambda: None
        driver.on_close(lambda: self._stop_listening())

    @guarded
    def follow_prepared(self) -> None:
        # Private, but the only record of what was prepared before `attach`.
        models = self._accelerator._models  # noqa: SLF001
        optimizers = self._accelerator._optimizers  # noqa: SLF001
        self._model = self._accelerator.unwrap_model(models[0]) if models else None
        self.driver.follow(self._model, optimizers)

    def users_state_hooks(self) -> dict[str, object]:
        held = {name: vars(self._accelerator)[name] for name in _STATE_HOOKS}
        return {
            name: OrderedDict((key, hook) for key, hook in hooks.items() if hook not in (self.save, self.load))
            for name, hooks in held.items()
        }

    def prepare(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        prepared = original(*args, **kwargs)
        self.follow_prepared()
        return prepared

    def log(self, values: Mapping[str, object], step: int | None = None, log_kwargs: object = None) -> None:
        self.driver.run.log(values, step=step)

    @guarded
    def init_trackers(self, project_name: str, config: object = None, init_kwargs: object = None) -> None:
        driver = self.driver
        if not driver.suggest_project(project_name) and driver.setup.options.project is None:
            advice = f"Give attach project={project_name!r}."
            driver.notices.warn("project", f"The run had begun, so it is not in the project {project_name!r}. {advice}")
        self._open()
        driver.hparams(config or {})

    def _open(self) -> None:
        if not self.driver.is_open:
            self.driver.start()

    def end_training(self) -> None:
        self.driver.run.close()

    @guarded
    def save(self, models: object, weights: object, folder: str) -> None:
        self._open()
        if self._accelerator.is_local_main_process:
            Path(folder, _FILE).write_text(json.dumps(self._undecided or self.driver.run.state_dict()))

    @guarded
    def load(self, models: object, folder: str) -> None:
        """A run that has trained here goes back only once training does. Scripts load their best state to test it."""
        if not Path(folder, _FILE).exists():
            return
        state = json.loads(Path(folder, _FILE).read_bytes())
        run = self.driver.run
        self._stop_listening()
        self._undecided = state
        if self._model is not None and self.driver.has_values and state["id"] == run.id and state["step"] < run.step:
            self.driver.begin_evaluation(state)
            self._stop_listening = hook_forwards(self._model, self._forward)
        else:
            self.backward()

    def _forward(self) -> None:
        if self._model.training and torch.is_grad_enabled():
            self.backward()

    @guarded
    def backward(self, *_: object, **__: object) -> None:
        """Training goes on."""
        if (state := self._undecided) is not None:
            self._undecided = None
            self._stop_listening()
            self.driver.end_evaluation()
            self.driver.run.load_state_dict(state)


def _ahead(ours: Callable[..., None], original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    ours(*args, **kwargs)
    return original(*args, **kwargs)


def hook(accelerator: Any, driver: Driver) -> None:
    ours = _follow(accelerator, driver)
    for name in _TRACKERS_METHODS:
        driver.wrap(accelerator, name, functools.partial(_ahead, getattr(ours, name)))


def _follow(accelerator: Any, driver: Driver) -> _Hooks:
    """All that a tracker is not told: models, optimizers and saved states."""
    ours = _Hooks(accelerator, driver)
    driver.start_if_continued()  # `init_trackers` may yet name the project
    driver.hparams({"trainer": {name: getattr(accelerator, name) for name in _ARGUMENTS}})
    ours.follow_prepared()
    driver.wrap(accelerator, "prepare", ours.prepare)
    driver.wrap(accelerator, "backward", functools.partial(_ahead, ours.backward))
    driver.on_close(accelerator.register_save_state_pre_hook(ours.save).remove)
    driver.on_close(accelerator.register_load_state_pre_hook(ours.load).remove)
    driver.hide_in_copies(accelerator, ("prepare", "backward", *_TRACKERS_METHODS), ours.users_state_hooks)
    return ours


class UnilogTracker(tracking.GeneralTracker):  # type: ignore[misc]
    """What ``log_with="unilog"`` builds. ``init_kwargs["unilog"]`` takes the arguments of `unilog.attach`.

    Like every tracker, it exists only on the main process.
    """

    name = "unilog"
    requires_logging_directory = False

    def __init__(self, project_name: str, backends: object = None, **options: Any) -> None:
        self._driver = Driver(Setup.of(backends, **options).for_one_rank())
        self._project = project_name
        super().__init__()

    @property
    def tracker(self) -> Run:
        """The run, which ``accelerator.get_tracker("unilog", unwrap=True)`` returns."""
        return self._driver.run

    def start(self) -> None:
        owners = (variables.get("self") for variables in callers_in("accelerate"))  # trackers are not given it
        accelerator = next(owner for owner in owners if isinstance(owner, Accelerator))
        if self._driver.is_active and not self._driver.is_open:
            _follow(accelerator, self._driver).init_trackers(self._project)

    def store_init_configuration(self, values: object) -> None:
        self.tracker.log_hparams(values)

    def log(self, values: Mapping[str, object], step: int | None = None, **options: Any) -> None:
        """``log_kwargs["unilog"]`` takes the `phase` and `weight` of `Run.log`."""
        self.tracker.log(values, step=step, **options)

    def log_images(self, values: Mapping[str, Iterable[object]], step: int | None = None, **_: object) -> None:
        """Log lists or batches of pictures, as ``<name>/0``, ``<name>/1`` and so on."""
        with self._driver.notices.guard("A call to log_images"):
            pictures = {name: list(map(media.Image, images)) for name, images in values.items()}
            self.log(media.translate(pictures, self._driver.notices), step)

    def finish(self) -> None:
        self.tracker.close()


if hasattr(tracking, "register_tracker_class"):
    tracking.register_tracker_class(UnilogTracker)
