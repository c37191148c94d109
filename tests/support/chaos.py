"""The processes of the random fault test. They are forked from a server that has imported the SDKs once."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import unilog
from unilog.cli import main

PRELOAD = [__name__, "mlflow", "wandb", "s3fs", "PIL.PngImagePlugin"]


def enter(folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    os.environ.pop("WANDB_SERVICE", None)
    os.dup2(os.open("said.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)


def note(name, data):
    with open(name, "a") as file:
        print(json.dumps(data), file=file)


def notes(path):
    lines = Path(path).read_text().split("\n")[:-1] if Path(path).exists() else []
    return [json.loads(line) for line in lines]


def train(folder, environment, backends, life, state, options, steps, fails):
    """Each step's loss is the number of its life. A checkpoint comes every ten steps."""
    enter(folder, environment)
    with contextlib.suppress(MemoryError), unilog.start(backends, **{"timeout": 1, **options}) as run:
        if state:
            run.load_state_dict(state)
        note("lives", {"life": life, "id": run.id, "dir": str(run.dir), "from": run.step})
        for _ in range(steps):
            picture = unilog.Image(np.full((4, 4), 100 + life, np.uint8)) if run.step % 25 == 4 else None
            run.log({"loss": life, "picture": picture})
            if run.step % 10 == 0:
                run.log({"loss": life}, phase="val")
                run.end_epoch()
                note("checkpoints", {"life": life, **run.state_dict()})
            time.sleep(0.04)
        if fails:
            raise MemoryError


def evaluate(folder, environment, run_dir, name):
    """It notes each step once that is on disk. No rewind goes below step 10, so none takes these back."""
    enter(folder, environment)
    with unilog.join(run_dir) as run:
        for step in range(1, 6):
            with run.evaluation(step=step):
                run.log({name: step - 1}, phase="test")
                run.log({name: step + 1}, phase="test")
            run.state_dict()
            note("evaluated", {"dir": run_dir, "name": name, "step": step})
            time.sleep(0.1)


def sync(folder, environment, root="runs"):
    enter(folder, environment)
    sys.argv = ["unilog", "sync", root, "--timeout", "90"]
    main()
