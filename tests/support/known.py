"""One known series, and a way in through each framework.

The model has one weight w, and the loss of a sample y is (w - y)². Batches are 4, 4 and 2 samples.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import unilog

TRAIN = np.arange(10, dtype=np.float32)
VAL = np.array([1, 2, 3, 4, 9, 9], np.float32)
RATE, EPOCHS, BATCH = 0.125, 2, 4


def expected(rate=RATE, train=TRAIN, batch=BATCH):
    w, step = 0.0, 0
    curves = {name: [] for name in ("train/loss", "train/lr", "train_epoch/loss", "val/loss", "epoch")}
    for epoch in range(EPOCHS):
        squares = []
        for start in range(0, len(train), batch):
            errors, step = w - train[start : start + batch].astype(float), step + 1
            curves["train/loss"].append((step, np.mean(errors**2)))
            curves["train/lr"].append((step, rate))
            squares += list(errors**2)
            w -= rate * 2 * errors.mean()
        curves["train_epoch/loss"].append((step, np.mean(squares)))
        curves["val/loss"].append((step, np.mean((w - VAL) ** 2)))
        curves["epoch"].append((step, epoch + 1))
    return curves


def assert_curves(found, wanted, tolerance=1e-5):
    for name, curve in wanted.items():
        assert [step for step, _ in found.get(name, [])] == [step for step, _ in curve], (name, found)
        np.testing.assert_allclose(
            [value for _, value in found[name]], [value for _, value in curve], tolerance, err_msg=name
        )


def curves(folder):
    history = unilog.read(folder)
    return {name: history.scalars(name) for name in history.contents.curves() if not name.startswith("perf/")}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(1))

    def forward(self, y):
        return ((self.w - y) ** 2).mean()


def loader(values, batch=BATCH):
    return torch.utils.data.DataLoader(torch.tensor(values), batch)


def sgd(model):
    return torch.optim.SGD(model.parameters(), RATE)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def lightning_module(base):
    class Module(base):
        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters({"width": width})
            self.model = Model()

        def training_step(self, batch, index):
            self.log("loss", loss := self.model(batch))
            return loss

        def validation_step(self, batch, index):
            self.log("val_loss", self.model(batch))

        def test_step(self, batch, index):
            self.log("test_loss", self.model(batch))

        def configure_optimizers(self):
            return sgd(self)

    return Module


QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def keras_model(optimizer=None, **compiled):
    import keras

    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="w")]
    )
    model.compile(optimizer or keras.optimizers.SGD(RATE), "mse", **compiled)
    return model


def keras_data(values):
    return np.ones((len(values), 1), np.float32), values[:, None]


def keras_fit(model, **options):
    arguments = {
        "batch_size": BATCH,
        "epochs": EPOCHS,
        "shuffle": False,
        "verbose": 0,
        "validation_data": keras_data(VAL),
    }
    return model.fit(*keras_data(TRAIN), **arguments | options)


class Outputs(Model):
    def forward(self, labels):
        return {"loss": super().forward(labels), "offset": (labels - self.w).mean(), "logits": labels}


def hugging_face_trainer(model=None, train=TRAIN, **options):
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = {
        "output_dir": "out", "per_device_train_batch_size": BATCH, "per_device_eval_batch_size": 2, "use_cpu": True,
        "num_train_epochs": EPOCHS, "learning_rate": RATE, "optim": "sgd", "lr_scheduler_type": "constant",
        "max_grad_norm": 0, "eval_strategy": "epoch", "save_strategy": "no", "disable_tqdm": True, "report_to": "none",
    }  # fmt: skip
    data = [[{"labels": torch.tensor(value)} for value in values] for values in (train, VAL)]
    return InOrder(
        model or Outputs(), TrainingArguments(**arguments | options), train_dataset=data[0], eval_dataset=data[1]
    )


def ignite_engines(model, optimizer):
    from ignite.engine import Engine, Events
    from ignite.metrics import Loss

    trainer = Engine(lambda engine, batch: update(optimizer, model(batch)).item())
    evaluator = Engine(lambda engine, batch: (batch, batch))
    Loss(lambda batch, _: model(batch)).attach(evaluator, "loss")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(loader(VAL)))
    return trainer, evaluator


def through_plain(**options):
    optimizer = sgd(model := Model())
    with unilog.attach(model, optimizer=optimizer, **options) as run:
        for _ in range(EPOCHS):
            for batch in loader(TRAIN):
                run.log({"loss": update(optimizer, model(batch))}, weight=len(batch))
            for batch in loader(VAL):
                run.log({"loss": model(batch)}, phase="val", weight=len(batch))
            run.end_epoch()
    return run


def through_lightning(**options):
    import lightning

    trainer = lightning.Trainer(max_epochs=EPOCHS, **QUIET)
    with unilog.attach(trainer, **options) as run:
        trainer.fit(lightning_module(lightning.LightningModule)(), loader(TRAIN), loader(VAL))
    return run


def through_lightnings_logger(**options):
    import lightning

    from unilog.frameworks.lightning import UnilogLogger

    logger = UnilogLogger(**options)
    trainer = lightning.Trainer(max_epochs=EPOCHS, **QUIET | {"logger": logger})
    with logger.run as run:
        trainer.fit(lightning_module(lightning.LightningModule)(), loader(TRAIN), loader(VAL))
    return run


def through_fabric(**options):
    import lightning

    from unilog.frameworks.fabric import UnilogLogger

    logger = UnilogLogger(**options)
    fabric = lightning.Fabric(accelerator="cpu", loggers=logger)
    model = Model()
    wrapped, optimizer = fabric.setup(model, sgd(model))
    logger.follow(model, optimizer)
    with logger.run as run:
        _train_by_hand(run, wrapped, optimizer, fabric.log_dict)
    return run


def through_keras(**options):
    with unilog.attach(model := keras_model(), **options) as run:
        keras_fit(model)
    return run


def through_hugging_face(**options):
    with unilog.attach(trainer := hugging_face_trainer(), **options) as run:
        trainer.train()
    return run


def through_ignite(**options):
    trainer, evaluator = ignite_engines(model := Model(), optimizer := sgd(model))
    with unilog.attach(trainer, model=model, optimizer=optimizer, evaluator=evaluator, **options) as run:
        trainer.run(loader(TRAIN), EPOCHS)
    return run


def through_accelerate(**options):
    from accelerate import Accelerator

    run = unilog.attach(accelerator := Accelerator(cpu=True), **options)
    model, optimizer = accelerator.prepare(model := Model(), sgd(model))
    _train_by_hand(run, model, optimizer, accelerator.log)
    accelerator.end_training()
    return run


def scanned_in_jax(**options):
    """No optimizer or model is known here. The short batch is padded, as a scan needs."""
    import jax

    def batches(values):
        return np.pad(values, (0, -len(values) % BATCH), constant_values=np.nan).reshape(-1, BATCH)

    def loss(w, y):
        return jax.numpy.mean((w - jax.numpy.nan_to_num(y)) ** 2, where=y == y)

    def train(w, y):
        value, gradient = jax.value_and_grad(loss)(w, y)
        return w - RATE * gradient, ({"loss": value, "lr": RATE}, (y == y).sum())

    w = np.float32(0)
    with unilog.start(**options) as run:
        for _ in range(EPOCHS):
            w, (values, sizes) = jax.lax.scan(train, w, batches(TRAIN))
            run.log_steps(values, weight=sizes)
            run.log_steps({"loss": jax.vmap(loss, (None, 0))(w, batches(VAL))}, phase="val", weight=[4, 2])
            run.end_epoch()
    return run


def through_accelerates_log_with(**options):
    pytest.importorskip("accelerate", "1.15")  # before that, it takes no other trackers' names
    from accelerate import Accelerator

    from unilog.frameworks.accelerate import UnilogTracker

    accelerator = Accelerator(cpu=True, log_with=UnilogTracker.name)
    model, optimizer = accelerator.prepare(model := Model(), sgd(model))
    accelerator.init_trackers(Path.cwd().name, init_kwargs={"unilog": options})
    run = accelerator.get_tracker("unilog", unwrap=True)
    _train_by_hand(run, model, optimizer, accelerator.log)
    accelerator.end_training()
    return run


def _train_by_hand(run, model, optimizer, log):
    for _ in range(EPOCHS):
        for batch in loader(TRAIN):
            run.log({"loss": update(optimizer, model(batch))}, weight=len(batch))
        log({"val_loss": model(torch.tensor(VAL))})
        run.end_epoch()


WAYS_IN = {name.removeprefix("through_"): way for name, way in list(globals().items()) if name.startswith("through_")}
