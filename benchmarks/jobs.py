"""Whole jobs, as a stopwatch sees them: imports, opening and closing all count, and peers run at their defaults.

Each contender has a fresh process, and an MLflow database that exists already.
"""

import functools
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import loops
from timing import TEN, Row, child, interleaved, medians

DATABASE = "sqlite:///mlflow.db"
FIT_STEPS, FIT_STEP = 3_000, 0.002
SWEEP_RUNS, SWEEP_STEPS = 20, 20
WIDE_SERIES, WIDE_STEPS, WIDE_STEP = 2_000, 2_000, 0.005
ROUNDS = 3


def create_database(path):
    import mlflow

    mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()


def count_points(key):
    """Of each run that MLflow has."""
    import mlflow

    client = mlflow.MlflowClient(DATABASE)
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return [len(client.get_metric_history(run.info.run_id, key)) for run in runs]


def prepare_fit(hidden, steps):
    """The model, its batches, and a function that builds a trainer for them."""
    import lightning as L
    import torch

    module = loops.lightning_module()
    trainer = functools.partial(L.Trainer, max_epochs=1, **loops.QUIET)
    x = torch.randn(loops.BATCH, loops.WIDTH)
    trainer(logger=False).fit(module(hidden), iter([x] * 5))  # Lightning's own late imports are nobody's cost
    return module(hidden), iter([x] * steps), trainer


def fit_width():
    """The width at which a step takes about `FIT_STEP` on this machine."""
    hidden = 128
    for _ in range(6):
        model, batches, trainer = prepare_fit(hidden, 300)
        began = time.perf_counter()
        trainer(logger=False).fit(model, batches)
        step = (time.perf_counter() - began) / 300
        hidden = 16 * min(max(round(hidden * (FIT_STEP / step) ** 0.7 / 16), 1), 64)
    return hidden


def fit(name, hidden, database):
    shutil.copy(database, "mlflow.db")
    model, batches, trainer = prepare_fit(hidden, FIT_STEPS)
    began = time.perf_counter()
    if name == "none":
        trainer(logger=False).fit(model, batches)
    elif name == "stock":
        from lightning.pytorch import loggers

        stock = [loggers.CSVLogger("."), loggers.MLFlowLogger(tracking_uri=DATABASE), loggers.WandbLogger()]
        trainer(logger=stock).fit(model, batches)
        stock[-1].experiment.finish()
    else:
        import unilog

        with unilog.attach(ours := trainer(logger=False), ["csv", "mlflow", "wandb"]) as run:
            ours.fit(model, batches)
    took = time.perf_counter() - began
    if name == "unilog":
        assert len(unilog.read(run.dir).scalars("loss")) == FIT_STEPS and count_points("train/loss")[0] > 1_000
    return took


def fit_rows(database):
    hidden = child(fit_width)
    names = ("none", "unilog", "stock")
    took = interleaved({name: functools.partial(child, fit, name, hidden, database) for name in names}, ROUNDS)
    bare = statistics.median(took["none"])
    ours, stock = (statistics.median(took[name]) - bare for name in names[1:])
    yield Row(
        f"{FIT_STEPS:,} Lightning steps of {bare / FIT_STEPS * 1e3:.1f} ms to CSV, MLflow and W&B: time added",
        f"{ours:.2f} s: {ours / stock:.2f} of Lightning's three loggers ({stock:.2f} s), which keep one step in 50",
        "1/3",
        ours <= stock / 3,
    )


def sweep(name, database):
    shutil.copy(database, "mlflow.db")
    began = time.perf_counter()
    if name == "unilog":
        import unilog

        for trial in range(SWEEP_RUNS):
            with unilog.start("mlflow", hparams={"trial": trial}) as run:
                for _ in range(SWEEP_STEPS):
                    run.log(TEN)
    else:
        import mlflow

        mlflow.set_tracking_uri(DATABASE)
        for trial in range(SWEEP_RUNS):
            with mlflow.start_run():
                mlflow.log_params({"trial": trial})
                for step in range(SWEEP_STEPS):
                    mlflow.log_metrics(TEN, step)
    took = time.perf_counter() - began
    assert count_points("train/metric0" if name == "unilog" else "metric0") == [SWEEP_STEPS] * SWEEP_RUNS
    return took


def sweep_rows(database):
    contenders = {name: functools.partial(child, sweep, name, database) for name in ("unilog", "mlflow")}
    took = medians(interleaved(contenders, ROUNDS))
    share = took["unilog"] / took["mlflow"]
    yield Row(
        f"{SWEEP_RUNS} runs of {SWEEP_STEPS} steps to MLflow in one process",
        f"{took['unilog']:.2f} s: {share:.2f} of MLflow's own client ({took['mlflow']:.2f} s)",
        "0.75",
        share <= 0.75,
    )


def wide_values(step):
    return {f"series{number}": step + number / 7 for number in range(WIDE_SERIES)}


def wide(database):
    import unilog

    shutil.copy(database, "mlflow.db")
    run = unilog.start("mlflow")
    for step in range(WIDE_STEPS):
        run.log(wide_values(step))
        time.sleep(WIDE_STEP)
    began = time.perf_counter()
    run.close()
    closing = time.perf_counter() - began
    (points,) = count_points("train/series0")
    assert points == len(unilog.read(run.dir).scalars("series0", every="auto"))
    return {"closing": closing, "points": points}


def wide_step_of_mlflow(database):
    """All the steps would take many minutes."""
    import mlflow

    shutil.copy(database, "mlflow.db")
    mlflow.set_tracking_uri(DATABASE)
    with mlflow.start_run():
        began = time.perf_counter()
        for step in range(10):
            mlflow.log_metrics(wide_values(step), step)
        return (time.perf_counter() - began) / 10


def wide_rows(database):
    ours, step = child(wide, database), child(wide_step_of_mlflow, database)
    yield Row(
        f'{WIDE_STEPS:,} steps of {WIDE_SERIES:,} series to MLflow with `every="auto"`: time to close',
        f"{ours['closing']:.1f} s, with {ours['points']} points a series; MLflow's own client takes {step:.2f} s for each step",
        "10 s",
        ours["closing"] <= 10,
    )


def rows():
    with tempfile.TemporaryDirectory() as folder:
        database = str(Path(folder, "empty.db"))
        child(create_database, database)
        yield from fit_rows(database)
        yield from sweep_rows(database)
        yield from loops.job_rows()
        yield from wide_rows(database)
