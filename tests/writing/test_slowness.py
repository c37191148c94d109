"""Slow media, quiet steps and late values: none holds up, splits or loses another value."""

import os
import signal
import threading

import numpy as np
import PIL.Image
import pytest
from support import stores
from support.processes import only_run, script, until

import unilog
from unilog.journal.calls import TRAIN, Call
from unilog.journal.entries import decode
from unilog.testing import Memory
from unilog.writing.speed import QuietWatch


@pytest.fixture
def encoding(monkeypatch):
    """No picture is encoded until this is set."""
    released, save = threading.Event(), PIL.Image.Image.save
    monkeypatch.setattr(PIL.Image.Image, "save", lambda *args, **kwargs: (released.wait(), save(*args, **kwargs))[1])
    yield released
    released.set()


def test_scalars_pass_a_slow_picture_which_then_arrives_on_its_own_step(encoding):
    with unilog.start(memory := Memory()) as run:
        for step in range(1, 11):
            run.log({"x": step, "picture": unilog.Image(np.eye(step)) if step in (2, 3) else None})
        until(lambda: len(memory.scalars("train/x")) >= 9)
        assert memory.values("train/picture") == []
        encoding.set()
        run.flush()
        assert [(step, image.width) for step, image in memory.values("train/picture")] == [(2, 2), (3, 3)]
    assert memory.scalars("train/x") == [(step, step) for step in range(1, 11)] and unilog.read(run.dir).step == 10


def test_close_gives_a_picture_up_says_so_and_keeps_all_else(encoding, monkeypatch, warnings):
    monkeypatch.setattr("unilog.recording.collector._LEAST_PATIENCE", 0)
    with unilog.start(timeout=2) as run:
        run.log({"x": 1, "rollout": unilog.Image(np.eye(2))})
        run.log({"x": 2})
    assert stores.csv_scalars(run.dir)["train/x"] == [(1, 1), (2, 2)] and unilog.read(run.dir).status == "finished"
    assert "'rollout' at step 1" in warnings()[0] and "1 values in all" in warnings()[1]


def test_a_slow_picture_of_an_abandoned_step_does_not_outlive_the_rewind(encoding, monkeypatch):
    monkeypatch.setattr("unilog.recording.collector._LEAST_PATIENCE", 0)
    with unilog.start([], timeout=1.5) as run:
        run.log({"x": 1})
        state = run.state_dict()
        run.log({"x": 2, "picture": unilog.Image(np.eye(2))})
        run.load_state_dict(state)
        until(lambda: b'"rewind"' in (run.dir / "journal.jsonl").read_bytes())
        encoding.set()
    assert "train/picture" not in unilog.read(run.dir).names


def test_what_a_state_dict_covers_survives_kill_9():
    script(
        """
        import os, numpy, unilog
        run = unilog.start([])
        for step in range(1, 101):
            run.log({"x": step, "picture": unilog.Image(numpy.eye(4)) if step == 100 else None})
        run.state_dict()
        os.kill(os.getpid(), 9)
        """,
        code=-signal.SIGKILL,
    )
    assert len(unilog.read(only_run()).scalars("x")) == 100 and len(unilog.read(only_run()).media("picture")) == 1


def test_sigterm_during_close_lets_the_delivery_finish_and_then_ends_the_process():
    script(
        """
        import os, signal, time, unilog
        class Slow(unilog.backends.CSV):
            def close(self, status):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.5)
                open("closed", "w").write(status)
        with unilog.start(Slow()) as run:
            run.log({"x": 1})
        time.sleep(60)
        """,
        code=128 + signal.SIGTERM,
    )
    assert os.path.getsize("closed") == len("finished")


def test_a_rewind_reads_nothing_of_the_journal_on_the_way_to_it(monkeypatch):
    with unilog.start([]) as run:
        run.log({"x": 1})
        state = run.state_dict()
        run.log({"x": 2})
        run.state_dict()
        with monkeypatch.context() as patch:
            patch.setattr(
                "unilog.journal.reader.decode",
                lambda line: decode(line) if b'"start"' in line else pytest.fail("it was read"),
            )
            patch.setattr("unilog.journal.summary.Summary.load", None)
            run.load_state_dict(state)
            run.log({"x": 3})
            run.state_dict()
    assert unilog.read(run.dir).scalars("x") == [(1, 1), (2, 3)]


def test_a_quiet_step_is_sent_while_a_slow_validation_stays_one_point_and_no_window_is_cut(monkeypatch):
    monkeypatch.setattr("unilog.writing.speed._QUIET", 0.2)
    with unilog.start([memory := Memory(), timed := Memory(every="100ms"), coarse := Memory(every=4)]) as run:
        for value in (1, 2, 3):
            run.log({"loss": value})
        run.log({"loss": 1}, phase="val")
        until(lambda: len(memory.scalars("train/loss")) == 3 and timed.scalars("train/loss")[-1:] != [])
        until(lambda: timed.scalars("train/loss")[-1][0] == 3)
        run.log({"loss": 3}, phase="val")
        run.log({"loss": 4})
    assert (memory.scalars("val/loss"), len(memory.scalars("train/loss"))) == ([(3, 2)], 4)
    assert coarse.scalars("train/loss") == [(4, 2.5)]


@pytest.mark.parametrize(
    ("steps", "explicit", "seconds"), [([1], False, 3), ([1], True, 60), ([1, 1, 2], True, 60), ([1, 1, 2, 2], True, 3)]
)
def test_a_step_that_may_get_more_micro_batches_is_not_sent_early(steps, explicit, seconds):
    watch = QuietWatch()
    for step in steps:
        watch.tick(Call(step, step, 0, 0, TRAIN._replace(explicit=explicit), 1, {}))
    assert next(now for now in range(100) if watch.due(now)) == seconds


@pytest.mark.parametrize("lag", [3, 30, 250])
def test_values_that_lag_behind_have_windows_of_their_own(lag):
    with unilog.start(memory := Memory(every=100)) as run:
        for step in range(1, 501 + lag):
            run.log({"loss": 1}, step=step)
            if step > lag:
                run.log({"reward": step - lag}, step=step - lag)
    assert memory.scalars("train/reward") == [(step, step - 49.5) for step in range(100, 501, 100)]
    assert [step for step, _ in memory.scalars("train/loss")][:5] == [100, 200, 300, 400, 500]


def test_a_deleted_journal_is_reported(warnings):
    with unilog.start([]) as run:
        (run.dir / "journal.jsonl").unlink()
    assert "has been deleted" in warnings()[0]
