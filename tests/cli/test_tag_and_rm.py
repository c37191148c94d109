"""The commands that change a run's folder."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from support import stores
from support.commands import call, printed
from support.processes import until

import unilog
from unilog.backends import CSV, MLflow
from unilog.testing import Memory


def make(name, backends=(), **options):
    with unilog.start(backends, name=name, capture=(), **options) as run:
        for step in (1, 2):
            run.log({"loss": step, "picture": unilog.Image(np.eye(2) * step)})
    return run


def csv_tags(run):
    return {row["name"]: row["value"] for row in stores.csv_rows(run.dir, "tags.csv")}


def test_a_closed_run_keeps_all_but_its_tags_and_sync_sends_them(database):
    with pytest.raises(MemoryError), unilog.start(["csv", MLflow(process=False)], name="a", tags={"k": 1}) as run:
        run.log({"loss": 1})
        raise MemoryError
    before = unilog.read(run.dir)
    ended = stores.mlflow_run(database, run.id).info.end_time
    assert "unilog sync" in printed("tag", "a", "k=2", "note=a=b c", "keep", "api_key=hunter2hunter2")
    printed("sync", "a")
    (run.dir / "summary.json").unlink()
    after = unilog.read(run.dir)
    theirs = stores.mlflow_run(database, run.id)
    for tags in (after.tags, theirs.data.tags, csv_tags(run)):
        assert {"k": "2", "note": "a=b c", "keep": ""}.items() <= tags.items()
    assert (after.status, after.step, after.attempts) == ("failed", 1, before.attempts)
    assert (theirs.info.status, theirs.info.end_time) == ("FAILED", ended)
    assert stores.mlflow_scalars(database, run.id)["train/loss"] == [(1, 1)]
    assert "hunter2" not in (run.dir / "journal.jsonl").read_text() and not list(run.dir.glob("inbox/*"))


def test_a_live_run_takes_a_tag_at_once_and_its_windows_stay_whole():
    with unilog.start([CSV(), memory := Memory(every=2)], name="a") as run:
        run.log({"loss": 1})
        run.state_dict()
        assert "sync" not in printed("tag", "a", "k=v")
        assert (unilog.read("a").status, unilog.read("a").tags["k"]) == ("running", "v")
        until(lambda: (run.dir / "csv" / "tags.csv").exists() and csv_tags(run).get("k") == "v")
        run.log({"loss": 3})
    assert memory.scalars("train/loss") == [(2, 2)] and not any("hparams" in one.values for one in memory.records)
    assert unilog.read("a").tags["k"] == "v"


def test_a_tag_outlasts_a_rewind_and_is_not_inherited():
    with unilog.start([], id="a") as run:
        run.log({"loss": 1})
        state = run.state_dict()
        printed("tag", "a", "early")
        run.log({"loss": 2})
    printed("tag", "a", "late")
    with unilog.start([], name="fork", fork=True) as fork:
        fork.load_state_dict(state)
    with unilog.start([], id="a") as run:
        run.load_state_dict(state)
        run.log({"loss": 3})
    assert {"early", "late"} <= unilog.read("a").tags.keys() and not {"early", "late"} & unilog.read("fork").tags.keys()


def test_a_run_that_died_on_another_machine_stays_killed():
    folder = make("a").dir
    lines = [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()][:-1]
    lines = [line | {"time": 1e9} if "time" in line else line for line in lines]
    lines[0]["host"] = f"not-{socket.gethostname()}"
    (folder / "journal.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "summary.json").unlink()
    printed("tag", "a", "k=v")
    assert (unilog.read("a").status, unilog.read("a").tags["k"]) == ("killed", "v")


def test_a_tag_needs_a_name():
    make("a")
    with pytest.raises(ValueError, match="has no name"):
        printed("tag", "a", "=v")


def test_rm_asks_first():
    run = make("a")
    for answer in ("n\n", "\n", ""):
        assert call("rm", "a", typed=answer).exit_code == 1 and unilog.read("a").step == 2
    assert str(run.dir) in call("rm", "a", typed="y\n").stdout and not run.dir.exists()


def test_rm_leaves_forks_and_what_links_lead_to():
    with unilog.start([], name="a") as run:
        run.log({"picture": unilog.Image(np.eye(2))})
        state = run.state_dict()
    with unilog.start([], name="fork", fork=True) as fork:
        fork.load_state_dict(state)
    Path("data").mkdir()
    Path("data/kept").touch()
    (run.dir / "data").symlink_to(Path("data").absolute())
    (run.dir / "media" / "fork").symlink_to(fork.dir)
    Path("latest").symlink_to(run.dir)
    with pytest.raises(ValueError, match="is a link"):
        printed("rm", "latest", "--yes")
    printed("rm", run.dir, "a", "--yes")
    assert not run.dir.exists() and Path("data/kept").exists()
    assert unilog.read("fork").media("picture")[0][1].to_pil().size == (2, 2)


def test_rm_removes_nothing_if_one_is_live_or_no_run():
    good = make("good")
    outer = make("outer")
    shutil.copytree(good.dir, outer.dir / "sub" / "inner")
    Path("diary").mkdir()
    Path("diary/journal.jsonl").write_text('{"dear": "diary"}\n')
    with unilog.start([], name="live"):
        refused = {
            "live": "still being written",
            "runs": "folder of runs",
            "": "folder of runs",
            "diary": "not that of a run",
            "outer": "holds another run",
            "goood": "Near names: good",
        }
        for reference, message in refused.items():
            with pytest.raises((ValueError, OSError), match=message):
                printed("rm", "good", reference, "--yes")
    assert len(unilog.runs()) == 3 and Path("diary/journal.jsonl").exists()


def test_rm_chooses_among_a_folder_by_a_condition():
    for rate in (1, 2, 3):
        make(f"lr-{rate}", hparams={"lr": rate})
    assert "these 2 runs" in call("rm", "runs", "--where", "lr>1", typed="y\n").stdout
    assert [history.name for history in unilog.runs()] == ["lr-1"]


def test_rm_takes_only_exact_names():
    for name in ("vit-b", "ViT-B"):
        make(name, hparams={"optimizer": "Adam"})
    printed("rm", "vit-b", "--yes")
    with pytest.raises(FileNotFoundError, match="Near names: ViT-B"):
        printed("rm", "vit-b", "--yes")
    for condition in ("name=vit-b", "name=vit*", "name!=vit-b", "optimizer=adam", "optimizer!=adam"):
        assert printed("rm", "runs", "--where", condition, "--yes") == "No run matches.\n"
    for condition, message in {"LOSS>0": "Near names", "optimizer!=adma": "would choose them all"}.items():
        with pytest.raises(ValueError, match=message):
            printed("rm", "runs", "--where", condition, "--yes")
    with pytest.raises(ValueError, match="empty argument"):
        printed("rm", "", "--where", "loss>0", "--yes")
    assert [history.name for history in unilog.runs()] == ["ViT-B"]


def test_rm_needs_force_for_a_run_with_unsent_values():
    make("sent", "csv")
    shutil.rmtree(make("behind", "csv").dir / "delivery")
    with pytest.raises(ValueError, match=r"behind has values that have not reached csv.*unilog sync.*--force"):
        printed("rm", "sent", "behind", "--yes")
    assert len(unilog.runs()) == 2
    printed("rm", "sent", "behind", "--yes", "--force")
    assert len(unilog.runs()) == 0
