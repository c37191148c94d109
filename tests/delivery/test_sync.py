import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import stores
from support.commands import sync
from support.processes import cli, python, started, until
from typer.testing import CliRunner

import unilog
from unilog.backends import MLflow
from unilog.cli import app
from unilog.delivery.servers import check_servers


def make(backends=(), **options):
    with unilog.start(backends, hparams={"width": 8}, **options) as run:
        for step in range(1, 11):
            run.log({"x": step})
        run.log({"picture": unilog.Image(np.eye(2))})
    return run


def test_a_copied_run_is_replayed_into_a_new_backend_once(database):
    with pytest.raises(ValueError), unilog.start([], hparams={"width": 8}, dir="far") as run:
        for step in range(1, 11):
            run.log({"x": step, "picture": unilog.Image(np.eye(2)) if step == 3 else None})
        raise ValueError
    times = unilog.read(run.dir).dataframe().query("name == 'train/x'")["time"]
    folder = shutil.move(run.dir, "copy")
    journal = Path(folder, "journal.jsonl").read_bytes()
    assert f"sending to MLflow ({database})" in cli("sync", folder, "--to", "MLflow", "--every", 5).stderr
    assert "up to date" in cli("sync", folder, "--to", "mlflow").stderr
    found = stores.mlflow_run(database)
    history = stores.mlflow_client(database).get_metric_history(found.info.run_id, "train/x")
    assert [(p.step, p.value, p.timestamp) for p in history] == [
        (s, s - 2, round(times.iloc[s - 1] * 1000)) for s in (5, 10)
    ]
    assert (found.info.status, found.data.params) == ("FAILED", {"width": "8"})
    assert sum(name.endswith(".png") for name in stores.mlflow_files(database)) == 1
    assert Path(folder, "journal.jsonl").read_bytes() == journal


def test_another_mlflow_store_gets_the_whole_run(database, empty_database):
    run = make(MLflow(process=False))
    other = f"sqlite:///{Path(shutil.copy(empty_database, 'other.db')).absolute()}"
    cli("sync", run.dir, "--to", "mlflow", env={"MLFLOW_TRACKING_URI": other})
    assert (
        stores.mlflow_scalars(other)["train/x"]
        == stores.mlflow_scalars(database)["train/x"]
        == unilog.read(run.dir).scalars("x")
    )


def test_an_offline_wandb_run_is_uploaded_once_there_is_a_key(wandb_service):
    run = make("wandb")
    assert "wandb login" in cli("sync", run.dir).stderr
    for _ in range(2):
        cli("sync", run.dir, env=wandb_service.environment)
    assert wandb_service.scalars(run.id)["train/x"] == [(step, step) for step in range(1, 11)]
    assert '"unsent": []' in cli("ls", "--json").stdout


def test_a_parent_folder_is_synced_past_a_run_that_cannot_be_read():
    runs = [make(id=name) for name in "abc"]
    journal = runs[0].dir / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"format":2', '"format":9'))
    assert "format 9" in cli("sync", "runs", "--to", "csv,tensorboard", code=1).stderr
    assert all(len(stores.tensorboard_scalars(run.dir)["train/x"]) == 10 for run in runs[1:])


def test_follow_delivers_while_the_run_is_written_and_ends_with_it():
    with unilog.start([]) as run, started("-m", "unilog", "sync", run.dir, "--to", "csv", "--follow") as follower:
        run.log({"x": 1})
        run.flush()
        until(lambda: (run.dir / "csv" / "metrics.csv").exists() and stores.csv_rows(run.dir))
        run.log({"x": 2})
        run.close()
        assert follower.wait() == 0
    assert stores.csv_scalars(run.dir)["train/x"] == [(1, 1), (2, 2)]


def test_a_backend_that_a_live_run_is_serving_is_not_served_twice():
    with unilog.start() as run:
        run.log({"x": 1})
        run.flush()
        assert "another process" in cli("sync", run.dir, code=0).stderr
        run.log({"x": 2})
    assert stores.csv_scalars(run.dir)["train/x"] == [(1, 1), (2, 2)]


def test_deleted_files_are_written_again_and_python_m_is_the_same_command():
    run = make("csv")
    shutil.rmtree(run.dir / "csv")
    python("-c", "from unilog.cli import main; main()", "sync", run.id)
    assert len(stores.csv_scalars(run.dir)["train/x"]) == 10


def test_a_backend_that_cannot_be_built_again_fails_the_sync():
    class Down(unilog.Backend):
        def write(self, records):
            raise ConnectionError

    assert "entry point" in cli("sync", make(Down(), timeout=0).dir, code=1).stderr


# Folders from someone else


def test_a_token_goes_to_the_folders_server_only_by_the_command_that_was_printed(proxy, monkeypatch, warnings):
    proxy.fault = 401
    run = make(MLflow(tracking_uri=proxy.url, process=False), dir="my runs")
    printed = shlex.split(warnings()[-1].partition("run: unilog ")[2])
    proxy.fault = None
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "made-up")
    assert not sync([run.dir], (), None, 60) and not sync([run.dir], ["mlflow"], None, 60)
    assert proxy.authorizations == set() and f"--trust {proxy.url}" in warnings()[-1]
    assert CliRunner().invoke(app, printed).exit_code == 0 and proxy.authorizations == {"Bearer made-up"}


@pytest.mark.parametrize(
    ("uri", "file", "text"),
    [
        ("http://127.0.0.1:9", ".mlflow/credentials", "[mlflow]"),
        ("http://127.0.0.1:9", ".netrc", "default login me password made-up"),
        ("postgresql://127.0.0.1:9/mlflow", ".pgpass", ""),
    ],
)
def test_credentials_in_files_count_too(uri, file, text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(".mlflow").mkdir()
    assert MLflow(tracking_uri=uri).do_without_credentials() == uri.startswith("http")
    Path(file).write_text(text)
    assert not MLflow(tracking_uri=uri).do_without_credentials()


def test_a_server_cannot_pass_for_the_users_by_ending_like_it(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:made-up@mine.invalid/")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "made-up")
    check_servers(MLflow(tracking_uri="https://mine.invalid"), trusted=())
    with pytest.raises(ValueError, match="Only the run's folder names"):
        check_servers(MLflow(tracking_uri="https://theirs.invalid:1/@mine.invalid"), trusted=())


def test_a_store_that_came_with_the_runs_cannot_pass_a_token_on(database, proxy, monkeypatch, warnings):
    stores.mlflow_client(database).create_experiment("lab", f"{proxy.url}/api/2.0/mlflow-artifacts/artifacts/lab")
    run = make(project="lab")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "made-up")
    assert not sync([run.dir], ["mlflow"], None, 60) and proxy.authorizations == set()
    assert f"--trust {database}" in warnings()[-1]
    assert sync([run.dir], ["mlflow"], None, 60, trusted=[database]) and proxy.authorizations == {"Bearer made-up"}


def test_wandb_settings_among_the_runs_are_refused(monkeypatch):
    run = make()
    (run.dir / "wandb").mkdir()
    (run.dir / "wandb/settings").write_text("[default]\nbase_url = http://127.0.0.1:9\n")
    monkeypatch.chdir(run.dir)
    assert "another folder" in str(CliRunner().invoke(app, ["sync", ".", "--to", "wandb"]).exception)


def test_sync_executes_nothing_in_the_folder_that_it_is_run_from(tmp_path):
    run = make()
    (run.dir / "wandb").mkdir()
    for name in ("wandb/__init__.py", "requests.py", "sitecustomize.py"):
        (run.dir / name).write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()")
    cli("sync", ".", "--to", "wandb", cwd=run.dir)
    assert stores.wandb_scalars(run.dir)["train/x"] and not Path("executed").exists()
