"""The cost of one call with ten values: its time, and all CPU time that it causes in the training process."""

import collections
import os
import statistics
import time

from timing import TEN, Row, child, interleaved

CALLS, PAUSE = 3_000, 0.001
THREE = ["mlflow", "wandb", "csv"]
UNILOG = {
    "unilog, CSV": ["csv"],
    "unilog, MLflow + W&B + CSV": THREE,
    "unilog, six backends": [*THREE, "tensorboard", "rerun", "console"],
    "unilog, MLflow + CSV at every=1": [{"type": "mlflow", "every": 1}, "csv"],
    "unilog, tensors with graphs": THREE,
}
PEERS = (
    "floor",
    "Lightning CSVLogger",
    "trackio",
    "wandb.log",
    "SummaryWriter",
    "MLflow asynchronous",
    "MLflow synchronous",
)


def logger(name):
    """A function that logs, and one that waits for the background work."""
    if name in UNILOG:
        import unilog

        run = unilog.start(UNILOG[name])
        return (lambda values, step: run.log(values)), run.flush
    if name == "floor":
        queue = collections.deque()
        return (lambda values, step: queue.append(values.copy())), queue.clear
    if name == "wandb.log":
        import wandb

        wandb.init()
        return (lambda values, step: wandb.log(values)), lambda: time.sleep(1)
    if name == "trackio":
        import trackio

        trackio.init(project="bench", auto_log_cpu=False, auto_log_gpu=False)
        return (lambda values, step: trackio.log(values)), lambda: time.sleep(1.5)
    if name == "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter()
        return (lambda values, step: [writer.add_scalar(*pair, step) for pair in values.items()]), writer.flush
    if name == "Lightning CSVLogger":
        from lightning.pytorch.loggers import CSVLogger

        csv = CSVLogger(".")
        return (lambda values, step: csv.log_metrics(values, step)), csv.save
    os.environ["MLFLOW_ASYNC_LOGGING_BUFFERING_SECONDS"] = "1"
    import mlflow

    mlflow.start_run()
    waits = name == "MLflow synchronous"
    return (lambda values, step: mlflow.log_metrics(values, step, synchronous=waits)), mlflow.flush_async_logging


def measure(name):
    values = dict(TEN)
    if "tensors" in name:
        import torch

        values = {key: torch.ones((), requires_grad=True) * value for key, value in values.items()}
    log, settle = logger(name)
    calls = CALLS // 10 if name == "MLflow synchronous" else CALLS
    for step in range(calls // 3):
        log(values, step)
    settle()
    times, began, busy = [], time.process_time(), 0.0
    for step in range(calls, 2 * calls):
        before = time.perf_counter()
        log(values, step)
        after, spinning = time.perf_counter(), time.thread_time()
        times.append(after - before)
        _train(after + PAUSE)
        busy += time.thread_time() - spinning
    settle()
    return statistics.median(times) * 1e6, (time.process_time() - began - busy) / calls * 1e6


def _train(until):
    """Stands in for a step. It keeps the core awake, and lets go of the GIL as tensor operations do."""
    while time.perf_counter() < until:
        os.sched_yield()


def rows():
    results = interleaved({name: lambda name=name: child(measure, name) for name in (*UNILOG, *PEERS)}, 3)
    call, cpu = (
        {name: statistics.median(one[part] for one in all_) for name, all_ in results.items()} for part in (0, 1)
    )
    print("| Ten values a call | Median call, µs | Process CPU a call, µs |\n|---|---|---|")
    for name in results:
        print(f"| {name} | {call[name]:,.1f} | {cpu[name]:,.0f} |")
    for name, label, target in (
        ("unilog, MLflow + W&B + CSV", "`run.log`, ten floats, MLflow + W&B + CSV", 25),
        ("unilog, CSV", "The same, one backend", 25),
        ("unilog, six backends", "The same, six backends", 25),
        ("unilog, tensors with graphs", "`run.log`, ten CPU tensors with graphs", 8),
    ):
        ratio = call["wandb.log"] / call[name]
        yield Row(label, f"1/{ratio:.0f} of `wandb.log`", f"1/{target}", ratio >= target)
    ratio = cpu["wandb.log"] / cpu["unilog, MLflow + CSV at every=1"]
    yield Row("Process CPU a step, MLflow + CSV at `every=1`", f"1/{ratio:.1f} of `wandb.log`", "1/2", ratio >= 2)
