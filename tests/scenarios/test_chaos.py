"""Random faults among real processes. ``make test-chaos`` runs many seeds."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path
from urllib.request import urlopen

import pytest
from support import chaos, stores
from support.processes import TESTS, until

import unilog

pytestmark = pytest.mark.xdist_group("server")
FAULTS = [None, None, None, "refuse", "lose", 400, 503, "hang"]
BUCKET_FAULTS = [None, None, None, None, "refuse", "lose", 403, 503, "hang"]
SEEDS = range(int(os.environ.get("CHAOS_SEEDS", 1)))


@pytest.fixture
def launch(proxy, wandb_service, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    context, children = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(chaos.PRELOAD)
    environment = {"MLFLOW_TRACKING_URI": proxy.url, **wandb_service.environment}

    def launch(function, *arguments):
        machine = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "UNILOG_"))}
        children.append(context.Process(target=function, args=(tmp_path, environment | machine, *arguments)))
        children[-1].start()
        return children[-1]

    yield launch
    for child in children:
        child.kill()
        child.join()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_random_faults_among_forks_and_guests_lose_nothing_and_harm_no_run(seed, launch, proxy, wandb_service):
    chance = random.Random(seed)
    backends = ["csv", {"type": "mlflow", "every": 1, "process": seed % 10 == 5}]
    backends += [{"type": "wandb", "every": 1}] * (seed % 4 == 0)
    losses, guests = {}, []  # by each run's folder, as they stood when its last life ended
    for life in (1, 2, 3):
        state = chance.choice(chaos.notes("checkpoints")) if life > 1 else None
        options = chance.choice([{}, {}, {"fork": True}, {"id": state["id"]}]) if state else {}
        child = launch(chaos.train, backends, life, state, options, chance.randint(12, 50), chance.random() < 0.3)
        until(lambda: len(chaos.notes("lives")) == life and chaos.notes("checkpoints"))  # noqa: B023
        began = chaos.notes("lives")[-1]
        if chance.random() < 0.5:
            guests.append(launch(chaos.evaluate, chance.choice([began["dir"], *losses]), f"guest{life}"))
        for _ in range(3):
            proxy.fault, wandb_service.fault = chance.choice(FAULTS), chance.choice(FAULTS)
            time.sleep(chance.uniform(0.1, 0.7))
        if guests and chance.random() < 0.4:
            guests[-1].kill()
        if (number := chance.choice([None, None, signal.SIGKILL, signal.SIGTERM])) and child.is_alive():
            os.kill(child.pid, number)
        child.join()
        check_life(began, state, losses)
    proxy.fault = wandb_service.fault = None
    for guest in guests:
        guest.join()
    (syncing := launch(chaos.sync)).join()
    assert syncing.exitcode == 0, Path("said.txt").read_text()

    for folder, curve in losses.items():
        history = unilog.read(folder)
        assert history.scalars("train/loss") == curve
        assert {name: sorted(one) for name, one in stores.csv_scalars(folder).items()} == curves_of(history)
        check_guests(history)
        check_trackers(history, proxy.upstream, wandb_service if len(backends) > 2 else None)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_job_that_loses_its_disk_among_random_faults_leaves_one_true_run_on_each_tracker(
    seed, launch, proxy, wandb_service, bucket, machine
):
    chance = random.Random(seed)
    backends = [{"type": "mlflow", "every": 1, "process": False}] + [{"type": "wandb", "every": 1}] * (seed % 4 == 0)
    truth, saved = [], []  # the losses by step, and the checkpoints that no later life has gone back behind
    for life in (1, 2, 3):
        state = chance.choice(saved) if saved else None
        options = {"dir": bucket.root, "id": bucket.name, "timeout": 2}
        child = launch(chaos.train, backends, life, state, options, chance.randint(12, 40), chance.random() < 0.3)
        until(lambda: any(one["life"] == life for one in chaos.notes("checkpoints")))  # noqa: B023
        for _ in range(2):
            proxy.fault, wandb_service.fault = chance.choice(FAULTS), chance.choice(FAULTS)
            bucket.fault = chance.choice(BUCKET_FAULTS)
            time.sleep(chance.uniform(0.1, 0.7))
        if (number := chance.choice([None, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])) and child.is_alive():
            os.kill(child.pid, number)
        child.join()
        bucket.fault = None
        start = state["step"] if state else 0
        truth = truth[:start] + [life] * 50
        saved = [one for one in saved if one["step"] <= start]
        saved += [one for one in chaos.notes("checkpoints") if one["life"] == life]
        if life < 3:
            shutil.rmtree(os.environ["UNILOG_LOCAL_DIR"], ignore_errors=True)
            machine()
    proxy.fault = wandb_service.fault = None
    (syncing := launch(chaos.sync, bucket.root)).join()
    said = Path("said.txt").read_text()
    assert syncing.exitcode == 0, said

    machine()
    (history,) = unilog.runs(bucket.root)
    curve, true_curve = history.scalars("train/loss"), list(enumerate(truth, 1))
    assert set(curve) <= set(true_curve) and curve[-1][0] >= saved[-1]["step"], said
    if curve == true_curve[: len(curve)]:
        check_trackers(history, proxy.upstream, wandb_service if len(backends) > 1 else None)
        return
    # Steps went with a disk while the bucket failed. That was said, and a tracker keeps those that it had got.
    assert "has not got all of the run" in said
    tracked = [stores.mlflow_scalars(proxy.upstream, history.id)["train/loss"]]
    if len(backends) > 1:
        tracked.append(wandb_service.scalars(wandb_service.current(history.id))["train/loss"])
    assert all(set(curve) <= set(one) <= set(true_curve) and len(one) == len(set(one)) for one in tracked), said


def check_life(began, state, losses):
    """It has the history up to its checkpoint, then its own steps without a hole, to its last checkpoint or more."""
    life, folder = began["life"], began["dir"]
    inherited = []
    if state:
        (parent,) = (curve for other, curve in losses.items() if Path(other).name == state["id"])
        inherited = [point for point in parent if point[0] <= state["step"]]
    curve = unilog.read(folder).scalars("train/loss")
    own = curve[len(inherited) :]
    assert curve[: len(inherited)] == inherited
    assert own == [(began["from"] + number, life) for number in range(1, len(own) + 1)]
    saved = [one["step"] for one in chaos.notes("checkpoints") if one["life"] == life]
    assert began["from"] + len(own) >= max(saved, default=0)
    losses[folder] = curve


def check_guests(history):
    noted = [one for one in chaos.notes("evaluated") if one["dir"] == str(history.dir)]
    for name in {one["name"] for one in noted}:
        steps = [one["step"] for one in noted if one["name"] == name]
        assert history.scalars(f"test/{name}")[: len(steps)] == [(step, step) for step in steps]


def curves_of(history):
    return {name: sorted(history.scalars(name)) for name in history.contents.curves()}


def check_trackers(history, mlflow, wandb):
    """The one current run on each tracker equals the journal."""
    curves = curves_of(history)
    pictures = {step for step, _ in history.media("train/picture")}
    assert stores.mlflow_scalars(mlflow, history.id) == curves
    run = stores.mlflow_run(mlflow, history.id)
    with urlopen(f"{mlflow}/api/2.0/mlflow/artifacts/list?run_id={run.info.run_id}&path=images") as answer:
        files = [one["path"] for one in json.load(answer).get("files", [])]
    assert sorted(int(path.split("+")[2]) for path in files if path.endswith(".png")) == sorted(pictures)
    assert (run.info.run_id, run.info.status) == (history.links["mlflow"].id, history.status.upper())
    if wandb is not None:
        id = wandb.current(history.id)
        assert id == history.links["wandb"].id
        assert {name: sorted(curve) for name, curve in wandb.scalars(id).items()} == curves
        assert {row["step"] for row in wandb.history[id].values() if "train/picture" in row} == pictures
