"""How much logging slows a real training step of about 4 ms.

A shared machine's speed drifts by more than that within seconds. So the training thread's share comes from many short
turns beside a loop with no logger, and all CPU time of the process's other threads is added, as if it held the GIL.
"""

import time

from timing import TEN, Row, child, interleaved, medians, slowdown

BACKENDS = ["mlflow", "wandb", "csv"]
STEPS, ROUNDS, WIDTH, BATCH = 20, 80, 512, 64
WARM_UP = 1_100  # past the steps that "auto" sends one by one


def network(hidden):
    from torch import nn

    return nn.Sequential(
        nn.Linear(WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1)
    )


def compare(train, names, flush=int):
    """`train(name, steps)` gives the times at which its steps began."""

    def seconds(name):
        times = train(name, 8 if name == "stock" else STEPS + 3)[3:]
        return (times[-1] - times[0]) / (len(times) - 1)

    train("unilog", WARM_UP)
    flush()
    others = time.process_time() - time.thread_time()
    train("unilog", WARM_UP)
    flush()
    others = (time.process_time() - time.thread_time() - others) / WARM_UP
    results = interleaved({name: lambda name=name: seconds(name) for name in names}, ROUNDS)
    step = medians(results)["none"]
    return {"ms": step * 1e3, "background": others / step, **{name: slowdown(results, name, "none") for name in names}}


def plain():
    import torch

    import unilog

    model, x, run = network(540), torch.randn(BATCH, WIDTH), unilog.start(BACKENDS)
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

    return compare(train, ("none", "unilog", "none again"), run.flush)


def lightning():
    import lightning as L
    import torch
    from lightning.pytorch import loggers

    import unilog

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network(320)

        def training_step(self, x):
            loss = (self.model(x) - 1).square().mean()
            self.log_dict({"loss": loss, "first": loss, "second": loss})
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

        def on_train_batch_start(self, batch, index):
            self.times.append(time.perf_counter())

    quiet = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    stock = [loggers.CSVLogger("."), loggers.MLFlowLogger(tracking_uri="sqlite:///stock.db"), loggers.WandbLogger()]
    given = {"none": False, "unilog": False, "stock": stock}
    trainers = {name: L.Trainer(logger=one, log_every_n_steps=1, max_epochs=0, **quiet) for name, one in given.items()}
    unilog.attach(trainers["unilog"], BACKENDS)
    module, x = Module(), torch.randn(BATCH, WIDTH)

    class Batches:
        def __iter__(self):
            return iter([x] * self.steps)

    def train(name, steps):
        Batches.steps, module.times = steps, []
        trainers[name].fit_loop.max_epochs += 1
        trainers[name].fit(module, Batches())
        return module.times

    return compare(train, trainers)


def keras():
    import keras
    import mlflow
    import numpy as np

    import unilog

    def build():
        layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(128, "relu"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((WIDTH,)), *layers])
        model.compile(keras.optimizers.SGD(1e-4), "mse", metrics=["mae"])
        return model

    class Clock(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs):
            self.times.append(time.perf_counter())

    models, clock = {name: build() for name in ("none", "unilog", "stock")}, Clock()
    unilog.attach(models["unilog"], BACKENDS)
    mlflow.set_tracking_uri("sqlite:///stock.db")
    mlflow.start_run()
    stock = [
        keras.callbacks.CSVLogger("log.csv"),
        mlflow.keras.MlflowCallback(log_every_epoch=False, log_every_n_steps=1),
    ]
    x = np.random.default_rng(0).normal(size=(WARM_UP * BATCH, WIDTH)).astype("float32")

    def train(name, steps):
        data, clock.times = x[: steps * BATCH], []
        models[name].fit(
            data, data[:, :1], BATCH, verbose=0, shuffle=False, callbacks=[clock] + stock * (name == "stock")
        )
        mlflow.flush_async_logging()
        return clock.times

    return compare(train, models)


def rows():
    for label, function, target in (
        ("of a plain loop", plain, 0.02),
        ("under Lightning", lightning, 0.05),
        ("under Keras", keras, 0.05),
    ):
        found = child(function)
        total = found["unilog"] + found["background"]
        beside = (
            f"stock loggers {found['stock']:.0%}"
            if "stock" in found
            else f"no logger against itself {found['none again']:+.1%}"
        )
        result = f"{total:.1%} ({found['unilog']:.1%} + {found['background']:.1%} background); {beside}"
        yield Row(
            f"Slowdown {label} ({found['ms']:.1f} ms a step)",
            result,
            f"{target:.0%}",
            total <= min(target, found.get("stock", 1)),
        )
