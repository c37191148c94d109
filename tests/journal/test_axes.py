"""``x=`` puts a series' value, or the time, in place of the step."""

import itertools
import math
import time
from pathlib import Path

import pytest
from support import stores

import unilog
from unilog.backends import CSV, MLflow, Rerun, TensorBoard, WandB
from unilog.compat import SummaryWriter
from unilog.journal.calls import TRAIN, Call
from unilog.journal.curves.records import RecordReader
from unilog.journal.curves.throttle import Throttle
from unilog.journal.marks import sealed, unsealed
from unilog.journal.reader import Reader
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.testing import Memory
from unilog.util.cadences import Cadences
from unilog.util.notices import Notices
from unilog.writing.appender import Appender
from unilog.writing.rules import Rules

LOSS = [(300, 1.5), (1000, 3.5)]
ACC = [(0, 0.0), (600, 0.5)]


def train(backends):
    with unilog.start(backends, reduce={"tokens": "total"}, hparams={"lr": 1}) as run:
        run.log({"acc": 0.0}, phase="val")
        for step in range(1, 5):
            run.log({"loss": step, "tokens": 100 * step})
            if step == 3:
                run.log({"acc": 0.5}, phase="val")
    return run


@pytest.mark.parametrize("x", ["tokens", "train/tokens", " Tokens", "train_tokens"])
def test_every_series_lies_on_the_axis(x, warnings):
    run = train([memory := Memory(x=x, every=2, exclude="*tokens")])
    history = unilog.read(run.dir)
    assert memory.scalars("train/loss") == LOSS == history.scalars("loss", 2, x=x)
    assert memory.scalars("val/acc") == ACC == history.scalars("val/acc", x=x)
    assert history.scalars("loss", 2) == [(2, 1.5), (4, 3.5)] == history.scalars("loss", 2, x="step")
    assert not warnings()


def test_the_trackers_take_the_axis_as_their_step(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    settings = {"x": "tokens", "every": 2}
    trackers = [MLflow(tracking_uri=uri, process=False, **settings), WandB(mode="offline", **settings)]
    run = train([CSV(**settings), TensorBoard(**settings), Rerun(**settings), *trackers])
    for read in (
        stores.csv_scalars,
        stores.tensorboard_scalars,
        stores.rerun_scalars,
        lambda _: stores.mlflow_scalars(uri),
    ):
        found = read(run.dir)
        assert (found["train/loss"], found["val/acc"]) == (LOSS, ACC)
    rows = stores.wandb_rows(run.dir)
    assert [(row["tokens"], row["train/loss"]) for row in rows if "train/loss" in row] == LOSS
    assert [(row["step"], row["tokens"]) for row in rows if "val/acc" in row] == [(0, 0), (3, 600)]
    metrics = [record.metric for record in stores.wandb_records(run.dir)]
    assert [metric.step_metric for metric in metrics if metric.glob_name == "*"] == ["tokens"]


def test_late_values_and_media_lie_where_their_step_does():
    with unilog.start([memory := Memory(x="seen", every=10)], val_batches=True) as run:
        for step in range(1, 4):
            run.log({"seen": 1.5 * step, "note": "hello"})
        with run.evaluation(step=2):
            run.log({"acc": 0.5}, phase="val")
    assert memory.scalars("val/acc") == [(3, 0.5)] and memory.scalars("val_batch/acc") == [(1, 0.5)]
    notes = [record.x for record in memory.records if "train/note" in record.values]
    assert [(x.step, x.value) for x in notes] == [(1, 1.5), (2, 3), (3, 4.5)]


@pytest.mark.parametrize(
    ("values", "places", "warning"),
    [
        ([None, None, None], [1, 2, 3], "no value by step 1"),
        ([30, 10, 20], [30, 30, 30], "falls from 30 to 10 at step 2"),
        ([1, 1e30, 1e31], [1, 2**63 - 1, 2**63 - 1], "another unit"),
    ],
)
def test_an_axis_that_is_missing_or_falls_warns_once_and_loses_nothing(values, places, warning, warnings):
    with unilog.start([memory := Memory(x="tokens"), CSV(x="tokens")]) as run:
        for loss, value in enumerate(values):
            run.log({"loss": loss} if value is None else {"loss": loss, "tokens": value})
    assert memory.scalars("train/loss") == list(zip(places, range(3), strict=True))
    (message,) = [one for one in warnings() if one.startswith("x='tokens'")]
    assert warning in message


@pytest.mark.parametrize(
    ("values", "places"),
    [
        ([10, None, 30], [10, 20, 30]),
        ([10, math.inf, 30], [10, 20, 30]),
        ([None, None, 30, None, 70, None], [10, 20, 30, 50, 70, 70]),
    ],
)
def test_steps_between_two_values_of_an_axis_lie_between_them(values, places, warnings):
    with unilog.start([memory := Memory(x="tokens")]) as run:
        for loss, value in enumerate(values):
            run.log({"loss": loss} if value is None else {"loss": loss, "tokens": value})
            run.log({"acc": loss, "note": "hello"}, phase="val")
            run.flush()
    history = unilog.read(run.dir)
    for name in ("train/loss", "val/acc"):
        assert memory.scalars(name) == list(zip(places, itertools.count())) == history.scalars(name, x="tokens")
    assert [record.step for record in memory.records if "val/note" in record.values] == places
    assert not [one for one in warnings() if one.startswith("x=")]


def test_thousands_of_steps_wait_for_the_axis_and_each_arrives_once():
    with unilog.start(CSV(x="tokens")) as run:
        for step in range(1, 3_001):
            run.log({"loss": step} | ({} if step % 1_500 else {"tokens": 10 * step}))
    assert stores.csv_scalars(run.dir)["train/loss"] == [(10 * step, step) for step in range(1, 3_001)]
    batches = RecordReader(run.dir, Cadences(x="tokens"), [], Notices()).batches(2**40, flush=False)
    positions = [record.position for records in batches for record in records]
    assert positions == sorted(set(positions))


def test_points_that_have_gone_out_on_their_steps_are_not_joined_by_points_on_the_axis(monkeypatch, warnings):
    monkeypatch.setattr("unilog.journal.curves.axes._MOST_WAITING", 2)
    with unilog.start([memory := Memory(x="tokens")]) as run:
        for step in range(1, 7):
            run.log({"loss": step} | ({"tokens": 100 * step} if step > 4 else {}))
    assert [step for step, _ in memory.scalars("train/loss")] == [1, 2, 3, 4, 5, 6] and "no value" in warnings()[0]
    assert [x for x, _ in unilog.read(run.dir).scalars("loss", x="tokens")] == [100, 200, 300, 400, 500, 600]


def test_the_axis_follows_a_rewind():
    options = {"id": "a", "reduce": {"tokens": "total"}}
    with unilog.start([CSV(x="tokens")], **options) as run:
        run.log({"loss": 1, "tokens": 10})
        state = run.state_dict()
        run.log({"loss": 2, "tokens": 500})
    with unilog.start([CSV(x="tokens")], **options) as run:
        run.load_state_dict(state)
        run.log({"loss": 3, "tokens": 20})
    assert stores.csv_scalars(run.dir)["train/loss"] == [(10, 1), (30, 3)]


def test_epochs_are_an_axis(warnings):
    with unilog.start([memory := Memory(x="epoch", every="epoch")]) as run:
        for loss in range(4):
            run.log({"loss": loss})
            if loss % 2:
                run.log({"val_loss": loss})
                run.end_epoch()
    assert (memory.scalars("train/loss"), memory.scalars("val/loss")) == ([(1, 0.5), (2, 2.5)], [(1, 1), (2, 3)])
    assert not warnings()


def test_time_leaves_out_gaps_and_what_was_taken_back(monkeypatch):
    now = [time.time()]
    monkeypatch.setattr("time.time", lambda: now[0])
    monkeypatch.setattr("unilog.recording.recorder._now", time.time)

    def attempt(steps, state=None, **options):
        now[0] += 1_000
        states = []
        with unilog.start([], **options) as run:
            if state:
                run.load_state_dict(state)
            for _ in range(steps):
                now[0] += 10
                run.log({"loss": 1})
                states.append(run.state_dict())
        return [x for x, _ in unilog.read(run.dir).scalars("loss", x="time")], states

    assert attempt(2, id="a")[0] == pytest.approx([10, 20])
    times, states = attempt(3, id="a")
    assert times == pytest.approx([10, 20, 30, 40, 50])
    times, states = attempt(3, states[0], id="a")
    assert times == pytest.approx([10, 20, 30, 40, 50, 60])
    assert attempt(1, states[0], fork=True)[0] == pytest.approx([10, 20, 30, 40, 50])


@pytest.mark.parametrize("x", ["tokens", "time"])
def test_a_throttle_can_be_saved_and_restored_at_any_line(x):
    lines = list(Reader(train([]).dir))
    whole, restored = Throttle.of(Cadences(3, x=x)), Throttle.of(Cadences(3, x=x))
    wanted, found = [], []
    for _, entry in lines:
        whole.feed(entry)
        wanted += whole.take_due()
        restored = unsealed(Throttle, sealed(Throttle, restored))
        restored.feed(entry)
        found += restored.take_due()
    assert found == wanted and len(found) > 3 and restored.axes.x.values == whole.axes.x.values


def test_steps_that_are_taken_as_given_have_axes_and_best_values():
    with SummaryWriter(backends=[memory := Memory(x="seen")], best={"acc": "max"}, reduce={"seen": "total"}) as writer:
        for step, acc in enumerate([0.5, 0.75, 0.25]):
            writer.add_scalar("acc", acc, step)
            writer.add_scalar("seen", 10, step)
    assert memory.scalars("best/acc") == [(10, 0.5), (20, 0.75), (30, 0.75)]
    assert Summary.load(writer.run.dir).last_values(writer.run.dir)["best/acc"] == 0.75


def test_series_with_an_axis_of_their_own_lie_on_it_and_the_others_on_the_backends():
    writer = Writer(Path("run"), Notices())
    start = {"t": "start", "format": 2, "id": "a", "project": "p", "name": "a", "tags": {}, "host": "", "backends": []}
    writer.append([start | {"step": 0, "epoch": 0, "time": 0.0}])
    rules = Rules(best={"val/acc": "max"}, axes={"eval/*": "size", "val/plain": "step"})
    appender = Appender(writer, rules, Notices())
    for step, size in enumerate((30.0, 10.0, 20.0), 1):
        numbers = {"loss": 1.0, "tokens": 100.0 * step, "size": size, "val_acc": step / 4, "val_plain": 1.0}
        appender.write([Call(step, step, 0, 0.0, TRAIN, 1, numbers)])
    writer.close()
    records = [
        one
        for batch in RecordReader(Path("run"), Cadences(x="tokens"), [], Notices()).batches(2**40, True)
        for one in batch
    ]
    history = unilog.read("run")
    for name, places in {"train/loss": [100, 200, 300], "val/acc": [30, 10, 20], "val/plain": [1, 2, 3]}.items():
        assert [record.step for record in records if name in record.values] == places
    assert history.scalars("best/val/acc") == history.scalars("val/acc") == [(30, 0.25), (10, 0.5), (20, 0.75)]
    assert [x for x, _ in history.scalars("val/acc", x="step")] == [x for x, _ in history.scalars("loss")] == [1, 2, 3]
