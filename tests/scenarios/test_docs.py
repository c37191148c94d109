"""Runs the manual's examples and commands, and checks its links."""

import os
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import known, learners, manual, stores
from support.processes import ROOT
from typer.testing import CliRunner

import unilog
from unilog.cli import app
from unilog.testing import BackendContract

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [page for page in PAGES if "```python" in page.read_text() and page != manual.TUTORIAL]


def given(heading):
    """What an example under `heading` takes for granted."""
    model = known.Model()
    names = {
        "model": model,
        "optimizer": known.sgd(model),
        "train": known.loader(known.TRAIN),
        "val": known.loader(known.VAL),
    }
    if heading in ("Lightning", "unilog"):
        import lightning

        trainer, module = (
            lightning.Trainer(max_epochs=1, **known.QUIET),
            known.lightning_module(lightning.LightningModule),
        )
        return names | {"trainer": trainer, "model": module()}
    if heading == "Keras":
        return dict(zip("xy", known.keras_data(known.TRAIN), strict=True), model=known.keras_model())
    if heading == "Checkpoints":
        return {"trainer": known.hugging_face_trainer(save_strategy="epoch")}
    if heading == "Hugging Face":
        return {"trainer": known.hugging_face_trainer()}
    if heading == "Ignite":
        return names | dict(zip(("trainer", "evaluator"), known.ignite_engines(model, names["optimizer"]), strict=True))
    if heading == "Stable-Baselines3":
        return {"model": learners.agent()}
    if heading == "XGBoost and LightGBM":
        return {"x": learners.X, "y": learners.Y, "x_val": learners.X_VAL, "y_val": learners.Y_VAL}
    if heading == "Accelerate":
        from accelerate import Accelerator

        return {"accelerator": Accelerator(cpu=True)}
    return names


def command(line):
    """Runs a `unilog` command in this process. One that installs, or names a server, is left out."""
    program, *arguments = shlex.split(line, comments=True)
    if program in ("pip", "make") or re.search(r"https?://|wandb:", line):
        return ""
    assert program == "unilog", f"only the tutorial's test has a shell: {line}"
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "120"}, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, database, tmp_path, warnings, capsys):
    namespace = {"__name__": __name__}

    def example(block):
        namespace.update(given(block.heading))
        capsys.readouterr()
        exec(compile(block.text, page.name, "exec"), namespace)
        return capsys.readouterr().out

    with mock.patch.dict(os.environ):  # `sync` sets MLflow's variables
        manual.follow(page, command, example)
    assert list(tmp_path.glob("runs/*/*/journal.jsonl"))
    unexpected = [text for text in warnings() if "does not take" not in text]
    assert len(unexpected) == page.read_text().count("  # warns"), unexpected
    if "TestJSONLines" in namespace:
        for name in filter(lambda name: name.startswith("test_"), dir(BackendContract)):
            getattr(namespace["TestJSONLines"](), name)(tmp_path / name)


def test_the_tutorial_works_as_written(database, tmp_path, monkeypatch):
    """`make test-install` also runs its `pip install`, and starts the trackers' web apps."""
    folder = tmp_path / "tutorial"
    folder.mkdir()
    (tmp_path / "mlflow.db").rename(folder / "mlflow.db")
    monkeypatch.chdir(folder)

    def shell(line):
        skipped = line.startswith(("pip ", *manual.VIEWERS))
        return "" if skipped else manual.shell(line, Path(sys.executable).parent)

    manual.follow(manual.TUTORIAL, shell)

    for name in ("first", "second"):
        history = unilog.read(name)
        curve = history.scalars("train/loss")
        assert stores.mlflow_scalars(f"sqlite:///{folder / 'mlflow.db'}", history.id)["train/loss"] == curve
        assert len(stores.tensorboard_scalars(history.dir)["train/loss"]) == len(curve) == 500
    first, job, fork = (unilog.read(name).scalars("train/loss") for name in ("first", "job", "faster"))
    assert job == first, "the job that was killed and resumed has the curve of one that was not"
    assert fork[:200] == job[:200] and fork[200:] != job[200:]
    assert "faster" in (folder / "fork.html").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_exist(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / path).exists()
        headings = re.findall(r"^#+ (.+)", (page.parent / path).read_text().lower(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
