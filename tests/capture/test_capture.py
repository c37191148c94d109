"""The environment, the diff, the output and Hydra's config."""

import json
import logging
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import known, stores
from support.processes import expect, only_run, python, started, until, write_script

import unilog
from unilog.capture import git, transcript
from unilog.capture.transcript import Transcript

TOKEN = "hf_" + "aB3dE" * 7


def run_git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def commit():
    run_git("init", "-b", "trunk")
    Path("model.py").write_text("width = 8\n")
    run_git("add", "model.py")
    run_git("commit", "-m", "Begin")
    return run_git("rev-parse", "HEAD")


def train(steps=1, **options):
    with unilog.start(**options) as run:
        for _ in range(steps):
            run.log({"loss": 1.0})
    return run


def files(folder, name):
    return [value.data.decode() for _, value in unilog.read(folder).media(name)]


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def test_the_environment_is_recorded_unasked_and_is_no_series(commit, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    monkeypatch.setenv("MY_SETTING", "not-for-the-record")
    with unilog.start() as run:
        torch.manual_seed(17)
        run.log({"loss": 1.0})
    history = unilog.read(run.dir)
    environment = history.environment
    assert sorted(environment) == ["git", "hardware", "job", "packages", "python", "seed"]
    assert environment["python"] == platform.python_version()
    assert environment["packages"]["numpy"] == np.__version__ and "typing-extensions" in environment["packages"]
    assert environment["git"] == {"commit": commit, "branch": "trunk", "dirty": False}
    assert (environment["seed"], environment["job"]) == (17, "4711")
    assert environment["hardware"]["cores"] > 0 and environment["hardware"]["memory"] > 2**20
    assert history.names == ["train/loss"] and b"not-for-the-record" not in stored_bytes(run.dir)


def test_outside_a_repository_and_with_no_seed_those_are_none(warnings):
    torch.seed()
    environment = unilog.read(train().dir).environment
    assert (environment["git"], environment["seed"], environment["job"]) == (None, None, None) and warnings() == []


def test_an_empty_capture_records_nothing():
    run = train(capture=())
    assert unilog.read(run.dir).environment == {} and not (run.dir / "attempts").exists()


def test_each_attempt_has_its_own_environment(commit, monkeypatch):
    for job, steps in (("1", 1), ("2", 1), ("3", 0)):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        run = train(steps, id="a")
        Path("model.py").write_text("width = 16\n")
    environments = [unilog.read(run.dir, attempt=attempt).environment for attempt in (1, 2, 3, None)]
    assert [one["job"] for one in environments] == ["1", "2", "3", "2"]
    assert [one["git"]["dirty"] for one in environments] == [False, True, True, True]


def test_a_fork_has_its_own_environment_and_output(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with unilog.start(capture=["environment", "output"]) as parent:
        print("the parent")
        parent.log({"loss": 1.0})
        state = parent.state_dict()
        parent.log({"loss": 1.0})
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    with unilog.start(capture=["environment", "output"]) as fork:
        fork.load_state_dict(state)
        print("the fork")
    assert [unilog.read(run.dir).environment["job"] for run in (parent, fork)] == ["1", "2"]
    (output,) = files(fork.dir, "output")
    assert "the fork" in output and "the parent" not in output
    assert sorted(Path("runs").glob("*/*")) == sorted(run.dir.relative_to(Path.cwd()) for run in (parent, fork))


def test_a_joined_writer_captures_nothing():
    run = train(capture=())
    with unilog.join(run.dir) as guest:
        guest.log({"acc": 1.0}, phase="test")
    assert not (run.dir / "attempts").exists()


def test_the_trackers_get_each_attempts_environment(database):
    backends = [{"type": "mlflow", "tracking_uri": database, "process": False}, {"type": "wandb", "mode": "offline"}]
    train(id="a")
    run = train(backends=backends, id="a")
    wanted = [unilog.read(run.dir, attempt=attempt).environment for attempt in (1, 2)]
    names = ["attempts/1/environment.json", "attempts/2/environment.json"]
    assert [json.loads(stores.mlflow_files(database)[name].read_text()) for name in names] == wanted
    saved = [one.path for record in stores.wandb_records(run.dir) for one in record.files.files]
    assert set(names) <= set(saved)


def test_the_diff_is_opt_in_and_masked(commit):
    Path("model.py").write_text(f"width = 16\ntoken = '{TOKEN}'\n")
    assert b"width = " not in stored_bytes(train().dir)
    run = train(capture="Diff")
    (diff,) = files(run.dir, "diff")
    assert "-width = 8\n+width = 16\n+token = '***'\n" in diff and TOKEN.encode() not in stored_bytes(run.dir)


def test_a_long_diff_is_cut_at_a_line(commit, monkeypatch):
    monkeypatch.setattr(git, "DIFF_BYTES", 1_000)
    Path("model.py").write_text("depth = 123456\n" * 1_000)
    (diff,) = files(train(capture=["diff"]).dir, "diff")
    assert diff.endswith("+depth = 123456\n[The diff is cut here, at its limit of 1,000 bytes.]\n")


def test_a_diff_outside_a_repository_is_one_warning(warnings):
    assert unilog.read(train(capture=["diff"]).dir).names == ["train/loss"]
    (warning,) = warnings()
    assert "git finds no commit" in warning


def test_output_is_masked_and_bars_are_collapsed(capsys):
    from tqdm import tqdm

    stdout = sys.stdout
    write = stdout.write
    logger = logging.Logger("early")
    logger.addHandler(logging.StreamHandler())
    with unilog.start([], capture=["output"]) as run:
        print("\x1b[1mlogging in with", TOKEN[:9] + "\x1b[0m" + TOKEN[9:])
        for _ in tqdm(range(2), "epochs", mininterval=0, bar_format="{desc} {n}/{total}"):
            for _ in tqdm(range(50), "batches", mininterval=0, leave=False):
                run.log({"loss": 1.0})
        logger.warning("done")
        assert sys.stdout is stdout
    print("too late")
    assert files(run.dir, "output") == ["logging in with ***\nepochs 2/2\ndone\n"]
    assert TOKEN[9:] in capsys.readouterr().out and stdout.write == write


def test_two_runs_capture_output_and_close_in_any_order():
    write = sys.stdout.write
    first = unilog.start([], capture=["output"])
    second = unilog.start([], capture=["output"])
    print("both")
    first.close()
    print("one")
    second.close()
    assert [files(run.dir, "output") for run in (first, second)] == [["both\n"], ["both\none\n"]]
    assert sys.stdout.write == write


def test_a_killed_attempts_output_is_kept_through_a_rewind():
    code = """
        import time, unilog
        run = unilog.start([], id="a", capture=["output"])
        for _ in range(5):
            run.log({"loss": 1.0})
        print("last words")
        time.sleep(300)
    """
    with started(write_script(code)) as process:
        expect(process, "last words")
        until(lambda: any("last words" in path.read_text() for path in only_run().glob("attempts/1/output.txt")))
    with unilog.start([], id="a", capture=["output"]) as run:
        run.flush()
        run.load_state_dict({**run.state_dict(), "step": 2})
        print("again")
    assert sorted(text.splitlines()[-1] for text in files(run.dir, "output")) == ["again", "last words"]
    assert not list(run.dir.glob("attempts/*/output.txt"))


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("a\r\nb\r\n", "a\nb\n"),
        ("1/9 loss\b\b\b\b\b\b\b\b\r9/9 done\n", "9/9 done\n"),
        ("bar 1\nloss 9\r\x1b[2K\x1b[1A\x1b[2Knote\nbar 2\nloss 8", "note\nbar 2\nloss 8\n"),
        ("\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\\x07\x1b[?25h\n", "link\n"),
        ("x" * 19_990 + " " + TOKEN, "x" * 19_990 + " [The line is cut here.]\n"),
    ],
    ids=["windows", "keras", "rich", "link", "long"],
)
def test_a_transcript_shows_what_a_terminal_would(printed, shown):
    one = Transcript()
    one.add(printed)
    assert one.text() == shown


def test_long_output_keeps_both_ends_and_masks_a_key_across_lines(monkeypatch):
    for name, size in (("HEAD", 1_000), ("TAIL", 3_000), ("_BLOCK", 200)):
        monkeypatch.setattr(transcript, name, size)
    key = ["-----BEGIN PRIVATE KEY-----", *["MIIEvQIBADANBgkq" * 4] * 8, "-----END PRIVATE KEY-----"]
    one = Transcript()
    for line in [*key, *(f"line {number}" for number in range(5_000))]:
        one.add(line + "\n")
    text = one.text()
    kept = sum(line.startswith("line") for line in text.splitlines())
    assert "MIIE" not in text and "\nline 0\n" in text and text.endswith("line 4999\n") and len(text) < 6_000
    assert f"[{5_000 - kept:,} lines are left out here.]" in text


def test_hydras_resolved_config_becomes_hyperparameters():
    Path("config.yaml").write_text("lr: 0.1\nmodel: {width: 8, rate: '${lr}'}\napi_key: abc123abc123\nnote: hydra\n")
    code = """
        import hydra, unilog

        @hydra.main(".", "config", version_base=None)
        def main(config):
            with unilog.start([], id="a", hparams={"note": "mine"}) as run:
                run.log({"loss": 1.0}, phase="train" if config.lr < 1 else "test")

        main()
    """
    python(write_script(code), "--multirun", "lr=0.5,9")
    wanted = {"lr": 0.5, "model.width": 8, "model.rate": 0.5, "api_key": "***", "note": "mine"}
    assert unilog.read(only_run()).hparams == wanted  # the second job only evaluates


@pytest.mark.parametrize("saves_config", [True, False])
def test_lightning_clis_config_becomes_hyperparameters(saves_config, monkeypatch):
    import lightning
    from lightning.pytorch.cli import LightningCLI

    from unilog.frameworks.lightning import UnilogCallback

    class Module(known.lightning_module(lightning.LightningModule)):
        def __init__(self, depth: int = 2):
            super().__init__()

        def train_dataloader(self):
            return known.loader(known.TRAIN)

    monkeypatch.setattr(sys, "argv", ["train.py"])
    callback = UnilogCallback()
    options = {} if saves_config else {"save_config_callback": None}
    arguments = ["fit", "--model.depth=5", "--seed_everything=7", "--trainer.max_epochs=1"]
    LightningCLI(Module, trainer_defaults={**known.QUIET, "callbacks": [callback]}, args=arguments, **options)
    callback.run.close()
    history = unilog.read(callback.run.dir)
    assert (history.hparams["model.depth"], history.hparams["seed_everything"]) == (5, 7)
    assert history.environment["seed"] == 7
