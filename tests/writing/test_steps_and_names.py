import threading
import time

import numpy as np
import pytest

import unilog
from unilog.testing import Memory


def logged(*calls, **options):
    with unilog.start([], **options) as run:
        for values, arguments in (call if isinstance(call, tuple) else (call, {}) for call in calls):
            run.log(values, **arguments)
    history = unilog.read(run.dir)
    return {name: history.scalars(name) for name in history.contents.curves() if not name.startswith("perf/")}


def test_a_training_call_with_a_number_is_the_next_step():
    with unilog.start([]) as run:
        run.log({"note": "before"})
        run.log({"loss": 1})
        run.log({"note": "after"})
        run.log({"loss": 5}, phase="val")
        run.log({"val_acc": 0.5})
        run.log({"nothing": None})
        assert run.step == 1
        run.log({"loss": 2})
    history = unilog.read(run.dir)
    assert history.scalars("train/loss") == [(1, 1), (2, 2)]
    assert history.scalars("val/loss") == [(1, 5)]
    assert history.scalars("val/acc") == [(1, 0.5)]
    assert [(step, value.text) for step, value in history.media("note")] == [(0, "before"), (1, "after")]


def test_values_of_one_name_and_step_merge_by_weight():
    calls = [({"loss": 1}, {"step": 7, "weight": 3}), ({"loss": 6}, {"step": 7, "weight": 2}), {"loss": 9}]
    assert logged(*calls) == {"train/loss": [(7, 3), (8, 9)]}


def test_a_validation_pass_is_one_point():
    batches = [({"loss": loss}, {"phase": "val", "weight": size}) for loss, size in ((1, 30), (5, 10))]
    assert logged({"loss": 0}, *batches)["val/loss"] == [(1, 2)]


def test_reducers_are_chosen_by_glob_with_or_without_the_phase():
    names = ("tokens", "gpu_peak_mb", "low", "lr", "mean")
    calls = [(dict.fromkeys(names, value), {"step": 1}) for value in (3, 8, 1, 4)]
    curves = logged(*calls, reduce={"tokens": "sum", "*peak*": "MAX", "train/low": "min"})
    assert [curves[f"train/{name}"] for name in names] == [[(1, value)] for value in (16, 8, 1, 4, 4)]


@pytest.mark.parametrize(
    ("key", "phase", "series"),
    [
        ("loss", "train", "train/loss"),
        ("train_loss", "train", "train/loss"),
        ("train/loss", "train", "train/loss"),
        ("val_loss", "train", "val/loss"),
        ("Val_loss", "train", "val/loss"),
        ("eval/loss", "train", "val/loss"),
        ("test_acc", "train", "test/acc"),
        ("valid_tokens", "train", "train/valid_tokens"),
        ("value", "train", "train/value"),
        ("validation_loss", "val", "val/loss"),
        ("valid/loss", "Validation", "val/loss"),
        ("train_loss", "val", "val/train_loss"),
        ("val_loss", None, "val_loss"),
        ("score", "probe", "probe/score"),
    ],
)
def test_names(key, phase, series):
    assert list(logged(({key: 1}, {"phase": phase}))) == [series]


def test_two_keys_are_never_merged(warnings):
    assert logged({"loss": 1}, {"train_loss": 2}) == {"train/loss": [(1, 1)], "train/train_loss": [(2, 2)]}
    assert len(warnings()) == 1
    assert logged({"a/b": 1, "a": {"b": 2}}) == {"train/a/b": [(1, 1)], "train/a/b_": [(1, 2)]}


def test_a_composite_loss_gives_a_curve_for_each_term():
    curves = logged({"loss": {"total": 3, "a": 1, "b": 2}})
    assert curves == {"train/loss/total": [(1, 3)], "train/loss/a": [(1, 1)], "train/loss/b": [(1, 2)]}


def test_phase_none_acts_like_training():
    assert logged(({"x": 1}, {"phase": None}), ({"val_x": 2}, {"phase": None})) == {"x": [(1, 1)], "val_x": [(2, 2)]}


def test_epoch_means_are_weighted_and_lie_on_the_last_step():
    with unilog.start([]) as run:
        for offset in (0, 10):
            run.log({"loss": offset + 1}, weight=3)
            run.log({"loss": offset + 5}, weight=1)
            run.end_epoch()
        assert run.epoch == 2
    history = unilog.read(run.dir)
    assert history.scalars("train_epoch/loss") == [(2, 2), (4, 12)]
    assert history.scalars("epoch") == [(2, 1), (4, 2)]


def test_points_carry_the_time_of_the_call():
    with unilog.start(memory := Memory()) as run:
        before = time.time()
        run.log({"loss": 1})
        after = time.time()
        time.sleep(0.3)
    assert before <= memory.records[0].time <= after


def test_calls_from_many_threads_each_get_a_step():
    with unilog.start([]) as run:
        threads = [threading.Thread(target=lambda: [run.log({"x": 1}) for _ in range(2_000)]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert unilog.read(run.dir).scalars("x") == [(step, 1) for step in range(1, 8_001)]


def test_runs_in_one_process_stay_apart():
    with unilog.start([]) as first, unilog.start([]) as second:
        first.log({"x": 1})
        second.log({"x": 2})
    assert [unilog.read(run.dir).scalars("x") for run in (first, second)] == [[(1, 1)], [(1, 2)]]


def test_validation_batches_are_a_curve_of_their_own_on_request():
    with unilog.start([], val_batches=True) as run:
        for epoch in range(2):
            run.log({"loss": 0})
            for value in (1, 2, 6):
                run.log({"loss": value + epoch}, phase="val")
            run.end_epoch()
    history = unilog.read(run.dir)
    assert history.scalars("val_batch/loss") == list(enumerate([1, 2, 6, 2, 3, 7], 1))
    assert history.scalars("val/loss") == [(1, 3), (2, 4)]


def test_speed_is_steps_and_samples_over_training_time(monkeypatch):
    clock = [1_000.0]
    monkeypatch.setattr("unilog.recording.recorder._now", lambda: clock[0])
    with unilog.start([]) as run:
        for step in range(40):
            clock[0] += 0.125
            run.log({"loss": 1}, weight=16)
            if step == 20:
                clock[0] += 60
                run.log({"loss": 1}, phase="val")
    history = unilog.read(run.dir)
    assert {value for _, value in history.scalars("perf/steps_per_second")} == {8}
    assert {value for _, value in history.scalars("perf/samples_per_second")} == {128}


def test_an_epoch_number_beside_validation_results_is_no_step():
    assert logged({"loss": 1}, {"epoch": 1, "val_loss": 2})["val/loss"] == [(1, 2)]


@pytest.mark.parametrize(
    ("key", "series"),
    [("valid/loss", "val/loss"), ("Validation/loss", "val/loss"), ("Loss/val", "val/Loss"), ("a/b/Test", "test/a/b")],
)
def test_usual_spellings_of_a_phase_are_no_training_steps_and_the_key_still_finds_them(key, series):
    with unilog.start([]) as run:
        run.log({"Loss/train": 1})
        run.log({key: 2})
    history = unilog.read(run.dir)
    assert (history.step, history.names) == (1, sorted(["train/Loss", series]))
    assert history.scalars(f"train/{key}") == history.scalars(key) == [(1, 2)]


def test_a_continued_run_keeps_the_names_that_it_has():
    with unilog.start([], id="a") as run:
        run.log({"Loss/old": 1})
    journal = run.dir / "journal.jsonl"
    journal.write_text(journal.read_text().replace("Loss/old", "Loss/val"))
    (run.dir / "summary.json").unlink()
    with unilog.start([], id="a") as run:
        run.log({"loss": 0, "Loss/val": 2})
    assert unilog.read("a").scalars("train/Loss/val") == [(1, 1), (2, 2)] and "val/Loss" not in unilog.read("a").names


def test_a_step_is_any_whole_number_and_a_list_keeps_all_its_pictures(warnings):
    with unilog.start([]) as run:
        for step in (np.float32(1), np.int8(2), np.array(3.0), 4.5, "5"):
            run.log({"x": 1}, step=step)
        run.log({"samples": [unilog.Image(np.eye(size)) for size in (2, 3)]})
    history = unilog.read(run.dir)
    assert [step for step, _ in history.scalars("x")] == [1, 2, 3] and "whole number" in warnings()[0]
    assert [history.media(f"samples/{index}")[0][1].width for index in (0, 1)] == [2, 3]
