"""`unilog import` on MLflow's stores and server."""

import logging
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.imports import command, curves, imported, only, snapshot, times
from support.stores import mlflow_client

import unilog

PICTURE = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)


def make(client, experiment="vision", location=None):
    run = client.create_run(client.create_experiment(experiment, location), 1_000_000, {"team": "a"}, "first")
    id = run.info.run_id
    for name, value in {"lr": 0.01, "layers": 3, "wide": True, "code": "007", "api_key": "0123456789"}.items():
        client.log_param(id, name, value)
    for number, (step, value) in enumerate([(0, 3), (1, math.nan), (1, 2), (2, 1), (1, 5)]):
        client.log_metric(id, "loss", value, 1_001_000 + number, step)
    client.log_metric(id, "val/acc", 0.5, 1_001_010, 2)
    client.log_metric(id, "system/cpu", 50, 1_001_000, 70)
    client.log_image(id, PICTURE, key="val/picture", step=2, timestamp=1_002_000, synchronous=True)
    client.log_text(id, "lr: 0.01\npassword: hunter2abc\n", "config.yaml")
    client.log_text(id, "weights", "weights.pkl")
    return id


def check(history):
    assert curves(history) == {
        "loss": [(0, 3), (1, "nan"), (1, 2), (1, 5), (2, 1)], "val/acc": [(2, 0.5)], "system/cpu": [(70, 50)],
    }  # fmt: skip
    assert (times(history, "val/acc"), history.step, history.tags["team"]) == ([1_001.01], 2, "a")
    assert history.hparams == {"lr": 0.01, "layers": 3, "wide": True, "code": "007", "api_key": "***"}
    ((step, image),) = history.media("val/picture")
    assert step == 2 and np.array_equal(image.to_pil(), PICTURE)
    assert history.media("config.yaml")[0][1].data == b"lr: 0.01\npassword: ***\n"


def test_a_database_is_only_read_and_a_run_is_completed_later(database, tmp_path):
    client = mlflow_client(database)
    id = make(client, location=(tmp_path / "files").as_uri())
    client.delete_run(client.create_run("0").info.run_id)
    before = Path("mlflow.db").read_bytes()
    assert "files that are large or no media (1)" in command("import", "mlflow:sqlite:///mlflow.db")
    assert Path("mlflow.db").read_bytes() == before
    check(only())
    assert (only().dir, only().name, only().status) == (tmp_path / "runs/vision" / id, "first", "killed")
    assert "up to date" in command("import", "mlflow:mlflow.db")
    client.log_metric(id, "loss", 9, 1_000_500, 0)  # it comes before all others
    client.set_terminated(id, "FAILED", 1_009_000)
    assert "1 new value " in command("import", f"mlflow:{database}")
    assert only().scalars("loss")[:2] == [(0, 3), (0, 9)]
    assert [(one.status, one.start_time, one.end_time) for one in only().attempts] == [("failed", 1_000, 1_009)]
    assert "Name it as mlflow:mlflow.db" in command("import", "mlflow.db", fails=True)


def test_a_folder_store_that_was_kept_in_git_and_moved(monkeypatch, tmp_path, warnings):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow_client((tmp_path / "mlruns").as_uri())
    make(client)
    client.delete_run(client.create_run("0").info.run_id)
    id = client.create_run("0", run_name="old").info.run_id
    Path("mlruns/0", id, "metrics/loss").write_bytes(b"1000 0.5\r\n<<<<<<< HEAD\r\n2000 0.25 3\r\n")
    shutil.move("mlruns", "project/mlruns")
    for path in sorted(Path("project").rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    before = snapshot("project"), sorted(Path("project").rglob("*"))
    command("import", "project", fails=True)
    assert "name it as mlflow:" in warnings()[0]
    command("import", "mlflow:project/mlruns")
    assert sorted(imported()) == ["first", "old"]
    assert (snapshot("project"), sorted(Path("project").rglob("*"))) == before
    check(imported("runs/vision")["first"])
    assert curves(imported("runs/Default")["old"]) == {"loss": [(0, 0.5), (3, 0.25)]} and "Line 2" in warnings()[-1]


@pytest.mark.parametrize("uri", ["{}/private", "http://127.0.0.1:9/0/abc/artifacts"])
def test_a_store_leads_to_no_other_folder_and_no_web_server(uri, tmp_path, warnings):
    for folder in ("mlruns/0/abc", "private"):
        Path(folder).mkdir(parents=True)
    Path("private/diary.txt").write_text("dear")
    Path("mlruns/0/abc/meta.yaml").write_text(f"start_time: 1000\nartifact_uri: {uri.format(tmp_path)}\n")
    command("import", "mlflow:mlruns")
    assert not only().names and not warnings()


def test_a_database_in_pages_that_was_moved_with_its_files(database, monkeypatch, tmp_path):
    from mlflow import MlflowClient

    client = mlflow_client(database)
    make(client, location=(tmp_path / "files").as_uri())
    for name in "ab":
        client.create_run("0", run_name=name)
    shutil.move("files", "moved/files")
    shutil.copy("mlflow.db", "moved")
    search = MlflowClient.search_runs
    monkeypatch.setattr(MlflowClient, "search_runs", lambda *given, **named: search(*given, **named, max_results=1))
    command("import", "mlflow:moved/mlflow.db", "--project", "all")
    assert sorted(imported("runs/all")) == ["a", "b", "first"]
    check(imported()["first"])


def test_what_unilog_sent_comes_back_as_the_same_series(database):
    pytest.importorskip("mlflow", "3.11")  # before that, a picture's name cannot hold a slash
    backend = unilog.backends.MLflow(process=False, every=1)
    with unilog.start(backend, hparams={"lr": 0.1, "k@": "1"}, capture=()) as run:
        for step in (1, 2):
            values = {
                "train/loss": step, "AR@100": 0.5, "note(s)": f"at {step}", "val/eye": unilog.Image(np.eye(2)),
                "a/w@": unilog.Histogram(np.arange(9) * step), "sound": unilog.Audio(np.zeros(8), 8_000),
                "rows": unilog.Table([[-1, "=a,b", None, 0.5]], list("wxyz")), "file": unilog.File(b"\0", "a.bin"),
            }  # fmt: skip
            run.log(values, step=step, phase=None)
        run.log_hparams({"lr": 0.2})
    command("import", f"mlflow:{database}", "--dir", "back")
    sent, back = unilog.read(run.dir), only("back")
    assert (sorted(back.names), curves(back), back.hparams) == (sorted(sent.names), curves(sent), sent.hparams)
    for name in values.keys() - curves(sent).keys():
        pair = [[(step, one.model_dump(exclude={"path"})) for step, one in run.media(name)] for run in (sent, back)]
        assert pair[0] == pair[1]
    assert "up to date" in command("import", f"mlflow:{database}", "--dir", "back")


def test_pictures_keep_their_names_from_mlflow_2(database, tmp_path):
    make(mlflow_client(database), location=(tmp_path / "files").as_uri())
    (picture,) = tmp_path.glob("files/*/artifacts/images/*.png")
    picture.rename(picture.with_name("val#picture%step%2%timestamp%1002000%vda50a5c.png"))
    command("import", f"mlflow:{database}")
    check(only())


@pytest.mark.slow
def test_a_server_whose_password_is_not_stored(mlflow_server):
    id = make(mlflow_client(mlflow_server), "imported")
    printed = command("import", "mlflow:" + mlflow_server.replace("//", "//me:hunter2abc@"))
    history = only("runs/imported")
    check(history)
    assert (history.id, history.tags["imported_from"]) == (id, f"mlflow:{mlflow_server}")
    assert "hunter2abc" not in printed + (history.dir / "journal.jsonl").read_text()


@pytest.mark.slow
def test_an_old_database_is_upgraded_as_a_copy_and_without_mlflows_warning(monkeypatch):
    import sqlalchemy
    from alembic.command import upgrade
    from mlflow.store.db import utils
    from mlflow.store.tracking.dbmodels.initial_models import Base

    uri = f"sqlite:///{Path('old.db').absolute()}"
    Base.metadata.create_all(sqlalchemy.create_engine(uri))
    upgrade(utils._get_alembic_config(uri), "a8c4a736bde6")
    before = Path("old.db").read_bytes()
    heard = []
    listener = logging.Handler()
    listener.emit = heard.append
    monkeypatch.setattr(logging.getLogger(utils.__name__), "handlers", [listener])
    assert "There are no runs" in command("import", "mlflow:old.db", fails=True)
    assert Path("old.db").read_bytes() == before and not heard
