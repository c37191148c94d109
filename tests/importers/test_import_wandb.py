"""`unilog import` on files that W&B's SDK wrote, and on what it sent to a stand-in for the service."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from support.imports import command, curves, imported, only, snapshot, times
from support.processes import cli, python
from support.servers import WandBReadable

TRAINING = """
import time, numpy as np, wandb

config = {"lr": 0.1, "net": {"depth": 2}, "api_key": "0123456789"}
with wandb.init(project="vision", id="one", name="first", config=config, tags=["big"], group="sweep") as run:
    run.define_metric("val/*", step_metric="tokens")
    run.define_metric("slow", step_metric="epoch")
    run.log({"loss": 2.0, "d": {"x": 1}, "p.q": 2, "slow": 1, "epoch": 0.5})
    run.log({"loss": float("nan"), "val/acc": 0.5, "tokens": 100, "note": "a cat"}, step=10)
    picture = np.arange(12, dtype=np.uint8).reshape(2, 2, 3) * 20
    media = {"one": wandb.Image(picture), "two": [wandb.Image(picture), wandb.Image(picture[::-1])]}
    run.log({**media, "weights": wandb.Histogram([1, 2, 2], num_bins=2), "long": "x " * 40_000}, step=11)
    run.log({"val/acc": 0.75, "tokens": 100, "html": wandb.Html("<b>", inject=False)}, step=12)
    run.log({"table": wandb.Table(["a", "b"], [[1, "x"]])}, step=13)
    run.config.update({"lr": 0.2}, allow_val_change=True)
    run.summary["best"] = 7
    open("weights.bin", "w").close()
    run.save("weights.bin", policy="now")
run = wandb.init(project="vision", id="two", name="second")
run.define_metric("*", step_metric="trainer/global_step")
run.log({"loss": 1.0, "trainer/global_step": 49})
run.finish()
time.sleep(1)  # a launch's folder is named by the second
run = wandb.init(project="vision", id="two", resume="must")
run.define_metric("*", step_metric="trainer/global_step")
run.log({"loss": 0.5, "trainer/global_step": 99})
run.finish(exit_code=1)
"""
CURVES = {
    "loss": [(0, 2), (10, "nan")], "d.x": [(0, 1)], "p.q": [(0, 2)], "slow": [(0, 1)], "epoch": [(0, 0.5)],
    "val/acc": [(100, 0.5), (100, 0.75)], "tokens": [(10, 100), (12, 100)], "best": [(100, 7)],
}  # fmt: skip


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The service, and the folder in which the runs left their files."""
    folder = tmp_path_factory.mktemp("wandb")
    homes = {f"WANDB_{name}_DIR": str(folder / name) for name in ("CACHE", "DATA", "CONFIG")}
    with WandBReadable() as service:
        service.environment |= homes
        python("-c", TRAINING, env=service.environment, cwd=folder)
        yield service, folder / "wandb"


def check(runs):
    first, second = runs["first"], runs["second"]
    assert curves(first) == CURVES and curves(second) == {"loss": [(49, 1), (99, 0.5)]}
    assert (first.id, first.dir.parent.name, first.status, second.status) == ("one", "vision", "finished", "failed")
    assert first.hparams == {"lr": 0.2, "net.depth": 2, "api_key": "***"}
    assert first.tags.items() >= {"big": "", "group": "sweep"}.items()
    picture = np.arange(12, dtype=np.uint8).reshape(2, 2, 3) * 20
    for name, pixels in {"one": picture, "two/0": picture, "two/1": picture[::-1]}.items():
        ((step, image),) = first.media(name)
        assert step == 11 and np.array_equal(image.to_pil(), pixels)
    assert first.media("weights")[0][1].counts == (1, 2)
    assert (first.media("note")[0][1].text, first.media("long")[0][1].text) == ("a cat", "x " * 40_000)
    assert first.media("html")[0][1].data == b"<b>"
    assert first.media("table")[0][1].rows == ((1, "x"),)


@pytest.mark.xdist_group("import_wandb")
def test_files(trained, warnings):
    service, folder = trained
    before = snapshot(folder)
    printed = command("import", folder)
    check(imported())
    assert [attempt.status for attempt in imported()["second"].attempts] == ["finished", "failed"]
    assert times(imported()["first"], "d.x") == [service.history["one"][0]["_timestamp"]]
    assert "saved files (1)" in printed and "'epoch' has fractions" in printed and not warnings()
    assert command("import", folder) == "2 runs: 2 up to date.\n" and snapshot(folder) == before
    for copy in ("old/a", "old/b"):
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("logs", "*.log"))
    command("import", "old", "--dir", "copied")
    check(imported("copied"))


@pytest.mark.xdist_group("import_wandb")
def test_a_cut_file_and_missing_media_are_completed_later(trained, warnings):
    (folder,) = trained[1].glob("run-*-one")
    shutil.copytree(folder, "old", ignore=shutil.ignore_patterns("files", "logs"))
    path = Path("old/run-one.wandb")
    whole = path.read_bytes()
    path.write_bytes(whole[:40_000])
    command("import", path)
    assert (only().status, curves(only())["loss"]) == ("killed", CURVES["loss"]) and "cut short" in warnings()[0]
    path.write_bytes(whole)
    assert "unreadable media (5)" in command("import", path)
    shutil.copytree(folder / "files", "old/files")
    assert "5 new values" in command("import", path)
    assert (only().status, curves(only())) == ("finished", CURVES)


@pytest.mark.xdist_group("import_wandb")
def test_the_service(trained):
    service, _ = trained
    assert "2 runs: 2 new" in cli("import", "wandb:team/vision", env=service.environment).stdout
    check(imported())


def test_without_a_login_nothing_prompts():
    assert "wandb login" in command("import", "wandb:team/vision", fails=True)


def test_a_file_that_is_not_wandbs(warnings):
    Path("run-x.wandb").write_bytes(b"")
    command("import", ".", fails=True)
    assert "no file of W&B's" in warnings()[0] and not imported()


def items(values):
    return [{"key": key, "value_json": json.dumps(value)} for key, value in values.items()]


def launch(number, *records, **run):
    """Write a launch's file, of records that are given by their fields."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = b":W&B\xe1\xbe\x00"
    for fields in [{"run": {"run_id": "a", "project": "p", "start_time": {"seconds": number}, **run}}, *records]:
        record = Record(**fields).SerializeToString()
        data += struct.pack("<IHB", zlib.crc32(b"\x01" + record), len(record), 1) + record
    (folder := Path(f"wandb/run-{number}")).mkdir(parents=True)
    (folder / "run-a.wandb").write_bytes(data)
    return folder


def row(step=None, **values):
    return {"history": {"item": items(values)} | ({} if step is None else {"step": {"num": step}})}


def test_a_renamed_and_interrupted_run_in_shared_mode():
    renamed = {"run": {"run_id": "a", "display_name": "later", "tags": ["best"]}}
    summary = {"summary": {"update": items({"x": 6, "top": 9})}}
    launch(1, row(x=5), renamed, row(x=6), summary, {"exit": {"exit_code": 255}}, display_name="first")
    command("import", "wandb")
    assert (only().name, only().tags["best"], only().status) == ("later", "", "killed")
    assert curves(only()) == {"x": [(0, 5), (1, 6)], "top": [(1, 9)]}


@pytest.mark.parametrize("between", [False, True])
def test_a_rewind_takes_back_the_later_rows_on_every_axis(between):
    axis = {"metric": {"name": "y", "step_metric": "tokens"}}
    launch(1, axis, *(row(step, x=step, y=step, tokens=10 * step) for step in range(4)))
    if between:
        command("import", "wandb")
    launch(2, row(2, x=20), branch_point={"run": "a", "metric": "_step", "value": 1})
    command("import", "wandb")
    assert (only().scalars("x"), only().scalars("y")) == ([(0, 0), (1, 1), (2, 20)], [(0, 0), (10, 1)])


def test_a_list_of_pictures_whose_row_names_no_files():
    from PIL import Image

    listed = {"_type": "images/separated", "format": "png", "count": 2}
    folder = launch(1, row(3, samples=listed)) / "files/media/images"
    folder.mkdir(parents=True)
    for index in (0, 1):
        Image.new("L", (1, 1), index).save(folder / f"samples_3_{index}.png")
    command("import", "wandb")
    assert [only().media(f"samples/{index}")[0][1].to_pil().getpixel((0, 0)) for index in (0, 1)] == [0, 1]
