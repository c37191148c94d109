import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
from support import known, stores
from support.processes import cli

import unilog
from unilog import Artifact
from unilog.backends import CSV, MLflow
from unilog.testing import Memory


def tree(path):
    return {file.relative_to(path).as_posix(): file.read_text() for file in Path(path).rglob("*") if file.is_file()}


def kept(folder, name="train/model"):
    return [(step, artifact.path.read_text()) for step, artifact in unilog.read(folder).media(name)]


def log_text(run, text, **values):
    with open("model.pt", "w") as file:  # in place
        file.write(text)
    run.log({**values, "model": Artifact("model.pt")})


@pytest.fixture
def folder():
    Path("export/inner").mkdir(parents=True)
    Path("export/config.json").write_text("{}")
    Path("export/inner/weights.bin").write_text("weights")
    return Path("export")


def test_what_was_there_at_the_call_outlasts_overwriting_and_deleting(folder, warnings):
    wanted = tree(folder)
    with unilog.start([CSV(media_every=100)]) as run:
        for text in ("one", "two", "six"):
            log_text(run, text, loss=1)
        run.log({"export": Artifact("export/")})
        os.remove("model.pt")
        shutil.rmtree(folder)
    assert kept(run.dir) == [(1, "one"), (2, "two"), (3, "six")]
    ((_, export),) = unilog.read(run.dir).media("export")
    assert tree(export.path) == wanted and (export.name, export.size) == ("export", 9)
    rows = stores.csv_rows(run.dir, "media.csv")
    assert [(run.dir / "csv" / row["path"]).read_text() for row in rows[:3]] == ["one", "two", "six"]
    assert warnings() == [] and not list(run.dir.glob(".scratch*"))


def test_a_file_past_the_limit_of_other_values_takes_no_memory():
    with open("large.bin", "wb") as file:
        file.truncate(64 * 2**20)
    with unilog.start() as run:
        run.log({"warm": Artifact(__file__)})
        run.flush()
        tracemalloc.start()
        run.log({"large": Artifact("large.bin")})
        run.flush()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 16 * 2**20 and unilog.read(run.dir).media("large")[0][1].path.stat().st_size == 64 * 2**20


def test_links_are_followed_only_within_a_folder(folder, warnings):
    Path("private").mkdir()
    Path("private/key").write_text("secret")
    for name, target in {"out": "../private", "key": "../private/key", "loop": ".", "same": "config.json"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    Path("latest").symlink_to(folder)
    with unilog.start([]) as run:
        run.log({"export": Artifact("latest")})
    ((_, export),) = unilog.read(run.dir).media("export")
    assert tree(export.path) == {"config.json": "{}", "same": "{}", "inner/weights.bin": "weights"}
    assert len(warnings()) == 1 and "leaves out" in warnings()[0]


def test_a_folder_that_holds_the_run_is_not_copied_into_itself(folder):
    with unilog.start([], dir=folder / "runs") as run:
        run.log({"first": Artifact(folder), "second": Artifact(folder)})
    assert sum(name.endswith("weights.bin") for name in tree(unilog.read(run.dir).media("second")[0][1].path)) == 1


@pytest.mark.parametrize(("path", "cause"), [("nowhere", "no file or folder"), (3, "path"), ("s3://", "bucket")])
def test_a_bad_path_is_one_warning(path, cause, warnings):
    with unilog.start([]) as run:
        for _ in range(2):
            run.log({"loss": 1, "model": Artifact(path)})
    assert len(warnings()) == 1 and cause in warnings()[0]
    assert unilog.read(run.dir).scalars("loss") == [(1, 1), (2, 1)]


def test_a_full_disk_is_one_warning_and_leaves_no_half_copy(folder, monkeypatch, warnings):
    def fill(source, target):
        Path(target).write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("unilog.util.trees._clone", lambda source, target: False)
    monkeypatch.setattr(shutil, "copyfile", fill)
    with unilog.start([]) as run:
        for _ in range(2):
            run.log({"loss": 1, "export": Artifact(folder)})
    assert len(warnings()) == 1 and "No space" in warnings()[0]
    assert "half" not in tree(run.dir).values() and len(unilog.read(run.dir).scalars("loss")) == 2


def test_the_half_copy_of_a_killed_process_goes_at_the_next_start():
    script = """
import os, shutil, unilog
from unilog.util import trees
trees._clone = lambda source, target: open(target, "w").write("half") and os._exit(9)
unilog.start([], id="a", project="p").log({"model": unilog.Artifact(os.__file__)})
"""
    subprocess.run([sys.executable, "-c", script], check=False)
    assert "half" in tree("runs").values()
    unilog.start([], id="a", project="p").close()
    assert "half" not in tree("runs").values()


def test_only_a_plug_in_that_names_the_kind_gets_it(warnings):
    seen = []

    class Old(unilog.Backend):
        def write(self, records):
            seen.extend((type(self).__name__, name) for record in records for name in record.values)

    class New(Old):
        kinds = (Artifact,)

    with unilog.start([Old(), New(), memory := Memory()]) as run:
        log_text(run, "one")
    assert seen == [("New", "train/model")] and memory.values("train/model")[0][1].path.read_text() == "one"
    assert sum("does not take Artifact" in warning for warning in warnings()) == 1


def test_a_reader_without_the_kind_finds_a_text_that_says_where_it_lies():
    with unilog.start(["tensorboard"]) as run:
        log_text(run, "one")
    (line,) = [one for one in map(json.loads, (run.dir / "journal.jsonl").open()) if one.get("name") and "value" in one]
    where = unilog.read(run.dir).media("model")[0][1].path.relative_to(run.dir).as_posix()
    assert line["value"] == {"kind": "text", "text": f"model.pt is stored as {where} in the run's folder"}
    assert where in str(stores.tensorboard_values(run.dir)["train/model"])


def test_a_fork_stands_alone_and_a_rewind_takes_back():
    with unilog.start([]) as parent:
        log_text(parent, "one", loss=1)
        state = parent.state_dict()
        log_text(parent, "two", loss=1)
    with unilog.start([], fork=True) as fork:
        fork.load_state_dict(state)
    with unilog.start([], fork=False) as again:
        again.load_state_dict(state)
        log_text(again, "new", loss=1)
    assert kept(parent.dir) == [(1, "one"), (2, "new")]
    shutil.rmtree(parent.dir)
    assert kept(fork.dir) == [(1, "one")]


def test_a_joined_writer_adds_one():
    with unilog.start([]) as run:
        run.log({"loss": 1})
    with unilog.join(run.dir) as guest:
        log_text(guest, "one")
    assert kept(run.dir) == [(1, "one")]


def test_one_from_before_training_goes_to_the_run_that_a_checkpoint_names():
    with unilog.attach(trainer := known.hugging_face_trainer(save_strategy="epoch"), [], fork=False) as first:
        trainer.train()
    with unilog.attach(trainer := known.hugging_face_trainer(), [], fork=False) as run:
        log_text(run, "early")
        run.state_dict()
        os.remove("model.pt")
        trainer.train("out/checkpoint-3")
    assert kept(first.dir) == [(3, "early")] and list(first.dir.parent.iterdir()) == [first.dir]


def test_they_are_mlflows_artifacts_and_a_slow_upload_holds_up_no_scalar(folder, database, monkeypatch):
    from mlflow import MlflowClient

    free = threading.Event()
    began = threading.Event()
    upload = MlflowClient.log_artifacts
    monkeypatch.setattr(MlflowClient, "log_artifacts", lambda *args: began.set() or (free.wait(60) and upload(*args)))
    with unilog.start([MLflow(tracking_uri=database, process=False, every=1)], timeout=0.2, capture=()) as run:
        run.log({"loss": 1, "export": Artifact(folder)})
        log_text(run, "one", loss=2)
        while not began.is_set() or len(stores.mlflow_scalars(database).get("train/loss", ())) < 2:
            run.flush()
        free.set()
        while len(stores.mlflow_files(database)) < 3:
            run.flush()
    found = {name.split("/", 4)[4]: path.read_text() for name, path in stores.mlflow_files(database).items()}
    assert found == {"export/config.json": "{}", "export/inner/weights.bin": "weights", "model.pt": "one"}


@pytest.mark.parametrize("hangs", [False, True])
def test_close_waits_for_an_upload_only_while_it_reads(hangs):
    sent = []
    over = threading.Event()

    class Slow(unilog.Backend):
        kinds = (Artifact,)

        def write(self, records):
            with records[0].values["train/large"].path.open("rb") as file:
                while file.read(2**20):
                    over.wait(60 if hangs else 0.1)
            sent.append(records[0].step)

    with open("large.bin", "wb") as file:
        file.truncate(30 * 2**20)
    with unilog.start([Slow()], timeout=0.5 if hangs else 2) as run:
        run.log({"large": Artifact("large.bin")})
    assert sent == ([] if hangs else [0])
    over.set()


def test_a_copied_run_syncs_and_no_path_leads_out_of_it(folder, database):
    with unilog.start([], capture=()) as run:
        log_text(run, "one")
        run.log({"export": Artifact(folder), "config": Artifact(folder / "config.json")})
    shutil.move(run.dir, "copy")
    Path("private").write_text("secret")
    (next(Path("copy").glob("artifacts/*/export")) / "link").symlink_to(Path("private").absolute())
    journal = Path("copy/journal.jsonl")
    journal.write_text(journal.read_text().replace('"name":"config.json"', '"name":"../../../private"'))
    told = cli("sync", "copy", "--to", "mlflow").stderr
    assert "Skipped 'train/export'" in told and "Skipped 'train/config'" in told
    assert [path.read_text() for path in stores.mlflow_files(database).values()] == ["one"]
