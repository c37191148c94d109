"""Watching a model of many tensors, and one histogram of many values."""

import functools
import statistics
import time
import tracemalloc

from timing import Row, child, interleaved, medians, seconds

BLOCKS, WIDTH, WATCHED_STEPS = 100, 256, 8
FLOATS = 25_000_000


def deep_network():
    """Residual blocks of four tensors each."""
    from torch import nn

    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x) / 10

    pairs = ((nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)) for _ in range(BLOCKS))
    return nn.Sequential(*(Block(*pair) for pair in pairs))


def trainer(model):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    x = torch.randn(8, WIDTH)

    def train(log, steps):
        for _ in range(steps):
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log({"loss": loss.item()})

    return train


def watch(name):
    """Seconds that a watched step adds: in the loop, and with the wait until an offline W&B run has it."""
    model = deep_network()
    train = trainer(model)
    train(len, 2)
    bare = statistics.median(seconds(lambda: train(len, 1)) for _ in range(WATCHED_STEPS))
    if name == "unilog":
        import unilog

        run = unilog.start("wandb")
        run.watch(model, ("weights", "gradients"), every=1)
        flush = run.flush
    else:
        import wandb

        run = wandb.init()
        run.watch(model, log="all", log_freq=1)
        flush = run.status  # a round trip to the service, behind the rows
    train(run.log, 2)
    flush()
    in_loop = []
    whole = []
    for _ in range(WATCHED_STEPS):
        in_loop.append(seconds(lambda: train(run.log, 1)) - bare)
        whole.append(in_loop[-1] + seconds(flush))
    return statistics.median(in_loop), statistics.median(whole)


def mlflow_keys():
    import mlflow

    import unilog

    model = deep_network()
    with unilog.start("mlflow") as run:
        run.watch(model, ("weights", "gradients"), every=1)
        trainer(model)(run.log, 2)
    (found,) = mlflow.search_runs(search_all_experiments=True, output_format="list")
    return len(found.data.metrics)


def watch_rows():
    results = interleaved({name: functools.partial(child, watch, name) for name in ("unilog", "wandb")}, 2)
    ours, theirs = ([statistics.mean(part) for part in zip(*results[name], strict=True)] for name in results)
    share = ours[0] / theirs[0]
    yield Row(
        f"`watch` on {4 * BLOCKS} tensors: time added to a watched step",
        f"{ours[0] * 1e3:.0f} ms: {share:.2f} of `wandb.watch` ({theirs[0] * 1e3:.0f} ms), and "
        f"{ours[1] / theirs[1]:.2f} until W&B has the step; {child(mlflow_keys):,} keys on MLflow",
        "1/3",
        share <= 1 / 3,
    )


def histogram():
    import numpy as np

    import unilog

    values = np.random.default_rng(0).standard_normal(FLOATS, np.float32)
    ready = values.copy()
    contenders = {
        "unilog": lambda: seconds(lambda: unilog.Histogram(values).counts),
        "copy": lambda: seconds(lambda: np.copyto(ready, values)),
        "cpu": lambda: seconds(lambda: unilog.Histogram(values).counts, time.process_time),
    }
    results = medians(interleaved(contenders, 21))
    tracemalloc.start()
    contenders["unilog"]()
    return {**results, "megabytes": tracemalloc.get_traced_memory()[1] / 1e6}


def histogram_rows():
    found = child(histogram)
    copies = found["unilog"] / found["copy"]
    yield Row(
        "Histogram of 25 million floats",
        f"{found['unilog'] * 1e3:.0f} ms ({found['cpu'] * 1e3:.0f} ms of CPU) in {found['megabytes']:.1f} MB: "
        f"{copies:.1f} times a copy into a ready buffer ({found['copy'] * 1e3:.1f} ms)",
        "4 times",
        copies <= 4,
    )


def rows():
    yield from watch_rows()
    yield from histogram_rows()
