"""Hooks on a scikit-learn estimator that its copies inherit, and that a saved model leaves behind."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unilog.driver import Driver, RunPerFit, without
from unilog.frameworks.boosting.rounds import BoostingCallback

_METHODS = ("fit", "__sklearn_clone__", "__deepcopy__", "__reduce_ex__")

Fit = Callable[..., object]


@dataclass(frozen=True)
class Library:
    """How a library's estimators are given a callback."""

    callback: type[BoostingCallback]
    with_callback: Callable[[Any, Fit, Any], Fit]
    """From an estimator, its `fit` and a callback, a `fit` that calls the callback."""

    def attach(self, estimator: object, driver: Driver) -> None:
        for name, method in _Hooks(self, estimator, RunPerFit.attached_to(driver)).methods().items():
            driver.patch(estimator, name, method)

    def adopt(self, twin: object, fits: RunPerFit) -> object:
        vars(twin).update(_Hooks(self, twin, fits).methods())
        return twin


def is_sent_to_fit(fits: RunPerFit) -> bool:
    """Whether a pickle that is being made is for a worker, and not for a file.

    A search sends fresh clones. The original is sent only by the thread that feeds a pool of processes.
    """
    if fits.is_detached:
        return False
    return (fits.is_copy and not fits.count) or threading.current_thread().name == "QueueFeederThread"


@dataclass(frozen=True)
class _Hooks:
    """An estimator's methods. `clone`, `deepcopy` and `pickle` look on the instance, so its class stays as it is."""

    library: Library
    estimator: Any
    fits: RunPerFit

    def methods(self) -> dict[str, Fit]:
        own_fit = type(self.estimator).fit.__get__(self.estimator)

        @functools.wraps(own_fit)  # scikit-learn reads the signature
        def fit(*args: object, **kwargs: object) -> object:
            if self.fits.is_detached:
                return own_fit(*args, **kwargs)
            callback = self.library.callback(self.fits)
            with callback.around_fit(_describe(self.estimator)):
                return self.library.with_callback(self.estimator, own_fit, callback)(*args, **kwargs)

        return dict(zip(_METHODS, (fit, self._clone, self._deepcopy, self._reduce), strict=True))

    def _clone(self) -> object:
        from sklearn.base import clone

        return self.library.adopt(clone(without(self.estimator, _METHODS)), self.fits.copy())

    def _deepcopy(self, memo: dict[int, object]) -> object:
        return self.library.adopt(copy.deepcopy(without(self.estimator, _METHODS), memo), self.fits.copy())

    def _reduce(self, protocol: int) -> object:
        if is_sent_to_fit(self.fits):
            return self.library.adopt, (without(self.estimator, _METHODS), self.fits.copy())
        return without(self.estimator, _METHODS).__reduce_ex__(protocol)


def _describe(estimator: object) -> dict[str, object]:
    """Its hyperparameters. Not by `get_params`, since XGBoost's draws from the user's random generator."""
    attributes = dict(vars(estimator))
    attributes |= attributes.pop("kwargs", {})
    settings = {
        name: value
        for name, value in attributes.items()
        if value is not None and name == name.strip("_") and name not in ("fit", "callbacks")
    }
    return {"model": {"name": type(estimator).__name__, **settings}}
