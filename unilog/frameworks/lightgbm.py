"""LightGBM: `train`, `cv` and the scikit-learn estimators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from unilog.driver import Driver
from unilog.frameworks.boosting.estimators import Fit, Library
from unilog.frameworks.boosting.rounds import BoostingCallback, Score, Training, call_in_progress


class UnilogCallback(BoostingCallback):
    """For ``callbacks=`` of `lightgbm.train`, `lightgbm.cv` or `fit`. It takes the arguments of `unilog.attach`.

    `run` is the `Run`. Each further model that it sees trained, and each fit of a copy, is a run of its own.
    """

    def __init__(self, backends: object = None, **options: Any) -> None:
        super().__init__(backends, **options)
        self.order = -1_000  # before any callback that may stop training

    def __call__(self, env: Any) -> None:
        with self.fits.current.notices.guard("unilog's LightGBM callback"):
            scores = [_score(result) for result in env.evaluation_result_list]
            training = self._begin(env, scores) if env.iteration == env.begin_iteration else self.training
            if training is not None:
                training.add_round(scores)

    def _begin(self, env: Any, scores: Sequence[Score]) -> Training:
        """LightGBM has no hook for the start or the end of training."""
        call = call_in_progress("lightgbm")
        model = env.model
        planned = env.end_iteration - env.begin_iteration
        training = self.begin(env.begin_iteration)
        training.describe(call, model)
        training.name_sets(list(dict.fromkeys(score.data for score in scores)), _name_of_training_data(call))
        callbacks = call["callbacks_set"]
        if not self.is_wrapped:
            training.end_with(callbacks, succeeded=lambda: training.rounds == planned or model.best_iteration > 0)
        for stopper in (callback for callback in callbacks if hasattr(callback, "stopping_rounds")):
            for score, result in zip(scores, env.evaluation_result_list, strict=True):
                if not stopper.first_metric_only or score.metric == scores[0].metric:
                    training.monitor(score.data, score.metric, maximize=result[3])
        return training


def _score(result: Sequence[Any]) -> Score:
    """A result is the set, the metric, the value, whether more is better, and in `cv` the folds' deviation."""
    return Score(result[0], result[1], result[2], result[4] if len(result) > 4 else None)


def _name_of_training_data(call: Mapping[str, Any]) -> str | None:
    return call["train_data_name"] if call.get("is_valid_contain_train") else None


def _with_callback(estimator: object, fit: Fit, callback: UnilogCallback) -> Fit:
    def fit_with_callback(*args: object, callbacks: Sequence[object] | None = None, **kwargs: object) -> object:
        return fit(*args, callbacks=[callback, *(callbacks or ())], **kwargs)

    return fit_with_callback


def hook(estimator: object, driver: Driver) -> None:
    Library(UnilogCallback, _with_callback).attach(estimator, driver)
