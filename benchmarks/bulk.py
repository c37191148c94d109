"""Throughput, import time and memory."""

import importlib
import resource
import socket

from timing import TEN, Row, child, interleaved, medians, seconds


def mlflow_rates():
    import mlflow
    from mlflow.entities import Metric

    import unilog

    client, run = mlflow.MlflowClient(), unilog.start({"type": "mlflow", "every": 1})
    run.flush()
    bare, steps = client.create_run("0").info.run_id, iter(range(10**9))

    def batches(count, size):
        for _ in range(count):
            metrics = [
                Metric(*pair, 0, step) for _, step in zip(range(size), steps, strict=False) for pair in TEN.items()
            ]
            client.log_batch(bare, metrics)

    def ours():
        for _ in range(3_000):
            run.log(TEN)
        run.flush()

    contenders = {
        "unilog": lambda: 30_000 / seconds(ours),
        "batches": lambda: 30_000 / seconds(lambda: batches(30, 100)),
        "steps": lambda: 1_000 / seconds(lambda: batches(100, 1)),
    }
    return medians(interleaved(contenders, 5))


def import_time(name):
    return seconds(lambda: importlib.import_module(name))


def peak_memory(steps):
    import unilog

    with socket.create_server(("127.0.0.1", 0)) as silent:
        down = {"type": "mlflow", "tracking_uri": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with unilog.start(["csv", down], timeout=1) as run:
            for _ in range(steps):
                run.log(TEN)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def rows():
    found = child(mlflow_rates)
    share = found["unilog"] / found["batches"]
    result = f"{found['unilog']:,.0f}: {share:.0%} of full `log_batch` calls, {found['unilog'] / found['steps']:.0f} times per-step calls"
    yield Row("Points to MLflow a second", result, "80%", share >= 0.8)

    found = medians(interleaved({name: lambda name=name: child(import_time, name) for name in ("unilog", "wandb")}, 7))
    share = found["unilog"] / found["wandb"]
    yield Row("`import unilog`", f"{found['unilog']:.2f} s: {share:.2f} of `import wandb`", "0.5", share <= 0.5)

    growth = child(peak_memory, 1_000_000) / child(peak_memory, 100_000) - 1
    yield Row("Peak memory at 1,000,000 steps against 100,000, MLflow down", f"{growth:+.1%}", "10%", growth <= 0.1)
