"""With ``UNILOG_DISABLED``, a program sees the same steps and epochs, and nothing is kept."""

from pathlib import Path

import numpy as np
import pytest
from support.trainers import ALL

import unilog
from unilog.compat import SummaryWriter, wandb


@pytest.fixture
def turn_off(monkeypatch, warnings):
    """Turns logging off, after which no file under ``runs`` may come or change."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path("runs").rglob("*")}

    def act():
        monkeypatch.setenv("UNILOG_DISABLED", "1")
        before.update(files())

    before = {}
    yield act
    assert files() == before and warnings() == []


def loop(run, steps):
    seen = []
    for step in range(run.step, steps):
        run.log({"loss": 1.0, "file": unilog.Artifact(__file__)})
        run.log({"acc": 1.0}, phase="val")
        if step % 2:
            run.end_epoch()
        seen.append((run.step, run.epoch))
    return seen


def test_a_loop_counts_and_its_state_goes_on(turn_off):
    turn_off()
    with unilog.start("csv") as run:
        assert loop(run, 3) == [(1, 0), (2, 1), (3, 1)]
        state = run.state_dict()
    with unilog.start("csv") as later:
        later.load_state_dict(state)
        assert loop(later, 4) == [(4, 2)] and later.id == run.id
        later.log({"loss": 1.0}, step=10)
        later.log_steps({"loss": np.ones(2)})
        assert later.state_dict()["step"] == later.step == 12
    with unilog.join(run.id) as guest:
        guest.log({"acc": 1.0}, phase="val")


def test_a_run_on_disk_is_read_and_left_as_it_is(turn_off):
    with unilog.start([], id="job") as run:
        loop(run, 2)
        state = run.state_dict()
        loop(run, 3)
    turn_off()
    with unilog.start("csv", id="job") as again:
        assert loop(again, 4) == [(4, 2)]
    with unilog.start("csv") as fork:
        fork.load_state_dict(state)
        assert loop(fork, 3) == [(3, 1)] and fork.id != "job"
    with unilog.join("job") as guest:
        assert guest.step == 3


@pytest.mark.parametrize("framework", ALL)
def test_a_frameworks_steps_count_across_a_checkpoint(framework, turn_off):
    turn_off()
    for epochs, loaded in ((1, None), (2, 1)):
        trainer = framework()
        with trainer.run as run:
            trainer.fit(epochs, loaded)
            assert run.step == 3 * epochs


def test_the_stand_ins_count_too(turn_off):
    turn_off()
    with wandb.init(id="job", resume="must") as run:
        wandb.log({"loss": 2.0})
        wandb.log({"loss": 1.0})
        assert (run.step, run.run.step, run.summary["loss"]) == (2, 1, 1.0)
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 1.0, 5)
        writer.add_custom_scalars({})
        assert writer.run.step == 5
    assert not list(Path("logs").iterdir())
