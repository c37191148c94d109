import subprocess
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from support.processes import script, until
from support.stores import csv_scalars

import unilog
from unilog.backends import CSV


@pytest.mark.parametrize(
    "backends",
    [
        {"type": "CSV", "every": "2"},
        [{"type": "csv", "every": 2.0}],
        OmegaConf.create([{"type": "csv", "every": 2}]),
        CSV(every=2),
    ],
)
def test_backends_as_they_come_from_a_config(backends):
    with unilog.start(backends) as run:
        run.log({"x": 1})
        run.log({"x": 3})
    assert csv_scalars(run.dir)["train/x"] == [(2, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": "mlfow"}, "Did you mean 'mlflow'"),
        ({"backends": {"type": "csv", "evry": 2}}, "Did you mean 'every'"),
        ({"backends": {"type": "wandb", "entitiy": "x"}}, "Did you mean 'entity'"),
        ({"backends": {"type": "csv", "every": 0}}, "no cadence"),
        ({"backends": {"type": "csv", "span": "run"}}, "'window' or 'epoch'"),
        ({"backends": {"every": 2}}, "without 'type'"),
        ({"backends": ["csv", "CSV"]}, "twice"),
        ({"reduce": {"x": "median"}}, "mean, sum, min, max, last"),
        ({"timeout": "soon"}, "seconds"),
        ({"hparams": 3}, "dict, Namespace"),
        ({"name": "n" * 2_000}, "limit"),
    ],
)
def test_a_mistake_raises_at_start_and_says_how_to_mend_it(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        unilog.start(**options)
    assert not Path("runs").exists()


def test_an_unwritable_folder_raises():
    Path("file").touch()
    with pytest.raises(OSError, match="dir="):
        unilog.start(dir="file")


def test_a_missing_sdk_raises(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install rerun-sdk"):
        unilog.start("rerun")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("model", {}, "use unilog.start"),
        (torch.nn.ReLU(), {"evaluator": 1}, "no evaluator="),
        (torch.nn.ReLU(), {"optimizer": 1}, "torch optimizer"),
        (torch.nn.ReLU(), {"watch": "weigths"}, "Did you mean 'weights'"),
        (torch.nn.ReLU(), {"traces": {"x": 1}}, "needs a function"),
    ],
)
def test_a_mistake_raises_at_attach(target, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        unilog.attach(target, **options)
    assert not list(Path("runs").rglob("journal.jsonl"))


def test_the_folder_is_dir_project_id(tmp_path):
    with unilog.start() as default, unilog.start(dir=Path("a"), project="p", id=7) as named:
        assert default.dir == tmp_path / "runs" / tmp_path.name / default.id
        assert named.dir == tmp_path / "a" / "p" / "7"


def test_names_cannot_lead_out_of_the_folder(tmp_path):
    with unilog.start(project="../..", id="../x") as run:
        run.log({"../../y": unilog.File(b"x", "../../z.txt")})
    assert run.dir.parent.parent == tmp_path / "runs"
    assert all(run.dir in path.parents for path in tmp_path.rglob("*") if path.is_file())


def test_the_environment_switches_backends_and_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("UNILOG_BACKENDS", "TensorBoard, csv")
    monkeypatch.setenv("UNILOG_DIR", "elsewhere")
    with unilog.start() as unnamed, unilog.start("csv") as named:
        pass
    assert unnamed.dir.parents[1] == tmp_path / "elsewhere"
    assert (unnamed.dir / "tensorboard").exists() and not (named.dir / "tensorboard").exists()


def test_disabled_makes_everything_a_no_op(monkeypatch, tmp_path, warnings):
    monkeypatch.setenv("UNILOG_DISABLED", "1")
    for run in (unilog.start(["mlflow", "wandb"], hparams={"a": 1}), unilog.attach(torch.nn.ReLU(), watch=True)):
        with run:
            run.trace("t", lambda context: pytest.fail("it ran"))
            run.subscribe(print)
            run.watch(torch.nn.ReLU())
            run.log({"x": 1})
            run.load_state_dict(run.state_dict())
            run.end_epoch()
            run.flush()
    assert list(tmp_path.iterdir()) == [] and warnings() == []


def test_each_link_is_printed_once(capsys):
    with unilog.start() as run:
        run.flush()
        run.flush()
    assert capsys.readouterr().err == f"unilog: CSV: {run.dir / 'csv' / 'metrics.csv'}\n"


def test_no_link_is_printed_to_a_run_that_a_checkpoint_replaces(capsys):
    with unilog.start() as first:
        first.log({"loss": 1.0})
        state = first.state_dict()
    capsys.readouterr()
    with unilog.start() as run:
        until((run.dir / "csv" / "metrics.csv").exists)
        run.load_state_dict(state)
        run.log({"loss": 0.5})
    assert capsys.readouterr().err == f"unilog: CSV: {first.dir / 'csv' / 'metrics.csv'}\n"


def test_the_git_commit_is_a_tag():
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
    with unilog.start([], tags=["baseline"]) as run:
        pass
    tags = unilog.read(run.dir).tags
    assert tags["git_commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert tags["baseline"] == ""


def test_the_public_names_are_listed_at_once_and_imported_when_used():
    script("""
        import sys, unilog
        assert set(unilog.__all__) <= set(dir(unilog)) and "unilog.run" not in sys.modules
        assert not hasattr(unilog, "strat")
        assert unilog.start.__name__ == "start" and "unilog.reading" not in sys.modules
        assert unilog.attach is unilog.frameworks.attach
        from unilog import *
        assert History is unilog.reading.history.History
    """)


def test_no_framework_or_sdk_is_imported_unasked():
    script("""
        import sys, unilog
        heavy = {"torch", "keras", "jax", "lightning", "mlflow", "wandb", "rerun", "pandas", "tensorflow"}
        assert not (heavy | {"tensorboard"}) & set(sys.modules)
        with unilog.start("tensorboard", hparams={"a": 1}) as run:
            run.log({"x": 1, "h": unilog.Histogram([1, 2])})
        assert not heavy & set(sys.modules)
    """)
