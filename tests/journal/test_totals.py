"""Totals, several reducers and best values, against a model that keeps a plain list of steps."""

import itertools
import json
import math
import shutil
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import stores
from support.processes import cli

import unilog
from unilog.journal import reader
from unilog.journal.summary import Summary

NAN = math.nan
RULES = {"reduce": {"tokens": "total", "norm": ["mean", "max", "total"]}, "best": {"val/acc": "max", "norm": "min"}}
STEP = st.tuples(
    st.lists(st.integers(0, 10**12), min_size=1, max_size=3),  # an amount for each micro-batch
    st.sampled_from([None, None, NAN, 0.25, 0.5, 0.75, 1.0]),  # a validation
)


def last_values(folder):
    cached = Summary.load(folder).last_values(folder)
    assert repr(sorted(cached.items())) == repr(sorted(Summary.scan(folder).last_values(folder).items()))
    return cached


def take(run, step, amounts, acc):
    for amount in amounts:
        run.log({"tokens": amount, "norm": amount}, step=step)
    if acc is not None:
        run.log({"acc": acc}, phase="val")


def assert_follows(folder, steps, every):
    history = unilog.read(folder)
    totals = list(enumerate(itertools.accumulate(sum(amounts) for amounts, _ in steps), 1))
    lowest = list(enumerate(itertools.accumulate((sum(one) / len(one) for one, _ in steps), min), 1))
    accs = [(step, acc) for step, (_, acc) in enumerate(steps, 1) if acc is not None]
    known = [(step, acc) for step, acc in accs if not math.isnan(acc)]
    bests = [(step, max(acc for at, acc in known if at <= step)) for step, _ in accs if known and known[0][0] <= step]
    assert history.scalars("tokens") == totals == history.scalars("norm/total")
    assert history.scalars("norm/max") == [(step, max(amounts)) for step, (amounts, _) in enumerate(steps, 1)]
    assert history.scalars("best/train/norm") == lowest
    for name, curve in {"tokens": totals, "best/train/norm": lowest}.items():
        thinned = history.scalars(name, every)
        assert set(thinned) <= set(curve) and thinned[-1] == curve[-1]
    assert history.scalars("best/val/acc", every) == bests
    assert history.best("val/acc") == max(known, key=lambda point: point[1], default=None)
    last = last_values(folder)
    assert (last["train/tokens"], last["best/train/norm"]) == (totals[-1][1], lowest[-1][1])
    assert last.get("best/val/acc") == (bests[-1][1] if bests else None)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.lists(STEP, min_size=1, max_size=6), st.integers(0, 5), st.booleans()), min_size=1, max_size=3
    ),
    st.sampled_from([2, 3, "epoch", "1h"]),
)
def test_totals_and_best_values_hold_across_resumes_rewinds_and_forks(monkeypatch, attempts, every):
    monkeypatch.setattr("unilog.journal.marks.SPACING", 600)
    root = tempfile.mkdtemp(dir=".")
    steps, states, fork = [], [], False
    for new_steps, back, forks_next in attempts:
        with unilog.start([], dir=root, fork=fork, **RULES) as run:
            if states:
                run.load_state_dict(states[-1])
            for amounts, acc in new_steps:
                steps.append((amounts, acc))
                take(run, len(steps), amounts, acc)
                if len(steps) % 4 == 0:
                    run.end_epoch()
                states.append(run.state_dict())
        assert_follows(run.dir, steps, every)
        kept = max(len(steps) - back, 1)
        steps, states, fork = steps[:kept], states[:kept], forks_next


def test_a_total_follows_a_rewind_of_single_series():
    options = {"id": "a", "reduce": {"*okens": "total"}, "best": {"loss": "min"}}
    with unilog.start(**options) as run:
        for loss in (5, 4, 1, 1):
            run.log({"tokens": 10, "other_tokens": 1, "loss": loss})
    with unilog.start(**options) as run:
        run.log({"tokens": 100, "loss": 3}, step=3)
    history = unilog.read(run.dir)
    assert history.scalars("tokens") == [(1, 10), (2, 20), (3, 120)] == stores.csv_scalars(run.dir)["train/tokens"]
    assert history.scalars("best/train/loss") == [(1, 5), (2, 4), (3, 3)]
    last = last_values(run.dir)
    assert (last["train/tokens"], last["train/other_tokens"], last["best/train/loss"]) == (120, 4, 3)


def test_a_long_fork_has_its_parents_total():
    with unilog.start([], reduce={"tokens": "total"}, best={"val_acc": "max"}) as run:
        run.log({"val_acc": 0.9})
        for _ in range(1_200):
            run.log({"tokens": 3})
        state = run.state_dict()
        run.log({"tokens": 3, "val_acc": 1.0})
    with unilog.start([]) as fork:
        fork.load_state_dict(state)
        fork.log({"tokens": 1, "val_acc": 0.5})
    shutil.rmtree(run.dir)
    last = last_values(fork.dir)
    assert (last["train/tokens"], last["best/val/acc"]) == (3_601, 0.9)


def test_a_rewind_costs_the_summary_only_the_journals_tail(monkeypatch):
    monkeypatch.setattr("unilog.journal.marks.SPACING", 2_000)
    options = {"id": "a", "reduce": {"tokens": "total"}}
    with unilog.start([], **options) as run:
        for step in range(1, 1_001):
            run.log({"tokens": 2})
            if step == 920:
                run.flush()
            if step == 950:
                state = run.state_dict()
    decoded = []
    decode = reader.decode
    monkeypatch.setattr(reader, "decode", lambda line: decoded.append(line) or decode(line))
    with unilog.start([], **options) as run:
        run.load_state_dict(state)
        run.log({"tokens": 5})
    assert len(decoded) < 300
    decoded.clear()
    assert Summary.load(run.dir).last_values(run.dir)["train/tokens"] == 1_905 and not decoded


def test_an_amount_that_is_nan_adds_nothing():
    with unilog.start(reduce={"tokens": "Total"}) as run:
        for amount in (1, NAN, 2, NAN):
            run.log({"tokens": amount})
    assert unilog.read(run.dir).scalars("tokens", every=2) == [(2, 1), (4, 3)]
    assert last_values(run.dir)["train/tokens"] == 3


def test_each_reducer_has_its_own_windows_and_epochs():
    with unilog.start(reduce={"Grad_*": ("mean", "MAX", "max", "min")}) as run:
        for value in (1, 9, 2, 4):
            run.log({"grad_norm": value, "grad_norm/min": 7})
        run.end_epoch()
    history = unilog.read(run.dir)
    assert history.scalars("grad_norm", 2) == [(2, 5), (4, 3)]
    assert history.scalars("grad_norm/max", 2) == [(2, 9), (4, 4)]
    assert history.scalars("train_epoch/grad_norm/max") == [(4, 9)]
    assert history.scalars("grad_norm/min", 4) == [(4, 7)] and history.scalars("grad_norm/min_2", 4) == [(4, 1)]


def test_totals_and_best_values_need_no_reducer_or_type_of_line_of_their_own():
    with unilog.start(**RULES) as run:
        take(run, 1, [1], 0.5)
    lines = [json.loads(line) for line in (run.dir / "journal.jsonl").read_text().splitlines()]
    assert {line["reduce"] for line in lines if line["t"] == "series"} <= {"mean", "sum", "min", "max", "last"}
    assert {line["t"] for line in lines} <= {"start", "series", "scalars", "names", "packed", "flush", "end", "hparams"}


@pytest.mark.parametrize("name", ["val/acc", "val_acc", "VAL_ACC", "eval_acc", "Acc/val", "val_*", " valid/acc", "acc"])
def test_best_takes_a_name_as_users_write_it(name, warnings):
    with unilog.start(best={name: "Max"}) as run:
        for acc in (0.5, 0.75, 0.25):
            run.log({"loss": 1.0, "val_acc": acc})
    history = unilog.read(run.dir)
    assert [name for name in history.names if name.startswith("best/")] == ["best/val/acc"]
    assert history.scalars("best/val/acc") == [(1, 0.5), (2, 0.75), (3, 0.75)] and not warnings()
    assert history.best("eval_acc") == (2, 0.75) and history.best("acc", "min") == (3, 0.25)


def test_a_best_value_that_is_asked_for_later_covers_the_earlier_points():
    with unilog.start(id="a") as run:
        run.log({"loss": 1, "val_acc": 0.9})
    with unilog.start(id="a", best={"val/acc": "max"}) as run:
        run.log({"loss": 1, "val_acc": 0.5})
    assert stores.csv_scalars(run.dir)["best/val/acc"] == [(2, 0.9)] and last_values(run.dir)["best/val/acc"] == 0.9


def test_the_best_of_an_earlier_checkpoint_becomes_the_last_value():
    with unilog.start(best={"val/acc": "max"}) as run:
        for acc in (0.5, 0.25, 0.25):
            run.log({"loss": 1, "val_acc": acc})
        run.flush()
        for step, acc in {1: 0.125, 2: 0.75}.items():
            with run.evaluation(step=step):
                run.log({"val_acc": acc})
    assert unilog.read(run.dir).scalars("best/val/acc") == [(1, 0.5), (2, 0.5), (3, 0.5), (3, 0.75)]
    assert last_values(run.dir)["best/val/acc"] == 0.75


def test_epoch_values_have_a_best_too():
    with unilog.start(best={"train_epoch/loss": "min"}) as run:
        for epoch in ([4, 6], [0, 4], [3, 3]):
            for loss in epoch:
                run.log({"loss": loss})
            run.end_epoch()
    assert unilog.read(run.dir).scalars("best/train_epoch/loss") == [(2, 5), (4, 2), (6, 2)]
    assert last_values(run.dir)["best/train_epoch/loss"] == 2


def test_ls_shows_best_values_and_totals():
    with unilog.start(reduce={"tokens": "total"}, best={"val/acc": "max"}) as run:
        for acc in (0.875, 0.5):
            run.log({"tokens": 21, "val_acc": acc})
    header, row = cli("ls").stdout.splitlines()
    shown = dict(zip(header.split(), row.split(), strict=True))
    assert (shown["best/val/acc"], shown["val/acc"], shown["train/tokens"]) == ("0.875", "0.5", "42")


def test_a_best_value_of_nothing_is_reported(warnings):
    with unilog.start(best={"val/accuracy": "max"}) as run:
        run.log({"loss": 1, "val_acc": 0.5})
    assert warnings() == ["best= names 'val/accuracy', but the run has no such series. Did you mean 'val/acc'?"]
    with pytest.raises(ValueError, match="Give mode="):
        unilog.read(run.dir).best("val/acc")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduce": {"a": "avg"}}, "mean, sum, min, max, last, total"),
        ({"reduce": {"a": ["mean", "p95"]}}, "'p95'.*total"),
        ({"reduce": {"a": []}}, "total"),
        ({"best": {"a": "highest"}}, "min, max"),
        ({"best": "val/acc"}, "maps names"),
    ],
)
def test_unknown_reducers_and_modes_raise_at_the_start(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        unilog.start(**options)


@settings(max_examples=12)
@given(
    st.lists(st.dictionaries(st.integers(1, 6), st.integers(1, 99), min_size=1), min_size=2, max_size=4), st.booleans()
)
def test_a_total_that_several_writers_add_to_is_their_sum_up_to_each_step(writers, meanwhile):
    def add_guests():
        for amounts in writers[1:]:
            with unilog.join(run.dir) as guest:
                for step, amount in sorted(amounts.items()):
                    guest.log({"frames": amount}, step=step)

    with unilog.start("csv", dir=tempfile.mkdtemp(dir="."), reduce={"frames": "total"}, capture=()) as run:
        for step in range(1, 7):
            run.log({"loss": 1.0, "frames": writers[0].get(step, 0)})
        if meanwhile:
            run.state_dict()
            add_guests()
    if not meanwhile:
        add_guests()
    totals = list(enumerate(itertools.accumulate(sum(one.get(step, 0) for one in writers) for step in range(1, 7)), 1))
    assert unilog.read(run.dir).scalars("frames") == totals and last_values(run.dir)["train/frames"] == totals[-1][1]
    if meanwhile:
        assert dict(stores.csv_scalars(run.dir)["train/frames"]) == dict(totals)


def test_an_amount_for_a_step_long_past_counts_from_the_earliest_step_that_is_remembered(monkeypatch):
    monkeypatch.setattr("unilog.journal.curves.running._REMEMBERED", 2)
    with unilog.start([], reduce={"frames": "total"}) as run:
        for _ in range(5):
            run.log({"frames": 1})
        run.log({"frames": 10}, step=1)
    assert unilog.read(run.dir).scalars("frames") == [(1, 1), (2, 2), (3, 13), (4, 14), (5, 15)]
