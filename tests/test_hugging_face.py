import math

import numpy as np
import pytest
from support import known, stores
from support.known import assert_curves, curves, hugging_face_trainer
from support.processes import only_run

import unilog


def test_loss_terms_evaluation_and_arguments(warnings):
    trainer = hugging_face_trainer(logging_steps=4, hub_token="hunter2")
    with unilog.attach(trainer) as run:
        trainer.train()
        metrics = trainer.predict(trainer.eval_dataset).metrics
    found = curves(run.dir)
    assert_curves(found, known.expected() | {"test/loss": [(6, metrics["test_loss"])]})
    assert found["train/offset"][:2] == [(1, 1.5), (2, 5.125)] and len(found["train/offset"]) == 6
    assert not [name for name in found if "eval" in name or name in ("train/train_loss", "train/epoch")]
    assert unilog.read(run.dir).hparams["trainer.learning_rate"] == 0.125
    assert b"hunter2" not in (run.dir / "journal.jsonl").read_bytes() and warnings() == []


def test_accumulated_batches_are_one_step():
    trainer = hugging_face_trainer(per_device_train_batch_size=2, gradient_accumulation_steps=2)
    with unilog.attach(trainer, []) as run:
        trainer.train()
    assert_curves(curves(run.dir), known.expected())


def test_a_nan_loss_is_visible():
    trainer = hugging_face_trainer(
        train=np.array([1] * 8 + [math.nan], np.float32), num_train_epochs=1, logging_steps=1
    )
    with unilog.attach(trainer, []) as run:
        trainer.train()
    assert [math.isnan(value) for _, value in curves(run.dir)["train/loss"]] == [False, False, True]


@pytest.mark.parametrize("step", [3, 4])
def test_an_error_fails_the_run_and_a_checkpoint_resumes_it(step):
    class Crashing(known.Outputs):
        def forward(self, labels):
            if run.step == 5:
                raise MemoryError
            return super().forward(labels)

    run = unilog.attach(trainer := hugging_face_trainer(Crashing(), save_strategy="steps", save_steps=1))
    with pytest.raises(MemoryError):
        trainer.train()
    run.close()
    assert unilog.read(run.dir).status == "failed"
    with unilog.attach(trainer := hugging_face_trainer()):
        trainer.train(f"out/checkpoint-{step}")
    assert_curves(stores.csv_scalars(only_run()), known.expected())


def test_a_tracker_that_is_in_report_to_as_well_is_named(warnings):
    unilog.attach(hugging_face_trainer(report_to="tensorboard"), "tensorboard")
    assert "report_to" in warnings()[0]
