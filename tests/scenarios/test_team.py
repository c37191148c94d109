"""A repository's config, ``unilog check``, and the fields that say what is safe to delete."""

from pathlib import Path

import pytest
from support import stores
from support.commands import call, printed, words
from support.servers import free_port

import unilog


def backends_of(run):
    return sorted(path.name for path in Path(run.dir).iterdir() if path.name in ("csv", "tensorboard"))


def logged(*backends, **options):
    with unilog.start(*backends, **options) as run:
        for loss in (4.0, 2.0, 3.0, 1.0):
            run.log({"loss": loss})
    return run


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", '[tool.unilog]\nproject = "team"\ndir = "kept"\n[tool.unilog.backends.csv]\nevery = 2'),
        ("unilog.toml", 'project = "team"\ndir = "kept"\nbackends = [{type = "csv", every = 2}]'),
        ("unilog.toml", '\ufeff[tool.unilog]\r\nProject = "team"\r\ndir = "kept"\r\nbackends.CSV.every = 2'),
    ],
)
def test_a_config_above_the_working_folder_sets_the_run_and_the_commands(name, text, tmp_path, monkeypatch):
    Path(name).write_bytes(text.encode())
    Path("src").mkdir()
    monkeypatch.chdir("src")
    run = logged(name="a")
    assert run.dir.parent == tmp_path / "kept" / "team"
    assert stores.csv_scalars(run.dir)["train/loss"] == [(2, 3.0), (4, 2.0)]
    assert words("ls")[1][0] == "a" and unilog.read("a").step == 4


def test_an_argument_wins_over_a_variable_and_that_over_the_file(monkeypatch):
    Path("unilog.toml").write_text('tags = {team = "vision", stage = "dev"}\n[backends.csv]\nevery = 4')
    assert backends_of(logged()) == ["csv"]
    monkeypatch.setenv("UNILOG_BACKENDS", "tensorboard")
    assert backends_of(logged()) == ["tensorboard"]
    run = logged("csv", tags={"stage": "final"})
    assert stores.csv_scalars(run.dir)["train/loss"] == [(4, 2.5)]
    assert unilog.read(run.dir).tags.items() >= {"team": "vision", "stage": "final"}.items()


def test_a_trackers_own_variable_wins_over_the_file(database, monkeypatch):
    Path("unilog.toml").write_text(f'[backends.mlflow]\ntracking_uri = "http://127.0.0.1:{free_port()}"')
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    logged()
    assert stores.mlflow_run(database).data.metrics["train/loss"] == 1.0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('projct = "a"', r"unilog\.toml has the key 'projct'.*Near keys: project"),
        ("[backends.csv]\nevry = 2", r"(?s)unilog\.toml.*evry"),
        ('backends = ["mlfow"]', r"unilog\.toml.*mlflow"),
        ('per_rank = "no"', r"unilog\.toml, per_rank is true or false"),
        ("project = a", r"unilog\.toml is not valid TOML"),
    ],
)
def test_a_mistake_in_the_config_names_the_file(text, message):
    Path("unilog.toml").write_text(text)
    with pytest.raises((ValueError, TypeError), match=message):
        unilog.start()
    assert not Path("runs").exists()


def test_a_config_in_a_runs_folder_is_never_read(monkeypatch):
    folder = logged([]).dir
    (folder / "unilog.toml").write_text('project = "planted"')
    monkeypatch.chdir(folder)
    assert logged([]).dir.parent.name != "planted"
    monkeypatch.setenv("UNILOG_CONFIG", "unilog.toml")
    with pytest.raises(ValueError, match="in a run's folder"):
        unilog.start([])


def test_check_names_each_source_and_leaves_no_run(proxy, wandb_service, monkeypatch):
    Path("unilog.toml").write_text(
        f'project = "checked"\nbackends.mlflow.tracking_uri = "{proxy.url}"\nbackends.wandb = {{}}'
    )
    for name, value in {"WANDB_BASE_URL": wandb_service.url, "WANDB_API_KEY": "k" * 40, "UNILOG_DIR": "kept"}.items():
        monkeypatch.setenv(name, value)
    before = len(stores.mlflow_runs(proxy.url))
    said = printed("check")
    assert (
        "dir = " in said and "(UNILOG_DIR)" in said and f"project = checked  ({Path('unilog.toml').absolute()})" in said
    )
    assert [line.split()[0] for line in said.split("\n\n")[1].splitlines()] == ["ok"] * 3 and "k" * 40 not in said
    assert len(stores.mlflow_runs(proxy.url)) == before and not wandb_service.runs
    assert [path.name for path in Path().iterdir()] == ["unilog.toml"]


@pytest.mark.parametrize(("fault", "cause"), [(401, "UNAUTHENTICATED"), ("hang", "no answer in 2 s")])
def test_check_fails_where_a_job_would_not_get_through(fault, cause, proxy, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
    stores.mlflow_runs(proxy.url)
    proxy.fault = fault
    result = call("check", "--to", "mlflow", "--to", "csv", "--timeout", 2)
    folder, mlflow, csv = result.stdout.split("\n\n")[1].splitlines()
    assert result.exit_code == 1 and folder.startswith("ok") and csv.startswith("ok")
    assert mlflow.startswith("failed") and cause in mlflow


def test_check_fails_for_a_folder_that_cannot_be_made():
    Path("taken").write_text("")
    result = call("check", "--dir", "taken/runs")
    assert result.exit_code == 1 and "failed  The folder" in result.stdout


def test_size_and_unsent_tell_which_folders_are_safe_to_delete(proxy):
    mlflow = {"type": "mlflow", "tracking_uri": proxy.url}
    logged([mlflow], name="sent")
    proxy.fault = 503
    with unilog.start([mlflow, "csv"], name="behind", timeout=1) as run:
        run.log({"blob": unilog.Text("x" * 300_000)})

    def names(condition):
        return [one.name for one in unilog.runs().where(condition)]

    assert names("unsent") == names("unsent=MLflow") == names("size>200kB") == ["behind"]
    assert names("not unsent") == names("size<0.2 MB") == ["sent"] and names("unsent=csv") == []
    assert "mlflow" in printed("ls", "--columns", "size,unsent")
    proxy.fault = None
    printed("sync", "behind")
    assert names("unsent") == []


@pytest.mark.parametrize(("name", "table"), [("pyproject.toml", "Tool.Unilog"), ("unilog.toml", "Unilog")])
def test_the_configs_table_is_found_in_any_letter_case(name, table):
    Path(name).write_text(f'[{table}]\nproject = "vision"')
    with unilog.start([]) as run:
        assert run.dir.parent.name == "vision"
