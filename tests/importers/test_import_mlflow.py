"""`unilog import` on MLflow's stores and server."""

import math
from pathlib import Path

import numpy as np
import pytest
from support.imports import command, curves, imported, only, times
from support.stores import mlflow_client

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


def test_a_folder_store_in_pages(monkeypatch, tmp_path):
    from mlflow import MlflowClient

    with monkeypatch.context() as writing:
        writing.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        client = mlflow_client((tmp_path / "mlruns").as_uri())
        make(client)
        for name in "ab":
            client.create_run("0", run_name=name)
    search = MlflowClient.search_runs
    monkeypatch.setattr(MlflowClient, "search_runs", lambda *given, **named: search(*given, **named, max_results=1))
    command("import", "mlflow:mlruns", "--project", "all")
    assert sorted(imported("runs/all")) == ["a", "b", "first"]
    check(imported()["first"])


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
