"""`Run.log_steps` equals that many `log` calls."""

import collections
import dataclasses
import json
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import known

import unilog
from unilog.loggables import device
from unilog.recording import stacked
from unilog.run import router

SCANS = st.fixed_dictionaries(
    {
        "rows": st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 3)), max_size=7),
        "key": st.sampled_from(["loss", "val_acc"]),
        "phase": st.sampled_from(["train", "train", "val", None]),
        "step": st.none() | st.integers(0, 12),
        "ends_epoch": st.booleans(),
    }
)


def journal(run):
    lines = map(json.loads, (run.dir / "journal.jsonl").read_text().splitlines())
    return [line for line in lines if line["t"] == "scalars" and "train/loss" in line["values"]]


@settings(max_examples=25)
@given(st.lists(SCANS, min_size=1, max_size=4))
def test_it_gives_the_curves_of_that_many_log_calls(monkeypatch, scans):
    monkeypatch.setattr(stacked, "_STEPS_AT_ONCE", 3)
    with unilog.start([], val_batches=True) as whole, unilog.start([], val_batches=True) as single:
        for scan in scans:
            values, weights = np.array(scan["rows"]).reshape(-1, 2).T
            whole.log_steps({scan["key"]: values}, step=scan["step"], phase=scan["phase"], weight=weights)
            for number, (value, weight) in enumerate(scan["rows"]):
                step = None if scan["step"] is None else scan["step"] + number
                single.log({scan["key"]: value}, step=step, phase=scan["phase"], weight=weight)
            if scan["ends_epoch"]:
                whole.end_epoch()
                single.end_epoch()
            assert whole.step == single.step

    def logged(run):
        return {name: curve for name, curve in known.curves(run.dir).items() if not name.startswith("system/")}

    assert logged(whole) == logged(single)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    kl: object
    label: str = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class Plain:
    hits: object


def test_any_pytree_of_any_arrays_names_its_series(deferred, warnings):
    pair = collections.namedtuple("Pair", "actor critic")
    tree = {
        "loss": pair(jnp.array([1, 2], jnp.bfloat16), torch.tensor([[1.0], [2.0]], requires_grad=True)),
        "layers": [np.array([1, 2]), [1, 2.0], [jnp.float32(1), jnp.float32(2)], list(torch.tensor([1.0, 2.0]))],
        "aux": Registered(jnp.array([1, 2]), "static"),
        "plain": Plain(np.array([1, 2], np.uint8)),
        "nothing": None,
    }
    with unilog.start([]) as run:
        run.log_steps(tree, weight=jnp.float32(4))
    names = ["loss/actor", "loss/critic", "layers/0", "layers/1", "layers/2", "layers/3", "aux/kl", "plain/hits"]
    found = {name: curve for name, curve in known.curves(run.dir).items() if name.startswith("train/")}
    assert found == {f"train/{name}": [(1, 1), (2, 2)] for name in names}
    assert warnings() == []


def test_arrays_may_be_changed_or_donated_after_the_call():
    host, tensor, array = np.ones(2), torch.ones(2), jnp.ones(2)
    with unilog.start([]) as run:
        run.log_steps({"host": host, "tensor": tensor, "array": array})
        host += 1
        tensor += 1
        array.delete()
    assert [unilog.read(run.dir).scalars(name) for name in ("host", "tensor", "array")] == [[(1, 1), (2, 1)]] * 3


def test_it_returns_and_reads_nothing_while_the_device_is_still_computing(monkeypatch):
    computed = threading.Event()
    reads = []
    to_numpy = device.to_numpy
    monkeypatch.setattr(device.OnDevice, "ready", lambda self: computed.is_set())
    monkeypatch.setattr(device, "to_numpy", lambda array: reads.append(computed.is_set()) or to_numpy(array))
    with unilog.start([]) as run:
        run.log_steps({"loss": jnp.array([4, 5, 6])}, weight=jnp.ones(3))
        run.log({"loss": 7})
        assert run.step == 4
        computed.set()
    assert reads == [True, True]
    assert unilog.read(run.dir).scalars("loss") == [(1, 4), (2, 5), (3, 6), (4, 7)]


@pytest.mark.parametrize(
    ("more", "weight", "told"),
    [
        ({"short": np.ones(2)}, 1, "'short': it has 2 steps, and others have 3"),
        ({"lr": 0.1}, 1, "'lr': it has no axis of steps"),
        ({"each": np.ones((3, 4))}, 1, "'each': its shape (3, 4) holds several numbers"),
        ({"note": "text"}, 1, "'note': log_steps takes only numbers"),
        ({}, np.ones(2), "it has 2 numbers for 3 steps"),
        ({}, np.array([1, -1, np.nan]), "weight= takes a finite number"),
    ],
)
def test_what_does_not_fit_gets_one_warning_and_the_rest_is_kept(more, weight, told, warnings):
    with unilog.start([]) as run:
        for _ in range(2):
            run.log_steps({**more, "loss": np.ones(3)}, weight=weight)
    assert unilog.read(run.dir).scalars("loss") == [(step, 1) for step in range(1, 7)]
    (warning,) = warnings()
    assert told in warning


def test_a_bare_array_or_a_tracer_gets_a_warning(warnings):
    with unilog.start([]) as run:
        run.log_steps(np.ones(3))
        jax.jit(lambda x: run.log_steps({"loss": x}))(np.ones(3))
    assert run.step == 0
    assert "takes a dict" in warnings()[0] and "JAX tracer" in warnings()[1]


def test_a_long_scan_is_unrolled_a_part_at_a_time_and_its_times_are_spread(monkeypatch):
    sizes = []
    write = router.Router.write
    monkeypatch.setattr(router.Router, "write", lambda self, items: sizes.append(len(items)) or write(self, items))
    with unilog.start([]) as run:
        run.log({"loss": 0})
        time.sleep(0.05)
        run.log_steps({"loss": np.arange(1, 9_000)})
        run.log({"loss": 9_000})
    lines = journal(run)
    assert [line["values"]["train/loss"] for line in lines] == list(range(9_001))
    assert max(sizes) < 2_100
    assert all(np.diff([line["time"] for line in lines[:-1]]) > 0)
