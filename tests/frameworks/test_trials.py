"""Each trial and each fold is a run, and a tuning pass is none."""

from pathlib import Path

import keras
import lightning as L
import optuna
import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from support import known
from support.known import QUIET, TRAIN, VAL, assert_curves, curves, keras_data, keras_fit, keras_model, loader
from support.processes import only_run, script

import unilog
from unilog.frameworks import keras as unilog_keras
from unilog.frameworks import lightning as unilog_lightning
from unilog.journal.folder import find_runs

Module = known.lightning_module(L.LightningModule)
RATES = [0.125, 0.25]


def all_runs():
    return sorted(map(unilog.read, find_runs(Path("runs"))), key=lambda run: run.name)


def search(build, callbacks=(), **options):
    import keras_tuner

    tuner = keras_tuner.GridSearch(build, objective="loss", directory="search", **options)
    tuner.search(*keras_data(TRAIN), batch_size=4, shuffle=False, verbose=0, callbacks=list(callbacks))


def build(space):
    return keras_model(keras.optimizers.SGD(space.Choice("rate", RATES)))


@pytest.mark.slow
def test_each_execution_of_a_keras_tuner_trial_is_a_run(warnings):
    search(build, [unilog_keras.UnilogCallback("csv")], executions_per_trial=2, project_name="rates")
    runs = all_runs()
    assert [run.name for run in runs] == ["rates-0000-0", "rates-0000-1", "rates-0001-0", "rates-0001-1"]
    assert [run.hparams["rate"] for run in runs] == [0.125, 0.125, 0.25, 0.25]
    assert {(run.step, run.status, run.tags["group"]) for run in runs} == {(3, "finished", "rates")}
    assert warnings() == []


def test_attach_in_a_hypermodel_gives_each_trial_its_status_and_all_one_group():
    def build_attached(space):
        model = build(space)
        if space.get("rate") == 0.25:
            model.compile("sgd", lambda truth, guess: 1 / 0)
        unilog.attach(model)
        return model

    search(build_attached)
    runs = all_runs()
    assert [(run.hparams["rate"], run.status) for run in runs] == [(0.125, "finished"), (0.25, "failed")]
    assert len({run.tags["group"] for run in runs}) == 1


@pytest.mark.slow
def test_each_trial_of_a_hugging_face_search_is_a_run_and_the_best_is_trained_in_the_users_own(warnings):
    class PruneSecond(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 1

    rates = iter(RATES)
    trainer = known.hugging_face_trainer()
    trainer.model_init = lambda trial: known.Outputs()
    with unilog.attach(trainer, name="tune"):
        trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_categorical(f"rate{trial.number}", [next(rates)])},
            n_trials=2,
            backend="optuna",
            pruner=PruneSecond(),
        )
        assert [run.name for run in all_runs()] == ["tune-0", "tune-1"]
        trainer.train()
    own, whole, pruned = all_runs()
    assert_curves(curves(whole.dir), known.expected())
    assert (whole.status, whole.hparams["rate0"], whole.tags["group"]) == ("finished", 0.125, "tune")
    assert (pruned.status, pruned.step, pruned.hparams["trainer.learning_rate"]) == ("finished", 3, 0.25)
    assert "pruned" in pruned.tags and "pruned" not in whole.tags
    assert (own.name, own.step) == ("tune", 6) and warnings() == []


def test_folds_that_share_a_lightning_callback_are_runs_of_one_group(warnings):
    class Crashing(Module):
        def on_train_epoch_end(self):
            raise MemoryError

    callback = unilog_lightning.UnilogCallback("csv", name="cv")
    modules = [Module(1), Module(2), Crashing(3)]
    trainers = [L.Trainer(max_epochs=2, callbacks=[callback], **QUIET) for _ in modules]
    with pytest.raises(MemoryError):
        for trainer, module in zip(trainers, modules, strict=True):
            trainer.fit(module, loader(TRAIN), loader(VAL))
    trainers[0].test(modules[0], loader(VAL), verbose=False)
    callback.run.close()
    runs = all_runs()
    assert [(run.name, run.status) for run in runs] == [("cv", "finished"), ("cv-2", "finished"), ("cv-3", "failed")]
    assert {run.tags["group"] for run in runs} == {"cv"}
    assert_curves(curves(runs[1].dir), known.expected())
    assert ["test/loss" in run.names for run in runs] == [True, False, False]
    assert warnings() == []


def test_folds_that_share_a_keras_callback_keep_their_runs_and_the_group_that_was_given():
    callback = unilog_keras.UnilogCallback("csv", name="cv", group="mine")
    for model in [keras_model(), keras_model()] * 2:
        keras_fit(model, epochs=1, callbacks=[callback])
    callback.run.close()
    assert [(run.name, run.tags["group"]) for run in all_runs()] == [("cv", "mine"), ("cv-2", "mine")]
    for run in all_runs():
        assert_curves(curves(run.dir), known.expected())


class Tunable(Module):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"lr": 1e-7, "batch_size": 1})

    def train_dataloader(self):
        return loader(TRAIN, self.hparams.batch_size)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class FindsEachEpoch(LearningRateFinder):
    def on_fit_start(self, trainer, module):
        pass

    def on_train_epoch_start(self, trainer, module):
        self.lr_find(trainer, module)


@pytest.mark.parametrize(
    "finder", [LearningRateFinder(num_training_steps=25, early_stop_threshold=None), BatchSizeFinder(max_trials=1)]
)
def test_lightnings_finders_leave_no_steps_and_no_stale_hyperparameters(finder):
    module = Tunable()
    trainer = L.Trainer(max_epochs=3, callbacks=[finder], limit_val_batches=0, **QUIET)
    with unilog.attach(trainer) as run:
        trainer.fit(module)
    history = unilog.read(run.dir)
    assert (module.hparams.lr, module.hparams.batch_size) != (1e-7, 1)
    assert (history.hparams["lr"], history.hparams["batch_size"]) == (module.hparams.lr, module.hparams.batch_size)
    used = trainer.optimizers[0].param_groups[0]["lr"]  # older releases of Lightning leave that as it was
    assert history.hparams["optimizer.lr"] == used
    assert [step for step, _ in history.scalars("train/loss")] == list(range(1, trainer.global_step + 1))


def test_a_search_between_epochs_leaves_no_values():
    class Marked(Tunable):
        def training_step(self, batch, index):
            self.log("searching", float(len(self.trainer.callbacks) == 1))
            return super().training_step(batch, index)

    trainer = L.Trainer(max_epochs=2, callbacks=[FindsEachEpoch(num_training_steps=3, update_attr=False)], **QUIET)
    with unilog.attach(trainer) as run:
        trainer.fit(Marked())
    assert curves(run.dir)["train/searching"] == [(step, 0) for step in range(1, trainer.global_step + 1)]


@pytest.mark.slow
def test_a_restart_with_a_smaller_batch_leaves_no_steps():
    class Hungry(known.Outputs):
        def forward(self, labels):
            if run.step == 1 and trainer.state.train_batch_size == 5:
                self.w.data.zero_()
                raise RuntimeError("CUDA out of memory.")
            return super().forward(labels)

    trainer = known.hugging_face_trainer(Hungry(), per_device_train_batch_size=5, auto_find_batch_size=True)
    with unilog.attach(trainer) as run:
        trainer.train()
    assert_curves(curves(only_run()), known.expected())
    assert unilog.read(run.dir).hparams["trainer.per_device_train_batch_size"] == 4


def test_ignites_rate_finder_leaves_nothing(warnings):
    from ignite.handlers import FastaiLRFinder

    model = known.Model()
    optimizer = known.sgd(model)
    trainer, evaluator = known.ignite_engines(model, optimizer)
    with unilog.attach(trainer, model=model, optimizer=optimizer, evaluator=evaluator) as run:
        with FastaiLRFinder().attach(trainer, {"model": model, "optimizer": optimizer}, start_lr=0.001, end_lr=0.01):
            trainer.run(loader(TRAIN), 2)
        trainer.run(loader(TRAIN), 2)
    assert_curves(curves(run.dir), known.expected())
    assert unilog.read(run.dir).hparams["optimizer.lr"] == known.RATE and warnings() == []


def test_the_jobs_of_a_hydra_sweep_share_the_project_of_the_folder_where_it_began():
    text = """
        import hydra, unilog

        @hydra.main(version_base=None)
        def main(config):
            unilog.start(hparams=config).close()

        main()
    """
    script(text, "--multirun", "hydra.job.chdir=True", "+width=8,16")
    assert sorted((run.dir.parent.name, run.hparams["width"]) for run in all_runs()) == [
        (Path.cwd().name, width) for width in (8, 16)
    ]
