"""`read`, and the commands that look at runs."""

import csv
import json
import math
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from support.processes import cli, expect, script, started

import unilog
from unilog.cli import figure, main
from unilog.journal.reader import Reader


def make(name="first", rate=0.1, steps=4, **options):
    with unilog.start(name=name, hparams={"lr": rate, "same": 1}, **options) as run:
        for step in range(1, steps + 1):
            run.log({"loss": 1 / step})
        run.log({"loss": 0.75, "picture": unilog.Image(np.eye(2))}, phase="val")
        run.end_epoch()
    return run


@pytest.fixture
def command(monkeypatch, capfd):
    def call(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["unilog", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        assert not ended.value.code
        return capfd.readouterr().out

    return call


def test_a_run_is_named_by_folder_id_or_name_and_a_series_as_users_write_it(warnings):
    run = make()
    for reference in (run.dir, str(run.dir), run.id, "first", "FIRST"):
        assert unilog.read(reference).id == run.id
    history = unilog.read(run.dir)
    assert history.scalars("val_loss") == history.scalars("Val/Loss") == [(4, 0.75)]
    assert history.scalars("loss", every=2)[0] == (2, 0.75)
    assert history.scalars("train/los") == [] and "Did you mean 'train/loss'" in warnings()[0]
    make()
    with pytest.raises(ValueError, match="names 2 runs"):
        unilog.read("first")


def test_dataframes_and_media():
    history = unilog.read(make().dir)
    long, wide = history.dataframe(every=2), history.dataframe(wide=True)
    assert list(long.columns) == ["step", "epoch", "time", "name", "value"]
    assert long.query("name == 'train/loss'")[["step", "value"]].values[0].tolist() == [2, 0.75]
    assert list(wide.index) == [1, 2, 3, 4] and wide.loc[4, "val/loss"] == 0.75 and math.isnan(wide.loc[1, "val/loss"])
    ((step, picture),) = history.media("val/picture")
    assert step == 4 and np.asarray(picture.to_pil()).tolist() == [[255, 0], [0, 255]]


def test_a_run_that_is_being_written_reads_up_to_its_latest_step():
    with unilog.start([]) as run:
        run.log({"x": 1})
        run.state_dict()
        history = unilog.read(run.dir)
    assert (history.status, history.scalars("x")) == ("running", [(1, 1)])


def test_ls_shows_what_differs_what_is_unsent_and_who_died(command):
    make(), make("[red]second", 0.2)
    script("import os, unilog; run = unilog.start(name='dead'); run.log({'loss': 3}); run.state_dict(); os._exit(0)")
    header, *rows = [line.split() for line in command("ls").splitlines()]
    assert header[:7] == ["run", "status", "steps", "age", "train/loss", "val/loss", "lr"]
    assert [row[:3] for row in rows] == [
        ["first", "finished", "4"],
        ["[red]second", "finished", "4"],
        ["dead", "killed", "1"],
    ]
    assert rows[1][4:7] == ["0.25", "0.75", "0.2"] and rows[2][-1] == "csv"
    listed = json.loads(command("ls", "runs", "--json"))
    assert [(run["status"], run["unsent"]) for run in listed] == [
        ("finished", []),
        ("finished", []),
        ("killed", ["csv"]),
    ]


def test_ls_does_not_read_whole_journals(command, monkeypatch):
    make(steps=20_000, backends=[])
    lines, read = [], Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda *args, **kwargs: (found := read(*args, **kwargs), lines.extend(found or ()))[0]
    )
    assert json.loads(command("ls", "--json"))[0]["steps"] == 20_000
    assert len(lines) <= 1


def test_show(command):
    run = make()
    lines = [line.split() for line in command("show", "first").splitlines()]
    assert ["lr", "0.1"] in lines and ["train/loss", "0.25", "0.25", "1", "█▃▂▁"] in lines
    assert ["csv", "sent", str(run.dir / "csv" / "metrics.csv")] in lines
    series = json.loads(command("show", run.id, "--json"))["series"]["train/loss"]
    assert (series["last"], series["min"], series["max"]) == (0.25, 0.25, 1)


def test_show_follows_a_run_until_it_ends():
    with unilog.start([]) as run, started("-m", "unilog", "show", run.dir, "--follow", "--json") as child:
        expect(child, '"running"')
        run.log({"x": math.nan})
        run.close()
        assert json.loads(expect(child, '"finished"'))["metrics"] == {"train/x": "nan"} and child.wait() == 0


def test_export_is_wide_and_safe_in_a_spreadsheet(command):
    with unilog.start([]) as run:
        run.log({"=a": -1, "精度": 0.5}, phase=None)
        run.log({"=a": 2}, phase=None)
    command("export", run.id, "-o", "out.csv")
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with open("out.csv", encoding="utf-8-sig") as file:
        columns = list(zip(*csv.reader(file), strict=True))
    assert [column for column in columns if "perf" not in column[0]] == [
        ("step", "1", "2"),
        ("'=a", "-1.0", "2.0"),
        ("精度", "0.5", ""),
    ]
    assert command("export", make().dir).startswith("step,epoch,")


def test_plot_puts_training_beside_validation_and_keeps_spikes(command):
    runs = [make(), make("$second^{")]
    command("plot", "runs", "-o", "curves.png")
    assert len(PIL.Image.open("curves.png").getcolors(2**24)) > 100
    panels = figure.panels([unilog.read(run.dir) for run in runs], [], 1)
    assert sorted(panels) == ["loss"] and {phase for _, phase, _ in panels["loss"]} == {"train", "train_epoch", "val"}
    values = np.zeros(100_000)
    values[[12_345, 54_321, 77_777]] = 9, -9, math.nan
    steps, _ = figure.thin(np.arange(100_000), values)
    assert len(steps) < 2_100 and {12_345, 54_321, 77_777} < set(steps)


@pytest.mark.parametrize("name", ["ls", "show", "plot", "export", "sync"])
def test_a_wrong_path_gets_one_line_and_a_failing_exit(name):
    (line,) = cli(name, "nowhere", code=1).stderr.splitlines()
    assert line.startswith("unilog: There is no") and "nowhere" in line


def test_ls_shows_a_validation_pass_as_its_mean(command):
    with unilog.start([], val_batches=True) as run:
        run.log({"loss": 0})
        for loss in (1, 2, 9):
            run.log({"loss": loss}, phase="val")
    assert json.loads(command("ls", "--json"))[0]["metrics"]["val/loss"] == 4


def test_an_array_is_the_curve_in_order_of_steps():
    with unilog.start([]) as run:
        for value in (1.0, 2.0, 3.0, 4.0):
            run.log({"loss": value})
        run.log({"acc": 0.9}, phase="val", step=4)
        run.log({"acc": 0.5}, phase="val", step=2)
    history = unilog.read(run.dir)
    assert [one.tolist() for one in history.array("loss", every=2)] == [[2, 4], [1.5, 3.5]]
    assert [one.tolist() for one in history.array("val_acc")] == [[2, 4], [0.5, 0.9]]
