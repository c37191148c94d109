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
