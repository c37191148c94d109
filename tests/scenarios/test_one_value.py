"""A step has one value: the table of runs, the curve and a backend agree on it, however it was logged."""

import contextlib
import itertools
import math
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import stores

import unilog
from unilog.journal import folder
from unilog.testing import Memory

ids = (f"job-{number}" for number in itertools.count())
BEST = {"train/loss": "min", "val/acc": "max", "train_epoch/loss": "min"}
ACTIONS = st.tuples(
    st.sampled_from(
        [
            *["step"] * 4,
            "same step",
            "earlier",
            "val",
            "coming val",
            "evaluation",
            "guest",
            "epoch",
            "flush",
            "checkpoint",
            "rewind",
            "resume",
        ]
    ),
    st.sampled_from([0.1, 0.25, 0.7, 3.0, math.nan]),
    st.integers(0, 3),
)


def start(**options):
    return unilog.start(**{"backends": [], "capture": (), **options})


def table_row(run):
    table = unilog.runs(run.dir).table()
    return table.iloc[0].to_dict()


def act(run, action, value, back):
    earlier = max(run.step - back, 1)
    if action in ("step", "same step", "earlier"):
        step = {"step": None, "same step": max(run.step, 1), "earlier": earlier}[action]
        run.log({"loss": value, "tokens": back}, step=step, weight=back + 1)
    elif action in ("val", "coming val"):
        run.log({"acc": value}, phase="val", step=run.step + (action == "coming val"))
    elif action == "evaluation":
        with run.evaluation(step=earlier if back else None):
            run.log({"acc": value}, phase="val")
    elif action == "guest":
        run.flush()
        with unilog.join(run.dir) as guest:
            guest.log({"acc": value}, phase="val", step=earlier)
            guest.log({"tokens": back}, step=earlier)
    elif action == "epoch":
        run.end_epoch()
    else:
        run.flush()


@settings(max_examples=30)
@given(st.lists(ACTIONS, min_size=3, max_size=14))
def test_last_and_best_values_equal_the_curves_with_and_without_caches(monkeypatch, actions):
    monkeypatch.setattr("unilog.journal.marks.SPACING", 500)
    options = {"id": next(ids), "best": BEST, "reduce": {"tokens": "total"}}
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(start(**options))
        run.log({"loss": 1.0})
        state = run.state_dict()
        for action, value, back in actions:
            if action == "checkpoint":
                state = run.state_dict()
            elif action == "rewind":
                run.load_state_dict(state)
            elif action == "resume":
                stack.close()
                run = stack.enter_context(start(**options))
            else:
                act(run, action, value, back)
    for _ in ("with caches", "without"):
        row, history = table_row(run), unilog.read(run.dir)
        ends = {name: history.scalars(name)[-1][1] for name in history.names if name in history.contents.curves()}
        assert repr({name: float(row[name]) for name in ends}) == repr(ends)
        for name in BEST.keys() & ends.keys():
            best = history.best(name)
            assert ends.get(f"best/{name}") == (best and best[1])
        shutil.rmtree(run.dir / "cache", ignore_errors=True)
        (run.dir / "summary.json").unlink()


def test_a_step_with_hundreds_of_calls_has_all_its_last_and_best_values():
    with start(best={"val/*": "max"}) as run:
        for value in (0.9, 0.5):
            run.log({"loss": 1.0})
            for number in range(300):
                run.log({f"acc{number}": value}, phase="val")
    row = table_row(run)
    assert {(row[f"val/acc{number}"], row[f"best/val/acc{number}"]) for number in range(300)} == {(0.5, 0.9)}


@pytest.mark.parametrize("fork", [False, True])
def test_a_rewind_does_not_join_two_evaluations_of_a_step_that_stands(fork):
    with start(id="job") as run:
        run.log({"loss": 3.0})
        run.log({"loss": 2.0})
        state = run.state_dict()
        run.log({"loss": 1.0})
        with run.evaluation(step=1):
            run.log({"acc": 0.25}, phase="val")
    with start(fork=fork) as run:
        run.load_state_dict(state)
        with run.evaluation(step=1):
            run.log({"acc": 0.75}, phase="val")
    history = unilog.read(run.dir)
    assert (history.scalars("val/acc"), history.step) == ([(1, 0.25), (1, 0.75)], 2)


def test_a_best_value_that_a_resume_asks_for_covers_the_earlier_training():
    with start(id="job") as run:
        for loss in (3.0, 1.0, *[2.0] * 50):
            run.log({"loss": loss})
    with start(id="job", best={"loss": "min"}) as run:
        run.log({"loss": 5.0})
    assert unilog.read(run.dir).scalars("best/train/loss") == [(53, 1.0)] and table_row(run)["best/train/loss"] == 1


def test_an_exact_name_wins_over_one_in_another_letter_case():
    with start(best={"val/r": "max", "val/R": "min", "VAL/Q": "max"}, reduce={"n": "sum"}) as run:
        for value in (1.0, 2.0):
            run.log({"N": value, "n": value}, step=1)
        for value in (1.0, 2.0):
            run.log({"N": 0.0})
            run.log({"r": value, "R": value, "q": value}, phase="val")
    history = unilog.read(run.dir)
    assert [history.scalars(f"best/val/{name}")[-1][1] for name in "rRq"] == [2, 1, 2]
    assert (history.scalars("N")[0], history.scalars("n")[0]) == ((1, 1.5), (1, 3.0))


def test_thousands_of_changes_of_hyperparameters_all_arrive_in_few_records():
    with start(backends=["csv", memory := Memory()]) as run:
        for number in range(1_000):
            run.log_hparams({f"setting{number}": number})
    assert len(stores.csv_rows(run.dir, "hparams.csv")) == 1_000
    assert sum(len(record.values["hparams"].values) for record in memory.records) < 50_000


def test_a_list_of_live_runs_waits_for_none_of_their_locks(monkeypatch):
    waits = []
    is_locked = folder.is_locked
    with start(), start():
        monkeypatch.setattr(
            "unilog.journal.summary.is_locked", lambda *given: waits.append(given[1]) or is_locked(*given)
        )
        assert [history.status for history in unilog.runs()] == ["running"] * 2 and set(waits) == {0}
