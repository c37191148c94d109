"""XGBoost: `train`, `cv` and the scikit-learn estimators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import xgboost
from xgboost.callback import EarlyStopping, TrainingCallback

from unilog.driver import Driver, callers_in
from unilog.frameworks.boosting.estimators import Fit, Library, is_sent_to_fit
from unilog.frameworks.boosting.rounds import BoostingCallback, Score, Training, call_in_progress

_History = Mapping[str, Mapping[str, Sequence[float | tuple[float, float]]]]
_MAXIMIZED = ("auc", "pre", "map", "ndcg")


class UnilogCallback(BoostingCallback, TrainingCallback):  # type: ignore[misc]
    """For ``callbacks=`` of `xgboost.train`, `xgboost.cv` or an estimator. It takes the arguments of `unilog.attach`.

    `run` is the `Run`. Each further model that it sees trained, and each fit of a copy, is a run of its own.
    """

    def before_training(self, model: Any) -> Any:
        with self.fits.current.notices.guard("unilog's XGBoost callback"):
            training = self.begin(model.num_boosted_rounds())
            training.describe(call_in_progress("xgboost"), model)
            if not self.is_wrapped:
                training.end_with(_container(), succeeded=lambda: False)
        return model

    def after_iteration(self, model: object, epoch: int, evals_log: _History) -> bool:
        if (training := self.training) is not None:
            with training.driver.notices.guard("unilog's XGBoost callback"):
                _add_round(training, evals_log, _new_scores(training, evals_log))
        return False

    def after_training(self, model: Any) -> Any:
        if (training := self.training) is not None:
            with training.driver.notices.guard("unilog's XGBoost callback"):
                if scores := _new_scores(training, _container().history):  # a callback before ours stopped training
                    _add_round(training, _container().history, scores)
            if not self.is_wrapped:
                training.end(None)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """An estimator is saved with its callbacks. In our place it gets one of XGBoost's, which does nothing."""
        return super().__reduce__() if is_sent_to_fit(self.fits) else (TrainingCallback, ())


def _container() -> Any:
    """What XGBoost keeps the callbacks and their history in, for one call of `train` or `cv`."""
    return next(callers_in("xgboost"))["self"]


def _new_scores(training: Training, history: _History) -> list[Score]:
    """What the curves have gained. Two metrics of one name share a curve, which then gains two values a round."""
    scores = []
    for data, metrics in history.items():
        for metric, curve in metrics.items():
            for one in curve[training.taken.get((data, metric), 0) :]:
                scores.append(Score(data, metric, *one) if isinstance(one, tuple) else Score(data, metric, one))
            training.taken[data, metric] = len(curve)
    return scores


def _add_round(training: Training, history: _History, scores: Sequence[Score]) -> None:
    if history and not training.rounds:
        call = call_in_progress("xgboost")
        own = [name for matrix, name in call.get("evals", ()) if matrix is call["dtrain"]]
        training.name_sets(list(history), own[0] if own else None)
        _follow_early_stopping(training, history)
    training.add_round(scores)


def _follow_early_stopping(training: Training, history: _History) -> None:
    """Unless it is told otherwise, it goes by the last metric of the last set, and knows the direction by name."""
    for callback in _container().callbacks:
        if isinstance(callback, EarlyStopping) and (data := callback.data or list(history)[-1]) in history:
            metric = callback.metric_name or list(history[data])[-1]
            by_name = metric != "mape" and metric.startswith(_MAXIMIZED)
            training.monitor(data, metric, by_name if callback.maximize is None else callback.maximize)


def _with_callback(estimator: Any, fit: Fit, callback: UnilogCallback) -> Fit:
    def fit_with_callback(*args: object, **kwargs: object) -> object:
        own = estimator.callbacks
        estimator.callbacks = [callback, *(own or ())]
        try:
            return fit(*args, **kwargs)
        finally:
            estimator.callbacks = own

    return fit_with_callback


def hook(estimator: object, driver: Driver) -> None:
    if isinstance(estimator, xgboost.XGBRFClassifier | xgboost.XGBRFRegressor):
        raise TypeError(
            f"{type(estimator).__name__} takes no callbacks, and has no rounds to log. "
            "Log its results with unilog.start."
        )
    Library(UnilogCallback, _with_callback).attach(estimator, driver)
