import gc
import math
import weakref
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.stores import csv_scalars

import unilog
from unilog.loggables import device
from unilog.testing import Memory
from unilog.util import limits


@pytest.fixture(params=["host", "deferred"])
def either_path(request):
    if request.param == "deferred":
        request.getfixturevalue("deferred")


def test_every_form_of_a_number_gives_the_number(either_path, warnings):
    leaf = torch.tensor(1.0, requires_grad=True)
    forms = [
        1, True, 1.0, Decimal(1), np.float16(1), np.int64(1), np.bool_(True), np.array(1.0), np.ones((1, 1)), leaf,
        leaf * 1, torch.ones(1, 1), torch.tensor(1), torch.tensor(True), torch.tensor(1, dtype=torch.bfloat16),
        torch.tensor(1, dtype=torch.half), torch.nn.Parameter(torch.ones(())), jnp.ones(()), jnp.ones(1, jnp.bfloat16),
        unilog.Scalar(1), unilog.Scalar(torch.ones(1)),
    ]  # fmt: skip
    with unilog.start() as run:
        for form in forms:
            run.log({"x": form})
        run.log({f"together{number}": form for number, form in enumerate(forms)})
    curves = csv_scalars(run.dir)
    assert curves["train/x"] == [(step + 1, 1) for step in range(len(forms))]
    assert all(curves[f"train/together{number}"] == [(len(forms) + 1, 1)] for number in range(len(forms)))
    assert warnings() == []


def test_no_graph_stays_alive(either_path):
    with unilog.start([]) as run:
        activation = torch.ones(3, requires_grad=True) * 2
        alive = weakref.ref(activation)
        run.log({"loss": (activation * activation).sum(), "h": unilog.Histogram(activation)})
        del activation
        gc.collect()
        assert alive() is None


def test_a_later_change_in_place_does_not_reach_the_log(either_path):
    number, weight, picture = torch.tensor(1.0), torch.tensor(3), torch.ones(2, 2)
    with unilog.start(memory := Memory()) as run:
        run.log({"x": number, "image": unilog.Image(picture), "h": unilog.Histogram(picture)}, weight=weight)
        number += 4
        weight -= 2
        picture.zero_()
        run.log({"x": number}, weight=weight)
        run.end_epoch()
    assert memory.scalars("train/x") == [(1, 1), (2, 5)]
    assert memory.scalars("train_epoch/x") == [(2, 2)]
    assert np.asarray(memory.values("train/image")[0][1].to_pil()).min() == 255
    assert memory.values("train/h")[0][1].mean == 1


def test_nothing_is_rounded_through_a_narrow_type(either_path):
    with unilog.start([{"type": "csv", "every": 1000}]) as run:
        for _ in range(1000):
            run.log({"one": torch.ones((), dtype=torch.bfloat16), "big": 16_777_217, "t": torch.tensor(16_777_217)})
    curves = csv_scalars(run.dir)
    assert curves["train/one"] == [(1000, 1.0)]
    assert curves["train/big"] == curves["train/t"] == [(1000, 16_777_217)]


@pytest.mark.parametrize("backends", [1, 6])
def test_a_tensor_comes_to_the_host_once_however_many_backends(backends, deferred, monkeypatch):
    moved, transfer = [], device._transfer
    monkeypatch.setattr(device, "_transfer", lambda items: moved.append(len(items)) or transfer(items))
    with unilog.start(memories := [Memory() for _ in range(backends)]) as run:
        for step in range(200):
            run.log({"a": torch.tensor(float(step)), "b": torch.tensor(0.5)})
    assert sum(moved) == 200  # one snapshot for each call
    assert len(moved) < 50  # and many calls in one transfer
    assert all(memory.scalars("train/a") == [(step + 1, step) for step in range(200)] for memory in memories)


@pytest.mark.parametrize("bad", [torch.ones(3), np.ones((2, 2)), object(), [1, 2], 1j])
def test_a_bad_value_gives_one_warning_and_the_rest_arrives(bad, warnings):
    with unilog.start() as run:
        for _ in range(3):
            run.log({"bad": bad, "good": 1})
    assert csv_scalars(run.dir)["train/good"] == [(1, 1), (2, 1), (3, 1)]
    (warning,) = warnings()
    assert "'bad'" in warning and "Histogram" in warning and "Image" in warning


@pytest.mark.parametrize(
    ("values", "arguments"),
    [([1], {}), ({"x": 1}, {"step": "one"}), ({"x": 1}, {"step": -1}), ({"x": 1}, {"phase": 3})],
)
def test_a_bad_call_does_not_end_training(values, arguments, warnings):
    with unilog.start() as run:
        run.log(values, **arguments)
        run.log({"x": 2})
    assert csv_scalars(run.dir)["train/x"] == [(1, 2)]
    assert len(warnings()) == 1


def test_strict_mode_raises_instead(monkeypatch):
    monkeypatch.setenv("UNILOG_STRICT", "1")
    with unilog.start([]) as run, pytest.raises(RuntimeError, match="'bad'"):
        run.log({"bad": object()})


def test_non_finite_values(warnings):
    with unilog.start([{"type": "csv", "every": 3}]) as run:
        for value in (1, math.nan, 3, math.nan, math.nan, math.nan, math.inf):
            run.log({"loss": value})
    curves = csv_scalars(run.dir)
    assert str(curves["train/loss"]) == "[(3, 2.0), (6, nan), (7, inf)]"
    assert curves["nonfinite/train/loss"] == [(3, 1)]
    assert str(unilog.read(run.dir).scalars("loss")[:2]) == "[(1, 1.0), (2, nan)]"
    assert warnings() == ["'train/loss' is nan at step 2."]


def test_input_past_a_limit_is_refused_by_name(warnings, monkeypatch):
    monkeypatch.setattr(limits, "VALUE_BYTES", 1_000)
    deep = cycle = {}
    cycle["self"] = cycle
    for _ in range(100):
        deep = {"d": deep}
    with unilog.start() as run:
        run.log({"k" * 1_001: 1, "deep": deep, "cycle": cycle, "text": "t" * 1_000_001, "good": 1})
        run.log({"picture": unilog.Image(np.zeros((100, 100)))})
    assert unilog.read(run.dir).names == ["train/good"]
    assert len(warnings()) == 5 and all("limit" in text or "1,000" in text for text in warnings())


def test_series_past_the_limit_are_refused_and_earlier_ones_go_on(warnings, monkeypatch):
    monkeypatch.setattr(limits, "SERIES", 5)
    with unilog.start([]) as run:
        for step in range(20):
            run.log({"loss": 1, f"made_up_{step}": 1})
    history = unilog.read(run.dir)
    assert len(history.names) == 5 and len(history.scalars("loss")) == 20
    assert len(warnings()) == 1


def test_a_loop_faster_than_the_collector_waits_and_loses_nothing(monkeypatch):
    monkeypatch.setattr("unilog.recording.inbox.BUDGET", 100_000)
    longest = 0
    with unilog.start([]) as run:
        for step in range(20_000):
            run.log({"x": float(step)})
            longest = max(longest, len(run._recorder.inbox))
    assert longest < 300
    assert unilog.read(run.dir).scalars("x") == [(step + 1, step) for step in range(20_000)]
