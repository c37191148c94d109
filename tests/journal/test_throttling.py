import csv
import itertools
import math
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import sync

import unilog
from unilog.journal.curves.accumulator import Accumulator
from unilog.journal.curves.cadence import Cadence
from unilog.journal.curves.records import Outbox
from unilog.journal.curves.throttle import Throttle
from unilog.testing import Memory
from unilog.util.cadences import Cadences


def train(*backends, epochs=2, steps=7, each=None):
    with unilog.start(backends, hparams={"a": 1}) as run:
        for _ in range(epochs):
            for _ in range(steps):
                run.log({"loss": run.step + 1, "acc": 0.5})
                if each:
                    each(run)
            run.log({"loss": 100}, phase="val")
            run.end_epoch()


def test_each_backend_has_its_own_windows_which_epochs_do_not_cut():
    train(fine := Memory(), coarse := Memory(every=5), per_epoch := Memory(every="epoch"))
    assert fine.scalars("train/loss") == [(step, step) for step in range(1, 15)]
    assert coarse.scalars("train/loss") == [(5, 3), (10, 8), (14, 12.5)]
    assert per_epoch.scalars("train/loss") == [(7, 4), (14, 11)]
    for memory in (fine, coarse, per_epoch):
        assert memory.scalars("val/loss") == [(7, 100), (14, 100)]
        assert memory.scalars("train_epoch/loss") == [(7, 4), (14, 11)]
        assert memory.values("hparams")[0][1].values == {"a": 1}


def test_span_epoch_covers_the_epoch_so_far():
    train(memory := Memory(every=3, span="epoch"), steps=6)
    assert memory.scalars("train/loss") == [(3, 2), (6, 3.5), (9, 8), (12, 9.5)]


def test_a_timed_window_ends_with_the_first_step_that_late(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("unilog.recording.recorder._now", lambda: clock[0])
    train(memory := Memory(every="5s"), epochs=1, steps=10, each=lambda run: clock.__setitem__(0, run.step * 2.0))
    assert memory.scalars("train/loss") == [(4, 2.5), (7, 6), (10, 9)]


def test_windows_follow_explicit_steps_that_skip_the_boundary():
    with unilog.start(memory := Memory(every=100)) as run:
        for step in range(30, 300, 30):
            run.log({"x": step}, step=step)
    assert memory.scalars("train/x") == [(90, 60), (180, 150), (270, 240)]


def test_auto_keeps_the_start_and_then_bounds_the_rate_and_the_total():
    cadence = Cadence.of("auto")
    ends = [step for step in range(1, 11_001) if cadence.ends_with(step, step / 1_000)]
    assert ends[:1_000] == list(range(1, 1_001))
    assert 90 <= len(ends) - 1_000 <= 100
    slow = Cadence.of("auto")
    assert sum(slow.ends_with(step, step) for step in range(1, 1_000_001)) < 50_000


def throttled(series, steps, seconds, declared=None, placed=None, extra=lambda step: []):
    """The records that `auto` gives for steps of `seconds`, in which each series' value is the step."""
    names = [f"train/{number}" for number in range(series)]
    lines = [{"t": "series", "name": name, "role": "train", "reduce": "mean", **(declared or {})} for name in names]
    for step in range(1, steps + 1):
        place = {"step": step, "epoch": 0, "time": 1e9 + step * seconds}
        lines.append({"t": "scalars", **place, "values": dict.fromkeys(names, float(step)), **(placed or {})})
        lines += [place | line for line in extra(step)]
    throttle, outbox = Throttle.of(Cadences("auto")), Outbox(Cadences("auto"), load=None)
    for offset, line in enumerate([*lines, {"t": "end", **place}]):
        throttle.feed(line)
        outbox.add(throttle, offset)
    return outbox.take()


def steps_of(records, name="train/0"):
    return [record.step for record in records if name in record.values]


@pytest.mark.parametrize("how", [{}, {"declared": {"repeats": "kept"}}, {"placed": {"at": 500}}], ids=str)
def test_auto_gives_many_series_longer_windows_that_cover_every_step(how):
    records = throttled(1_000, 100, 1 / 8, **how)
    ends = steps_of(records)
    assert ends[:20] == list(range(1, 21)) and ends[-1] == 100
    assert {later - earlier for earlier, later in itertools.pairwise(ends[25:-1])} == {8}
    assert steps_of(records, "train/999") == ends
    means = [record.values["train/0"].value for record in records if "train/0" in record.values]
    assert means == [(earlier + 1 + later) / 2 for earlier, later in itertools.pairwise([0, *ends])]


@pytest.mark.parametrize(("series", "steps", "seconds"), [(19, 1_000, 0), (1_000, 50, 1)])
def test_auto_sends_every_step_of_few_series_or_of_slow_steps(series, steps, seconds):
    assert steps_of(throttled(series, steps, seconds)) == list(range(1, steps + 1))


def test_auto_recovers_from_many_flushes_and_from_a_clock_that_is_set_back():
    flushed = throttled(1_000, 100, 1 / 8, extra=lambda step: [{"t": "flush"}] * (step <= 60))
    assert steps_of(flushed)[:60] == list(range(1, 61)) and steps_of(flushed)[60] <= 69
    cadence = Cadence.of("auto")
    assert cadence.ends_with(1, 5_000)
    cadence.count(21_000)
    assert [cadence.ends_with(2, 0), cadence.ends_with(3, 0.5), cadence.ends_with(4, 1.5)] == [False, False, True]


def test_many_series_are_thinned_alike_live_in_a_sync_and_when_read():
    with unilog.start(live := Memory(every="auto")) as run:
        for step in range(40):
            run.log({f"x{number}": step for number in range(1_000)})
    read = unilog.read(run.dir).scalars("x7", every="auto")
    assert 20 <= len(read) < 40 and live.scalars("train/x7") == read
    assert sync([run.dir], to=["csv"], every="auto", timeout=30)
    with open(run.dir / "csv" / "metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["name"] == "train/x7"]
    assert [(int(row["step"]), float(row["value"])) for row in rows] == read


def test_media_every_sends_the_latest_of_each_window():
    log_image = lambda run: run.step % 2 and run.log({"x": unilog.Image(np.full((1, 1), 100 + run.step, np.uint8))})  # noqa: E731
    train(memory := Memory(media_every=6), each=log_image)
    assert [(step, image.to_pil().getpixel((0, 0))) for step, image in memory.values("train/x")] == [
        (5, 105), (11, 111), (13, 113),
    ]  # fmt: skip


def test_include_and_exclude():
    train(only := Memory(include="val_loss"), without := Memory(include=["*loss"], exclude="train/*"))
    names = [{name for record in memory.records for name in record.values} for memory in (only, without)]
    assert names == [{"hparams", "val/loss"}, {"hparams", "val/loss", "train_epoch/loss"}]


def test_flush_sends_the_partial_window_and_the_next_one_ends_as_before():
    with unilog.start(memory := Memory(every=10)) as run:
        for step in range(1, 11):
            run.log({"x": step})
            if step == 4:
                run.flush()
                assert memory.scalars("train/x") == [(4, 2.5)]
    assert memory.scalars("train/x") == [(4, 2.5), (10, 7.5)]


@pytest.mark.parametrize(("span", "second"), [("window", 1500.5), ("epoch", 1000.5)])
def test_subscribers_get_windows_off_the_training_thread(span, second):
    seen = []
    with unilog.start([]) as run:
        run.subscribe(lambda r: seen.append((r.step, r.values["train/loss"].value, threading.get_ident())), span=span)
        for step in range(1, 2_334):
            run.log({"loss": step})
    assert [row[:2] for row in seen[:2]] == [(1000, 500.5), (2000, second)]
    assert seen[2][0] == 2_333 and threading.get_ident() not in {row[2] for row in seen}


def test_a_failing_subscriber_gives_one_warning(warnings):
    with unilog.start([]) as run:
        run.subscribe(lambda record: 1 / 0, every=1)
        for _ in range(5):
            run.log({"x": 1})
    assert len(warnings()) == 1 and "ZeroDivisionError" in warnings()[0]


VALUES = st.one_of(st.floats(-1e6, 1e6), st.sampled_from([math.nan, math.inf]))
ROWS = st.lists(st.tuples(VALUES, st.integers(1, 64)), min_size=1, max_size=600)


@given(ROWS, st.sampled_from(["mean", "sum", "min", "max", "last"]), st.integers(1, 300))
def test_merging_in_any_grouping_equals_the_definition(rows, reducer, size):
    whole, reducers = Accumulator(), {"x": reducer}
    for start in range(0, len(rows), size):
        part = Accumulator()
        for value, weight in rows[start : start + size]:
            part.add({"x": value}, weight)
        whole.merge(part)
    result, finite = whole.result(reducers), [row for row in rows if math.isfinite(row[0])]
    if not finite:
        assert not math.isfinite(result["x"]) and len(result) == 1
        return
    values, weights = zip(*finite, strict=True)
    expected = {"mean": np.average(values, weights=weights), "sum": math.fsum(values), "last": values[-1]}
    expected |= {"min": min(values), "max": max(values)}
    assert result["x"] == pytest.approx(expected[reducer], abs=1e-5)
    assert result.get("nonfinite/x", 0) == len(rows) - len(finite)


@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.integers(1, 9), st.booleans()), min_size=1), st.integers(1, 7))
def test_any_cadence_gives_the_weighted_means_of_its_windows(steps, every):
    with unilog.start([]) as run:
        for value, weight, ends_epoch in steps:
            run.log({"x": value}, weight=weight)
            if ends_epoch:
                run.end_epoch()
    windows = [steps[start : start + every] for start in range(0, len(steps), every)]
    means = [np.average([row[0] for row in rows], weights=[row[1] for row in rows]) for rows in windows]
    curve = unilog.read(run.dir).scalars("x", every)
    assert [step for step, _ in curve] == [min((n + 1) * every, len(steps)) for n in range(len(windows))]
    assert [value for _, value in curve] == pytest.approx(means, abs=1e-9)


@pytest.mark.parametrize("every", [1, 4, "epoch", "auto"])
def test_a_value_with_an_earlier_step_stays_on_it(every):
    with unilog.start(memory := Memory(every=every)) as run:
        for epoch in (1, 2, 3):
            for _ in range(8):
                run.log({"loss": 1})
            run.end_epoch()
            run.log({"acc": epoch}, step=epoch)
    assert memory.scalars("train/acc") == [(1, 1), (2, 2), (3, 3)]


def test_span_epoch_does_not_hide_a_window_of_nans():
    with unilog.start(memory := Memory(every=2, span="epoch")) as run:
        for value in (1, 3, math.nan, math.nan):
            run.log({"loss": value})
    assert (memory.scalars("train/loss")[1], memory.scalars("nonfinite/train/loss")) == ((4, 2), [(4, 2)])


@pytest.mark.parametrize("stride", [1, 5])
def test_media_logged_before_their_steps_number_are_throttled_too(stride):
    with unilog.start(memory := Memory(media_every=10)) as run:
        for step in range(stride, 31, stride):
            run.log({"h": unilog.Histogram([step])}, step=step)
            run.log({"loss": 1}, step=step)
    assert [step for step, _ in memory.values("train/h")] == [10, 20, 30]


def test_a_glob_on_series_sees_the_phase():
    with unilog.start(memory := Memory(exclude="val*")) as run:
        run.log({"value_loss": 1, "val_loss": 2})
    assert list(memory.records[0].values) == ["train/value_loss"]
