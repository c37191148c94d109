"""What XGBoost's and LightGBM's callbacks share: a round is a step, and an evaluation set has a phase."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from unilog.driver import TRAIN, Driver, RunPerFit, Scope, callers_in, guarded
from unilog.run.api import Run

_VAL = Scope("val", "point", shared=True)
_CALL_SETTINGS = ("num_boost_round", "early_stopping_rounds", "nfold", "stratified")
_SAMPLE = 200  # rows


@dataclass(frozen=True)
class Score:
    """One metric on one evaluation set. In `cv` it is the mean of the folds, and has a `std`."""

    data: str
    metric: str
    value: float
    std: float | None = None


def call_in_progress(library: str) -> Mapping[str, Any]:
    """The variables of `train` or `cv`. Callbacks are not told which set is the training data, or of the settings."""
    return next((found for found in callers_in(library) if {"params", "num_boost_round"} <= found.keys()), {})


def _set_with_training_data(names: Sequence[str]) -> str | None:
    """The set of an estimator's `fit` that holds the training data. The library tells only if it is the very object."""
    for call in callers_in("xgboost", "lightgbm"):
        if "X" in call and isinstance(sets := call.get("eval_set"), list | tuple):
            for name, (features, labels) in zip(names, sets, strict=False):
                if features is call["X"] or (_is_copy(features, call["X"]) and _is_copy(labels, call.get("y"))):
                    return name
    return None


def _is_copy(one: Any, other: Any) -> bool:
    """Whether two tables are alike, as a pipeline's `transform` and `fit_transform` leave them. It takes a sample."""
    if np.shape(one) != np.shape(other):
        return False
    rows = slice(None, None, np.shape(one)[0] // _SAMPLE + 1)
    try:
        ours, theirs = (np.asarray(part.data if hasattr(part, "nnz") else part) for part in (one[rows], other[rows]))
        if ours.dtype.kind == "f":
            return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-4, equal_nan=True)
        return np.array_equal(ours.astype(str), theirs.astype(str))
    except (TypeError, ValueError):  # such as an array on a GPU
        return False


class Training:
    """One call of `train` or `cv`."""

    def __init__(self, fits: RunPerFit, rounds_before: int) -> None:
        self.rounds = 0
        """How many this call has logged."""
        self.taken: dict[tuple[str, str], int] = {}
        """For a library that passes whole curves: how many values of each set and metric have been logged."""
        self._fits = fits
        self._scopes: dict[str, Scope] = {}
        self._is_over = False
        self._succeeded: Callable[[], bool] = lambda: False
        goes_on = rounds_before > 0 and rounds_before == fits.current.run.step
        self.driver: Driver = fits.begin(goes_on)
        if self.driver.is_active:
            self.driver.drive()
            self.driver.begin(0, resumed_at=0 if rounds_before == self.driver.run.step else rounds_before)
            if self.driver.setup.watch is not None:
                self.driver.notices.problem("watch", "watch= logs nothing here: trees have no weights or gradients.")

    @guarded
    def describe(self, call: Mapping[str, Any], model: object) -> None:
        """Log the settings of `call`, which is what `call_in_progress` gives."""
        given: dict[str, list[object]] = {}
        for name, value in call["params"].items() if isinstance(call["params"], Mapping) else call["params"]:
            if value is not None:
                given.setdefault(name, []).append(value)  # in a list of pairs, a name can come again
        params = {name: values if len(values) > 1 else values[0] for name, values in given.items()}
        settings = {name: call[name] for name in _CALL_SETTINGS if call.get(name) is not None}
        self.driver.hparams({"model": params, "fit": settings})
        self.driver.plan(call["num_boost_round"])
        self.driver.watch(None if self.driver.setup.watch else model)

    def name_sets(self, names: Sequence[str], training_data: str | None) -> None:
        """Give each set its phase. Where none is the training data itself, one that is called so stands for it."""
        called_so = next((name for name in names if name.lower() in ("train", "training")), None)
        training_data = training_data or _set_with_training_data(names) or called_so
        others = {name for name in names if name != training_data}
        self._scopes = {name: _VAL._replace(evaluation=name if len(others) > 1 else None) for name in others}

    @guarded
    def monitor(self, data: str, metric: str, maximize: bool) -> None:
        """Ask for the best value of what early stopping goes by."""
        if (scope := self._scopes.get(data)) is not None:
            self.driver.best("/".join(filter(None, ("val", scope.evaluation, metric))), "max" if maximize else "min")

    @guarded
    def add_round(self, scores: Sequence[Score]) -> None:
        self.rounds += 1
        values: dict[str, dict[str, float]] = {}
        for score in scores:
            metrics = values.setdefault(score.data, {})
            for suffix, value in (("", score.value), ("_std", score.std)):
                if value is not None:
                    if (name := score.metric + suffix) in metrics:  # the user's own metric has a built-in one's name
                        metrics[f"{score.metric}_builtin{suffix}"] = metrics[name]
                    metrics[name] = value
        self.driver.begin_batch()
        for data, metrics in values.items():
            self.driver.record(metrics, self._scopes.get(data, TRAIN))
        self.driver.end_batch(0, 1)
        if not scores and self.rounds == 1 and not self._fits.is_copy:
            self.driver.notices.emit(logging.INFO, "The run gets no curves, since this training has no evaluation set.")

    def end(self, error: BaseException | None) -> None:
        if not self._is_over:
            self._is_over = True
            self._fits.end(self.driver, error)

    def end_with(self, local: object, succeeded: Callable[[], bool]) -> None:
        """End once `local` is gone, which only the library's call holds. No hook hears of an error in that call."""
        self._succeeded = succeeded
        weakref.finalize(local, self.settle).atexit = False

    def settle(self) -> None:
        """The library's call is over, although a traceback may still hold its variables."""
        if not self._is_over:
            self.end(None if self._succeeded() else RuntimeError())
            self._succeeded = lambda: False  # lets the model go


class BoostingCallback:
    """Gives each call of `train` or `cv` a `Training`, in the right run."""

    def __init__(self, backends: object = None, **options: Any) -> None:
        self.fits = RunPerFit.of(backends, options)
        self._trainings: dict[int, Training] = {}  # by thread, since a search may share one callback among several
        self._estimator: Mapping[str, object] | None = None

    @property
    def run(self) -> Run:
        """The run of the latest training, or of the first to come."""
        return self.fits.current.run

    @property
    def training(self) -> Training | None:
        return self._trainings.get(threading.get_ident())

    @property
    def is_wrapped(self) -> bool:
        """Whether `around_fit` will end the training."""
        return self._estimator is not None

    def begin(self, rounds_before: int) -> Training:
        if (earlier := self.training) is not None:
            earlier.settle()
        training = Training(self.fits, rounds_before)
        self._trainings[threading.get_ident()] = training
        if self._estimator is not None and training.driver.is_active:
            training.driver.hparams(self._estimator)
        return training

    @contextmanager
    def around_fit(self, estimator: Mapping[str, object]) -> Iterator[None]:
        """`estimator` has its hyperparameters. A fit that fails before its first round is a failed run too."""
        self._estimator = estimator
        try:
            yield
        except BaseException as error:
            (self.training or self.begin(0)).end(error)
            raise
        (self.training or self.begin(0)).end(None)

    def __deepcopy__(self, memo: object) -> Self:
        return type(self)(self.fits.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fits,)
