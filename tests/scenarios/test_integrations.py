import itertools
import runpy
import sys

import pytest
from support import stores
from support.processes import ROOT, only_run

import unilog

FOLDER = ROOT / "integrations"


@pytest.mark.parametrize("script", sorted(FOLDER.glob("*_digits.py")), ids=lambda path: path.stem)
def test_each_script_learns_the_digits_and_logs_it(script, monkeypatch, warnings):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [script.name, "--epochs", "4", "--backends", "csv,tensorboard,console"])
    runpy.run_path(str(script), run_name="__main__")["run"].close()
    history, curves = unilog.read(only_run()), stores.csv_scalars(only_run())
    (accuracy,) = [curve for name, curve in curves.items() if name.startswith("val/") and name.endswith("accuracy")]
    assert [step for step, _ in accuracy] == [44, 88, 132, 176] and accuracy[-1][1] > 0.5
    assert len(curves["train/lr"]) == 176 and len(curves["gradients/global_norm"]) == 4
    assert any(name.startswith("weights/") for name in history.names)
    assert history.status == "finished" and warnings() == []


@pytest.mark.parametrize(
    ("script", "name", "last_step"),
    [
        ("xgboost_trees", "val/mlogloss", 10),
        ("lightgbm_trees", "val/multi_logloss", 10),
        ("stable_baselines3_cartpole", "train/loss", 512),
    ],
)
def test_each_script_with_no_epochs_logs_up_to_its_last_step(script, name, last_step, monkeypatch, warnings):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [script, "--epochs", "1", "--backends", "csv,tensorboard,console"])
    runpy.run_path(str(FOLDER / f"{script}.py"), run_name="__main__")["run"].close()
    curves = stores.csv_scalars(only_run())
    assert curves[name][-1][0] == last_step and any(one.startswith("train/") for one in curves)
    assert unilog.read(only_run()).status == "finished" and warnings() == []


def test_the_jax_script_learns_the_digits_and_logs_every_step(monkeypatch, warnings):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", ["jax_scan.py", "--epochs", "3", "--backends", "csv"])
    runpy.run_path(str(FOLDER / "jax_scan.py"), run_name="__main__")
    curves = stores.csv_scalars(only_run())
    assert [step for step, _ in curves["train/gradient_norm/out"]] == list(range(1, 151))
    assert [step for step, _ in curves["val/accuracy"]] == [50, 100, 150] and curves["val/accuracy"][-1][1] > 0.8
    assert warnings() == []


def run_with_mlflow(script, arguments, monkeypatch):
    monkeypatch.setenv("UNILOG_BACKENDS", "mlflow,tensorboard")
    monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
    runpy.run_path(str(FOLDER / script), run_name="__main__")


def test_ppo_written_for_summary_writer_shows_everything_in_mlflow(database, monkeypatch, warnings):
    run_with_mlflow("ppo_summary_writer.py", "--updates 2 --rollout 60", monkeypatch)
    curves = stores.mlflow_scalars(database)
    assert [step for step, _ in curves["losses/value_loss"]] == [60, 120]
    assert [step for step, _ in curves["actions/left"]] == [0, 1]
    ends, lengths = zip(*curves["charts/episodic_return"], strict=True)
    assert ends == tuple(itertools.accumulate(lengths)) and curves["hparam/best_return"] == [(0, max(lengths))]
    assert stores.mlflow_run(database).data.params["rollout"] == "60"
    files = " ".join(stores.mlflow_files(database))
    assert "longest episode" in files and "hyperparameters" in files
    (note,) = warnings()
    assert "add_graph" in note


def test_a_language_model_written_for_wandb_shows_everything_in_mlflow(database, monkeypatch, warnings):
    run_with_mlflow("language_model_wandb.py", "--iterations 4 --eval-every 4", monkeypatch)
    curves = stores.mlflow_scalars(database)
    assert [step for step, _ in curves["train/loss"]] == [0, 1, 2, 3, 4]
    assert [step for step, _ in curves["val/loss"]] == [0, 4]
    assert {"best/val/loss", "perplexity", "tokens"} <= curves.keys()
    assert stores.mlflow_run(database).data.params["context"] == "6"
    files = " ".join(stores.mlflow_files(database))
    assert "embeddings" in files and "samples" in files
    assert warnings() == []


def test_the_gan_keeps_its_pictures_and_has_one_step_a_batch(monkeypatch, warnings):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", ["lightning_gan.py", "--epochs", "2", "--backends", "csv"])
    runpy.run_path(str(FOLDER / "lightning_gan.py"), run_name="__main__")["logger"].run.close()
    history = unilog.read(only_run())
    assert [step for step, _ in history.media("generated")] == [0, 1]
    assert len(history.scalars("critic_loss")) == history.step == 88 and warnings() == []


@pytest.mark.slow
def test_the_sweep_registers_its_winner_and_both_trackers_show_what_it_got_wrong(database, monkeypatch, warnings):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys, "argv", ["optuna_sweep.py", "--trials", "2", "--epochs", "3"])
    found = runpy.run_path(str(FOLDER / "optuna_sweep.py"), run_name="__main__")
    winner = found["winner"]
    assert found["accuracy"] == pytest.approx(found["study"].best_value) == winner.scalars("val/accuracy")[-1][1]
    champion = stores.mlflow_client(database).get_model_version_by_alias("digits", "champion")
    assert champion.run_id == winner.links["mlflow"].id and warnings() == []
    on_mlflow = " ".join(stores.mlflow_files(database, winner.id))
    on_wandb = {name for row in stores.wandb_rows(winner.dir) for name in row}
    for name in ("mistakes", "roc", "ink", "worst"):
        assert name in on_mlflow and any(name in key for key in on_wandb)
