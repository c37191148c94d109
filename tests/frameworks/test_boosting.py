"""XGBoost and LightGBM, against the results that they keep themselves."""

import copy
import gc
import pickle
import traceback
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import joblib
import lightgbm
import numpy as np
import pandas
import pytest
import scipy.sparse
import xgboost
from joblib.externals.loky import get_reusable_executor
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.utils.validation import has_fit_parameter
from support import known
from support.learners import X_VAL, Y_VAL, X, Y, numbered

import unilog
from unilog.frameworks import lightgbm as our_lightgbm
from unilog.frameworks import xgboost as our_xgboost
from unilog.run.ending import exits

pytestmark = [pytest.mark.filterwarnings("ignore:.*eval_set.*"), pytest.mark.xdist_group("boosting")]


@pytest.fixture(autouse=True, scope="module")
def shared_workers():
    yield
    get_reusable_executor(reuse=True).shutdown()


class XGBoost:
    metric, callback, goes_on, set_names = "rmse", our_xgboost.UnilogCallback, "xgb_model", "validation_{}"

    def estimator(self, rounds=3, **settings):
        return xgboost.XGBRegressor(n_estimators=rounds, max_depth=2, n_jobs=1, **settings)

    def fit(self, model, sets=((X_VAL, Y_VAL),), **arguments):
        return model.fit(X, Y, eval_set=list(sets), verbose=False, **arguments)

    def train(self, callback, rounds=3, patience=None, metric=None, **arguments):
        data, results = xgboost.DMatrix(X, Y), {}
        stopping = [xgboost.callback.EarlyStopping(rounds=patience)] if patience else []
        model = xgboost.train(
            {"max_depth": 2, "eta": 0.9, "nthread": 1}, data, rounds, callbacks=[*stopping, callback],
            evals=[(data, "mine"), (xgboost.DMatrix(X_VAL, Y_VAL), "test")], evals_result=results, verbose_eval=False,
            custom_metric=metric, **arguments,
        )  # fmt: skip
        return model, results["mine"]["rmse"], results["test"]["rmse"]

    def cv(self, callback):
        found = xgboost.cv({"nthread": 1}, xgboost.DMatrix(X, Y), 3, callbacks=[callback], as_pandas=False)
        return found["train-rmse-mean"], found["test-rmse-mean"], found["test-rmse-std"]


class LightGBM:
    metric, callback, goes_on, set_names = "l2", our_lightgbm.UnilogCallback, "init_model", "valid_{}"
    small = {"max_depth": 2, "min_child_samples": 2, "n_jobs": 1, "verbose": -1}  # noqa: RUF012

    def estimator(self, rounds=3, **settings):
        return lightgbm.LGBMRegressor(n_estimators=rounds, **self.small | settings)

    def fit(self, model, sets=((X_VAL, Y_VAL),), **arguments):
        return model.fit(X, Y, eval_set=list(sets), **arguments)

    def train(self, callback, rounds=3, patience=None, metric=None, **arguments):
        data, results = lightgbm.Dataset(X, Y), {}
        stopping = [lightgbm.early_stopping(patience, verbose=False)] if patience else []
        model = lightgbm.train(
            {**self.small, "eta": 0.9, "objective": "l2"}, data, rounds, [data, lightgbm.Dataset(X_VAL, Y_VAL)],
            ["mine", "test"], feval=metric, callbacks=[*stopping, callback, lightgbm.record_evaluation(results)],
            **arguments,
        )  # fmt: skip
        return model, results["mine"]["l2"], results["test"]["l2"]

    def cv(self, callback):
        params, data = {**self.small, "objective": "l2"}, lightgbm.Dataset(X, Y)
        found = lightgbm.cv(params, data, 3, nfold=3, stratified=False, eval_train_metric=True, callbacks=[callback])
        return found["train l2-mean"], found["valid l2-mean"], found["valid l2-stdv"]


@pytest.fixture(params=[XGBoost(), LightGBM()], ids=["xgboost", "lightgbm"])
def library(request, warnings):
    yield request.param
    assert warnings() == []


def all_runs():
    runs = [unilog.read(journal.parent) for journal in Path("runs").glob("*/*/journal.jsonl")]
    return sorted(runs, key=lambda run: run.attempts[0].start_time)


def test_the_training_data_is_train_and_a_lone_other_set_is_val_whatever_their_names(library):
    with (callback := library.callback("csv", hparams={"model.eta": "mine"})).run as run:
        _, train, val = library.train(callback)
    assert known.curves(run.dir) == {f"train/{library.metric}": numbered(train), f"val/{library.metric}": numbered(val)}
    history = unilog.read(run.dir)
    assert history.status == "finished"
    assert [history.hparams[name] for name in ("model.max_depth", "model.eta", "fit.num_boost_round")] == [2, "mine", 3]


def test_several_sets_keep_their_names(library):
    with unilog.attach(model := library.estimator(), "csv") as run:
        library.fit(model, [(X, Y), (X_VAL, Y_VAL), (X_VAL[:9], Y_VAL[:9])])
    names = ["train", *(f"val/{library.set_names.format(number)}" for number in (1, 2))]
    own = [numbered(results[library.metric]) for results in model.evals_result_.values()]
    assert known.curves(run.dir) == {f"{name}/{library.metric}": one for name, one in zip(names, own, strict=True)}
    assert unilog.read(run.dir).hparams["model.name"] == type(model).__name__


def test_the_training_data_is_known_where_the_estimator_makes_a_second_set_of_it(library):
    with unilog.attach(model := library.estimator(), "csv") as run:
        library.fit(model, [(X_VAL, Y_VAL), (X, Y.copy())], sample_weight=np.ones(len(X)))
    val, train = (numbered(results[library.metric]) for results in model.evals_result_.values())
    assert known.curves(run.dir) == {f"train/{library.metric}": train, f"val/{library.metric}": val}


def test_the_round_that_stops_training_is_logged_and_the_monitor_gives_a_best_value(library):
    _, _, val = library.train(callback := library.callback("csv"), rounds=50, patience=2)
    folder = callback.run.dir
    exits.close_all()
    curves = known.curves(folder)
    assert len(val) < 50 and curves[f"val/{library.metric}"] == numbered(val)
    assert curves[f"best/val/{library.metric}"][-1][1] == min(val)
    assert unilog.read(folder).status == "finished"


def test_cv_logs_the_folds_mean_and_deviation(library):
    with (callback := library.callback("csv")).run as run:
        train, val, deviation = library.cv(callback)
    wanted = {"train/{}": train, "val/{}": val, "val/{}_std": deviation}
    known.assert_curves(known.curves(run.dir), {n.format(library.metric): numbered(c) for n, c in wanted.items()})


def test_continued_training_goes_on_along_the_axis_and_a_new_model_is_a_new_run(library):
    callback = library.callback("csv", name="trees")
    model, _, first = library.train(callback)
    _, _, second = library.train(callback, **{library.goes_on: model})
    _, _, fresh = library.train(callback)
    callback.run.close()
    _, _, third = library.train(callback, **{library.goes_on: model})
    callback.run.close()
    runs = all_runs()
    curves = [run.scalars(f"val/{library.metric}") for run in runs]
    assert curves == [numbered(first + second), numbered(fresh), numbered(third, first=4)]
    assert [(run.name, run.tags["group"]) for run in runs[:2]] == [("trees", "trees"), ("trees-2", "trees")]
    assert {run.status for run in runs} == {"finished"}


def test_a_second_fit_of_an_estimator_is_a_run_of_its_own_until_the_first_is_closed(library):
    with unilog.attach(model := library.estimator(), "csv"):
        library.fit(model)
        library.fit(model.set_params(max_depth=1))
        twin = clone(model)
    library.fit(model)
    library.fit(twin)
    found = [(run.hparams["model.max_depth"], run.step, run.status) for run in all_runs()]
    assert found == [(2, 3, "finished"), (1, 3, "finished")]
    assert "fit" not in vars(model)


def test_an_error_that_the_script_catches_fails_the_run(library):
    calls = []

    def metric(predictions, data):
        calls.append(None)
        if len(calls) > 4:
            raise ZeroDivisionError
        return ("zero", 0.0) if isinstance(library, XGBoost) else ("zero", 0.0, False)

    with pytest.raises(ZeroDivisionError):
        library.train(callback := library.callback("csv"), metric=metric)
    gc.collect()
    callback.run.close()
    history = unilog.read(callback.run.dir)
    assert (history.status, history.step) == ("failed", 2)


def test_an_error_whose_traceback_is_kept_does_not_fail_the_next_training(library):
    model, _, _ = library.train(callback := library.callback("csv"))
    with pytest.raises(ZeroDivisionError) as kept:
        library.train(callback, metric=lambda *_: 1 / 0, **{library.goes_on: model})
    library.train(callback, **{library.goes_on: model})
    del kept
    gc.collect()
    callback.run.close()
    assert [(run.step, run.status) for run in all_runs()] == [(6, "finished")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [None, "threading", "loky"])
def test_each_fit_of_a_search_is_a_run_with_its_own_settings_and_status(library, workers):
    with unilog.attach(model := library.estimator(), "csv", name="grid"), joblib.parallel_config(workers or "loky"):
        search = GridSearchCV(model, {"learning_rate": [0.1, 0.5, -1.0]}, cv=2, n_jobs=workers and 2)
        library.fit(search) if isinstance(library, LightGBM) else search.fit(X, Y, eval_set=[(X_VAL, Y_VAL)])
    runs = all_runs()
    found = sorted((run.hparams["model.learning_rate"], run.status, run.step) for run in runs)
    best = search.best_params_["learning_rate"]
    assert found == [(-1, "failed", 0)] * 2 + [(rate, "finished", 3) for rate in sorted([0.1, 0.5] * 2 + [best])]
    assert {run.tags["group"] for run in runs} == {"grid"} and len({run.name for run in runs}) == 7
    (results,) = search.best_estimator_.evals_result_.values()
    assert runs[-1].scalars(f"val/{library.metric}") == numbered(results[library.metric])


@pytest.mark.parametrize("workers", [None, "threading", "loky"])
def test_the_callback_gives_each_fit_of_a_search_a_run(library, workers):
    callback = library.callback("csv", group="grid")
    given = {"callbacks": [callback]}
    model = library.estimator(**given) if isinstance(library, XGBoost) else library.estimator()
    with joblib.parallel_config(workers or "loky"):
        search = GridSearchCV(model, {"max_depth": [1, 2]}, cv=2, n_jobs=workers and 2, refit=False)
        search.fit(X, Y, eval_set=[(X_VAL, Y_VAL)], **{} if isinstance(library, XGBoost) else given)
    callback.run.close()
    found = sorted((run.hparams["model.max_depth"], run.step, run.status, run.tags["group"]) for run in all_runs())
    assert found == [(depth, 3, "finished", "grid") for depth in (1, 1, 2, 2)]


def test_a_saved_model_or_search_holds_nothing_of_unilog(library):
    with unilog.attach(model := library.estimator(), "csv"):
        saved = [pickle.dumps(model), pickle.dumps(library.fit(model))]
        saved.append(pickle.dumps(GridSearchCV(model, {"max_depth": [1]}, cv=2).fit(X, Y)))
        assert has_fit_parameter(model, "sample_weight")
    assert not any(b"unilog" in one for one in saved)
    assert np.array_equal(pickle.loads(saved[1]).predict(X), library.fit(library.estimator()).predict(X))


def test_a_deep_copy_trains_itself_in_a_run_of_its_own(library):
    with unilog.attach(model := library.estimator(), "csv"):
        twin = library.fit(copy.deepcopy(model))
    assert twin.__sklearn_is_fitted__() and not model.__sklearn_is_fitted__()
    assert [(run.step, run.status) for run in all_runs()] == [(3, "finished")]


def test_an_xgboost_estimator_is_saved_without_the_callback():
    model = XGBoost().fit(XGBoost().estimator(callbacks=[our_xgboost.UnilogCallback("csv")]))
    saved = pickle.dumps(model)
    assert b"unilog" not in saved
    assert XGBoost().fit(pickle.loads(saved)).evals_result_ == model.evals_result_


def test_a_random_forest_is_refused_with_the_reason():
    with pytest.raises(TypeError, match="takes no callbacks"):
        unilog.attach(xgboost.XGBRFRegressor())


def test_a_metric_with_a_built_in_ones_name_adds_no_round_and_both_are_kept(library):
    def metric(guesses, data):
        return (library.metric, 7.0) if isinstance(library, XGBoost) else (library.metric, 7.0, False)

    with (callback := library.callback([])).run as run:
        _, _, val = library.train(callback, metric=metric)
    found = known.curves(run.dir)
    assert (run.step, found[f"val/{library.metric}"]) == (3, numbered([7, 7, 7]))
    assert found[f"val/{library.metric}_builtin"] == numbered(val[::2])


@pytest.mark.parametrize("kind", ["array", "frame", "sparse"])
def test_a_copy_of_the_training_data_is_train_but_other_features_with_its_labels_are_not(library, kind):
    table = {"array": np.array, "frame": pandas.DataFrame, "sparse": scipy.sparse.csr_matrix}[kind]
    with unilog.attach(model := library.estimator(), []) as run:
        sets = [(table(X + 1), Y), (table(X * (1 + 1e-7)), list(Y))]
        model.fit(table(X), Y, eval_set=sets)
    found = known.curves(run.dir)
    shifted, same = (numbered(model.evals_result_[library.set_names.format(n)][library.metric]) for n in (0, 1))
    assert found == {f"val/{library.metric}": shifted, f"train/{library.metric}": same}


def test_a_setting_that_is_given_twice_keeps_both_values():
    with (callback := our_xgboost.UnilogCallback([])).run as run:
        settings = [("nthread", 1), ("eval_metric", "mae"), ("eval_metric", "rmse")]
        xgboost.train(settings, xgboost.DMatrix(X, Y), 1, callbacks=[callback])
    assert unilog.read(run.dir).hparams["model.eval_metric"] == '["mae", "rmse"]'


def test_a_frames_variables_may_be_a_proxy_as_from_python_3_13_on(library, monkeypatch):
    class Proxy(UserDict):
        def keys(self):
            return list(self)

    def walk_stack(frame):
        while frame := frame.f_back:
            yield SimpleNamespace(f_locals=Proxy(frame.f_locals), f_globals=frame.f_globals), 0

    with (callback := library.callback([])).run as run, monkeypatch.context() as patch:
        patch.setattr(traceback, "walk_stack", walk_stack)
        _, train, _ = library.train(callback)
    assert known.curves(run.dir)[f"train/{library.metric}"] == numbered(train)
