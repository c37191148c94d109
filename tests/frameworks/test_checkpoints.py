import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from support import known, stores

import unilog
from unilog.backends import MLflow, WandB
from unilog.journal.artifacts import Finder

LOSSES = [5.0, 3.0, 4.0, 2.0, 6.0]  # of validation, one for each epoch of three steps
WANTED = {"best": [12], "last": [15], "all": [3, 6, 9, 12, 15]}


def kept(run, which):
    return unilog.read(run.dir).media(f"checkpoints/{which}")


def steps(run, which):
    return [step for step, _ in kept(run, which)]


def copies(run):
    return [path for path in (run.dir / "artifacts").iterdir() if path.is_dir()]


def hugging_face(epochs=5, losses=LOSSES, **options):
    class Scripted(known.Outputs):
        def forward(self, labels):
            if self.training:
                return super().forward(labels)
            return {"loss": torch.tensor(losses[trainer.state.global_step // 3 - 1])}

    trainer = known.hugging_face_trainer(Scripted(), num_train_epochs=epochs, save_strategy="epoch", **options)
    return trainer


def fit_lightning(callbacks, which, epochs=5, resume=None, plugins=None, losses=LOSSES, **options):
    import lightning

    class Scripted(known.lightning_module(lightning.LightningModule)):
        def validation_step(self, batch, index):
            self.log("val_loss", losses[self.current_epoch])

    settings = known.QUIET | {"enable_checkpointing": True, "callbacks": callbacks, "plugins": plugins}
    trainer = lightning.Trainer(max_epochs=epochs, **settings)
    with unilog.attach(trainer, [], checkpoints=which, **options) as run:
        trainer.fit(Scripted(), known.loader(known.TRAIN), known.loader(known.VAL), ckpt_path=resume)
    return run


def lightning_saver(**options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    return ModelCheckpoint("out", **options)


@pytest.mark.parametrize(
    ("which", "options"),
    [("best", {"metric_for_best_model": "loss"}), ("best", {}), ("last", {}), ("all", {})],
)
def test_hugging_face(which, options, warnings):
    trainer = hugging_face(save_total_limit=1, **options)
    with unilog.attach(trainer, checkpoints=which.upper()) as run:
        trainer.train()
    shutil.rmtree("out")
    assert steps(run, which) == WANTED[which] and len(copies(run)) == len(WANTED[which]) and warnings() == []
    for step, artifact in kept(run, which):
        assert f'"global_step": {step},' in (artifact.path / "trainer_state.json").read_text()


def test_the_runs_best_judges_where_the_framework_has_no_monitor():
    with unilog.attach(trainer := hugging_face(3), [], checkpoints="best", best={"val/loss": "max"}) as run:
        trainer.train()
    assert steps(run, "best") == [3]


def test_with_nothing_to_judge_by_the_last_is_kept_under_its_own_name(warnings):
    with unilog.attach(trainer := hugging_face(2, eval_strategy="no"), [], checkpoints="best") as run:
        trainer.train()
    assert steps(run, "last") == [6] and len(copies(run)) == 1
    assert len(warnings()) == 1 and "best=" in warnings()[0]


@pytest.mark.parametrize("which", WANTED)
@pytest.mark.parametrize("monitor", ["val_loss", None])
def test_lightning(which, monitor, warnings):
    run = fit_lightning([lightning_saver(filename="model", monitor=monitor, save_last=True, save_top_k=-1)], which)
    assert [(step, torch.load(one.path)["global_step"]) for step, one in kept(run, which)] == [
        (step, step) for step in WANTED[which]
    ]
    assert len(copies(run)) == len(WANTED[which]) and warnings() == []


def test_lightnings_asynchronous_checkpoints_are_copied_once_they_are_whole(warnings):
    from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.1)
            super().save_checkpoint(*args, **kwargs)

    run = fit_lightning([lightning_saver(save_top_k=-1)], "all", epochs=3, plugins=[AsyncCheckpointIO(Slow())])
    assert [(step, torch.load(one.path)["global_step"]) for step, one in kept(run, "all")] == [(3, 3), (6, 6), (9, 9)]
    assert warnings() == []


@pytest.mark.parametrize(("which", "only_best"), [("best", True), ("best", False), ("last", False), ("all", False)])
def test_keras(which, only_best, warnings):
    import keras

    model = known.keras_model()
    saver = keras.callbacks.ModelCheckpoint("model.weights.h5", save_weights_only=True, save_best_only=only_best)
    with unilog.attach(model, [], checkpoints=which) as run:
        known.keras_fit(model, epochs=3, callbacks=[keras.callbacks.BackupAndRestore("backup"), saver])
    best, _ = unilog.read(run.dir).best("val/loss", "min")
    assert best < 9 and steps(run, which) == {"best": [best], "last": [9], "all": [3, 6, 9]}[which]
    step, artifact = kept(run, which)[-1]
    assert artifact.name == "model.weights.h5" and warnings() == []
    model.load_weights(artifact.path)
    found = model.evaluate(*known.keras_data(known.VAL), verbose=0)
    assert found == pytest.approx(dict(unilog.read(run.dir).scalars("val/loss"))[step])


@pytest.mark.parametrize("fork", [False, True])
@pytest.mark.parametrize("options", [{"metric_for_best_model": "loss"}, {}])
def test_a_replaced_checkpoint_that_is_the_best_again_is_fetched_from_the_trainer(fork, options, warnings):
    with unilog.attach(trainer := hugging_face(4, **options), [], checkpoints="best") as first:
        trainer.train()
    trainer = hugging_face(4, losses=[5.0, 3.0, 4.0, 3.5], **options)
    with unilog.attach(trainer, [], checkpoints="best", fork=fork) as run:
        trainer.train("out/checkpoint-9")
    ((step, artifact),) = kept(run, "best")
    assert (step, artifact.name) == (6, "checkpoint-6") and len(copies(run)) == 1 and warnings() == []
    assert steps(first, "best") == ([12] if fork else [6])


def test_one_that_the_trainer_has_overwritten_is_not_passed_off_as_the_best(warnings):
    def savers():
        best = lightning_saver(filename="best", monitor="val_loss", enable_version_counter=False)
        return [best, lightning_saver(filename="{step}", save_top_k=-1)]

    fit_lightning(savers(), "best", epochs=4)
    run = fit_lightning(savers(), "best", epochs=4, resume="out/step=9.ckpt", losses=[5.0, 3.0, 4.0, 3.5], fork=False)
    assert "checkpoints/best" not in unilog.read(run.dir).names
    assert len(warnings()) == 1 and "step 6" in warnings()[0]


def test_a_checkpoint_that_was_not_copied_before_a_kill_is_kept_at_the_resume():
    with unilog.attach(trainer := hugging_face(1), []):
        trainer.train()
    with unilog.attach(trainer := hugging_face(2), [], checkpoints="all") as run:
        trainer.train(resume_from_checkpoint=True)
    assert steps(run, "all") == [3, 6]


@pytest.mark.parametrize("monitor", ["val_loss", None])
@pytest.mark.parametrize("resumed_at", [6, 9])
def test_a_worse_checkpoint_on_a_fresh_disk_is_not_the_best(monitor, resumed_at, warnings):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def fit(disk, epochs, resume=None):
        saver = ModelCheckpoint(f"{disk}/out", "{step}", monitor=monitor, save_top_k=-1)
        return fit_lightning([saver], "best", epochs, resume, losses=[5.0, 3.0, 4.0, 3.5, 2.0], dir=f"{disk}/runs")

    fit("first", 3)
    run = fit("second", 4, f"first/out/step={resumed_at}.ckpt")
    assert [one.copy for one in Finder(run.dir).further() if one.line["step"] != 6] == []
    run = fit("third", 5, "second/out/step=12.ckpt")
    assert steps(run, "best") == [15] and warnings() == []


def test_hugging_face_carries_its_best_values_to_a_fresh_disk(warnings):
    options = {"checkpoints": "best", "best": {"val/loss": "min"}}
    with unilog.attach(trainer := hugging_face(2), [], dir="first", **options):
        trainer.train()
    with unilog.attach(trainer := hugging_face(3), [], dir="second", **options) as run:
        trainer.train(resume_from_checkpoint=True)
    assert unilog.read(run.dir).scalars("best/val/loss") == [(9, 3.0)]
    assert steps(run, "best") == [6] and warnings() == []


def test_mlflow_ends_with_one_and_a_slow_upload_of_a_replaced_one_stays_whole(database, monkeypatch, warnings):
    from mlflow import MlflowClient
    from transformers import TrainerCallback

    began = threading.Event()
    trained = threading.Event()
    uploads = {}
    upload = MlflowClient.log_artifacts

    def slowly(client, run_id, path, target):
        if "checkpoints" in (target or ""):
            began.set()
            trained.wait(60)
            uploads[Path(target).name] = sorted(os.listdir(path))
        upload(client, run_id, path, target)

    class Pace(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                assert began.wait(60)

        def on_train_end(self, *_, **__):
            trained.set()

    monkeypatch.setattr(MlflowClient, "log_artifacts", slowly)
    (trainer := hugging_face()).add_callback(Pace())
    with unilog.attach(trainer, [MLflow(tracking_uri=database, process=False)], checkpoints="last"):
        trainer.train()
    assert uploads == dict.fromkeys(["checkpoint-3", "checkpoint-15"], sorted(os.listdir("out/checkpoint-3")))
    found = {Path(name).parent.name for name in stores.mlflow_files(database) if "checkpoints" in name}
    assert found == {"checkpoint-15"} and warnings() == []


def test_wandb_offline_gets_the_best_and_makes_no_copy(warnings):
    with unilog.attach(trainer := hugging_face(), [WandB(mode="offline")], checkpoints="best") as run:
        trainer.train()
    (artifact,) = [record.artifact for record in stores.wandb_records(run.dir) if record.HasField("artifact")]
    assert artifact.type == "model" and {"best", "step-12"} <= set(artifact.aliases) and warnings() == []
    assert {Path(entry.local_path).parent for entry in artifact.manifest.contents} == {kept(run, "best")[0][1].path}


def test_a_trainer_that_saves_nothing_is_named(warnings):
    known.through_hugging_face(backends=[], checkpoints="last")
    assert len(warnings()) == 1 and "save_strategy" in warnings()[0]


def test_an_unknown_word_or_a_framework_without_checkpoints_raises_at_attach():
    with pytest.raises(ValueError, match="'best', 'last', 'all'"):
        unilog.attach(hugging_face(), checkpoints="top")
    with pytest.raises(TypeError, match="Artifact"):
        unilog.attach(known.Model(), checkpoints="best")


def test_a_list_keeps_the_best_and_the_last(warnings):
    run = fit_lightning([lightning_saver(monitor="val_loss", save_top_k=-1)], ["Last", "best"])
    assert (steps(run, "best"), steps(run, "last")) == (WANTED["best"], WANTED["last"])
    assert len(copies(run)) == 2 and not warnings()
