"""Attempts, statuses among many runs, evaluations, and rewinds that no checkpoint asked for."""

import gc
import json
import signal
import sys

import pytest
from support import stores
from support.driving import driven, train
from support.processes import cli, script, until

import unilog
from unilog.backends import MLflow
from unilog.journal.summary import Summary
from unilog.testing import Memory


def last_values(run):
    return Summary.load(run.dir).last_values(run.dir)


def test_attempts_are_listed_and_each_can_be_read_as_it_ended(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["first.py"])
    with pytest.raises(MemoryError), unilog.start([], id="a", hparams={"lr": 1}) as run:
        run.log({"loss": 1})
        state = run.state_dict()
        run.log({"loss": 9})
        run.log({"loss": 9})
        raise MemoryError
    monkeypatch.setattr(sys, "argv", ["second.py"])
    with unilog.start([], hparams={"lr": 2}) as run:
        run.load_state_dict(state)
        run.log({"loss": 2})
        run.flush()
        assert [(one.status, one.end_time is None) for one in unilog.read("a").attempts][1] == ("running", True)
    now, then = unilog.read("a"), unilog.read("a", attempt=1)
    assert [(one.status, one.first_step, one.last_step, one.command) for one in now.attempts] == [
        ("failed", 1, 3, "first.py"), ("finished", 2, 2, "second.py"),
    ]  # fmt: skip
    assert now.attempts[0].start_time < now.attempts[0].end_time < now.attempts[1].start_time
    assert (now.scalars("loss"), now.status, now.tags["command"]) == ([(1, 1), (2, 2)], "finished", "second.py")
    assert (then.scalars("loss"), then.status, then.hparams) == ([(1, 1), (2, 9), (3, 9)], "failed", {"lr": 1})
    assert len(json.loads(cli("show", "a", "--json").stdout)["attempts"]) == 2
    with pytest.raises(ValueError, match="has had 2"):
        unilog.read("a", attempt=3)


def test_an_attempt_that_only_evaluates_leaves_status_and_command_here_and_in_mlflow(database, monkeypatch):
    def seen():
        history, theirs = unilog.read("a"), stores.mlflow_run(database)
        return history.status, history.tags["command"], theirs.info.status, theirs.data.tags["command"]

    monkeypatch.setattr(sys, "argv", ["train.py"])
    with pytest.raises(MemoryError), unilog.start(MLflow(process=False), id="a") as run:
        run.log({"loss": 1})
        raise MemoryError
    monkeypatch.setattr(sys, "argv", ["later.py"])
    with unilog.start(MLflow(process=False), id="a") as run:
        run.log({"acc": 0.5}, phase="test")
        run.flush()
        assert seen() == ("failed", "train.py", "FAILED", "train.py")
    assert seen() == ("failed", "train.py", "FAILED", "train.py")
    with unilog.start(MLflow(process=False), id="a") as run:
        run.log({"loss": 1})
        run.flush()
        assert seen() == ("running", "later.py", "RUNNING", "later.py")
    assert seen() == ("finished", "later.py", "FINISHED", "later.py")


def test_a_pruned_trial_is_finished_and_tagged():
    class TrialPruned(Exception):
        pass

    with pytest.raises(TrialPruned), unilog.start() as run:
        raise TrialPruned
    assert unilog.read(run.dir).status == "finished" and {"name": "pruned", "value": ""} in stores.csv_rows(
        run.dir, "tags.csv"
    )


def test_an_error_fails_a_run_that_is_done_only_if_no_other_has_begun_since():
    first, second = driven(), driven()
    with pytest.raises(MemoryError), first.run, second.run:
        train(first, 1)
        train(second, 1)
        raise MemoryError
    assert [unilog.read(one.run.dir).status for one in (first, second)] == ["finished", "failed"]


def test_runs_that_nobody_holds_are_closed_and_a_plain_loops_once_the_next_begins():
    train(driver := driven(memory := Memory()), 1)
    del driver
    gc.collect()
    until(lambda: memory.status == "finished")
    unilog.start(plain := Memory()).flush()
    assert plain.status == "running"
    with unilog.start([]):
        until(lambda: plain.status == "finished")


def test_how_a_script_ends_decides_the_status_of_a_run_that_it_never_closes():
    start = "import sys; from unilog.driver import *; (d := Driver(Setup.of([]))).drive(); d.begin(0)"
    endings = {
        "d.finish(); sys.exit(1)": "failed",
        "d.finish(); sys.exit(0)": "finished",
        "d.finish()\ntry: sys.exit(1)\nexcept SystemExit: pass": "finished",
        "pass": "failed",
    }
    for number, (ending, status) in enumerate(endings.items()):
        script(f"{start}\n{ending}", env={"UNILOG_DIR": str(number)}, code=int(ending.endswith("exit(1)")))
        assert unilog.read(str(number)).status == status, ending
    before = sys.exit
    train(driver := driven(), 1)
    driver.run.close()
    assert sys.exit is before


@pytest.mark.parametrize(
    ("epochs", "steps", "status"), [(0, 3, "killed"), (1, 0, "killed"), (0, 500, "finished"), (2, 0, "finished")]
)
def test_after_a_handled_sigterm_a_run_is_killed_unless_it_carries_on(epochs, steps, status):
    usual = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with unilog.start([]) as run:
            run.log({"x": 1})
            signal.raise_signal(signal.SIGTERM)
            for count in [200] * epochs + [steps]:
                for _ in range(count):
                    run.log({"x": 1})
                if count == 200:
                    run.end_epoch()
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert unilog.read(run.dir).status == status


def test_two_evaluations_on_one_step_are_two_points_and_the_later_is_the_last(database):
    with unilog.start(["csv", MLflow(process=False)]) as run:
        run.log({"loss": 1})
        for values in ((1.0, 0.8), (0.0, 0.2)):
            with run.evaluation():
                for value in values:
                    run.log({"acc": value}, phase="test")
            run.state_dict()
    assert stores.csv_scalars(run.dir)["test/acc"] == unilog.read(run.dir).scalars("test/acc") == [(1, 0.9), (1, 0.1)]
    assert last_values(run)["test/acc"] == stores.mlflow_run(database).data.metrics["test/acc"] == 0.1


def test_an_evaluation_has_its_name_and_step_and_a_rewind_to_a_later_step_keeps_it():
    with unilog.start([]) as run:
        for _ in range(5):
            run.log({"loss": 1})
        state = run.state_dict()
        run.log({"loss": 1}, step=9)
        for step in (7, 3):
            with run.evaluation("ood", step=step):
                run.log({"acc": step, "note": "x"}, phase="test")
                run.log({"val_f1": step})
        assert run.step == 9
        run.state_dict()
        assert last_values(run)["test/ood/acc"] == 7
        run.load_state_dict(state)
    history = unilog.read(run.dir)
    assert history.scalars("test/ood/acc") == history.scalars("val/ood/f1") == [(3, 3)]
    assert [step for step, _ in history.media("test/ood/note")] == [3] and last_values(run)["test/ood/acc"] == 3


@pytest.mark.parametrize("arguments", [{"name": ""}, {"name": "n" * 200}, {"step": -1}, {"step": 1.5}])
def test_a_bad_name_or_step_of_an_evaluation_is_refused(arguments):
    with unilog.start([]) as run, pytest.raises(ValueError, match=next(iter(arguments))), run.evaluation(**arguments):
        pass


def test_testing_one_checkpoint_in_two_processes_keeps_both_results():
    with unilog.start([]) as first:
        first.log({"loss": 1})
    for value in (0.9, 0.1):
        with unilog.start([]) as run:
            run.load_state_dict(first.state_dict())
            run.log({"acc": value}, phase="test")
    assert unilog.read(first.dir).scalars("test/acc") == [(1, 0.9), (1, 0.1)]


def long_run():
    with unilog.start(id="a") as run:
        for step in range(1, 31):
            run.log({"loss": 1, "acc": 0.5}, step=step)
            if step % 10 == 0:
                run.log({"loss": 1}, phase="val")
                run.end_epoch()
    return stores.csv_scalars(run.dir)


def test_logging_one_series_again_takes_back_only_that_one_and_says_so(caplog):
    before = long_run()
    with unilog.start(id="a") as run:
        run.log({"acc": 0.75}, step=15)
    after = stores.csv_scalars(run.dir)
    assert after.pop("train/acc") == [*before.pop("train/acc")[:14], (15, 0.75)]
    assert after.pop("train_epoch/acc") == before.pop("train_epoch/acc")[:1]
    assert after == before and caplog.text.count("goes back") == 1 and last_values(run)["train/acc"] == 0.75
    with unilog.start(id="a") as run:
        assert (run.step, run.epoch) == (30, 3)


def test_a_restart_without_a_checkpoint_gives_one_clean_curve_of_all_that_it_logs_again():
    long_run()
    with unilog.start(id="a") as run:
        for step in range(16, 31):
            run.log({"loss": 3}, step=step)
            if step % 10 == 0:
                run.log({"loss": 3}, phase="val")
                run.end_epoch()
    history, sent = unilog.read("a"), stores.csv_scalars(run.dir)
    wanted = {
        "train/loss": [(step, 1 if step < 16 else 3) for step in range(1, 31)],
        "train/acc": [(step, 0.5) for step in range(1, 31)],
        "val/loss": [(10, 1), (20, 3), (30, 3)],
        "train_epoch/loss": [(10, 1), (20, 2), (30, 3)],
        "train_epoch/acc": [(10, 0.5), (20, 0.5), (30, 0.5)],
        "epoch": [(10, 1), (20, 2), (30, 3)],
    }
    assert {name: history.scalars(name) for name in wanted} == {name: sent[name] for name in wanted} == wanted
    assert history.scalars("train/loss", every=10)[-2:] == [(20, 3), (30, 3)]


def test_the_counter_of_validation_batches_follows_the_id_and_the_checkpoint():
    def validate(run, value):
        run.log({"loss": 0})
        run.log({"loss": value}, phase="val")

    with unilog.start([], id="a", val_batches=True) as run:
        validate(run, 1)
        state = run.state_dict()
    with unilog.start([], id="a", val_batches=True) as run:
        validate(run, 2)
        run.state_dict()
        assert unilog.read("a").scalars("val_batch/loss") == [(1, 1), (2, 2)]
        run.load_state_dict(state)
        validate(run, 3)
    assert unilog.read("a").scalars("val_batch/loss") == [(1, 1), (2, 3)]


def test_evaluating_a_checkpoint_leaves_its_runs_hyperparameters_and_tags_and_training_afresh_leaves_the_run():
    with unilog.start([], hparams={"lr": 1}, tags={"stage": "train"}) as first:
        first.log({"loss": 1})
    before = unilog.read(first.dir)
    visitor = driven(hparams={"lr": 2}, tags={"stage": "test"})
    visitor.begin_evaluation(first.state_dict())
    visitor.run.log({"acc": 0.5}, phase="test")
    visitor.finish()
    train(visitor, 3)
    visitor.run.close()
    after, own = unilog.read(first.dir), unilog.read(visitor.run.dir)
    assert (after.hparams, after.tags, after.step) == (before.hparams, before.tags, 1)
    assert (after.scalars("test/acc"), own.hparams, own.tags["stage"], own.step) == ([(1, 0.5)], {"lr": 2}, "test", 3)


@pytest.mark.parametrize(
    "start", ["unilog.start([], id='a').log", "from unilog.compat import wandb; wandb.init(id='a', backends=[]).log"]
)
def test_sys_exit_fails_a_plain_loop_and_a_stand_in(start):
    script(f"import sys, unilog; {start}({{'x': 1}}); sys.exit(3)", code=3)
    assert unilog.read("a").status == "failed"


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [("exit(3)", 3, "failed"), ("quit('no data')", 1, "failed"), ("exit()", 0, "finished")],
)
def test_the_builtin_ways_to_exit_give_the_status_too(ending, code, status):
    script(f"import unilog; unilog.start([], id='a').log({{'x': 1}}); {ending}", code=code)
    assert unilog.read("a").status == status
