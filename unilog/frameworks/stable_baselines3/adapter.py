"""Stable-Baselines3. The axis is environment steps, and a value lands on the step at which it was recorded."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.logger import Figure, HParam, Image, Video
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor, is_vecenv_wrapped

from unilog.compat import torch_media
from unilog.driver import Driver, RunPerFit, Scope, callers_in, guarded, score_of, without
from unilog.loggables import Histogram
from unilog.run.api import Run

_EACH = Scope(None, "step", repeats="kept")
_COUNT = Scope(None, "step", "last")
_EVALUATION = Scope("val", "point")
_UPDATES = "train/n_updates"
_REWARD = "val/mean_reward"
_EPISODE = {"r": "return", "l": "length"}  # any other key but the time is one of a monitor's `info_keywords`
_NUMBERS = (int, float, np.number, np.bool_, np.ndarray)
_STATE = "unilog_state"  # plain data, which `save` writes as JSON and `load` sets again
_HOOKS = ("learn", "save")
_NO_SETTINGS = ("env", "policy", "verbose", "tensorboard_log", "device")


class Learner:
    """Translates what one model does into calls of the driver."""

    def __init__(self, model: Any, driver: Driver) -> None:
        self.model = model
        self.driver = driver
        self._timesteps: int | None = None  # the model's count when the run last moved; None before `begin`
        self._logger: object = None
        self._evaluators: list[Any] = []

    @guarded
    def begin(self, total_timesteps: int, callback: object) -> None:
        """`learn` begins. A later one goes on along the run's axis, even if the model's own count starts again."""
        self._evaluators = list(_evaluators_in(callback))
        model = self.model
        driver = self.driver
        if self._timesteps is None:
            driver.drive()
            saved = getattr(model, _STATE, None)
            is_current = saved is not None and saved["timesteps"] == model.num_timesteps > 0
            driver.begin(0, saved if is_current else None, resumed_at=model.num_timesteps)
            _keep_hooks_out_of_copies(model, driver, self._note_state, self._saved)
        else:
            driver.begin(0)
        self._timesteps = model.num_timesteps
        if driver.checkpoints is not None:
            driver.checkpoints.begin(None, None, lambda which, step: None)
        if self._evaluators:
            driver.best(_REWARD, "max")
        driver.plan(total_timesteps - model.num_timesteps)
        self._watch()
        if model.logger is not self._logger:
            self._logger = model.logger
            self._listen_to(model.logger)
        self._check_monitor()
        driver.hparams(_describe(model, total_timesteps))

    @guarded
    def step(self, infos: Iterable[Mapping[str, Any]]) -> None:
        self._catch_up()
        for info in infos:
            if (episode := info.get("episode")) is not None:
                numbers = {key: one for key, one in episode.items() if key != "t" and isinstance(one, _NUMBERS)}
                self.driver.record({f"episode/{_EPISODE.get(key, key)}": one for key, one in numbers.items()}, _EACH)

    def _watch(self) -> None:
        self.driver.watch(self.model.policy)
        if (watch := self.driver.setup.watch) is not None and watch.what != {"weights"}:
            message = "Only weights are watched, since updates lie between steps. Give watch='weights'."
            self.driver.notices.warn("watch", message)

    def _check_monitor(self) -> None:
        env = self.model.get_env()
        if not is_vecenv_wrapped(env, VecMonitor) and not any(env.env_is_wrapped(Monitor)):
            advice = "Wrap it in VecMonitor, or make it with make_vec_env."
            self.driver.notices.problem("monitor", f"Episodes are not logged: the environment reports none. {advice}")

    @guarded
    def end(self) -> None:
        self._record_means()
        self._note_state()

    def _catch_up(self) -> None:
        """Go to the model's step. A callback that comes before ours may record or save before we have heard of it."""
        if self._timesteps is not None and (steps := self.model.num_timesteps - self._timesteps) > 0:
            self._timesteps += steps
            self.driver.begin_batch()
            self.driver.land_on(steps)
            self.driver.end_batch(0, steps)

    def _listen_to(self, logger: Any) -> None:
        """Hear each `record`. A dump comes a rollout late or never, and has only the last value under each key."""

        def record(key: str, value: object, exclude: object = None) -> None:
            type(logger).record(logger, key, value, exclude)
            self._record(key, value, logger.name_to_excluded[key])

        def dump(step: int = 0) -> None:
            self._end_dump()
            type(logger).dump(logger, step)

        self.driver.patch(logger, "record", record)
        self.driver.patch(logger, "dump", dump)
        self.driver.hide_in_copies(logger, ("record", "dump"))

    @guarded
    def _end_dump(self) -> None:
        self._record_means()
        self.driver.end_evaluation()  # what is evaluated next does not merge with it, even on the same step

    def _record_means(self) -> None:
        """What `record_mean` has gathered since the last dump."""
        logger = self.model.logger
        for key in logger.name_to_count:
            self._record(key, logger.name_to_value[key], logger.name_to_excluded[key])

    @guarded
    def _record(self, key: str, value: object, excluded: Iterable[str]) -> None:
        if value is None or ("tensorboard" in excluded and key != _UPDATES):
            return
        self._catch_up()
        if isinstance(value, HParam):
            self.driver.run.log_hparams(value.hparam_dict)
        elif key.startswith("eval/"):
            self.driver.record({key: _loggable(value)}, _EVALUATION._replace(evaluation=self._evaluator_name()))
        else:
            self.driver.record({key: _loggable(value)}, _COUNT if key == _UPDATES else _EACH)

    def _evaluator_name(self) -> str | None:
        """None for the first `EvalCallback`. Each further one has an environment, and so series, of its own."""
        callers = _callers()
        number = next((number for number, one in enumerate(self._evaluators) if one in callers), 0)
        return f"env{number + 1}" if number else None

    @guarded
    def _saved(self, path: object) -> None:
        """The first `EvalCallback` saves only a model that is the best so far."""
        if self.driver.checkpoints is None or not isinstance(path, str | os.PathLike):
            return
        judge = next((one for one in self._evaluators[:1] if one.best_model_save_path), None)
        verdict = judge and (judge in _callers() and score_of(_REWARD, float(judge.last_mean_reward), False))
        self.driver.checkpoints.saved(path if Path(path).suffix else f"{os.fspath(path)}.zip", verdict)

    @guarded
    def _note_state(self) -> None:
        self._catch_up()
        setattr(self.model, _STATE, {**self.driver.state(), "timesteps": self.model.num_timesteps})


def _callers() -> list[object]:
    return [variables.get("self") for variables in callers_in("stable_baselines3")]


def _keep_hooks_out_of_copies(
    model: Any, driver: Driver, before_save: Callable[[], None] = lambda: None,
    after_save: Callable[[object], None] = lambda path: None,
) -> None:  # fmt: skip
    """`save`, `pickle` and `deepcopy` take all attributes along. They get a twin that lacks ours."""

    def save(path: object, *args: object, **kwargs: object) -> None:
        before_save()
        without(model, _HOOKS).save(path, *args, **kwargs)
        after_save(path)

    driver.patch(model, "save", save)
    driver.hide_in_copies(model, _HOOKS)


def _evaluators_in(callback: object) -> Iterator[object]:
    if isinstance(callback, EvalCallback):
        yield callback
    for child in (*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)):
        yield from () if child is None else _evaluators_in(child)


def _loggable(value: Any) -> object:
    """A recorded value as unilog's, by the rules of the library's TensorBoard writer."""
    if isinstance(value, Image):
        return torch_media.image(value.image, value.dataformats)
    if isinstance(value, Video):
        return torch_media.video(value.frames, value.fps)
    if isinstance(value, Figure):
        return torch_media.figures(value.figure, value.close)
    return Histogram(value) if isinstance(value, np.ndarray | torch.Tensor) and value.ndim else value


def _describe(model: Any, total_timesteps: int) -> dict[str, object]:
    """An algorithm keeps its constructor's arguments as attributes. A schedule gives its value at the start."""
    settings: dict[str, object] = {"name": type(model).__name__, "policy": type(model.policy).__name__}
    for name in inspect.signature(type(model)).parameters:
        value = getattr(model, name, None)
        if value is not None and name not in _NO_SETTINGS:
            settings[name] = (
                value(1.0) if callable(value) and name.startswith(("learning_rate", "clip_range")) else value
            )
    settings["parameters"] = sum(one.numel() for one in model.policy.parameters())
    env = model.get_env()
    spec = env.get_attr("spec", 0)[0] if env.has_attr("spec") else None
    return {
        "model": settings,
        "env": {"id": getattr(spec, "id", None), "n_envs": model.n_envs},
        "fit": {"total_timesteps": total_timesteps},
    }


class UnilogCallback(BaseCallback):  # type: ignore[misc]
    """For ``learn(callback=...)``. It takes the arguments of `unilog.attach`, and `run` is the `Run`.

    Each further model that it sees trained is a run of its own.
    """

    def __init__(self, backends: object = None, **options: Any) -> None:
        super().__init__()
        self._fits = RunPerFit.of(backends, options)
        self._learner: Learner | None = None

    @property
    def run(self) -> Run:
        """The run of the latest model, or of the first to come."""
        return self._fits.current.run

    def _on_training_start(self) -> None:
        with self._fits.current.notices.guard("unilog's Stable-Baselines3 callback"):
            learner = self._learner
            driver = self._fits.begin(goes_on=learner is not None and learner.model is self.model)
            if learner is None or learner.driver is not driver or learner.model is not self.model:
                learner = Learner(self.model, driver)
                self._learner = learner
            learner.begin(self.locals["total_timesteps"], self.locals.get("callback"))

    def _on_step(self) -> bool:
        if self._learner is not None:
            self._learner.step(self.locals.get("infos", ()))
        return True

    def _on_training_end(self) -> None:
        self.finish(None)

    def finish(self, error: BaseException | None) -> None:
        """`learn` is over. The library calls no hook after an `error`."""
        if self._learner is not None:
            self._learner.end()
        self._fits.end(self._fits.current, error)


def hook(model: Any, driver: Driver) -> None:
    ours = UnilogCallback(driver)
    own_learn = model.learn
    signature = inspect.signature(own_learn)

    @functools.wraps(own_learn)
    def learn(*args: object, **kwargs: object) -> object:
        call = signature.bind(*args, **kwargs)
        call.arguments["callback"] = [ours, *_as_list(call.arguments.get("callback"))]
        try:
            return own_learn(*call.args, **call.kwargs)
        except BaseException as error:
            ours.finish(error)
            raise

    driver.patch(model, "learn", learn)
    _keep_hooks_out_of_copies(model, driver)


def _as_list(callback: object) -> list[object]:
    """`learn` takes a callback, a list of them, a function or None."""
    if isinstance(callback, list):
        return callback
    return [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
