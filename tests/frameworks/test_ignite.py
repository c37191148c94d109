import copy
import pickle

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from ignite.metrics import Average, ConfusionMatrix, Recall, RunningAverage
from support import known, stores
from support.known import TRAIN, VAL, assert_curves, curves, loader
from support.processes import only_run

import unilog


def test_outputs_metrics_and_what_the_evaluator_ran_on(warnings):
    trainer, evaluator = (
        Engine(lambda e, batch: {"size": len(batch), "batch": batch}),
        Engine(lambda e, batch: batch.mean()),
    )
    run, train, val = unilog.attach(trainer, evaluator=evaluator), loader(TRAIN), loader(VAL)
    Average(lambda output: output["size"]).attach(trainer, "mean_size")
    RunningAverage(output_transform=lambda output: output["size"]).attach(trainer, "smoothed")
    Average().attach(evaluator, "mean")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: (evaluator.run(train), evaluator.run(val)))
    trainer.run(train)
    trainer.run(train)
    evaluator.run(loader(VAL[:1]))
    found = curves(run.dir)
    assert found["train/size"] == list(enumerate([4, 4, 2] * 2, 1)) and "train_epoch/smoothed" not in found
    wanted = {"train_epoch/mean_size": 10 / 3, "train_eval/mean": 15.5 / 3, "val/mean": 5.75}
    assert_curves(found, {name: [(3, value), (6, value)] for name, value in wanted.items()} | {"test/mean": [(6, 1)]})
    assert warnings() == []


def test_output_picks_the_numbers_and_accumulated_iterations_are_one_step():
    optimizer = known.sgd(model := known.Model())

    def iterate(engine, batch):
        if engine.state.iteration % 2 == 0:
            optimizer.step()
        return batch, batch.mean()

    with unilog.attach(
        trainer := Engine(iterate), [], model=model, optimizer=optimizer, output=lambda pair: pair[1]
    ) as run:
        trainer.run(loader(TRAIN[:8], 2))
    assert curves(run.dir)["train/loss"] == [(1, 1.5), (2, 5.5)]


def test_an_error_propagates_and_a_checkpoint_resumes_the_run():
    def build():
        trainer, evaluator = known.ignite_engines(model := known.Model(), optimizer := known.sgd(model))
        run = unilog.attach(trainer, model=model, optimizer=optimizer, evaluator=evaluator)
        return trainer, run, {"trainer": trainer, "model": model}

    trainer, run, parts = build()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint(parts, "ckpt"))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=6), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.run(loader(TRAIN), 2)
    run.close()
    assert unilog.read(run.dir).status == "failed"
    trainer, run, parts = build()
    Checkpoint.load_objects(parts, torch.load("ckpt/checkpoint_3.pt", weights_only=True))
    trainer.run(loader(TRAIN), 2)
    assert_curves(stores.csv_scalars(only_run()), known.expected())


def test_an_update_in_a_handler_moves_the_step_and_loaders_stay_apart():
    optimizer = known.sgd(model := known.Model())
    trainer, evaluator = Engine(lambda e, batch: batch.mean()), Engine(lambda e, batch: batch.mean())
    Average().attach(evaluator, "mean")
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda: optimizer.step())
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: [evaluator.run(loader(VAL[:size])) for size in (1, 2)])
    with unilog.attach(trainer, [], model=model, optimizer=optimizer, evaluator=evaluator) as run:
        trainer.run(loader(TRAIN[:8], 2))
    found = curves(run.dir)
    assert found["train/loss"] == [(1, 1.5), (2, 5.5)] and found["epoch"] == [(2, 1)]
    assert (found["val/mean"], found["val/mean/dataloader_idx_1"]) == ([(2, 1)], [(2, 1.5)])


def test_results_for_each_class_are_curves_and_a_matrix_is_a_table(warnings):
    trainer = Engine(lambda engine, batch: 1.0)
    evaluator = Engine(lambda engine, batch: (torch.eye(2)[[0, 0, 1]], torch.tensor([0, 1, 1])))
    Recall(average=False).attach(evaluator, "recall")
    ConfusionMatrix(2).attach(evaluator, "confusion")
    evaluator.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.state.metrics.update(many=torch.ones(1001)))
    with unilog.attach(trainer, [], evaluator=evaluator) as run:
        trainer.run([0])
        evaluator.run([0])
    assert_curves(curves(run.dir), {"val/recall/0": [(1, 1)], "val/recall/1": [(1, 0.5)]})
    assert isinstance(unilog.read(run.dir).media("val/confusion")[0][1], unilog.Table)
    (warning,) = warnings()
    assert "'many'" in warning and "1,001 classes" in warning


def echo(engine, batch):
    return batch


def test_a_copy_of_an_engine_runs_itself_and_is_not_attached():
    trainer, evaluator = Engine(echo), Engine(echo)
    with unilog.attach(trainer, [], evaluator=evaluator) as run:
        saved = pickle.dumps((trainer, evaluator))
        for twin in (copy.deepcopy(trainer), *pickle.loads(saved)):
            assert twin.run([1.0, 2.0]).iteration == 2
        trainer.run([5.0])
    assert curves(run.dir)["train/loss"] == [(1, 5)] and b"unilog" not in saved
