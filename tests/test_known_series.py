import pytest
from support import known, stores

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
