"""Stable-Baselines3. The axis is environment steps, and a value lands on the step at which it was recorded."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from unilog.driver import Driver, RunPerFit
from unilog.frameworks.stable_baselines3.learner import Learner, keep_hooks_out_of_copies
from unilog.run.api import Run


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
    keep_hooks_out_of_copies(model, driver)


def _as_list(callback: object) -> list[object]:
    """`learn` takes a callback, a list of them, a function or None."""
    if isinstance(callback, list):
        return callback
    return [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
