"""How much logging slows a real training step of a few milliseconds.

A shared machine's speed drifts by more than that within seconds. So the training thread's share comes from many short
turns beside a loop with no logger, and all CPU time of the process's other threads is added, as if it held the GIL.
"""

import functools
import time

from timing import TEN, Row, child, interleaved, medians, slowdown

BACKENDS = ["mlflow", "wandb", "csv"]
STEP, LIGHTNING_STEP = 0.004, 0.003
STEPS, ROUNDS, WIDTH, BATCH = 20, 80, 512, 64
QUIET = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}
BESIDE = {
    "floor": "a callback that only reads the values {:.1%}",
    "stock": "stock loggers at every step {:.0%}",
    "none again": "no logger against itself {:+.1%}",
}
PROCESSES = 3  # of which the median counts, since one can be off by several points
WARM_UP = 1_100  # past the steps that "auto" sends one by one


def network(hidden):
    from torch import nn

    return nn.Sequential(
        nn.Linear(WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1)
    )


def lightning_module():
    import lightning as L
    import torch

    class Module(L.LightningModule):
        def __init__(self, hidden):
            super().__init__()
            self.resize(hidden)

        def resize(self, hidden):
            self.model = network(hidden)

        def training_step(self, x):
            loss = (self.model(x) - 1).square().mean()
            self.log_dict({"loss": loss, "first": loss, "second": loss})
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    return Module


def step_time(times):
    return (times[-1] - times[3]) / (len(times) - 4)


def calibrate(train, resize, step):
    """Widen the network until a step takes `step` seconds on this machine."""
    hidden = 128
    for _ in range(12):
        resize(hidden)
        hidden = 16 * max(round(hidden * (step / step_time(train("none", 200))) ** 0.7 / 16), 1)
    resize(hidden)


def compare(train, resize, names, flush=int, step=STEP):
    """`train(name, steps)` gives the times at which its steps began. `resize(hidden)` builds the network anew."""

    def seconds(name):
        return step_time(train(name, 8 if name == "stock" else STEPS + 3))

    calibrate(train, resize, step)
    train("unilog", WARM_UP)
    flush()
    others = time.process_time() - time.thread_time()
    train("unilog", WARM_UP)
    flush()
    others = (time.process_time() - time.thread_time() - others) / WARM_UP
    results = interleaved({name: lambda name=name: seconds(name) for name in names}, ROUNDS)
    bare = medians(results)["none"]
    return {"ms": bare * 1e3, "background": others / bare, **{name: slowdown(results, name, "none") for name in names}}


def plain(dir=None, backends=BACKENDS):
    import torch

    import unilog

    x, run = torch.randn(BATCH, WIDTH), unilog.start(backends, dir=dir)
    model = optimizer = None

    def resize(hidden):
        nonlocal model, optimizer
        model = network(hidden)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def train(name, steps):
        times = []
        for _ in range(steps):
            times.append(time.perf_counter())
            loss = (model(x) - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if name == "unilog":
                run.log(dict.fromkeys(TEN, loss), weight=BATCH)
        return times

    return compare(train, resize, ("none", "unilog", "none again"), run.flush)


def lightning():
    import lightning as L
    import torch
    from lightning.pytorch import loggers

    import unilog

    class Module(lightning_module()):
        def on_train_batch_start(self, batch, index):
            self.times.append(time.perf_counter())

    class Floor(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            self.values = [value.item() for value in trainer.callback_metrics.values()]

    stock = [loggers.CSVLogger("."), loggers.MLFlowLogger(tracking_uri="sqlite:///stock.db"), loggers.WandbLogger()]
    given = {"none": False, "floor": False, "unilog": False, "stock": stock}
    trainers = {name: L.Trainer(logger=one, log_every_n_steps=1, max_epochs=0, **QUIET) for name, one in given.items()}
    trainers["floor"].callbacks.append(Floor())
    run = unilog.attach(trainers["unilog"], BACKENDS)
    module, x = Module(128), torch.randn(BATCH, WIDTH)

    class Batches:
        def __iter__(self):
            return iter([x] * self.steps)

    def train(name, steps):
        Batches.steps, module.times = steps, []
        trainers[name].fit_loop.max_epochs += 1
        trainers[name].fit(module, Batches())
        return module.times

    return compare(train, module.resize, trainers, run.flush, LIGHTNING_STEP)


def keras():
    import keras
    import mlflow
    import numpy as np

    import unilog

    def resize(hidden):
        for name in ("none", "unilog", "stock"):
            layers = [keras.layers.Dense(hidden, "relu"), keras.layers.Dense(hidden, "relu"), keras.layers.Dense(1)]
            models[name] = keras.Sequential([keras.Input((WIDTH,)), *layers])
            models[name].compile(keras.optimizers.SGD(1e-4), "mse", metrics=["mae"])

    class Clock(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs):
            self.times.append(time.perf_counter())

    models, clock = {}, Clock()
    attach = functools.cache(lambda: unilog.attach(models["unilog"], BACKENDS))
    mlflow.set_tracking_uri("sqlite:///stock.db")
    mlflow.start_run()
    stock = [
        keras.callbacks.CSVLogger("log.csv"),
        mlflow.keras.MlflowCallback(log_every_epoch=False, log_every_n_steps=1),
    ]
    x = np.random.default_rng(0).normal(size=(WARM_UP * BATCH, WIDTH)).astype("float32")

    def train(name, steps):
        if name == "unilog":
            attach()
        data, clock.times = x[: steps * BATCH], []
        models[name].fit(
            data, data[:, :1], BATCH, verbose=0, shuffle=False, callbacks=[clock] + stock * (name == "stock")
        )
        mlflow.flush_async_logging()
        return clock.times

    return compare(train, resize, models)


def total_of(found):
    return found["unilog"] + found["background"]


def slowdown_row(label, function, target):
    tries = sorted((child(function) for _ in range(PROCESSES)), key=total_of)
    found = tries[PROCESSES // 2]
    total = total_of(found)
    beside = "; ".join(text.format(found[name]) for name, text in BESIDE.items() if name in found)
    return Row(
        f"Slowdown {label} ({found['ms']:.1f} ms a step)",
        f"{total:.1%} ({found['unilog']:.1%} + {found['background']:.1%} background), "
        f"from {total_of(tries[0]):.1%} to {total_of(tries[-1]):.1%}; {beside}",
        f"{target:.0%}",
        total <= min(target, found.get("stock", 1)),
    )


def job_rows():
    yield slowdown_row("of a plain loop", plain, 0.02)
    yield slowdown_row("under Lightning", lightning, 0.04)


def rows():
    yield slowdown_row("under Keras", keras, 0.05)
