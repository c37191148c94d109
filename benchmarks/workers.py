"""Many workers: how much one run takes from its sharers, and a sweep on Ray beside Ray's own callbacks."""

import importlib.util
import json
import multiprocessing
import os
import time

from jobs import count_points, create_database
from support.ray_cluster import can_isolate, run_with_ray
from timing import TEN, Row, child

CALLS, SHARERS, TRIALS = 20_000, 2, 200
SWEEP = """
import json, time, psutil
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.air.integrations.wandb import WandbLoggerCallback
from unilog.frameworks.ray import UnilogCallback

def trial(config):
    for step in range(5):
        tune.report({{"score": config["number"] * step}})

class Meter(tune.Callback):
    def on_trial_complete(self, **given):
        mine = psutil.Process()
        samples.append((len(mine.children(recursive=True)), mine.memory_info().rss / 1e6))

samples, began = [], time.perf_counter()
config = tune.RunConfig("sweep", "{folder}/results", callbacks=[Meter(), {callbacks}], verbose=0)
settings = tune.TuneConfig(reuse_actors=True, max_concurrent_trials=2)
tune.Tuner(trial, param_space={{"number": tune.grid_search(range({trials}))}}, tune_config=settings, run_config=config).fit()
print("FOUND", json.dumps([time.perf_counter() - began, samples]))
"""
CALLBACKS = {
    "none": "",
    "unilog": 'UnilogCallback(["mlflow", "wandb"])',
    "ray": 'MLflowLoggerCallback("sqlite:///mlflow.db", experiment_name="sweep"), WandbLoggerCallback("sweep")',
}


def act(sharer):
    with sharer:
        for _ in range(CALLS):
            sharer.log(TEN)


def sharing():
    """Values for each second of the run's own CPU time."""
    import unilog

    with unilog.start([], reduce={"metric0": "total"}, capture=()) as run:
        began = time.process_time()
        actors = [multiprocessing.get_context("spawn").Process(target=act, args=(run.share(),)) for _ in range(SHARERS)]
        for actor in actors:
            actor.start()
        while any(actor.is_alive() for actor in actors):
            run.log({"loss": 1.0})
            time.sleep(0.01)
    spent = time.process_time() - began
    total = unilog.read(run.dir).scalars("metric0")[-1][1]
    assert round(total / TEN["metric0"]) == SHARERS * CALLS
    return SHARERS * CALLS * len(TEN) / spent


def sweep(name):
    create_database("mlflow.db")
    done = run_with_ray(SWEEP.format(folder=os.getcwd(), callbacks=CALLBACKS[name], trials=TRIALS), timeout=3_600)
    if name == "unilog":
        assert count_points("train/score") == [5] * TRIALS
    return json.loads(done.stdout.split("FOUND ")[1].splitlines()[0])


def rows():
    rate = child(sharing)
    yield Row(
        "Values that one run takes from its sharers, for each second of its CPU time",
        f"{rate:,.0f}: {rate / 100 / 10:,.0f} actors at 100 values a second each take a tenth of a core",
    )
    if not importlib.util.find_spec("ray") or not can_isolate():
        return
    (bare, plain), (ours, samples), (theirs, _) = (child(sweep, name) for name in CALLBACKS)
    share = (ours - bare) / (theirs - bare)
    yield Row(
        f"{TRIALS} Ray Tune trials of 5 steps to MLflow and W&B: time added to {bare:.0f} s",
        f"{ours - bare:.0f} s: {share:.2f} of Ray's own callbacks ({theirs - bare:.0f} s)",
        "1/2",
        share <= 0.5,
    )
    processes = max(count for count, _ in samples) - max(count for count, _ in plain)
    growth, own = (one[-1][1] - one[TRIALS // 4][1] for one in (samples, plain))
    yield Row(
        "Its extra processes; the driver's growth over the last three quarters",
        f"{processes}; {growth:+.0f} MB, and {own:+.0f} MB with no callback",
        "bounded; flat",
    )
