import numpy as np
import pytest
from support import known, learners, stores

import unilog
from unilog.backends import MLflow


@pytest.mark.parametrize("way", known.WAYS_IN)
def test_one_series_reads_back_the_same_through_every_framework_and_backend(way, database, warnings):
    run = known.WAYS_IN[way](backends=["csv", "wandb", MLflow(process=False)], hparams={"model.parameters": "mine"})
    for found in (stores.csv_scalars(run.dir), stores.wandb_scalars(run.dir), stores.mlflow_scalars(database)):
        known.assert_curves(found, known.expected())
    history = unilog.read(run.dir)
    assert (history.status, history.hparams["optimizer.name"]) == ("finished", "SGD")
    assert (history.hparams["model.parameters"], history.hparams["model.trainable_parameters"]) == ("mine", 1)
    assert warnings() == []


@pytest.mark.parametrize("way", known.WAYS_IN)
def test_probes_land_on_the_same_steps_in_every_framework(way):
    traces = {"seen": (lambda context: {"step": context.step, "epoch": context.epoch}, 2)}
    history = unilog.read(known.WAYS_IN[way](backends=[], watch={"every": 2}, traces=traces).dir)
    assert history.scalars("train/seen/step") == [(2, 2), (4, 4), (6, 6)]
    assert history.scalars("train/seen/epoch") == [(2, 0), (4, 1), (6, 1)]
    (weights,), (gradients,) = (
        [n for n in history.names if n.startswith(kind) and "norm" not in n] for kind in ("weights/", "gradients/")
    )
    assert [step for step, _ in history.media(weights)] == [2, 4, 6]
    assert history.media(weights)[0][1].mean == 1.65625  # after the second update
    assert history.media(gradients)[0][1].mean == -10.25 and history.scalars("gradients/global_norm")[0] == (2, 10.25)


def boost(library, **options):
    """Trees with two leaves, which learn w and -w, take the known model's steps on a whole batch."""
    (x, y), val = (
        (np.repeat([[0.0], [1.0]], len(values), axis=0), np.r_[values, -values]) for values in (known.TRAIN, known.VAL)
    )
    settings = {"n_estimators": known.EPOCHS, "learning_rate": 2 * known.RATE, "reg_lambda": 0, "n_jobs": 1}
    if library == "xgboost":
        from xgboost import XGBRegressor

        model = XGBRegressor(**settings, base_score=0)
    else:
        from lightgbm import LGBMRegressor

        model = LGBMRegressor(**settings, min_child_samples=1, metric="rmse", verbose=-1)
    with unilog.attach(model, **options) as run:
        model.fit(x, y, eval_set=[val])
    return run, {"val/rmse": [(step, loss**0.5) for step, loss in known.expected(batch=len(known.TRAIN))["val/loss"]]}


def learn(library, **options):
    with unilog.attach(model := learners.agent(), **options) as run:
        model.learn(32)
    episodes = [(step, total) for step in (10, 20, 30) for total in (5, 10)]
    return run, {"episode/return": episodes, "train/n_updates": [(16, 1), (32, 2)]}


@pytest.mark.parametrize(("library", "way"), [("xgboost", boost), ("lightgbm", boost), ("stable_baselines3", learn)])
def test_known_rounds_and_episodes_read_back_the_same_on_every_backend(library, way, database, warnings):
    run, wanted = way(library, backends=["csv", "wandb", MLflow(process=False)])
    for found in (stores.csv_scalars(run.dir), stores.wandb_scalars(run.dir), stores.mlflow_scalars(database)):
        known.assert_curves(found, wanted)
    assert (unilog.read(run.dir).status, warnings()) == ("finished", [])


def test_a_scan_in_jax_gives_the_same_series_in_every_backend(database, warnings):
    run = known.scanned_in_jax(backends=["csv", "wandb", MLflow(process=False)])
    for found in (stores.csv_scalars(run.dir), stores.wandb_scalars(run.dir), stores.mlflow_scalars(database)):
        known.assert_curves(found, known.expected())
    assert warnings() == []
