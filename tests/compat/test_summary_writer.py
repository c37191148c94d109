"""`compat.SummaryWriter`, mostly beside torch's own."""

import inspect
import io
import os
import pickle
import subprocess
import sys
import wave
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ImageSequence
from support.processes import ROOT, only_run
from support.stores import csv_scalars, mlflow_scalars
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import unilog
from unilog.backends import CSV, MLflow
from unilog.compat import SummaryWriter


def events(folder):
    """By the subfolder and tag, as TensorBoard finds them."""
    found = defaultdict(list)
    for path in sorted(Path(folder).rglob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[path.parent.relative_to(folder).as_posix(), value.tag].append((event, value))
    return dict(found)


def curves(folder):
    points = {
        key: [(event.step, value.simple_value) for event, value in found] for key, found in events(folder).items()
    }
    return {key: sorted(found, key=lambda point: point[0]) for key, found in points.items()}


def with_both(script):
    """Runs it into the folders `theirs` and `ours`, and returns our run."""
    with TorchWriter("theirs") as theirs:
        script(theirs)
    with SummaryWriter("ours") as ours:
        script(ours)
    return unilog.read(ours.run.dir)


def test_every_method_has_torchs_signature():
    def plain(method):
        return [(one.name, one.default) for one in inspect.signature(method).parameters.values()]

    names = [name for name in vars(TorchWriter) if not name.startswith("_")]
    assert set(names) <= {*vars(SummaryWriter), *vars(SummaryWriter.__mro__[1])}
    assert {name: plain(getattr(SummaryWriter, name)) for name in names} == {
        name: plain(getattr(TorchWriter, name)) for name in names
    }
    assert plain(SummaryWriter)[:6] == plain(TorchWriter)
    assert issubclass(SummaryWriter, TorchWriter)


def test_scalars_have_the_tags_steps_and_values_that_torch_writes(warnings):
    def script(writer):
        for epoch in range(3):
            for batch in range(4):
                step = 4 * epoch + batch
                writer.add_scalar("Loss/train", torch.tensor([1.0 + step], requires_grad=True), step)
                writer.add_scalar("by_epoch", np.float32(batch), epoch)
            writer.add_scalar("val_loss", epoch / 2, torch.tensor(epoch))
            writer.add_scalars("both/acc", {"train": epoch, "val": -epoch}, epoch)
        for step in (9, 2.7, 1000, 5):
            writer.add_scalar("any order", step, step)
        writer.add_scalar("no step", "1.5")
        writer.add_scalar("no step", 2)

    history = with_both(script)
    assert curves("ours") == curves("theirs")
    assert history.scalars("by_epoch")[:4] == [(0, 0.0), (0, 1.0), (0, 2.0), (0, 3.0)]
    assert history.scalars("both/acc/val") == [(0, 0.0), (1, -1.0), (2, -2.0)]
    assert (history.step, history.status, history.name) == (1000, "finished", "ours")
    (said,) = warnings()
    assert "step 2.7 lands on step 2" in said


def test_pictures_have_the_pixels_that_torch_writes(warnings):
    from matplotlib import pyplot

    def script(writer):
        torch.manual_seed(0)
        writer.add_image("clipped", torch.randn(3, 5, 7), 0)
        writer.add_image("dim", torch.rand(5, 7) / 100, 1, dataformats="HW")
        writer.add_image("bytes", torch.randint(0, 2, (5, 7, 4), dtype=torch.uint8).numpy(), 2, dataformats="WHC")
        writer.add_image("labels", torch.randint(0, 3, (1, 5, 7)), 2)
        writer.add_images("batch", torch.rand(11, 1, 3, 4), 3)
        writer.add_image_with_boxes("boxes", torch.rand(3, 20, 20), torch.tensor([[2.0, 3, 12, 15]]), 4, rescale=2)
        figures = [pyplot.figure(figsize=(1, 1)) for _ in range(3)]
        figures[0].gca().plot([1, 2])
        writer.add_figure("figure", figures[0], 5)
        writer.add_figure("figures", figures[1:], 5)
        assert not pyplot.get_fignums()

    def pictures(folder):
        return {
            key: (event.step, np.asarray(PIL.Image.open(io.BytesIO(value.image.encoded_image_string))).tolist())
            for key, [(event, value)] in events(folder).items()
        }

    with_both(script)
    assert len(pictures("ours")) == 8
    assert pictures("ours") == pictures("theirs")
    assert warnings() == []


def test_text_sound_and_times_are_those_that_torch_writes():
    def script(writer):
        writer.add_text("table", "|a|b|\n|-|-|\n|1|2|", 3, walltime=1_600_000_000)
        writer.add_audio("tone", torch.linspace(-2, 2, 50)[None], 4, sample_rate=8000, walltime=1_600_000_010)
        writer.add_scalar("a", 1, 5, 1_600_000_020)
        writer.add_scalar("b", 1, 5, 1_600_000_030)

    def content(value):
        if not value.HasField("audio"):
            return list(value.tensor.string_val)
        with wave.open(io.BytesIO(value.audio.encoded_audio_string)) as sound:
            return sound.getframerate(), sound.readframes(100)

    def seen(folder):
        return {key: (event.step, event.wall_time, content(value)) for key, [(event, value)] in events(folder).items()}

    with_both(script)
    assert seen("ours") == seen("theirs")


def test_histograms_count_the_values_that_torch_counts():
    values = np.random.default_rng(0).normal(size=500)

    def script(writer):
        writer.add_histogram("usual", torch.tensor(values), 1)
        writer.add_histogram("edges", values, 2, bins=[-9, -1, 0, 9])
        writer.add_histogram_raw("raw", -1, 3, 4, 2, 10, [0, 2, 3], [1, 2, 1], 3)

    history = with_both(script)
    for (_, tag), [(event, value)] in events("theirs").items():
        ((step, ours),) = history.media(tag)
        theirs = value.histo
        assert (step, sum(ours.counts), ours.min, ours.max) == (event.step, theirs.num, theirs.min, theirs.max)
        assert ours.mean == pytest.approx(theirs.sum / theirs.num)
        assert tag == "usual" or list(ours.counts) == list(theirs.bucket)[-3:]
    assert events("ours").keys() == events("theirs").keys()


def test_clips_are_tiled_as_torch_tiles_them():
    from torch.utils.tensorboard._utils import _prepare_video

    clips = np.random.default_rng(0).integers(0, 2, (5, 2, 3, 4, 6)).astype(np.float32)
    with SummaryWriter() as writer:
        writer.add_video("clips", clips, 1)
    ((_, video),) = unilog.read(writer.run.dir).media("clips")
    gif = PIL.Image.open(io.BytesIO(video.data))
    frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_array_equal(frames, _prepare_video(clips) * 255)


def test_what_only_tensorboard_shows_reaches_it_with_one_note_for_the_others(warnings):
    def script(writer):
        writer.add_graph(torch.nn.Linear(2, 1), torch.ones(1, 2))
        for step in range(2):
            writer.add_embedding(torch.eye(2), ["a", "b"], global_step=step)
            writer.add_pr_curve("pr", torch.tensor([0, 1]), torch.tensor([0.2, 0.9]), step)
        writer.add_mesh("mesh", torch.ones(1, 3, 3))

    def seen(folder):
        files = {path.relative_to(folder): path for path in Path(folder).rglob("*") if path.is_file()}
        loaders = [LegacyEventFileLoader(str(path)) for path in Path(folder).glob("*tfevents*")]
        return (
            {name: path.read_bytes() for name, path in files.items() if "tfevents" not in path.name},
            {key: [(event.step, value) for event, value in found] for key, found in events(folder).items()},
            sum(event.HasField("graph_def") for loader in loaders for event in loader.Load()),
        )

    with_both(script)
    assert seen("ours") == seen("theirs") and seen("ours")[2] == 1
    assert warnings() == []
    with SummaryWriter("both", backends="tensorboard,csv") as writer:
        script(writer)
    assert seen("both") == seen("theirs")
    assert [text.split()[5] for text in warnings()] == ["add_graph", "add_embedding", "add_mesh"]


def test_the_variable_sends_the_run_elsewhere(monkeypatch):
    monkeypatch.setenv("UNILOG_BACKENDS", "csv")
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 1)
    assert csv_scalars(writer.run.dir)["loss"] == [(0, 1)]
    assert events("logs") == {}


def test_each_tag_is_throttled_on_its_own_steps(database):
    with SummaryWriter(backends=["csv", MLflow(every=10, process=False)]) as writer:
        for step in range(31):
            writer.add_scalar("loss", step, step)
            if step % 13 == 1:
                writer.add_scalar("rare", step, step)
                writer.add_scalar("by_epoch", step, step // 13)
    assert len(csv_scalars(writer.run.dir)["loss"]) == 31
    found = mlflow_scalars(database)
    assert found["loss"] == [(0, 0), (10, 5.5), (20, 15.5), (30, 25.5)]
    assert found["rare"] == [(1, 1), (14, 14), (27, 27)]
    assert found["by_epoch"] == [(0, 1), (1, 14), (2, 27)]


def test_a_second_writer_in_a_folder_is_a_new_run_and_leaves_the_first_alone():
    for value in (1, 2):
        with SummaryWriter("logs") as writer:
            writer.add_scalar("loss", value, 0)
    assert curves("logs") == {(".", "loss"): [(0, 1), (0, 2)]}
    assert unilog.read(writer.run.dir).scalars("loss") == [(0, 2)]


@pytest.mark.parametrize("first", [SummaryWriter, TorchWriter], ids=["ours", "torch"])
def test_purge_step_withdraws_the_steps_from_there_on(first, monkeypatch):
    with monkeypatch.context() as patch:
        if first is TorchWriter:
            patch.setattr("time.time", lambda: 1_600_000_000.0)
        with first("logs") as writer:
            for step in range(6):
                writer.add_scalar("loss", step, step)
    with SummaryWriter("logs", purge_step=3) as writer:
        writer.add_scalar("loss", 30, 3)
    shown = [(point.step, point.value) for point in EventAccumulator("logs").Reload().Scalars("loss")]
    assert shown == [(0, 0), (1, 1), (2, 2), (3, 30)]
    assert unilog.read(writer.run.dir).scalars("loss") == (shown if first is SummaryWriter else [(3, 30)])


def test_a_purge_keeps_shared_charts_whole_and_one_from_step_0_harms_no_run():
    with SummaryWriter("logs") as first:
        for step in range(3):
            first.add_scalars("acc", {"val": step}, step)
            first.add_scalar("loss", step, step)
    with SummaryWriter("logs", purge_step=2):
        pass
    assert curves("logs") == {("acc_val", "acc"): [(0, 0), (1, 1)], (".", "loss"): [(0, 0), (1, 1)]}
    with SummaryWriter("logs", purge_step=0) as last:
        last.add_scalar("loss", 7, 0)
    assert [point.value for point in EventAccumulator("logs").Reload().Scalars("loss")] == [7]
    assert unilog.read(first.run.dir).scalars("loss") == [(0, 0), (1, 1)]


def test_flush_makes_values_readable_and_a_call_after_close_continues_the_run(warnings):
    writer = SummaryWriter("logs")
    writer.add_scalars("pair", {"a": 1}, 5)
    writer.flush()
    assert curves("logs") == {("pair_a", "pair"): [(5, 1)]}
    writer.close()
    writer.add_scalars("pair", {"a": 2}, 0)
    writer.close()
    assert curves("logs") == {("pair_a", "pair"): [(0, 2), (5, 1)]}
    assert unilog.read(writer.run.dir).scalars("pair/a") == [(0, 2), (5, 1)]
    assert warnings() == []


def test_the_first_hparams_are_the_runs_and_other_values_are_trials_in_tensorboard():
    with SummaryWriter("logs") as writer:
        writer.add_hparams({"lr": 0.1}, {"hparam/acc": 1})
        writer.add_hparams({"lr": 0.2}, {"hparam/acc": 2}, run_name="second")
    history = unilog.read(writer.run.dir)
    assert (history.hparams, history.scalars("hparam/acc")) == ({"lr": 0.1}, [(0, 1)])
    assert curves("logs")["second", "hparam/acc"] == [(0, 2)]
    assert {(folder, "_hparams_/session_start_info") for folder in (".", "second")} <= events("logs").keys()


def test_it_takes_the_options_of_start_and_no_others():
    with SummaryWriter(backends=[CSV(x="tokens")], hparams={"lr": 1}, reduce={"tokens": "total"}) as writer:
        for step in range(3):
            writer.add_scalar("loss", step, step)
            writer.add_scalar("tokens", 10, step)
    assert csv_scalars(writer.run.dir)["loss"] == [(10, 0), (20, 1), (30, 2)]
    assert unilog.read(writer.run.dir).hparams == {"lr": 1}
    with pytest.raises((TypeError, ValueError), match="watch"):
        SummaryWriter(watch=True)


def test_a_bad_call_gets_one_warning_that_names_its_tag(warnings):
    with SummaryWriter() as writer:
        for _ in range(2):
            writer.add_scalar("none", None, 1)
            writer.add_scalar("negative", 1, -1)
            writer.add_scalar("vector", torch.ones(3), 1)
            writer.add_image("flat", torch.ones(3), 1)
            writer.add_scalar("good", 1, 1)
    assert [text.split("'")[1] for text in warnings()] == ["none", "negative", "vector", "flat"]
    assert unilog.read(writer.run.dir).scalars("good") == [(1, 1), (1, 1)]


def test_a_writer_on_a_further_rank_has_a_run_of_its_own_and_waits_for_nobody(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with SummaryWriter("logs", id="job") as writer:
        writer.add_scalar("loss", 1, 0)
    history = unilog.read(writer.run.dir)
    assert (history.id, history.tags["rank"], history.scalars("loss")) == ("job-rank3", "3", [(0, 1)])


def test_it_works_without_torch_and_a_crash_loses_nothing():
    code = """if True:
        import sys
        sys.modules["torch"] = None
        from unilog.compat import SummaryWriter
        writer = SummaryWriter("logs")
        writer.add_scalar("loss", 2, 1)
        writer.add_graph(None)
        raise KeyError
    """
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert "add_graph is not kept" in ended.stderr
    assert curves("logs")[".", "loss"] == [(1, 2)] and unilog.read(only_run()).status == "failed"


def test_a_wrapped_run_keeps_its_own_step_and_stays_open():
    with unilog.start("csv") as run:
        writer = SummaryWriter.wrapping(run)
        for step in range(3):
            run.log({"loss": step})
            writer.add_scalar("far", step, 100 * step)
            writer.add_scalar("here", step)
        writer.close()
        run.log({"loss": 3})
    found = csv_scalars(run.dir)
    assert found["train/loss"] == [(1, 0), (2, 1), (3, 2), (4, 3)]
    assert found["far"] == [(0, 0), (100, 1), (200, 2)]
    assert found["here"] == [(1, 0), (2, 1), (3, 2)]
    assert unilog.read(run.dir).step == 4


def test_threads_that_make_the_first_calls_at_once_write_one_run():
    with SummaryWriter("logs") as writer, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: writer.add_scalar(f"x{number}", number, 1), range(4)))
    history = unilog.read(only_run())
    assert [history.scalars(f"x{number}") for number in range(4)] == [[(1, number)] for number in range(4)]


def test_a_closed_writer_can_be_pickled_and_its_copy_writes_to_the_same_folder():
    with SummaryWriter("logs", flush_secs=5) as writer:
        writer.add_scalar("x", 1, 1)
    with pickle.loads(pickle.dumps(writer)) as copy:
        copy.add_scalar("x", 2, 2)
    points = EventAccumulator("logs").Reload().Scalars("x")
    assert sorted((point.step, point.value) for point in points) == [(1, 1), (2, 2)] and copy.flush_secs == 5
