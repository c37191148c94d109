"""`compat.SummaryWriter`, mostly beside torch's own."""

import inspect
import io
import wave
from collections import defaultdict
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from support.stores import csv_scalars
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import unilog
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
    assert set(names) <= set(vars(SummaryWriter))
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
    assert warnings() == []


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
