import copy
import importlib
import os
import pickle
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from support import known, stores
from support.known import QUIET, TRAIN, VAL, assert_curves, curves, loader
from support.processes import only_run

import unilog

Module = known.lightning_module(L.LightningModule)


def fit(module, val=VAL, attach=None, ckpt_path=None, **options):
    trainer = L.Trainer(**{"max_epochs": 2, **QUIET, **options})
    with unilog.attach(trainer, **attach or {}) as run:
        trainer.fit(module, loader(TRAIN), loader(val) if isinstance(val, type(VAL)) else val, ckpt_path=ckpt_path)
    return curves(run.dir)


@pytest.mark.parametrize("namespace", ["lightning", "pytorch_lightning"])
def test_both_namespaces_by_attach_and_by_callback(namespace, warnings):
    package = importlib.import_module(namespace)
    callback = importlib.import_module(f"unilog.frameworks.{namespace}").UnilogCallback("csv", name="explicit")
    trainer = package.Trainer(max_epochs=2, callbacks=[callback], **QUIET)
    trainer.fit(known.lightning_module(package.LightningModule)(), loader(TRAIN), loader(VAL))
    trainer = package.Trainer(max_epochs=2, **QUIET)
    run = unilog.attach(trainer)
    trainer.fit(known.lightning_module(package.LightningModule)(), loader(TRAIN), loader(VAL))
    for folder in (callback.run.dir, run.dir):
        assert_curves(stores.csv_scalars(folder), known.expected())
    hparams = unilog.read(run.dir).hparams
    assert (hparams["width"], hparams["trainer.max_epochs"], hparams["optimizer.lr"]) == (8, 2, 0.125)
    assert warnings() == []


def test_only_fresh_values_are_logged_each_on_its_step():
    class Sparse(Module):
        def training_step(self, batch, index):
            if self.global_step == 1:
                self.log_dict({"once": 5.0})
            self.log("hidden", 1.0, logger=False)
            return super().training_step(batch, index)

        def on_train_batch_end(self, outputs, batch, index):
            self.log("after", float(self.global_step))

    found = fit(Sparse())
    assert found["train/once"] == [(2, 5)] and "train/hidden" not in found
    assert found["train/after"] == [(step, step) for step in range(1, 7)]


def test_epoch_and_validation_values_equal_lightnings_own():
    class Metrics(Module):
        def __init__(self):
            super().__init__()
            self.error, self.late, self.val_error = (torchmetrics.MeanSquaredError(squared=False) for _ in range(3))

        def training_step(self, batch, index):
            self.error(batch, batch * 0)
            self.late.update(batch, batch * 0)
            self.log("rmse", self.error, on_epoch=True)
            self.log("late", self.late, on_epoch=True)
            self.log("peak", batch.max(), on_step=False, on_epoch=True, reduce_fx="max")
            return super().training_step(batch, index)

        def validation_step(self, batch, index):
            self.val_error(batch, batch * 0)
            self.log("val_rmse", self.val_error)

        def on_train_epoch_end(self):
            self.late.update(torch.tensor([50.0]), torch.zeros(1))
            self.log("at_end", 3.0)

    found = fit(Metrics(), logger=(logger := L.pytorch.loggers.CSVLogger("theirs")), max_epochs=1)
    theirs = {}
    for line in (lines := Path(logger.log_dir, "metrics.csv").read_text().split())[1:]:
        theirs |= {name: float(cell) for name, cell in zip(lines[0].split(","), line.split(","), strict=True) if cell}
    names = {
        "rmse_epoch": "train_epoch/rmse",
        "late_epoch": "train_epoch/late",
        "peak": "train_epoch/peak",
        "at_end": "train_epoch/at_end",
        "val_rmse": "val/rmse",
    }
    assert {ours: found[ours] for ours in names.values()} == {ours: [(3, theirs[name])] for name, ours in names.items()}
    assert found["train/rmse"][2] == (3, pytest.approx(72.5**0.5)) and "train/late" not in found


def test_accumulated_batches_are_one_step():
    found = fit(Module(), accumulate_grad_batches=2)
    assert found["train/loss"][0] == (1, (TRAIN[:8] ** 2).mean())
    assert [step for step, _ in found["train/loss"]] == [1, 2, 3, 4] and found["epoch"] == [(2, 1), (4, 2)]


def test_a_module_that_logs_no_loss_gets_the_one_it_returns():
    class Silent(Module):
        def training_step(self, batch, index):
            return self.model(batch)

    assert fit(Silent(), accumulate_grad_batches=2)["train/loss"][0] == (1, (TRAIN[:8] ** 2).mean())


def test_two_optimizers_make_one_step_a_batch():
    class Pair(Module):
        def __init__(self):
            super().__init__()
            self.other, self.automatic_optimization = known.Model(), False

        def training_step(self, batch, index):
            for optimizer, model, name in zip(
                self.optimizers(), (self.model, self.other), ("loss", "other"), strict=True
            ):
                self.log(name, known.update(optimizer, model(batch)))

        def configure_optimizers(self):
            return known.sgd(self.model), torch.optim.Adam(self.other.parameters(), 0.5)

    found = fit(Pair())
    assert_curves(found, {name: curve for name, curve in known.expected().items() if name != "train/lr"})
    assert found["train/lr/Adam"] == [(step, 0.5) for step in range(1, 7)] and len(found["train/lr/SGD"]) == 6


def test_the_rate_is_the_one_that_the_step_used():
    class Scheduled(Module):
        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer := known.sgd(self), 1, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    assert fit(Scheduled())["train/lr"] == [(step, 0.25 / 2**step) for step in range(1, 7)]


def test_several_loaders_and_several_validations_an_epoch():
    class Loaders(Module):
        def validation_step(self, batch, index, dataloader_idx):
            self.log("val_mean", batch.mean())

    found = fit(Loaders(), [loader(VAL), loader(TRAIN)], val_check_interval=2, attach={"val_batches": True})
    assert found["val/mean/dataloader_idx_0"] == [(step, pytest.approx(VAL.mean())) for step in (2, 5)]
    assert found["val/mean/dataloader_idx_1"] == [(2, 4.5), (5, 4.5)]
    assert found["val_batch/mean/dataloader_idx_0"] == [(1, 2.5), (2, 9), (6, 2.5), (7, 9)]
    assert_curves(found, {"train_epoch/loss": known.expected()["train_epoch/loss"]})


def test_fit_test_and_a_later_call_are_one_run_and_a_second_attach_replaces_the_first():
    trainer, module = L.Trainer(max_epochs=2, **QUIET), Module()
    unilog.attach(trainer)
    run = unilog.attach(trainer)
    trainer.fit(module, loader(TRAIN), loader(VAL))
    assert unilog.read(run.dir).status == "running"
    (result,) = trainer.test(module, loader(VAL), verbose=False)
    run.log({"score": 1})
    run.close()
    found = curves(only_run())
    assert_curves(found, known.expected() | {"test/loss": [(6, result["test_loss"])], "train/score": [(6, 1)]})
    assert trainer.callbacks == []


def test_the_users_loggers_checkpoints_and_results_are_unchanged():
    def outcome(attached):
        trainer = L.Trainer(
            max_epochs=2,
            default_root_dir=str(attached),
            log_every_n_steps=2,
            enable_progress_bar=False,
            logger=L.pytorch.loggers.CSVLogger(str(attached)),
            accelerator="cpu",
        )
        if attached:
            unilog.attach(trainer, watch={"every": 1})
        trainer.fit(module := Module(), loader(TRAIN), loader(VAL))
        assert b"unilog" not in pickle.dumps(copy.deepcopy(module).model)
        files = sorted(path.relative_to(str(attached)) for path in Path(str(attached)).rglob("*"))
        return files, Path(trainer.log_dir, "metrics.csv").read_text(), module.model.w.item()

    assert outcome(True) == outcome(False)


class Crashing(Module):
    def training_step(self, batch, index):
        if self.global_step == 5:
            raise MemoryError
        return super().training_step(batch, index)


@pytest.mark.parametrize(
    "saved",
    [{"every_n_epochs": 1}, {"every_n_train_steps": 3}, {"every_n_epochs": 1, "save_on_train_epoch_end": False}],
)
def test_a_checkpoint_continues_its_run_and_rewinds_it(saved, warnings):
    checkpoints = L.pytorch.callbacks.ModelCheckpoint("ckpt", "one", **saved)
    with pytest.raises(MemoryError):
        fit(Crashing(), callbacks=[checkpoints], enable_checkpointing=True)
    assert (unilog.read(only_run()).status, unilog.read(only_run()).step) == ("failed", 5)
    assert torch.load("ckpt/one.ckpt", weights_only=True)["unilog"]["step"] == 3
    assert_curves(fit(Module(), ckpt_path="ckpt/one.ckpt"), known.expected())
    assert_curves(stores.csv_scalars(only_run()), known.expected())
    assert unilog.read(only_run()).status == "finished" and warnings() == []
    branch = fit(Module(), ckpt_path="ckpt/one.ckpt", attach={"name": "branch"})
    assert_curves(branch, {"train/loss": known.expected()["train/loss"][3:]})
    assert branch["epoch"][-1] == (6, 2)


def test_testing_a_checkpoint_joins_its_run_and_takes_nothing_back():
    fit(
        Module(),
        callbacks=[L.pytorch.callbacks.ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1)],
        enable_checkpointing=True,
    )
    with unilog.attach(trainer := L.Trainer(**QUIET)):
        trainer.test(Module(), loader(VAL), ckpt_path="ckpt/epoch=0.ckpt", verbose=False)
    assert_curves(curves(only_run()), known.expected() | {"test/loss": known.expected()["val/loss"][:1]})


def test_sigterm_marks_the_run_killed_and_leaves_lightning_its_say():
    class Preempted(Module):
        def on_train_batch_end(self, *args):
            if self.global_step == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    unilog.attach(trainer := L.Trainer(max_epochs=2, **QUIET))
    with pytest.raises(SystemExit):
        trainer.fit(Preempted(), loader(TRAIN))
    history = unilog.read(only_run())
    assert (history.status, len(history.scalars("loss"))) == ("killed", 2)


def test_the_tuner_logs_nothing():
    module, trainer = Module(), L.Trainer(max_epochs=2, **QUIET)
    with unilog.attach(trainer) as run:
        L.pytorch.tuner.Tuner(trainer).lr_find(module, loader(TRAIN), num_training=4, max_lr=0.01, update_attr=False)
        trainer.fit(module, loader(TRAIN), loader(VAL))
    assert [step for step, _ in curves(run.dir)["train/loss"]] == [1, 2, 3, 4, 5, 6]


def test_a_trace_gets_the_batch_and_outputs_and_log_joins_the_step():
    trainer = L.Trainer(max_epochs=1, **QUIET)
    run = unilog.attach(
        trainer, traces={"t": lambda c: {"size": len(c.batch), "loss": c.outputs["loss"], "w": c.model.model.w}}
    )

    class Own(Module):
        def training_step(self, batch, index):
            run.log({"own": index})
            return super().training_step(batch, index)

    trainer.fit(Own(), loader(TRAIN))
    found = curves(run.dir)
    assert found["train/t/size"] == [(1, 4), (2, 4), (3, 2)] and found["train/t/loss"] == found["train/loss"]
    assert found["train/own"] == [(1, 0), (2, 1), (3, 2)]


def test_an_update_in_the_modules_batch_end_hook_moves_the_step():
    class Late(Module):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch, index))

        def on_train_batch_end(self, *args):
            self.optimizers().step()
            self.optimizers().zero_grad()

    assert_curves(fit(Late()), known.expected())


def test_the_users_key_continues_the_returned_loss(warnings):
    class EpochOnly(Module):
        def training_step(self, batch, index):
            self.log("train_loss", loss := self.model(batch), on_step=False, on_epoch=True)
            return loss

    assert_curves(fit(EpochOnly()), known.expected())
    assert warnings() == []


def test_resuming_after_max_steps_goes_on_with_the_same_epoch():
    with unilog.attach(trainer := L.Trainer(max_steps=4, **QUIET)):
        trainer.fit(Module(), loader(TRAIN))
        trainer.save_checkpoint("stopped.ckpt")
    found = fit(Module(), ckpt_path="stopped.ckpt", max_epochs=3)
    assert found["epoch"][-1] == (found["train/loss"][-1][0], 3)


def test_an_epoch_that_is_cut_short_is_not_counted():
    assert fit(Module(), max_steps=5)["epoch"] == [(3, 1)]
    assert fit(Module(), max_steps=4, limit_train_batches=2)["epoch"] == [(2, 1), (4, 2)]


def test_a_name_logged_twice_in_a_batch_counts_twice_and_in_order():
    class Twice(Module):
        def log_twice(self, *names):
            for value in (1.0, 3.0):
                self.log_dict(dict.fromkeys(names, value))

        def training_step(self, batch, index):
            self.log_twice("mean", "latest")
            return super().training_step(batch, index)

        def validation_step(self, batch, index):
            self.log_twice("error")

    found = fit(Twice(), max_epochs=1, attach={"val_batches": True, "reduce": {"latest": "last"}})
    assert (found["train/mean"][0], found["train/latest"][0]) == ((1, 2), (1, 3))
    assert found["val_batch/error"] == [(1, 2), (2, 2)]
