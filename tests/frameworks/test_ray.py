"""Ray Tune, Ray Train and actors, on a real Ray that reaches only loopback."""

import importlib.util

import pytest
from support import manual, stores
from support.commands import words
from support.ray_cluster import can_isolate, run_with_ray

import unilog

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is missing")]


@pytest.fixture(autouse=True)
def isolation():
    if not can_isolate():
        pytest.skip("a network namespace cannot be made here")


TUNE = """
import json, os, tempfile, time
import numpy as np, unilog
from ray import tune
from ray.tune import schedulers
from unilog.frameworks.ray import UnilogCallback

def report(metrics, state):
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/state.json", "w") as file:
            json.dump(state, file)
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))

def restored(default):
    if (checkpoint := tune.get_checkpoint()) is None:
        return default
    with checkpoint.as_directory() as folder, open(f"{folder}/state.json") as file:
        return json.load(file)

def sweep(trial, space, scheduler=None, callbacks=(), at_once=2, **more):
    settings = tune.TuneConfig(metric="score", mode="max", scheduler=scheduler, max_concurrent_trials=at_once)
    config = tune.RunConfig("sweep", os.path.abspath("results"), callbacks=list(callbacks), verbose=0, **more)
    return tune.Tuner(trial, param_space=space, tune_config=settings, run_config=config).fit()
"""


def test_under_asha_each_trial_is_a_whole_run_and_the_stopped_ones_are_pruned(database):
    code = """
def trial(config):
    for step in range(1, 9):
        tune.report({"score": config["rate"] * step, "val_loss": 1 / step, "frame": unilog.Image(np.eye(3))})

asha = schedulers.ASHAScheduler(max_t=8, grace_period=2, reduction_factor=2)
sweep(trial, {"rate": tune.grid_search([4, 3, 2, 1])}, asha, [UnilogCallback("mlflow", project="p")], at_once=1)
"""
    run_with_ray(TUNE + code)
    runs = {run.hparams["rate"]: run for run in unilog.runs()}
    assert {rate: (run.step, "pruned" in run.tags) for rate, run in runs.items()} == {
        4: (8, False), 3: (2, True), 2: (2, True), 1: (2, True),
    }  # fmt: skip
    for rate, run in runs.items():
        assert run.name.startswith("trial_") and run.tags["group"] == "sweep" and len(run.media("frame")) == run.step
        curves = stores.mlflow_scalars(database, run.id)
        assert curves["train/score"] == [(step, rate * step) for step in range(1, run.step + 1)]
        assert curves["best/train/score"][-1][1] == rate * run.step and len(curves["val/loss"]) == run.step
        assert stores.mlflow_run(database, run.id).info.status == "FINISHED"


def test_the_manuals_sweep_is_complete_on_mlflow_and_ranks(database):
    run_with_ray(next(manual.blocks(manual.ROOT / "docs" / "workers.md")).text)
    runs = sorted(unilog.runs(), key=lambda run: run.scalars("val/loss")[-1][1])
    ranked = words("ls", "--where", "group=search", "--sort", "val/loss")[1:]
    assert [row[0] for row in ranked] == [run.name for run in runs] and len(runs) == 8
    for run in runs:
        assert stores.mlflow_scalars(database, run.id)["val/loss"] == run.scalars("val/loss")
        assert stores.mlflow_run(database, run.id).info.status == "FINISHED"


def test_a_trial_that_fails_and_goes_back_to_its_checkpoint_has_one_clean_curve():
    code = """
def trial(config):
    step = restored(0)
    is_first = step == 0
    for step in range(step + 1, 7):
        if step == 5 and is_first:
            raise RuntimeError("lost")
        metrics = {"score": step + 100 * (is_first and step > 2)}
        report(metrics, step) if step == 2 else tune.report(metrics)

sweep(trial, {}, callbacks=[UnilogCallback("csv")], failure_config=tune.FailureConfig(max_failures=1))
"""
    run_with_ray(TUNE + code)
    (run,) = unilog.runs()
    assert (run.scalars("score"), run.status) == ([(step, step) for step in range(1, 7)], "finished")


def test_a_sweep_that_is_interrupted_and_restored_continues_its_runs():
    code = """
import signal
driver = os.getpid()

def trial(config):
    first = restored(0)
    for step in range(first + 1, 7):
        if step == 4 and not first:
            os.kill(driver, signal.SIGUSR1)
            time.sleep(60)
        report({"score": step}, step)

sweep(trial, {}, callbacks=[UnilogCallback("csv")])
assert [run.status for run in unilog.runs()] == ["killed"]
tune.Tuner.restore(os.path.abspath("results/sweep"), trial).fit()
"""
    run_with_ray(TUNE + code)
    (run,) = unilog.runs()
    assert (run.scalars("score"), run.status) == ([(step, step) for step in range(1, 7)], "finished")


def test_a_trial_that_takes_over_anothers_checkpoint_has_that_parent():
    code = """
def trial(config):
    step, score = restored([0, 0])
    for step in range(step + 1, 7):
        score += config["rate"]
        report({"score": score}, [step, score])

population = schedulers.PopulationBasedTraining(
    "training_iteration", perturbation_interval=3, hyperparam_mutations={"rate": [100]}, quantile_fraction=0.5,
    synch=True,
)
sweep(trial, {"rate": tune.grid_search([1, 10])}, population, [UnilogCallback("csv")], stop={"training_iteration": 6})
"""
    run_with_ray(TUNE + code)
    runs = {run.hparams["rate"]: run for run in unilog.runs()}
    assert runs[1].scalars("score") == [(1, 1), (2, 2), (3, 3)] and "pruned" in runs[1].tags
    assert runs[10].scalars("score") == [(step, 10 * step) for step in range(1, 7)] and "pruned" not in runs[10].tags
    (heir,) = [run for run in runs.values() if run.parent]
    rate = heir.hparams["rate"]
    assert heir.parent == (runs[10].id, 3)
    assert [score for _, score in heir.scalars("score")] == [10, 20, 30, 30 + rate, 30 + 2 * rate, 30 + 3 * rate]


def test_a_trial_that_starts_its_own_run_ends_whole_although_its_worker_is_killed(database):
    code = """
os.environ["WANDB_MODE"] = "offline"

def trial(config):
    run = unilog.start(["mlflow", "wandb"], hparams=config)
    for step in range(1, 5):
        run.log({"score": config["rate"] * step})
        tune.report({"score": config["rate"] * step})

sweep(trial, {"rate": tune.grid_search([2, 1])}, schedulers.ASHAScheduler(max_t=9, grace_period=2), at_once=1)
"""
    run_with_ray(TUNE + code)
    runs = {run.hparams["rate"]: run for run in unilog.runs()}
    assert {rate: run.step for rate, run in runs.items()} == {2: 4, 1: 2}
    for run in runs.values():
        assert run.name.startswith("trial_") and run.status == "finished" and "command" not in run.tags
        assert stores.mlflow_run(database, run.id).info.status == "FINISHED" and stores.wandb_exit_code(run.dir) == 0
        for curves in (stores.mlflow_scalars(database, run.id), stores.wandb_scalars(run.dir)):
            assert curves["train/score"] == run.scalars("score")


TRAIN = """
import json, os, tempfile
import ray.train, unilog
from ray.train.torch import TorchTrainer
from unilog.frameworks.ray import UnilogCallback

def work(config):
    rank = ray.train.get_context().get_world_rank()
    run = unilog.start("csv") if config["own"] else None
    first = 1
    if (checkpoint := ray.train.get_checkpoint()) is not None:
        with checkpoint.as_directory() as folder, open(f"{folder}/state.json") as file:
            first, state = json.load(file)
        run and run.load_state_dict(state)
    for step in range(first, 7):
        if step == 5 and first == 1 and rank == 1:
            os._exit(1)
        metrics = {"loss": step + [-1, 1][rank] + 100 * (first == 1 and step > 2)}
        run and run.log(metrics)
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/state.json", "w") as file:
                json.dump([step + 1, run and run.state_dict()], file)
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder) if (step, rank) == (2, 0) else None)

settings = ray.train.RunConfig(
    "job", os.path.abspath("storage"), failure_config=ray.train.FailureConfig(max_failures=1),
    callbacks=[] if OWN else [UnilogCallback("csv")],
)
two = ray.train.ScalingConfig(num_workers=2)
TorchTrainer(work, train_loop_config={"own": OWN}, scaling_config=two, run_config=settings).fit()
"""


@pytest.mark.parametrize("own", [True, False], ids=["start", "callback"])
def test_train_gives_one_run_under_its_storage_that_goes_on_when_a_worker_dies(own, tmp_path):
    run_with_ray(f"OWN = {own}\n{TRAIN}")
    run = unilog.read(tmp_path / "storage/runs" / tmp_path.name / "job")
    assert len(unilog.runs(dir="storage")) == 1
    assert (run.scalars("loss"), run.status) == ([(step, step) for step in range(1, 7)], "finished")


def test_actors_that_cannot_see_the_runs_folder_add_to_one_curve():
    code = """
        import ctypes, os, time
        import numpy as np, unilog

        @ray.remote(num_cpus=0)
        class Actor:
            def play(self, sharer, runs, number):
                libc = ctypes.CDLL(None)  # this thread, and those that it starts, get an empty folder in its place
                assert libc.unshare(0x20000) == 0 and libc.mount(b"none", runs.encode(), b"tmpfs", 0, None) == 0
                assert os.listdir(runs) == []
                for step in (1, 2, 3):
                    sharer.log({"reward": 10 * number * step, "frames": number}, step=step, weight=number)
                sharer.log({f"view{number}": unilog.Image(np.eye(3))}, step=3)

            def be_late(self, sharer):
                sharer.log({"reward": 0}, step=4)
                sharer.flush()

        with unilog.start("csv", reduce={"frames": "total"}) as run:
            sharer = run.share()
            actors = [Actor.remote() for _ in range(2)]
            ray.get([one.play.remote(sharer, os.path.abspath("runs"), n) for one, n in zip(actors, (1, 3))])
            time.sleep(0.5)
            ray.kill(actors[0])
            for step in (1, 2, 3):
                run.log({"loss": 1.0})
        ray.get(actors[1].be_late.remote(sharer))
        time.sleep(2)
        """
    done = run_with_ray(code)
    (run,) = unilog.runs()
    assert stores.csv_scalars(run.dir)["train/reward"] == [(1, 25), (2, 50), (3, 75)]
    assert run.scalars("frames") == [(1, 4), (2, 8), (3, 12)]
    assert [run.media(f"view{number}")[0][1].width for number in (1, 3)] == [3, 3]
    assert "has ended" in done.stderr + done.stdout
