"""`UnilogLogger`, ``report_to`` and ``log_with``, beside the loggers that they replace."""

import csv
import importlib
import json
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from support import known, stores
from support.known import QUIET, TRAIN, VAL, assert_curves, curves, loader
from support.processes import only_run, script

import unilog
from unilog.frameworks import fabric
from unilog.frameworks.lightning import UnilogLogger

Module = known.lightning_module(L.LightningModule)
PICTURE = torch.tensor([0.0, 0.5, 1.0]).reshape(3, 1, 1).expand(3, 4, 5)


def fit(logger, module=None, ckpt_path=None, **options):
    trainer = L.Trainer(**{"max_epochs": 2, **QUIET, "logger": logger, **options})
    trainer.fit(module or Module(), loader(TRAIN), loader(VAL), ckpt_path=ckpt_path)
    return trainer


def csv_curve(logger, name, shift=0):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return [(int(row["step"]) + shift, float(row[name])) for row in csv.DictReader(file) if row[name]]


def test_code_written_for_mlflows_logger_finds_its_run_id_its_client_and_its_checkpoints(database):
    class Direct(Module):
        def on_train_end(self):
            Path("notes.txt").write_text("kept")
            client, id = self.logger.experiment, self.logger.run_id
            client.log_artifact(id, "notes.txt", "extra")
            client.log_dict(id, {"a": 1}, "config.json")
            client.log_metric(id, "direct", 2.0, step=3)
            client.set_tag(id, "team", "vision")

    logger = UnilogLogger("mlflow", log_model=True)
    fit(logger, Direct(), enable_checkpointing=True, callbacks=[ModelCheckpoint(monitor="val_loss")])
    id = logger.run_id
    logger.run.close()
    run, files = stores.mlflow_run(database), stores.mlflow_files(database)
    assert run.info.run_id == id and run.data.tags["team"] == "vision"
    assert files["extra/notes.txt"].read_text() == "kept" and json.loads(files["config.json"].read_text()) == {"a": 1}
    assert any(name.endswith(".ckpt") for name in files)
    assert unilog.read(logger.run.dir).scalars("direct") == [(3, 2.0)]


def test_beside_lightnings_own_logger_it_has_the_same_values_once_each_counted_from_1(warnings):
    class Direct(Module):
        def on_validation_epoch_end(self):
            for logger in self.loggers if not self.trainer.sanity_checking else ():
                logger.log_metrics({"score": self.current_epoch + 0.5}, step=10 * self.current_epoch)

    ours = UnilogLogger(reduce={"loss": "sum"})
    theirs = CSVLogger("theirs")
    fit([theirs, ours], Direct(), log_every_n_steps=1, callbacks=[LearningRateMonitor("step")])
    ours.run.close()
    found = curves(only_run())
    for our_name, name in {"train/loss": "loss", "val/loss": "val_loss", "train/lr-SGD": "lr-SGD"}.items():
        assert_curves(found, {our_name: csv_curve(theirs, name, shift=1)})
    assert found["val/score"] == csv_curve(theirs, "score") == [(0, 0.5), (10, 1.5)]
    assert "train/epoch" not in found and warnings() == []


@pytest.mark.parametrize("namespace", ["lightning", "pytorch_lightning"])
def test_it_gives_every_step_in_both_namespaces_and_checkpoints_lie_in_the_runs_folder(namespace):
    package = importlib.import_module(namespace)
    logger = importlib.import_module(f"unilog.frameworks.{namespace}").UnilogLogger(save_dir="out", project="my study")
    trainer = package.Trainer(max_epochs=2, **QUIET | {"logger": logger, "enable_checkpointing": True})
    module = known.lightning_module(package.LightningModule)()
    trainer.fit(module, loader(TRAIN), loader(VAL))
    trainer.test(module, loader(VAL), ckpt_path="best", verbose=False)
    logger.run.close()
    folder = only_run("out")
    assert_curves(stores.csv_scalars(folder), known.expected() | {"test/loss": known.expected()["val/loss"][1:]})
    assert Path(trainer.log_dir) == folder == Path(trainer.checkpoint_callback.best_model_path).parents[1]


def test_it_resumes_and_forks():
    def train(epochs, checkpoint=None):
        logger = UnilogLogger()
        saver = ModelCheckpoint(f"after-{epochs}", "last")
        with logger.run:
            fit(logger, ckpt_path=checkpoint, max_epochs=epochs, callbacks=[saver], enable_checkpointing=True)
        return logger.run

    first = train(1)
    assert train(2, "after-1/last.ckpt").id == first.id
    fork = train(2, "after-1/last.ckpt")
    assert unilog.read(fork.dir).parent == (first.id, 3)
    for run in (first, fork):
        assert_curves(curves(run.dir), known.expected())


def test_hyperparameters_that_are_logged_win_over_those_that_are_found():
    logger = UnilogLogger(hparams={"width": 1})
    logger.log_hyperparams({"data": {"size": 10}, "trainer": {"max_epochs": "two"}})
    logger.experiment.config.update({"seed": 3})
    fit(logger)
    hparams = unilog.read(logger.run.dir).hparams
    assert [hparams[name] for name in ("width", "data.size", "trainer.max_epochs", "seed")] == [1, 10, "two", 3]


def test_pictures_and_tables_arrive_by_tensorboards_calls_and_by_wandbs(warnings):
    import wandb

    class Drawing(Module):
        def on_train_epoch_end(self):
            assert isinstance(self.logger, TensorBoardLogger)
            self.logger.experiment.add_image("grid", PICTURE, self.current_epoch)
            self.logger.log_image("pair", [PICTURE, PICTURE], caption=["left", "right"])
            self.logger.log_table("words", ["word", "count"], [["a", 1]])
            self.logger.experiment.log({"theirs": wandb.Image(np.full((2, 2, 3), 7, np.uint8))})

    logger = UnilogLogger()
    fit(logger, Drawing())
    history = unilog.read(logger.run.dir)
    assert [(step, one.to_pil().getpixel((0, 0))) for step, one in history.media("grid")] == [
        (step, (0, 127, 255)) for step in (0, 1)
    ]
    assert [step for step, _ in history.media("pair/1")] == [3, 6]
    assert history.media("pair/1")[0][1].caption == "right"
    assert history.media("words")[0][1].to_csv().split() == ["word,count", "a,1"]
    assert history.media("theirs")[0][1].to_pil().getpixel((0, 0)) == (7, 7, 7)
    assert_curves(curves(logger.run.dir), known.expected())
    assert warnings() == []


def test_a_wrong_call_is_a_warning_and_training_goes_on(warnings):
    logger = UnilogLogger()
    logger.log_image("pair", [PICTURE, PICTURE], caption=["only one"])
    assert "log_image of 'pair'" in warnings()[0]


def test_an_error_fails_the_run_and_each_new_trainer_has_a_run_with_its_own_checkpoints():
    class Crashing(Module):
        def on_train_end(self):
            raise MemoryError

    logger = UnilogLogger(name="cv")
    fit(logger, enable_checkpointing=True)
    with pytest.raises(MemoryError):
        fit(logger, Crashing(), enable_checkpointing=True)
    logger.run.close()
    runs = [unilog.read(name) for name in ("cv", "cv-2")]
    assert [(run.status, run.step) for run in runs] == [("finished", 6), ("failed", 6)]
    assert [len(list(run.dir.glob("checkpoints/*"))) for run in runs] == [1, 1]


def test_hydra_builds_it():
    from hydra.utils import instantiate

    config = {"backends": [{"type": "csv", "every": 3}], "tags": ["baseline"], "save_dir": "out"}
    logger = instantiate({"_target_": "unilog.frameworks.lightning.UnilogLogger", **config})
    fit(logger)
    assert [step for step, _ in stores.csv_scalars(only_run("out"))["train/loss"]] == [3, 6]
    assert "baseline" in unilog.read(only_run("out")).tags


def test_lightnings_cli_builds_it_from_yaml_and_keeps_each_runs_config(monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    class WithData(Module):
        def __init__(self):
            super().__init__()

        def train_dataloader(self):
            return loader(TRAIN)

    logger = {"class_path": "unilog.frameworks.lightning.UnilogLogger", "init_args": {"backends": ["csv"], "id": "a"}}
    monkeypatch.setattr("sys.argv", ["train.py"])
    for id in "ab":
        logger["init_args"]["id"] = id
        Path("fit.yaml").write_text(json.dumps({"trainer": QUIET | {"max_epochs": 2, "logger": logger}}))
        cli = LightningCLI(WithData, args=["fit", "--config=fit.yaml"], seed_everything_default=False)
        run = cli.trainer.logger.run
        assert (run.dir.name, run.step) == (id, 6) and (run.dir / "config.yaml").exists()


@pytest.mark.parametrize("kind", [fabric.UnilogLogger, UnilogLogger])
def test_under_fabric_each_call_is_a_step_or_names_one(kind):
    ours = kind()
    theirs = L.fabric.loggers.CSVLogger("theirs")
    runtime = L.Fabric(accelerator="cpu", loggers=[ours, theirs])
    for step in (0, 1, 5):
        runtime.log_dict({"loss": torch.tensor(step / 2)}, step=step)
    theirs.finalize("success")
    wanted = csv_curve(theirs, "loss")
    runtime.log("loss", 9.0)
    ours.finalize("failed")
    assert curves(only_run())["train/loss"] == [*wanted, (6, 9)]
    assert unilog.read(only_run()).status == "failed"


def test_report_to_gives_what_the_trainer_logs_and_every_step_between(monkeypatch, warnings):
    import unilog.frameworks.transformers

    monkeypatch.setenv("UNILOG_BACKENDS", "tensorboard,csv")
    trainer = known.hugging_face_trainer(report_to="unilog", run_name="reported", logging_steps=2)
    trainer.train()
    found = stores.csv_scalars(unilog.read("reported").dir)
    assert_curves(found, known.expected())
    theirs = [(row["step"], row["loss"]) for row in trainer.state.log_history if "loss" in row]
    losses = dict(found["train/loss"])
    assert_curves({"loss": theirs}, {"loss": [(step, (losses[step - 1] + losses[step]) / 2) for step in (2, 4, 6)]})
    assert warnings() == []


def test_attach_takes_over_from_report_to():
    import unilog.frameworks.transformers

    with unilog.attach(trainer := known.hugging_face_trainer(report_to="unilog"), name="mine"):
        trainer.train()
    assert unilog.read(only_run()).name == "mine"


@pytest.mark.parametrize("by_name", [True, False])
def test_log_with_gives_the_steps_of_accelerates_own_tracker_and_saved_state_continues_the_run(by_name, warnings):
    pytest.importorskip("accelerate", "1.15" if by_name else None)
    from accelerate import Accelerator
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from unilog.frameworks.accelerate import UnilogTracker

    for steps in ((0, 1), (2, 3)):
        ours = "unilog" if by_name else UnilogTracker("birds", name="tracked")
        accelerator = Accelerator(cpu=True, log_with=[ours, "tensorboard"], project_dir="theirs")
        accelerator.init_trackers("birds", {"width": 8}, {"unilog": {"name": "tracked"}})
        if steps[0]:
            accelerator.load_state("state")
        for step in steps:
            accelerator.log({"loss": step / 2}, step=step)
        accelerator.get_tracker("unilog").log_images({"samples": [PICTURE]})
        accelerator.save_state("state")
        accelerator.end_training()
    history = unilog.read(only_run())
    theirs = [(event.step, event.value) for event in EventAccumulator("theirs/birds").Reload().Scalars("loss")]
    assert history.scalars("loss") == sorted(theirs) and len(theirs) == 4
    assert (history.dir.parent.name, history.name, history.status) == ("birds", "tracked", "finished")
    assert history.hparams["width"] == 8 and len(history.media("samples/0")) == 2 and warnings() == []


TWO_RANKS = """
    import sys
    import lightning as L
    from support import known
    from unilog.frameworks import fabric, lightning

    class Module(known.lightning_module(L.LightningModule)):
        def on_train_batch_end(self, *args):
            self.log("rank", float(self.global_rank))
            self.logger.experiment.add_scalar("first", self.global_rank, self.global_step)

    def loop(runtime):
        for _ in range(2):
            runtime.log("rank", runtime.global_rank)

    if __name__ == "__main__":
        options = {"accelerator": "cpu", "devices": 2, "strategy": sys.argv[1]}
        trainer = L.Trainer(max_epochs=1, logger=lightning.UnilogLogger(name="trainer"), **options)
        trainer.fit(Module(), known.loader(known.TRAIN[:8], 2))
        if sys.argv[1] != "ddp":
            L.Fabric(loggers=fabric.UnilogLogger(name="fabric"), **options).launch(loop)
"""


@pytest.mark.slow
def test_two_ranks_make_one_run():
    script(TWO_RANKS, "ddp_fork")
    trainer = unilog.read("trainer")
    for history in (trainer, unilog.read("fabric")):
        assert (history.scalars("rank"), history.status) == ([(1, 0.5), (2, 0.5)], "finished")
    assert trainer.scalars("first") == [(1, 0), (2, 0)] and list(trainer.dir.glob("checkpoints/*.ckpt"))


def test_what_a_prediction_logs_has_a_phase_of_its_own():
    class Predicting(Module):
        def predict_step(self, batch, index):
            self.logger.log_metrics({"loss": 200.0})

    with (logger := UnilogLogger([])).run as run:
        fit(logger, module := Predicting()).predict(module, loader(VAL))
    assert_curves(curves(run.dir), known.expected() | {"predict/loss": [(6, 200)]})


def followed(*models):
    logger = fabric.UnilogLogger([])
    runtime = L.Fabric(accelerator="cpu", loggers=logger)
    pairs = [runtime.setup(model, known.sgd(model)) for model in models]
    logger.follow(torch.nn.ModuleList(models), [optimizer for _, optimizer in pairs])
    return runtime, *pairs


def test_under_follow_all_calls_around_an_update_share_its_step(warnings):
    runtime, (model, optimizer) = followed(known.Model())
    with runtime.logger.run as run:
        for step in (1, 2, 3):
            for part in (0, 1):
                loss = model(torch.ones(2))
                runtime.log("before", step + part)
                runtime.backward(loss)
            if step == 3:
                optimizer = known.sgd(model)
            optimizer.step()
            runtime.log("after", step)
            with torch.set_grad_enabled(step > 1):
                runtime.log("val_loss", model(torch.ones(2)) * 0 + step)
            assert run.step == step
    found = curves(run.dir)
    assert found["train/before"] == [(1, 1.5), (2, 2.5), (3, 3.5)] and warnings() == []
    assert found["train/after"] == found["val/loss"] == [(1, 1), (2, 2), (3, 3)] and unilog.read(run.dir).step == 3
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_under_follow_two_optimizers_make_one_step_and_updates_count_where_nothing_is_logged():
    runtime, *pairs = followed(known.Model(), known.Model())
    with runtime.logger.run as run:
        for step in range(1, 5):
            for name, (model, optimizer) in zip("ab", pairs, strict=True):
                known.update(optimizer, model(torch.ones(2)))
                if step % 2 == 0:
                    runtime.log(name, step)
    assert curves(run.dir)["train/a"] == curves(run.dir)["train/b"] == [(2, 2), (4, 4)]
