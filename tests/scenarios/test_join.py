"""Second writers."""

import signal
from contextlib import ExitStack

import numpy as np
import pytest
from support import stores
from support.processes import cli, expect, started, until, write_script

import unilog
from unilog.backends import MLflow
from unilog.testing import Memory


def train(run, steps):
    for _ in range(steps):
        run.log({"loss": 1})
    run.state_dict()


def test_values_reach_an_ended_run_and_its_trackers_and_change_nothing_else(database, warnings):
    with pytest.raises(MemoryError), unilog.start(["csv", MLflow(process=False)], name="base") as run:
        train(run, 5)
        raise MemoryError
    before = unilog.read(run.dir)
    with unilog.join("base") as guest:
        assert (guest.id, guest.dir, guest.step) == (run.id, run.dir, 5)
        guest.log({"acc": 0.5, "picture": unilog.Image(np.eye(2))}, phase="test")
        guest.log({"loss": 7}, step=2)
        guest.log({"far": 1}, step=900)
        guest.end_epoch()
    after = unilog.read(run.dir)
    assert (after.step, after.status, after.tags, after.attempts) == (5, "failed", before.tags, before.attempts)
    for curves in (stores.csv_scalars(run.dir), stores.mlflow_scalars(database)):
        assert (curves["test/acc"], curves["train/far"]) == ([(5, 0.5)], [(900, 1)]) and "epoch" not in curves
        assert sorted(curves["train/loss"]) == [(1, 1), (2, 1), (2, 7), (3, 1), (4, 1), (5, 1)]
    assert stores.mlflow_run(database).info.status == "FAILED" and len(after.media("test/picture")) == 1
    assert list((run.dir / "inbox").iterdir()) == [] and warnings() == []


def test_a_guests_pass_stays_one_point_while_the_trainer_steps_and_flushes():
    with unilog.start(memory := Memory()) as run, unilog.join(run.dir) as guest:
        train(run, 3)
        with guest.evaluation("ood"):
            for value in (1, 3):
                guest.log({"acc": value}, phase="val")
                guest.state_dict()
                train(run, 2)
                run.flush()
        until(lambda: memory.scalars("val/ood/acc"))
        guest.log({"f1": 1}, phase="val")
    assert (memory.scalars("val/ood/acc"), memory.scalars("val/f1")) == ([(3, 2)], [(7, 1)])
    assert memory.scalars("train/loss") == [(step, 1) for step in range(1, 8)]


def test_many_guests_across_a_restart_arrive_once_and_a_killed_one_harms_nothing():
    path = write_script("""
        import sys, time, unilog
        with unilog.join("a") as guest:
            for step in range(1, 21):
                guest.log({sys.argv[1]: step}, step=step, phase="val")
                if step == 10:
                    guest.state_dict()
                    print("half")
                    input()
    """)
    with ExitStack() as stack:
        with unilog.start(id="a") as run:
            train(run, 20)
            *guests, victim = (stack.enter_context(started(path, name)) for name in "xyz")
            for guest in (*guests, victim):
                expect(guest, "half")
            victim.send_signal(signal.SIGKILL)
            print(file=guests[0].stdin, flush=True)
        with unilog.start(id="a") as run:
            print(file=guests[1].stdin, flush=True)
            train(run, 5)
        assert [guest.wait() for guest in guests] == [0, 0]
    cli("sync", run.dir)
    history, sent, points = unilog.read("a"), stores.csv_scalars(run.dir), [(step, step) for step in range(1, 21)]
    assert [history.scalars(name) for name in "xyz"] == [sent[f"val/{name}"] for name in "xyz"]
    assert [history.scalars(name) for name in "xyz"] == [points, points, points[:10]]
    assert (history.step, history.status, len(history.attempts)) == (25, "finished", 2)


def test_sync_takes_in_what_a_dead_guest_left_for_a_dead_trainer():
    with unilog.start() as run:
        train(run, 2)
    (run.dir / "inbox").mkdir()
    line = '{"time":1,"scope":["val","point"],"step":1,"numbers":{"acc":0.5}}\n'
    (run.dir / "inbox" / "w.jsonl").write_text(f'damaged\n{line}{{"time":2,"sco')
    for _ in range(2):
        cli("sync", run.dir)
    assert stores.csv_scalars(run.dir)["val/acc"] == [(1, 0.5)]


def test_what_a_guest_cannot_do_is_said(warnings):
    with unilog.start([], name="baseline") as run:
        train(run, 1)
    with pytest.raises(FileNotFoundError, match="Near names: baseline"):
        unilog.join("basline")
    with unilog.join(run.id, dir="runs") as guest:
        guest.log_hparams({"lr": 1})
        with pytest.raises(RuntimeError, match="cannot move the run"):
            guest.load_state_dict(run.state_dict())
    assert unilog.read(run.dir).hparams == {} and "values only" in warnings()[0]


def test_a_guest_and_the_trainer_may_spell_a_series_differently(warnings):
    with unilog.start([], capture=()) as run:
        run.log({"loss": 1, "val_acc": 1})
        run.flush()
        with unilog.join(run.dir) as guest:
            guest.log({"acc": 2, "f1": 2}, phase="val")
        run.log({"loss": 1, "val_acc": 3, "val/f1": 3})
    history = unilog.read(run.dir)
    assert history.scalars("val/acc") == [(1, 1), (1, 2), (2, 3)] and history.scalars("val/f1") == [(1, 2), (2, 3)]
    assert warnings() == []


def test_a_guests_earlier_step_does_not_move_a_run_that_has_no_points_yet():
    with unilog.start([], name="new", capture=()) as run:
        run.load_state_dict({"id": "old", "project": "p", "name": "old", "step": 100, "epoch": 0})
    with unilog.join(run.dir) as guest:
        guest.log({"acc": 1}, phase="val", step=50)
        guest.state_dict()
        assert guest.step == 100


def test_all_that_a_guest_logs_in_a_block_lands_on_the_blocks_step():
    with unilog.start([], capture=()) as run:
        train(run, 5)
    with unilog.join(run.dir) as guest, guest.evaluation(step=2):
        guest.log({"bleu": 1})
    assert unilog.read(run.dir).scalars("bleu") == [(2, 1)]
