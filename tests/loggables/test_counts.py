"""Matrices and curves, against scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import unilog
from unilog import ConfusionMatrix, PRCurve, ROCCurve

few = settings(max_examples=25)


@st.composite
def batches(draw, most_classes=5):
    """Labels that show every class, scores that lie on thresholds, and where to cut them into batches."""
    count = draw(st.integers(2, most_classes))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    truth = random.permutation(np.r_[np.arange(count), random.integers(count, size=draw(st.integers(0, 60)))])
    scores = random.integers(0, 101, (len(truth), count)) / 100
    return truth, scores, sorted(draw(st.sets(st.integers(1, len(truth) - 1), max_size=4)))


def added_up(kind, truth, second, cuts):
    total, *rest = map(kind, np.split(truth, cuts), np.split(second, cuts))
    for one in rest:
        total = total.plus(one)
    return total


@few
@given(batches())
def test_a_matrix_of_batches_is_scikit_learns_of_all_samples(data):
    truth, scores, cuts = data
    guess = scores.argmax(1)
    expected = metrics.confusion_matrix(truth, guess).tolist()
    names = np.array(list("abcde"))
    for labels, second in ((truth, scores), (truth, guess), (names[truth], names[guess])):
        assert list(map(list, added_up(ConfusionMatrix, labels, second, cuts).counts)) == expected


@few
@given(batches())
def test_areas_of_batches_are_scikit_learns_of_all_samples(data):
    truth, scores, cuts = data
    columns = np.eye(scores.shape[1])[truth]
    for kind, score in ((PRCurve, metrics.average_precision_score), (ROCCurve, metrics.roc_auc_score)):
        assert added_up(kind, truth, scores, cuts).area == pytest.approx(score(columns, scores))
        assert added_up(kind, columns, scores, cuts).area == pytest.approx(score(columns, scores))
        assert added_up(kind, truth == 1, scores[:, 1], cuts).area == pytest.approx(score(truth == 1, scores[:, 1]))


@few
@given(batches(most_classes=2))
def test_the_points_are_scikit_learns_and_come_back_from_their_table(data):
    truth, scores, _ = data
    curve = ROCCurve(truth, scores[:, 1])
    x, y, _ = metrics.roc_curve(truth, scores[:, 1], drop_intermediate=False)
    assert curve.points()["1"].x == pytest.approx(x[1:]) and curve.points()["1"].y == pytest.approx(y[1:])
    assert ROCCurve.of_table(curve.table().rows) == curve


@pytest.mark.parametrize("spread", [lambda x: x, lambda x: 1 / (1 + np.exp(-3 * x)), lambda x: 1 / (1 + np.exp(8 - x))])
def test_margins_and_confident_or_rare_scores_keep_their_area(spread):
    random = np.random.default_rng(0)
    truth = random.integers(2, size=20_000)
    scores = spread(random.normal(size=20_000) + 2 * truth)
    assert ROCCurve(truth, scores).area == pytest.approx(metrics.roc_auc_score(truth, scores), abs=0.003)
    assert PRCurve(truth, scores).area == pytest.approx(metrics.average_precision_score(truth, scores), abs=0.015)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_on_a_device_are_taken_as_they_are_at_the_call(dtype, deferred):
    logits = torch.tensor([[[4.0, 0.0], [0.0, 4.0], [0.0, 0.0]]], dtype=dtype, requires_grad=True) * 1  # N, C, W
    truth = torch.tensor([[0, 2]])
    matrix, curve = ConfusionMatrix(truth, logits, classes=["a", "b", "c"]), ROCCurve(truth, logits)
    truth.zero_()
    assert matrix.counts == ((1, 0, 0), (0, 0, 0), (0, 1, 0)) and curve.areas == {"0": 1.0, "2": 0.5}


@pytest.mark.parametrize("thresholds", [None, 11])
def test_the_metrics_of_torchmetrics_need_no_wrapper(thresholds):
    import torchmetrics

    truth = torch.tensor([0, 1, 2, 2, 1])
    scores = torch.tensor([[0.65, 0.25, 0.1], [0.15, 0.35, 0.5], [0.25, 0.2, 0.55], [0.45, 0.4, 0.15], [0, 0.95, 0.05]])
    task = {"task": "multiclass", "num_classes": 3}
    logged = {"matrix": torchmetrics.ConfusionMatrix(**task), "roc": torchmetrics.ROC(**task, thresholds=thresholds)}
    logged["pr"] = torchmetrics.PrecisionRecallCurve(**task, thresholds=thresholds)
    area = torchmetrics.AUROC(**task, thresholds=thresholds)
    for metric in (*logged.values(), area):
        metric.update(scores, truth)
    with unilog.start([]) as run:
        run.log(logged, phase="val")
        logged["matrix"].reset()
    found = {name: unilog.read(run.dir).media(f"val/{name}")[0][1] for name in logged}
    assert found["matrix"].counts == ((1, 0, 0), (0, 1, 1), (1, 0, 1))
    assert found["roc"].area == pytest.approx(float(area.compute())) and isinstance(found["pr"], PRCurve)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: ConfusionMatrix([0, 5], [0, 1], classes=["a", "b"]), "label 5"),
        (lambda: ConfusionMatrix([0, 1, 1], [0, 1]), "lengths differ"),
        (lambda: ConfusionMatrix([], []), "empty"),
        (lambda: ConfusionMatrix([0], [[np.nan, 1]]), "NaN"),
        (lambda: ConfusionMatrix([0], [0], classes=10**9), "1,000"),
        (lambda: PRCurve([0, 1], [0.5, np.nan]), "NaN"),
        (lambda: PRCurve([0, 2], [0.5, 0.1]), "label 2"),
        (lambda: ROCCurve([0, 1], np.eye(2, 3), classes=["a", "b"]), "3 classes"),
    ],
)
def test_a_bad_batch_is_skipped_with_its_cause_and_the_others_count(build, cause, warnings):
    good = type(build())([0, 1], [0.1, 0.9])
    with unilog.start([]) as run:
        for value in (good, build(), build(), good):
            run.log({"result": value}, phase="val")
    ((_, total),) = unilog.read(run.dir).media("val/result")
    (warning,) = warnings()
    assert "'result'" in warning and cause in warning and total.tally().counts.sum() == 4
