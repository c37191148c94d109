"""`unilog import` on event files from torch's own writer, and what holds for all sources."""

import math
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.imports import command, curves, imported, only, snapshot, times
from support.stores import csv_scalars, mlflow_client, mlflow_run
from torch.utils.tensorboard import SummaryWriter

import unilog
from unilog.importers import lines
from unilog.journal.writer import Writer


def write(folder, points, **options):
    """`points` are (tag, step, value)."""
    with SummaryWriter(folder, **options) as writer:
        for tag, step, value in points:
            writer.add_scalar(tag, value, step)
    return max(Path(folder).glob("*tfevents*"), key=lambda path: int(path.suffix[1:]))


def ramp(tag, steps, offset=0.0):
    return [(tag, step, step + offset) for step in steps]


def pairs(steps, offset=0.0):
    return [(step, step + offset) for step in steps]


def test_torchs_folder_reaches_mlflow_with_every_point_equal(database):
    expected = {"Loss/train": [], "val_acc": [], "odd": []}
    with SummaryWriter("old/first") as writer:

        def log(tag, value, step, when):
            writer.add_scalar(tag, value, step, walltime=when / 1000)
            expected[tag].append((when, step, repr(float(np.float32(value)))))

        for step in range(1_500):  # quick enough for MLflow's default to thin them
            log("Loss/train", math.sin(step), step, 1_700_000_000_000 + 10 * step)
            if step % 500 == 0:
                log("val_acc", step / 7, step // 500, 1_700_000_000_003 + 10 * step)
        for number, (step, value) in enumerate([(5, 1), (5, 2), (3, math.nan), (0, 4), (-1, 5)]):
            log("odd", value, step, 1_700_000_020_000 + number)
    before = snapshot("old")
    assert "1,508 values" in command("import", "old", "--project", "moved")
    command("sync", "runs/moved", "--to", "mlflow")
    run, client = mlflow_run(database), mlflow_client(database)
    found = {
        name: [(one.timestamp, one.step, repr(one.value)) for one in client.get_metric_history(run.info.run_id, name)]
        for name in run.data.metrics
    }
    assert found == expected
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert (run.info.start_time, run.info.end_time) == (1_700_000_000_000, 1_700_000_020_004)
    assert client.get_experiment(run.info.experiment_id).name == "moved"
    assert snapshot("old") == before


def test_an_imported_run_is_listed_read_and_thinned_on_request():
    write("old/a", ramp("loss", range(9)))
    command("import", "old")
    history = unilog.read("a")
    assert (history.status, history.step, history.tags["imported_from"]) == ("finished", 8, os.path.abspath("old/a"))
    assert history.id in command("ls", "--json")
    command("sync", "a", "--to", "csv", "--every", "4")
    assert csv_scalars(history.dir)["loss"] == history.scalars("loss", every=4) == [(0, 0), (4, 2.5), (8, 6.5)]


def test_each_series_keeps_its_own_times():
    with SummaryWriter("old") as writer:
        for step in range(3):
            writer.add_scalar("a", 1, step, walltime=100 + step)
            writer.add_scalar("b", 2, step, walltime=100.25 + step, new_style=True)
            writer.add_scalar("c", 0.1, step, walltime=100.25 + step, new_style=True, double_precision=True)
    command("import", "old")
    assert (times(only(), "a"), times(only(), "b")) == ([100, 101, 102], [100.25, 101.25, 102.25])
    assert only().scalars("c")[0] == (0, 0.1)


def test_a_restart_takes_back_the_series_that_it_logs_again():
    write("old", ramp("a", range(6)) + ramp("b", range(6)) + ramp("c", range(6)))
    write("old", [*ramp("a", [3, 4], 0.5), ("c", 5, 9)])
    assert "took back 3 values" in command("import", "old")
    assert curves(only()) == {
        "a": pairs(range(3)) + pairs([3, 4], 0.5),
        "b": pairs(range(6)),
        "c": [*pairs(range(6)), (5, 9)],
    }
    assert unilog.read(only().dir, attempt=1).scalars("a") == pairs(range(6))
    assert [attempt.status for attempt in only().attempts] == ["finished", "finished"]


def test_a_purge_takes_back_all_series_also_after_an_import_and_on_a_backend():
    write("old", ramp("a", range(6)) + ramp("b", range(6)))
    command("import", "old")
    command("sync", "runs", "--to", "csv")
    write("old", ramp("a", [3], 0.5), purge_step=3)
    assert "took back 6 values" in command("import", "old")
    command("sync", "runs", "--to", "csv")
    assert curves(only()) == csv_scalars(only().dir) == {"a": [*pairs(range(3)), (3, 3.5)], "b": pairs(range(3))}
    assert only().step == 3


def test_writers_at_the_same_time_and_results_on_step_zero_take_nothing_back():
    with SummaryWriter("old") as first, SummaryWriter("old") as second:
        for step in range(3):
            first.add_scalar("a", 1, step)
            second.add_scalar("a", 2, step)
        first.add_hparams({"lr": 0.5}, {"a": 3}, run_name=".")
    command("import", "old")
    assert sorted(only().scalars("a")) == [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (2, 1), (2, 2)]
    assert only().hparams == {"lr": 0.5}


def test_media_and_hyperparameters_come_along_and_the_rest_is_counted():
    picture = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    with SummaryWriter("old") as writer:
        writer.add_image("picture", picture, 4, dataformats="HWC")
        writer.add_text("note", "fine, api_key=sk-0123456789abcdefghij", 2)
        writer.add_histogram("weights", np.arange(100.0), 3)
        writer.add_audio("sound", np.zeros(80), 1, sample_rate=8_000)
        writer.add_scalars("m/acc", {"train": 1, "val": 0.5}, 7)
        writer.add_scalar("loss", 3, 7)
        writer.add_pr_curve("pr", np.array([0, 1]), np.array([0.2, 0.9]), 1)
        writer.add_graph(torch.nn.Identity(), torch.ones(1))
        writer.add_hparams({"lr": 0.1, "layers": 3, "net": "wide", "hub_token": "hf_abcdef"}, {"loss": 2, "top": 1})
    assert "Left out: graphs (1), profiles (1)." in command("import", "old")
    history = only()
    assert [(step, curve.area) for step, curve in history.media("pr")] == [(1, 1)]
    assert repr(history.hparams) == repr({"hub_token": "***", "layers": 3, "lr": 0.1, "net": "wide"})
    assert curves(history) == {
        "m/acc/train": [(7, 1)], "m/acc/val": [(7, 0.5)], "loss": [(7, 3)], "hparams/loss": [(0, 2)], "top": [(0, 1)],
    }  # fmt: skip
    ((step, image),) = history.media("picture")
    assert step == 4 and np.array_equal(image.to_pil(), picture)
    assert history.media("note") == [(2, unilog.Text("fine, api_key=***"))]
    ((step, histogram),) = history.media("weights")
    assert (step, sum(histogram.counts), histogram.edges[0], histogram.edges[-1]) == (3, 100, 0, 99)
    assert history.media("sound")[0][1].sample_rate == 8_000


def test_the_trials_of_one_writer_are_runs():
    with SummaryWriter("old") as writer:
        for rate in (0.5, 0.25):
            writer.add_hparams({"lr": rate}, {"acc": rate})
            time.sleep(0.001)  # the folders are named by the time
    command("import", "old")
    trials = [history for history in imported().values() if history.hparams]
    assert [(one.hparams["lr"], one.scalars("acc")) for one in trials] == [(0.5, [(0, 0.5)]), (0.25, [(0, 0.25)])]


def test_unilogs_own_event_files_with_tensors():
    with unilog.start("tensorboard", dir="own", hparams={"lr": 0.5}, capture=()) as run:
        run.log({"loss": 2, "weights": unilog.Histogram([1, 2, 2], bins=2), "note": "fine"})
    assert "one of unilog's runs already" in command("import", run.dir, fails=True)
    command("import", run.dir / "tensorboard")
    assert (only().hparams, only().scalars("train/loss")) == ({"lr": 0.5}, [(1, 2)])
    assert only().media("train/weights")[0][1].counts == (1, 2)
    assert only().media("train/note") == [(1, unilog.Text("fine"))]


def test_a_folder_of_runs_imports_all_and_again_adds_only_what_is_new():
    write("old/lr=0.1/seed 1", ramp("loss", range(3)))
    write("old/b", ramp("loss", range(3)))
    with SummaryWriter("old/c") as growing:
        growing.add_scalar("loss", 1, 0)
        growing.flush()
        assert "3 runs: 3 new." in command("import", "old")
        assert sorted(imported()) == ["b", "c", "lr=0.1/seed 1"]
        before = snapshot("runs")
        assert command("import", "old") == "3 runs: 3 up to date.\n"
        assert command("import", "old/lr=0.1") == "1 run: 1 up to date.\n"
        assert snapshot("runs") == before
        growing.add_scalar("loss", 1, 0)
        growing.add_scalar("loss", 2, 1)
    printed = command("import", "old")
    assert "c: 2 new values" in printed and "2 up to date, 1 updated" in printed
    history = imported()["c"]
    assert (history.scalars("loss"), history.status, len(history.attempts)) == ([(0, 1), (0, 1), (1, 2)], "finished", 1)


def test_another_run_in_the_same_place_leaves_the_earlier_one_alone():
    write("old", ramp("loss", range(3)))
    command("import", "old")
    shutil.rmtree("old")
    write("old", ramp("loss", [0]) + ramp("loss", [1], 0.5))
    assert "rewritten" in command("import", "old")
    write("old", ramp("loss", [2], 0.5))
    command("import", "old")
    found = {name: history.scalars("loss") for name, history in imported().items()}
    assert found == {"old": pairs(range(3)), "old (2)": [(0, 0), (1, 1.5), (2, 2.5)]}


def test_a_cut_or_damaged_file_gives_what_it_has_and_says_so(warnings):
    path = write("old", ramp("loss", range(5)))
    whole = path.read_bytes()
    for data, steps in [(whole[:-3], range(4)), (whole + bytes(64), range(5))]:
        path.write_bytes(data)
        command("import", "old")
        assert only().scalars("loss") == pairs(steps) and "cut short or damaged" in warnings()[-1]
    assert "last 64 bytes" in warnings()[-1]
    path.write_bytes(whole.replace(np.float32(2).tobytes(), np.float32(7).tobytes()))
    assert "damaged events (1)" in command("import", "old", "--dir", "other")
    assert only("other").scalars("loss") == pairs([0, 1, 3, 4])


def test_an_import_that_was_killed_at_any_byte_goes_on(monkeypatch):
    monkeypatch.setattr(lines, "_BATCH", 3)
    write("old", ramp("a", range(4)) + ramp("b", [0, 0, 3]))
    with SummaryWriter("old") as writer:
        writer.add_text("note", "again", 2)
        writer.add_scalar("a", 7, 2)
        writer.add_scalar("b", 7, 1)
        writer.add_hparams({"lr": 0.5}, {})
    command("import", "old")
    whole = only()
    expected = (curves(whole), whole.media("note"), whole.hparams, whole.status, len(whole.attempts))
    assert expected[0] == {"a": [(0, 0), (1, 1), (2, 7)], "b": [(0, 0), (0, 0), (1, 7)]}
    journal = (whole.dir / "journal.jsonl").read_bytes()
    for size in [0, *(index + 9 for index, byte in enumerate(journal[:-1]) if byte == 10)]:
        shutil.rmtree(whole.dir)
        whole.dir.mkdir()
        (whole.dir / "journal.jsonl").write_bytes(journal[:size])
        command("import", "old")
        again = only()
        assert (curves(again), again.media("note"), again.hparams, again.status, len(again.attempts)) == expected


LAUNCHES = st.lists(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 5), st.sampled_from([1.0, 2.0])), min_size=1, max_size=6),
    min_size=1,
    max_size=3,
)


@settings(max_examples=12)
@given(LAUNCHES)
def test_importing_as_the_source_grows_gives_what_the_rules_say(launches):
    for folder in ("old", "runs", "once"):
        shutil.rmtree(folder, ignore_errors=True)
    expected = {}
    for points in launches:
        with SummaryWriter("old") as writer:
            seen = set()
            for tag, step, value in points:
                curve = expected.setdefault(tag, [])
                if tag not in seen and any(earlier > step for earlier, _ in curve):
                    curve[:] = [point for point in curve if point[0] < step]
                seen.add(tag)
                curve.append((step, value))
                writer.add_scalar(tag, value, step)
                if value == 2:
                    writer.flush()
                    command("import", "old")
    expected = {tag: sorted(curve, key=lambda point: point[0]) for tag, curve in expected.items()}
    for root in ("runs", "once"):
        command("import", "old", "--dir", root)
        history = only(root)
        assert curves(history) == expected
        last = history.contents.summary.last_values(history.dir)
        assert last == {tag: curve[-1][1] for tag, curve in expected.items()}


def test_a_full_disk_fails_the_import_and_the_next_one_completes_it(monkeypatch, warnings):
    def refuse(self, entries):
        raise OSError(28, "No space left on device")

    write("old", ramp("loss", range(3)))
    with monkeypatch.context() as full:
        full.setattr(Writer, "append_or_raise", refuse)
        command("import", "old", fails=True)
    assert "No space left" in warnings()[0] and not imported()
    command("import", "old")
    assert only().scalars("loss") == pairs(range(3))


def test_a_run_that_was_trained_further_is_not_added_to(warnings):
    write("old", ramp("loss", range(3)))
    command("import", "old")
    with unilog.start([], id=only().id, capture=()) as run:
        run.log({"loss": 5})
    write("old", ramp("loss", [3]))
    command("import", "old")
    assert "trained further" in warnings()[-1] and only().scalars("loss") == pairs(range(3))


def test_what_was_added_here_stays_when_the_source_grows():
    write("old", ramp("loss", range(3)))
    command("import", "old")
    command("tag", "old", "note=mine")
    with unilog.start([], id=only().id, capture=()) as run:
        run.log({"acc": 0.5}, phase="test")
    assert "up to date" in command("import", "old")
    write("old", ramp("loss", [3]))
    command("import", "old")
    assert curves(only()) == {"loss": pairs(range(4)), "test/acc": [(2, 0.5)]} and only().tags["note"] == "mine"


@pytest.mark.parametrize(
    "source, message",
    [
        ("missing", "There is no folder or file 'missing'"),
        (".", "There are no runs to import"),
        ("wandb:project", "wandb:<entity>/<project>"),
        ("mlflow:sqlite:///missing.db", "There is no MLflow database"),
        ("MLflow:missing", "There is no MLflow store"),
    ],
)
def test_a_wrong_source_is_named_and_nothing_is_made(source, message):
    assert message in command("import", source, fails=True)
    assert not os.listdir()
