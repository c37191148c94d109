"""What a framework monitors gets a best value unasked, and Hugging Face's tokens are an axis."""

import itertools

import pytest
import torch
from support import known

import unilog
from unilog.journal.summary import Summary
from unilog.testing import Memory


def assert_bests(run, wanted):
    """`wanted` gives `min` or `max` for each series that should have a best value."""
    history = unilog.read(run.dir)
    last = Summary.load(run.dir).last_values(run.dir)
    assert {name.removeprefix("best/") for name in history.names if name.startswith("best/")} == set(wanted)
    for name, pick in wanted.items():
        steps, values = zip(*history.scalars(name), strict=True)
        assert len(set(values)) > 1
        assert history.scalars(f"best/{name}") == list(zip(steps, itertools.accumulate(values, pick), strict=True))
        assert history.best(name)[1] == pick(values) == last[f"best/{name}"]


@pytest.mark.parametrize(("best", "pick"), [(None, min), ({"val/loss": "max"}, max)])
def test_lightnings_monitor_gives_way_to_the_users_mode(best, pick):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    callbacks = [ModelCheckpoint(monitor="step", mode="max"), EarlyStopping("val_loss")]
    trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, **known.QUIET | {"enable_checkpointing": True})
    with unilog.attach(trainer, best=best) as run:
        module = known.lightning_module(lightning.LightningModule)()
        trainer.fit(module, known.loader(known.TRAIN), known.loader(known.VAL))
    assert_bests(run, {"val/loss": pick})


def test_keras_monitors_with_the_direction_that_keras_finds():
    import keras

    callbacks = [
        keras.callbacks.EarlyStopping("val_mae", patience=5),
        keras.callbacks.ModelCheckpoint("best.weights.h5", "loss", save_best_only=True, save_weights_only=True),
        keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True),
    ]
    with unilog.attach(model := known.keras_model(metrics=["mae"])) as run:
        known.keras_fit(model, callbacks=callbacks)
    assert_bests(run, {"val/mae": min, "train_epoch/loss": min})


def test_ignites_default_score_tells_its_metric():
    from ignite.engine import Events
    from ignite.handlers import Checkpoint, EarlyStopping

    trainer, evaluator = known.ignite_engines(model := known.Model(), optimizer := known.sgd(model))
    evaluator.add_event_handler(
        Events.COMPLETED, EarlyStopping(5, Checkpoint.get_default_score_fn("loss", -1), trainer)
    )
    evaluator.add_event_handler(Events.COMPLETED, EarlyStopping(5, lambda engine: 1.0, trainer))
    with unilog.attach(trainer, optimizer=optimizer, evaluator=evaluator) as run:
        trainer.run(known.loader(known.TRAIN), known.EPOCHS)
    assert_bests(run, {"val/loss": min})


class Reads(known.Outputs):
    def forward(self, labels, input_ids):
        return super().forward(labels)


@pytest.mark.parametrize("counts", [True, False])
def test_hugging_face_has_a_best_metric_and_a_token_axis_across_a_resume(counts, warnings):
    def train(**resume):
        options = {"save_strategy": "epoch", "metric_for_best_model": "loss", "logging_steps": 2}
        trainer = known.hugging_face_trainer(Reads(), include_num_input_tokens_seen=counts, **options)
        for example in (*trainer.train_dataset, *trainer.eval_dataset):
            example["input_ids"] = torch.zeros(7, dtype=torch.long)
        with unilog.attach(trainer, [memory := Memory(x="tokens")], id="a") as run:
            trainer.train(**resume)
        return run, memory

    size = len(known.TRAIN)
    batches = [7 * len(batch) for batch in known.loader(known.TRAIN)]
    seen = list(itertools.accumulate(batches * known.EPOCHS))
    run, memory = train()
    assert [x for x, _ in memory.scalars("train/loss")] == seen
    assert [x for x, _ in memory.scalars("val/loss")] == [7 * size * (epoch + 1) for epoch in range(known.EPOCHS)]
    run, _ = train(resume_from_checkpoint=f"out/checkpoint-{len(batches)}")
    assert [x for x, _ in unilog.read(run.dir).scalars("loss", x="num_input_tokens_seen")] == seen
    assert_bests(run, {"val/loss": min})
    assert not warnings()
