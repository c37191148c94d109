import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import stores
from support.processes import only_run

import unilog
from unilog.backends import MLflow
from unilog.testing import Memory


def train(run, until, offset=0):
    while run.step < until:
        run.log({"loss": run.step + 1 + offset})
        if run.step % 50 == 0:
            run.log({"loss": run.step + offset}, phase="val")
            run.end_epoch()


def test_the_same_id_continues_with_its_step_and_epoch():
    with unilog.start(id="a", name="first") as run:
        train(run, 70)
    with unilog.start(id="a") as run:
        assert (run.step, run.epoch) == (70, 1)
        train(run, 100)
    curves = stores.csv_scalars(run.dir)
    assert curves["train/loss"] == [(step, step) for step in range(1, 101)]
    assert curves["train_epoch/loss"] == [(50, 25.5), (100, 75.5)] and unilog.read(run.dir).name == "first"


def test_a_rewind_shows_one_clean_curve_and_drops_no_new_point(database):
    backends = ["csv", "tensorboard", "wandb", MLflow(process=False)]
    with unilog.start(backends) as run:
        train(run, 100)
        torch.save(run.state_dict(), checkpoint := io.BytesIO())
        train(run, 150)
    with unilog.start(backends, fork=False) as resumed:
        resumed.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
        assert (resumed.id, resumed.step, resumed.epoch) == (run.id, 100, 2)
        train(resumed, 130, offset=1000)
    assert list(run.dir.parent.iterdir()) == [run.dir]
    clean = [(step, step + 1000 * (step > 100)) for step in range(1, 131)]
    assert unilog.read(run.dir).scalars("loss") == clean
    for curves in (stores.csv_scalars(run.dir), stores.tensorboard_scalars(run.dir)):
        assert curves["train/loss"] == clean and curves["val/loss"] == [(50, 50), (100, 100)]
    assert stores.mlflow_scalars(database)["train/loss"] == sorted(stores.wandb_scalars(run.dir)["train/loss"]) == clean
    assert unilog.read(run.dir, attempt=1).scalars("loss")[-1] == (150, 150)


@pytest.mark.parametrize("option", ["id", "name"])
def test_another_id_or_name_makes_a_new_run_from_the_checkpoints_step(option):
    with unilog.start([]) as first:
        train(first, 10)
    with unilog.start([], **{option: "branch"}) as second:
        second.load_state_dict(first.state_dict())
        train(second, 11)
    assert unilog.read(second.dir).scalars("loss") == [(11, 11)] and unilog.read(first.dir).step == 10


def test_a_continued_run_that_logs_earlier_steps_anew_rewinds():
    for first, last, offset in ((1, 15, 0), (11, 12, 100)):
        with unilog.start(id="a") as run:
            for step in range(first, last + 1):
                run.log({"loss": step + offset}, step=step)
    assert stores.csv_scalars(run.dir)["train/loss"] == [(step, step) for step in range(1, 11)] + [(11, 111), (12, 112)]


def test_validating_the_checkpoint_again_replaces_its_point():
    with unilog.start() as run:
        train(run, 50)
    with unilog.start() as resumed:
        resumed.load_state_dict(run.state_dict())
        resumed.log({"loss": 7}, phase="val")
    assert stores.csv_scalars(only_run())["val/loss"] == [(50, 7)]


def test_a_checkpoint_from_another_machine_goes_on_at_its_step():
    with unilog.start(memory := Memory()) as run:
        run.load_state_dict({"format": 1, "id": "far", "project": "p", "name": "far", "step": 100, "epoch": 2})
        train(run, 101)
    assert run.dir == Path("runs/p/far").absolute() and memory.scalars("train/loss") == [(101, 101)]


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0, 1), st.booleans()), min_size=1, max_size=4))
def test_after_any_rewinds_csv_and_read_show_the_surviving_steps(parts):
    run, states, expected = unilog.start(), {}, []
    for number, (count, share, reopen) in enumerate(parts):
        states[run.step] = run.state_dict()
        for _ in range(count):
            run.log({"x": number})
            expected.append((run.step, number))
            states[run.step] = run.state_dict()
            if run.step % 4 == 0:
                run.end_epoch()
        back = round(share * run.step)
        if reopen:
            run.close()
            run = unilog.start(id=run.id)
        run.load_state_dict(states[back])
        expected = expected[:back]
    run.close()
    history = unilog.read(run.dir)
    assert stores.csv_scalars(run.dir).get("train/x", []) == history.scalars("train/x") == expected
    assert history.scalars("epoch") == [(step, step // 4) for step in range(4, len(expected) + 1, 4)]


def test_a_value_on_a_counter_of_its_own_is_no_rewind():
    for epochs in ([1, 2], [3]):
        with unilog.start(id="a") as run:
            run.log({"size": 5}, step=0)
            for epoch in epochs:
                run.log({"rate": 0.1}, step=epoch)
                train(run, 50 * epoch)
    assert [step for step, _ in stores.csv_scalars(run.dir)["train/loss"]] == list(range(2, 151))


def test_a_rewind_that_is_noticed_late_spares_the_new_points():
    with unilog.start(id="a") as run:
        for step in range(1, 16):
            run.log({"loss": 1}, step=step)
    with unilog.start(id="a") as run:
        run.log({"acc": 0.5}, phase="val", step=10)
        for step in (11, 12):
            run.log({"new": 3}, step=step)
            run.log({"loss": 2}, step=step)
    curves = stores.csv_scalars(run.dir)
    assert curves["train/loss"][9:] == [(10, 1), (11, 2), (12, 2)] and unilog.read(run.dir).step == 12
    assert (curves["val/acc"], curves["train/new"]) == ([(10, 0.5)], [(11, 3), (12, 3)])


def test_a_rewind_takes_back_values_on_other_counters_and_numpy_state_loads():
    with unilog.start() as run:
        for offset in (0, 10):
            train(run, 50)
            run.load_state_dict({**run.state_dict(), "step": np.int64(50), "epoch": np.int64(1)})
            train(run, 100)
            run.log({"by_epoch": 2 + offset}, step=2)
    assert stores.csv_scalars(run.dir)["train/by_epoch"] == [(2, 12)]


def test_a_series_keeps_its_reducer_when_the_run_is_continued():
    for reduce in ({"tokens": "sum"}, None):
        with unilog.start([], id="a", reduce=reduce) as run:
            run.log({"tokens": 3})
    assert unilog.read(run.dir).scalars("tokens", every=10) == [(1, 3), (2, 3)]
    assert b'"reduce":"mean"' not in (run.dir / "journal.jsonl").read_bytes()


@pytest.mark.parametrize("options", [{}, {"dir": "elsewhere"}, {"name": "another"}, {"fork": True}])
def test_totals_and_best_values_go_on_from_a_checkpoint_with_or_without_its_folder(options):
    rules = {"reduce": {"tokens": "total"}, "best": {"val/loss": "min"}}
    with unilog.start([], **rules) as run:
        for loss in (0.3, 0.1, 0.2):
            run.log({"tokens": 10, "val_loss": loss})
        state = json.loads(json.dumps(run.state_dict()))
        run.log({"tokens": 1000, "val_loss": 0.0})

    for number, step in enumerate((4, 5)):  # the second time, from a run that has itself only what was carried
        with unilog.start([], **rules, **{"fork": False, **options, **({"dir": "third"} if number else {})}) as run:
            run.load_state_dict(state)
            run.log({"tokens": 10, "val_loss": 0.5})
            state = run.state_dict()
        history = unilog.read(run.dir)
        assert history.scalars("train/tokens")[-1] == (step, 10 * step)
        assert history.scalars("best/val/loss")[-1] == (step, 0.1)
