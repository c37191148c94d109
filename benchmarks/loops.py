"""How much logging slows a real training step of about 4 ms."""

import time

from timing import TEN, Row, child, interleaved, medians, slowdown

BACKENDS = ["mlflow", "wandb", "csv"]
STEPS, ROUNDS, WIDTH, BATCH = 250, 25, 512, 64
WARM_UP = 1_100  # past the steps that "auto" sends one by one


def network(hidden):
    from torch import nn

    return nn.Sequential(
        nn.Linear(WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1)
    )


def compare(train, settle):
    """`train(name, steps)` gives seconds a step. Background work that is left over is waited for, untimed."""

    def timed(name, steps=STEPS):
        seconds = train(name, steps)
        settle[name]()
        return seconds

    for name in settle:
        timed(name, WARM_UP if name == "unilog" else 50)
    results = interleaved({name: lambda name=name: timed(name) for name in settle}, ROUNDS)
    return {"ms": medians(results)["none"] * 1e3, **{name: slowdown(results, name, "none") for name in settle}}


def plain():
    import torch

    import unilog

    model, x, run = network(540), torch.randn(BATCH, WIDTH), unilog.start(BACKENDS)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def train(name, steps):
        began = time.perf_counter()
        for _ in range(steps):
            loss = (model(x) - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if name == "unilog":
                run.log(dict.fromkeys(TEN, loss), weight=BATCH)
        return (time.perf_counter() - began) / steps

    return compare(train, {"none": int, "unilog": run.flush, "none again": int})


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

        def on_train_start(self):
            self.began = time.perf_counter()

        def on_train_end(self):
            self.seconds = time.perf_counter() - self.began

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
        Batches.steps = steps // 5 if name == "stock" else steps
        trainers[name].fit_loop.max_epochs += 1
        trainers[name].fit(module, Batches())
        return module.seconds / Batches.steps

    return compare(train, dict.fromkeys(trainers, int))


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
        def on_epoch_begin(self, epoch, logs):
            self.began = time.perf_counter()

        def on_epoch_end(self, epoch, logs):
            self.seconds = time.perf_counter() - self.began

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
        steps = steps // 5 if name == "stock" else steps
        data = x[: steps * BATCH]
        models[name].fit(
            data, data[:, :1], BATCH, verbose=0, shuffle=False, callbacks=[clock] + stock * (name == "stock")
        )
        return clock.seconds / steps

    return compare(train, {"none": int, "unilog": int, "stock": mlflow.flush_async_logging})


def rows():
    found = child(plain)
    yield Row(
        f"Slowdown of a plain loop ({found['ms']:.1f} ms a step)",
        f"{found['unilog']:.1%}; no logger against itself {found['none again']:+.1%}",
        "2%",
        found["unilog"] <= 0.02,
    )
    for name, function in (("Lightning", lightning), ("Keras", keras)):
        found = child(function)
        result = f"{found['unilog']:.1%}; stock loggers {found['stock']:.0%}"
        yield Row(
            f"Slowdown under {name} ({found['ms']:.1f} ms)",
            result,
            "5%, and less",
            found["unilog"] <= min(0.05, found["stock"]),
        )
