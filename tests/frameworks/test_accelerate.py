import copy
from pathlib import Path

from accelerate import Accelerator
from support import known, stores
from support.processes import only_run

import unilog


def test_existing_calls_arrive_and_saved_state_resumes_the_run():
    def build():
        accelerator = Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(model := known.Model(), known.sgd(model))
        unilog.attach(accelerator, fork=False)
        accelerator.init_trackers("theirs", {"width": 8})
        return accelerator, optimizer

    accelerator, optimizer = build()
    for step in range(1, 4):
        optimizer.step()
        accelerator.log({"loss": step}, step=step)
        if step == 2:
            accelerator.save_state("state")
    accelerator.end_training()
    accelerator, optimizer = build()
    accelerator.load_state("state")
    optimizer.step()
    accelerator.log({"loss": 30})
    accelerator.end_training()
    found, history = stores.csv_scalars(only_run()), unilog.read(only_run())
    assert found["train/loss"] == [(1, 1), (2, 2), (3, 30)] and found["train/lr"] == [
        (step, 0.125) for step in (1, 2, 3)
    ]
    assert (history.hparams["width"], history.status) == (8, "finished")


def test_the_project_of_init_trackers_is_the_runs_unless_that_has_begun(warnings):
    early = unilog.attach(accelerator := Accelerator(cpu=True))
    accelerator.init_trackers("birds")
    accelerator.end_training()
    assert early.dir.parent.name == "birds" and only_run() == early.dir and warnings() == []
    late = unilog.attach(accelerator := Accelerator(cpu=True))
    accelerator.log({"loss": 1})
    accelerator.init_trackers("birds")
    assert late.dir.parent.name != "birds" and "project='birds'" in warnings()[0]


def test_a_copy_of_an_accelerator_is_not_attached():
    with unilog.attach(accelerator := Accelerator(cpu=True), []) as run:
        twin = copy.copy(accelerator)  # as pickle would make it, which an earlier test's optimizer can prevent
        twin.log({"loss": 1.0})
        twin.save_state("state")
        assert run.step == 0 and not Path("state/unilog.json").exists()
