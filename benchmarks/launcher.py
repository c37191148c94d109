"""A script that calls MLflow on every step, by itself and under ``unilog run``."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from jobs import count_points, create_database
from timing import Row, child, interleaved, medians

STEPS = 1_000
SCRIPT = f"""
import time, mlflow
with mlflow.start_run():
    began = time.perf_counter()
    for step in range({STEPS}):
        mlflow.log_metrics({{"loss": 1 / (step + 1), "accuracy": step / {STEPS}, "lr": 0.1}}, step=step)
    print(time.perf_counter() - began)
"""


def both():
    create_database("empty.db")
    Path("train.py").write_text(SCRIPT)
    whole = {}

    def loop(*launcher):
        shutil.copy("empty.db", "mlflow.db")
        began = time.perf_counter()
        took = float(subprocess.check_output([*launcher, sys.executable, "train.py"]))
        whole.setdefault("unilog" if launcher else "mlflow", []).append(time.perf_counter() - began)
        assert count_points("loss")[0] > 0.99 * STEPS
        return took

    launcher = [sys.executable, "-m", "unilog", "run", "--to", "mlflow", "--"]
    return medians(interleaved({"unilog": lambda: loop(*launcher), "mlflow": loop}, 3)), medians(whole)


def rows():
    loop, whole = child(both)
    times = loop["mlflow"] / loop["unilog"]
    yield Row(
        f"The loop of an MLflow script of {STEPS:,} steps, under `unilog run`",
        f"{loop['unilog'] * 1e3:.0f} ms: 1/{times:.0f} of its time without ({loop['mlflow']:.1f} s). "
        f"The whole script takes {whole['unilog']:.1f} s, not {whole['mlflow']:.1f} s",
        "1/20",
        times >= 20,
    )
