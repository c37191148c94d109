"""Every change of a run's state, and what each state does with values."""

import itertools
import pickle
import signal
from pathlib import Path

import pytest
from support.driving import driven, train
from support.processes import only_run, script, until

import unilog
from unilog.run import lifecycle
from unilog.run.ending.outcome import Ending
from unilog.run.lifecycle import Lifecycle
from unilog.run.options import Options
from unilog.run.states import TRANSITIONS, State
from unilog.testing import Memory


def as_rank_1(life, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


def close_with_a_fork_under_way(life, monkeypatch):
    def as_in_the_child():
        life.disown()
        assert life.state is State.INERT
        life._state = State.CLOSING

    life.on_close(as_in_the_child)
    life.close(Ending())


ACTIONS = {
    "log": lambda life, _: life.recorder.record({"x": 1}, unilog.driver.TRAIN),
    "open": lambda life, _: life.open(),
    "flush": lambda life, _: life.flush(),
    "close": lambda life, _: life.close(Ending()),
    "hand_over": lambda life, _: life.hand_over(),
    "disown": lambda life, _: life.disown(),
    "reclaim": lambda life, _: life.reclaim(),
    "leave": lambda life, _: life._leave(State.PREPARED, discard=True),
    "as_rank_1": as_rank_1,
    "close_and_fork": close_with_a_fork_under_way,
}
PATHS = {
    "open close": "OPEN CLOSING CLOSED",
    "log open": "PROVISIONAL PREPARED OPEN",
    "log close": "PROVISIONAL PREPARED OPEN CLOSING CLOSED",
    "log disown": "PROVISIONAL INERT",
    "flush hand_over log": "OPEN HANDED_OVER OPEN",
    "hand_over close": "HANDED_OVER CLOSING CLOSED",
    "hand_over disown reclaim": "HANDED_OVER INERT PREPARED",
    "disown log open close": "INERT",
    "open disown": "OPEN INERT",
    "open leave": "OPEN PREPARED",
    "open close log open flush disown": "OPEN CLOSING CLOSED",
    "open close_and_fork": "OPEN CLOSING INERT CLOSED",
    "as_rank_1 log open": "SEARCHING",
    "as_rank_1 open flush": "SEARCHING OPEN",
    "as_rank_1 open close": "SEARCHING CLOSING CLOSED",
    "as_rank_1 open disown": "SEARCHING INERT",
    "as_rank_1 hand_over open": "HANDED_OVER SEARCHING",
}


@pytest.mark.parametrize(("actions", "states"), PATHS.items())
def test_each_action_leads_to_its_state(actions, states, monkeypatch):
    seen, become = [], Lifecycle._become
    monkeypatch.setattr(Lifecycle, "_become", lambda life, state: (become(life, state), seen.append(state.name)))
    life = Lifecycle(Options.parse([]))
    life.recorder.driven = True
    for action in actions.split():
        ACTIONS[action](life, monkeypatch)
    if seen[-1] != life.state.name:  # the router has ended the search
        seen.append(life.state.name)
    assert " ".join(seen) == states
    if life._open_run is not None:
        life._open_run.collector.stop()
    if life.is_active:
        life.undo_provisional()


def test_those_paths_take_every_transition():
    taken = {("PREPARED", "CLOSING")}  # by the test below
    for states in PATHS.values():
        names = ["PREPARED", *states.split()]
        taken |= set(itertools.pairwise(names))
    assert {(one.name, other.name) for one, others in TRANSITIONS.items() for other in others} <= taken


def test_a_run_that_was_never_used_leaves_nothing_unless_the_user_closes_it():
    unused, closed = driven(), driven()
    unused.abandon()
    closed.run.close()
    assert (
        list(closed.run.dir.parent.iterdir()) == [closed.run.dir] and unilog.read(closed.run.dir).status == "finished"
    )


def test_a_start_that_fails_leaves_no_lock_no_thread_and_no_half_run():
    class Broken(Memory, unilog.backends.PerRun):
        def enter(self, run_info, flush):
            raise OSError("no")

    with pytest.raises(OSError, match="no"):
        unilog.start(Broken(), id="a")
    assert not list(Path("runs").rglob("journal.jsonl"))
    with unilog.start([], id="a") as run:
        run.log({"x": 1})
    with pytest.raises(OSError, match="no") as held:  # as a notebook holds it
        unilog.start(Broken(), id="a")
    unilog.start([], id="a").close()
    assert unilog.read("a").scalars("x") == [(1, 1)] and held


def test_a_run_that_cannot_open_when_training_begins_says_so_once(warnings, monkeypatch):
    driver = driven()
    monkeypatch.setattr(lifecycle.Opener, "open_sink", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        driver.begin(0)
    for _ in range(2):
        driver.run.log({"x": 1})
    driver.run.close()
    assert warnings() == ["The run could not be opened, so nothing is logged to it."]


def test_early_values_reach_the_disk_but_no_tracker_and_arrive_once():
    driver = driven(memory := Memory())
    driver.run.log({"baseline": 0.5, "note": "early"}, phase="val")
    driver.run.state_dict()
    assert unilog.read(driver.run.dir).scalars("val/baseline") == [(0, 0.5)] and memory.status is None
    train(driver, 2)
    driver.run.close()
    assert memory.scalars("val/baseline") == [(0, 0.5)] and len(memory.values("val/note")) == 1
    assert len(unilog.read(driver.run.dir).attempts) == 1


@pytest.mark.parametrize("named", [False, True])
def test_early_values_move_to_the_checkpoints_run_and_step_but_a_named_step_stays(named):
    with pytest.raises(MemoryError), unilog.start([], id="a") as first:
        for step in range(1, 9):
            first.log({"loss": step})
            if step == 5:
                state = first.state_dict()
        raise MemoryError
    driver = driven(id="a" if named else None)
    driver.run.log({"baseline": 0.5}, phase="val")
    driver.run.log({"size": 3}, phase="val", step=2)
    driver.run.state_dict()
    train(driver, 1, state)
    driver.run.close()
    history = unilog.read(only_run())
    assert (history.scalars("val/baseline"), history.scalars("val/size")) == ([(5, 0.5)], [(2, 3)])
    assert history.scalars("train/loss")[4:] == [(5, 5), (6, 1)] and len(history.attempts) == 2
    assert list(first.dir.parent.iterdir()) == [first.dir]


def test_early_values_of_a_continued_run_survive_kill_9_on_its_step():
    with unilog.start([], id="a") as run:
        run.log({"loss": 1}, step=7)
    script(
        """
        import os, time, unilog
        from unilog.driver import Driver, Setup
        driver = Driver(Setup.of("csv", id="a"))
        driver.drive()
        driver.run.log({"baseline": 0.5}, phase="val")
        while "val/baseline" not in unilog.read("a").names:
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
        """,
        code=-signal.SIGKILL,
    )
    assert (unilog.read("a").scalars("val/baseline"), unilog.read("a").status) == ([(7, 0.5)], "finished")


def test_a_copy_for_a_worker_frees_the_journal_and_can_train():
    driver = driven(hparams={"width": 8})
    driver.let_travel()
    driver.run.log({"baseline": 0.5}, phase="val")
    until(lambda: (driver.run.dir / "journal.jsonl").exists())
    worker = pickle.loads(pickle.dumps(driver))
    train(worker, 2)
    worker.run.close()
    driver.run.close()
    history = unilog.read(only_run())
    assert (history.hparams, history.step, len(history.scalars("val/baseline"))) == ({"width": 8}, 2, 1)
