"""Which run a checkpoint leads to, and that no other run is harmed."""

import json
import shutil
import threading
import time
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import stores
from support.processes import TESTS, cli

import unilog
from unilog.backends import MLflow
from unilog.journal.folder import lock_journal
from unilog.journal.identity import Identity, Place
from unilog.journal.summary import Summary
from unilog.run.resume import Checkpoint, Decision, Found, Request, decide
from unilog.testing import Memory

FINISHED, FAILED, KILLED = (Found(20, status) for status in ("finished", "failed", "killed"))
LEVEL, BUSY = Found(10, "finished"), Found(20, "killed", busy=True)


@pytest.mark.parametrize(
    ("found", "request_", "decision"),
    [
        (FINISHED, Request(id="a"), "REWIND"),
        (FINISHED, Request(own_id="a"), "REWIND"),
        (FINISHED, Request(id="a", name="other"), "REWIND"),
        (LEVEL, Request(id="a"), "CONTINUE"),
        (FINISHED, Request(id="b"), "NEW"),
        (LEVEL, Request(name="other"), "NEW"),
        (None, Request(name="other"), "NEW"),
        (LEVEL, Request(), "CONTINUE"),
        (LEVEL, Request(name="first", own_id="b"), "CONTINUE"),
        (Found(4, "killed"), Request(), "CONTINUE"),
        (None, Request(), "CONTINUE"),
        (FAILED, Request(), "REWIND"),
        (KILLED, Request(), "REWIND"),
        (FINISHED, Request(), "FORK"),
        (FINISHED, Request(name="first"), "FORK"),
        (BUSY, Request(), "FORK"),
        (Found(10, "killed", busy=True), Request(), "FORK"),
        (LEVEL, Request(fork=True), "FORK"),
        (FAILED, Request(fork=True, name="other"), "FORK"),
        (FINISHED, Request(fork=True, id="a"), "FORK"),
        (None, Request(fork=True), "NEW"),
        (FINISHED, Request(fork=False), "REWIND"),
        (BUSY, Request(fork=False), "NEW"),
        (FINISHED, Request(fork=False, name="other"), "NEW"),
    ],
)
def test_what_a_checkpoint_of_step_10_leads_to(found, request_, decision):
    assert decide(Checkpoint(Identity("a", "p", "first"), Place(10)), found, request_) is Decision[decision]


def train(run, until, value):
    """Returns the state at step 10."""
    state = None
    while run.step < until:
        run.log({"loss": value, "picture": unilog.Image(np.eye(run.step + 2)) if run.step % 8 == 0 else None})
        if run.step % 5 == 0:
            run.log({"loss": value}, phase="val")
            run.end_epoch()
        state = run.state_dict() if run.step == 10 else state
    return state


def files(folder):
    """But for W&B's own logs, which its service may write to late."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".lock", ".log"))
    return {path: path.read_bytes() for path in paths}


def test_a_fork_has_the_whole_curve_on_every_tracker_and_its_parent_stays_as_it_was(database, caplog):
    backends = ["csv", "wandb", MLflow(process=False)]
    with unilog.start(backends, name="base", hparams={"lr": 0.1, "old": 1}, tags=["first"]) as parent:
        state = train(parent, 20, 1)
    before = files(parent.dir), stores.mlflow_scalars(database, parent.id), stores.mlflow_run(database).to_dictionary()
    with unilog.start(backends, hparams={"lr": 0.01}, group="branches") as fork:
        fork.load_state_dict(state)
        train(fork, 15, 2)

    curve = [(step, 1 + (step > 10)) for step in range(1, 16)]
    history, theirs = unilog.read(fork.dir), stores.mlflow_run(database, fork.id)
    for curves in (
        stores.csv_scalars(fork.dir),
        stores.wandb_scalars(fork.dir),
        stores.mlflow_scalars(database, fork.id),
    ):
        assert curves["train/loss"] == curve and curves["val/loss"] == curves["train_epoch/loss"] == curve[4::5]
        assert curves["epoch"] == [(5, 1), (10, 2), (15, 3)]
    assert (history.parent, history.hparams, theirs.data.params) == ((parent.id, 10), {"lr": 0.01}, {"lr": "0.01"})
    wanted = {"parent": parent.id, "parent_step": "10", "group": "branches"}
    assert wanted.items() <= history.tags.items() & theirs.data.tags.items() and "first" not in history.tags
    assert [(one.first_step, one.last_step) for one in history.attempts] == [(11, 15)]
    after = stores.mlflow_scalars(database, parent.id), stores.mlflow_run(database, parent.id).to_dictionary()
    assert (files(parent.dir), *after) == before and unilog.read(parent.dir).parent is None
    assert len(stores.mlflow_runs(database)) == 2 and caplog.text.count("a fork") == 1
    listing = cli("ls").stdout
    assert "base@10" in listing and "branches" in listing


def test_a_fork_reads_and_syncs_after_its_parent_is_deleted():
    with unilog.start([]) as parent:
        state = train(parent, 20, 1)
    with unilog.start([], name="branch", fork=True) as fork:
        fork.load_state_dict(state)
    shutil.rmtree(parent.dir)
    shown = cli("show", "branch").stdout
    cli("sync", fork.dir, "--to", "csv")
    assert [image.width for _, image in unilog.read("branch").media("picture")] == [2, 10]
    assert len(stores.csv_scalars(fork.dir)["train/loss"]) == 10 and len(list((fork.dir / "media").iterdir())) == 2
    assert f"parent: {parent.id} at step 10" in shown and "attempt" in shown


def test_a_run_that_is_being_written_is_forked_and_goes_on():
    with unilog.start([]) as live:
        state = train(live, 10, 1)
        with unilog.start([]) as fork:
            fork.load_state_dict(state)
            train(fork, 11, 2)
        train(live, 12, 1)
    assert unilog.read(fork.dir).scalars("loss")[9:] == [(10, 1), (11, 2)] and unilog.read(live.dir).step == 12


@pytest.mark.parametrize("beats", [True, False])
def test_another_machines_run_is_forked_only_while_its_heart_beats(beats, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        with unilog.start([]) as theirs:
            state = train(theirs, 12, 1)
    journal = theirs.dir / "journal.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-1]))
    assert unilog.read(theirs.dir).status == "running"
    monkeypatch.setattr("unilog.run.choice.HEARTBEAT", 5 if beats else 0.3)
    stop = threading.Event()

    def beat_once():
        summary = Summary.load(theirs.dir)
        summary.beat = time.time()  # `save` does that only on the run's own machine
        summary.save(theirs.dir)

    def beat():
        while beats and not stop.wait(0.1):
            beat_once()

    beat_once()
    (heart := threading.Thread(target=beat)).start()
    with unilog.start([]) as run:
        run.load_state_dict(state)
        stop.set()
    heart.join()
    assert (run.id != theirs.id) == beats


def test_a_continued_finished_run_is_not_cut_by_a_second_earlier_checkpoint():
    with unilog.start([]) as first:
        early = train(first, 20, 1)
    with unilog.start([]) as run:
        run.load_state_dict(first.state_dict())
        assert run.id == first.id
        run.load_state_dict(early)
    assert unilog.read(first.dir).step == 20 and unilog.read(run.dir).parent == (first.id, 10)


def test_a_new_run_from_a_checkpoint_has_a_parent_and_no_earlier_points():
    with unilog.start([]) as first:
        state = train(first, 20, 1)
    with unilog.start(name="anneal") as run:
        run.load_state_dict(state)
        train(run, 15, 2)
    history = unilog.read("anneal")
    assert (history.parent, history.scalars("loss")[0], history.scalars("epoch")) == (
        (first.id, 10),
        (11, 2),
        [(15, 3)],
    )
    assert {"name": "parent_step", "value": "10"} in stores.csv_rows(run.dir, "tags.csv")


def test_a_long_history_is_copied_without_decoding_and_reads_the_same(monkeypatch):
    monkeypatch.setattr("unilog.journal.fork._DECODED_STEPS", 3)
    monkeypatch.setattr("unilog.journal.reader._BATCH_BYTES", 300)
    with unilog.start([]) as parent:
        parent.log({"loss": 0, "once": 7})
        back = train(parent, 18, 1)
        parent.load_state_dict(back)
        train(parent, 30, 2)
        state = parent.state_dict()
        train(parent, 40, 3)
    with unilog.start([]) as fork:
        fork.load_state_dict(state)
    ours, theirs = unilog.read(fork.dir), unilog.read(parent.dir)
    for name in ("loss", "once", "val/loss", "train_epoch/loss", "epoch"):
        assert ours.scalars(name) == [point for point in theirs.scalars(name) if point[0] <= 30]
    assert Summary.load(fork.dir).last_values(fork.dir).items() >= {"train/once": 7, "train/loss": 2}.items()


def test_a_folder_of_format_1_forks():
    folder = Path(shutil.copytree(TESTS / "data" / "format-1", "runs/stored/old"))
    before = files(folder)
    with unilog.start() as run:
        run.load_state_dict(json.loads((folder / "state.json").read_text()))
        run.log({"loss": 0.5})
    assert stores.csv_scalars(run.dir)["train/loss"] == [(1, 4), (2, 2), (3, 0.5)] and files(folder) == before
    assert [(one.status, one.first_step, one.last_step) for one in unilog.read(folder).attempts] == [("finished", 1, 4)]


def test_a_checkpoint_whose_folder_is_gone_continues_the_trackers_run_but_a_reused_id_does_not(database):
    def attempt(value, until, state=None):
        with unilog.start(MLflow(process=False), id="job") as run:
            if state:
                run.load_state_dict(state)
            state = train(run, until, value)
        shutil.rmtree(run.dir)
        return state

    attempt(2, 12, attempt(1, 10))
    assert stores.mlflow_scalars(database)["train/loss"][9:] == [(10, 1), (11, 2), (12, 2)]
    attempt(3, 1)
    assert len(stores.mlflow_runs(database, "job")) == 2


def test_a_name_given_as_an_id_and_a_journal_that_ends_early_get_a_warning(warnings):
    with unilog.start([], name="baseline") as first:
        train(first, 3, 1)
    unilog.start([], id="baseline").close()
    with unilog.start([]) as run:
        run.load_state_dict({**first.state_dict(), "step": 9})
    assert f"id={first.id!r}" in warnings()[0] and "ends at step 3" in warnings()[1]


class Model:
    """What a run should read as."""

    def __init__(self, folder, step=0, curves=None, parent=None):
        self.folder, self.step, self.parent, self.status = folder, step, parent, None
        self.curves = curves or {"train/loss": [], "test/acc": []}

    def up_to(self, step):
        return {name: [point for point in curve if point[0] <= step] for name, curve in self.curves.items()}


PICK = st.integers(0, 99)
TRAINING = st.tuples(
    st.sampled_from(["fresh", "resume", "resume", "id", "fork", "name"]),
    PICK,
    st.integers(1, 4),
    st.sampled_from(["finished", "finished", "failed", "killed"]),
)
ADDING = st.tuples(st.sampled_from(["evaluate", "join"]), PICK, st.none() | PICK, st.none())


@settings(max_examples=50)
@given(st.lists(TRAINING | ADDING, min_size=2, max_size=8))
def test_after_any_sequence_every_run_reads_as_the_model_says(actions):
    models, checkpoints = {}, []
    for number, (action, pick, amount, status) in enumerate(actions):
        if action in ("evaluate", "join"):
            if models:
                add_a_point(action, list(models.items())[pick % len(models)], amount, number)
            continue
        state = checkpoints[pick % len(checkpoints)] if checkpoints and action != "fresh" else None
        options = {"id": {"id": state["id"]}, "fork": {"fork": True}, "name": {"name": f"n{number}"}} if state else {}
        run = unilog.start(**options.get(action, {}))
        if state is None:
            model = Model(run.dir)
        else:
            run.load_state_dict(state)
            model, step = models[state["id"]], state["step"]
            forks = action == "fork" or (action == "resume" and model.status == "finished" and model.step > step)
            assert (run.id != state["id"]) == (forks or action == "name")
            if run.id != state["id"]:
                model = Model(run.dir, step, model.up_to(step) if forks else None, (state["id"], step))
            model.step, model.curves = step, model.up_to(step)
        models[run.id], model.status = model, status
        for _ in range(amount):
            run.log({"loss": number})
            model.step += 1
            model.curves["train/loss"].append((model.step, number))
            checkpoints.append(run.state_dict())
        run.__exit__(None, {"finished": None, "failed": MemoryError(), "killed": KeyboardInterrupt()}[status], None)

    for model in models.values():
        history, sent = unilog.read(model.folder), stores.csv_scalars(model.folder)
        assert (history.status, history.step, history.parent) == (model.status, model.step, model.parent)
        latest = Summary.load(model.folder).last_values(model.folder)
        for name, curve in model.curves.items():
            curve = sorted(curve, key=lambda point: point[0])
            assert (history.scalars(name) if name in history.names else []) == curve
            assert sorted(sent.get(name, [])) == sorted(curve)
            assert latest.get(name) == (curve[-1][1] if curve else None)


def add_a_point(action, item, pick, value):
    id, model = item
    step = None if pick is None else pick % (model.step + 1)
    with unilog.join(model.folder) if action == "join" else unilog.start(id=id) as run, run.evaluation(step=step):
        run.log({"acc": value - 1}, phase="test")
        run.log({"acc": value + 1}, phase="test")
    model.curves["test/acc"].append((model.step if step is None else step, value))


def test_a_job_that_another_overtakes_at_the_same_checkpoint_forks(monkeypatch):
    with unilog.start([], capture=()) as base:
        base.log({"loss": 1})
        state = base.state_dict()
    quicker = []

    class Overtaken(Memory):
        def close(self, status):  # of the unused run, after the look at the checkpoint's and before that is opened
            if not quicker:
                quicker.append(lock_journal(base.dir))

    with unilog.start([Overtaken()], capture=()) as run:
        run.flush()
        run.load_state_dict(state)
        run.log({"loss": 2})
    quicker[0].release()
    assert unilog.read(run.dir).parent == (base.id, 1) and unilog.read(run.dir).scalars("loss") == [(1, 1), (2, 2)]
    assert unilog.read(base.dir).scalars("loss") == [(1, 1)]


def test_a_named_run_keeps_its_training_when_it_loads_another_runs_checkpoint():
    with unilog.start([], name="tuned", capture=()) as run:
        for _ in range(3):
            run.log({"loss": 1})
        first = run.dir
        run.load_state_dict({"id": "other", "project": "p", "name": "other", "step": 1, "epoch": 0})
        run.log({"loss": 2})
    assert unilog.read(first).scalars("loss") == [(1, 1), (2, 1), (3, 1)]
    assert unilog.read(run.dir).scalars("loss") == [(2, 2)]


def test_a_series_that_was_not_on_the_last_step_is_taken_back_too_when_it_is_logged_again():
    with unilog.start([], id="job", capture=()) as run:
        for step in range(1, 8):
            run.log({"loss": 1, "norm": None if step % 2 else 1})
    with unilog.start([], id="job", capture=()) as run:
        run.log({"norm": 0}, step=4)
    assert unilog.read("job").scalars("norm") == [(2, 1), (4, 0)] and len(unilog.read("job").scalars("loss")) == 7


@pytest.mark.parametrize("state", [None, {"id": "a", "project": "p", "name": "a", "step": -5, "epoch": 0}])
def test_what_is_no_checkpoints_state_is_refused(state):
    with unilog.start([], capture=()) as run, pytest.raises((TypeError, ValueError), match=r"state_dict|at least 0"):
        run.load_state_dict(state)


def test_a_run_that_finishes_while_its_checkpoint_is_being_loaded_is_forked(monkeypatch):
    base = unilog.start([], capture=())
    base.log({"loss": 1})
    state = base.state_dict()
    base.log({"loss": 1})
    base.flush()
    monkeypatch.setattr("unilog.run.choice.is_locked", lambda folder: bool(base.close()))
    with unilog.start([], capture=()) as run:
        run.load_state_dict(state)
    assert unilog.read(run.dir).parent == (base.id, 1) and unilog.read(base.dir).step == 2


def test_a_run_that_nobody_holds_gives_way_to_the_next_with_its_id():
    for loss in (1, 2):
        unilog.start([], id="job", capture=()).log({"loss": loss})
    unilog.start([], id="job", capture=()).close()
    assert unilog.read("job").scalars("loss") == [(1, 1), (2, 2)]


def test_a_fork_whose_first_try_crashed_before_loading_the_checkpoint_still_gets_the_history():
    with unilog.start([], capture=()) as base:
        base.log({"loss": 1})
        state = base.state_dict()
    with pytest.raises(MemoryError), unilog.start([], id="branch", fork=True, capture=()):
        raise MemoryError
    for loss in (2, 3):
        with unilog.start([], id="branch", fork=True, capture=()) as run:
            run.load_state_dict(state)
            run.log({"loss": loss})
        assert unilog.read("branch").scalars("loss") == [(1, 1), (2, loss)]
    assert unilog.read("branch").status == "finished"


def test_a_value_that_each_launch_logs_on_step_0_does_not_take_the_run_back():
    for loss in (1, 2):
        with unilog.start([], id="job", capture=()) as run:
            run.log({"parameters": 7}, step=0)
            run.log({"loss": loss})
    assert unilog.read("job").scalars("loss") == [(1, 1), (2, 2)]


def test_a_fork_that_was_killed_while_it_copied_gets_its_whole_history_when_it_starts_again():
    with unilog.start([], id="parent", reduce={"tokens": "total"}) as parent:
        for step in range(1, 7):
            parent.log({"loss": step, "tokens": 10})
            if step % 2 == 0:
                parent.end_epoch()
        state = parent.state_dict()
    for killed in (True, False):
        with unilog.start([], id="fork", fork=True, reduce={"tokens": "total"}) as fork:
            fork.load_state_dict(state)
            fork.log({"loss": 7, "tokens": 10})
        if killed:
            lines = (fork.dir / "journal.jsonl").read_bytes().splitlines(keepends=True)
            shutil.rmtree(fork.dir)
            fork.dir.mkdir()
            copied = takewhile(lambda line: json.loads(line).get("step") != 4, lines)
            (fork.dir / "journal.jsonl").write_bytes(b"".join(copied))
    history = unilog.read("fork")
    assert history.scalars("loss") == [(step, step) for step in range(1, 8)] and history.parent == ("parent", 6)
    assert history.scalars("tokens")[-1] == (7, 70) and history.scalars("epoch") == [(2, 1), (4, 2), (6, 3)]
