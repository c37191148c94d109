"""A run of 200 series: its size, its first read, and what its steps cost in the background."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from timing import Row, child, interleaved, medians, seconds

NAMES = [f"layer{number}/norm" for number in range(200)]
STORED_STEPS, LIVE_STEPS, PAUSE = 10_000, 2_000, 0.005
WARM_UP = 1_100  # past the steps that "auto" sends one by one
RELEASE = "12b2691"  # unilog 0.2


def steps(count, seed=0):
    """Each step's values: random, so that nothing compresses, and of float32 precision."""
    import numpy as np

    generator = np.random.default_rng(seed)
    for _ in range(count):
        yield dict(zip(NAMES, generator.random(len(NAMES), np.float32).tolist(), strict=True))


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def read_all(folder):
    import unilog

    history = unilog.read(folder)
    return sum(len(history.array(name)[0]) for name in NAMES)


def stored():
    import pandas as pd

    import unilog

    with unilog.start("csv", capture=()) as run:
        for values in steps(STORED_STEPS):
            run.log(values)
    shutil.move(run.dir / "csv", "csv")
    assert read_all(run.dir) == STORED_STEPS * len(NAMES)
    size = size_of(run.dir)
    unilog.read(run.dir).dataframe(wide=True).astype("float32").to_parquet("run.parquet")

    def first_read():
        shutil.rmtree(run.dir / "cache", ignore_errors=True)
        return seconds(lambda: read_all(run.dir))

    took = medians(interleaved({"ours": first_read, "csv": lambda: seconds(lambda: pd.read_csv("csv/metrics.csv"))}, 5))
    return {"size": size, "parquet": os.path.getsize("run.parquet"), **took}


def stored_rows():
    found = child(stored)
    count, times = STORED_STEPS * len(NAMES), found["size"] / found["parquet"]
    yield Row(
        "Bytes for a float32 value in a run of 200 series, caches included",
        f"{found['size'] / count:.1f}: {times:.1f} times Parquet's ({found['parquet'] / count:.1f})",
        "2.5 times",
        times <= 2.5,
    )
    share = found["ours"] / found["csv"]
    yield Row(
        f"First read of its {count:,} values, with no cache",
        f"{found['ours'] * 1e3:.0f} ms: {share:.2f} of `pandas.read_csv` of its CSV ({found['csv']:.2f} s)",
        "0.1",
        share <= 0.1,
    )


def background(source):
    """CPU seconds for a step, in the trainer's other threads and in its child processes."""
    sys.path[:0] = [source] if source else []
    import unilog

    def spent():
        helpers = sum(sum(one.cpu_times()[:2]) for one in psutil.Process().children(recursive=True))
        return time.process_time() - time.thread_time(), helpers

    def train(count):
        for values in steps(count):
            run.log(values)
            time.sleep(PAUSE)
        run.flush()

    with unilog.start(["mlflow", "wandb"], timeout=600) as run:
        train(WARM_UP)
        before = spent()
        train(LIVE_STEPS)
        return [(after - then) / LIVE_STEPS for after, then in zip(spent(), before, strict=True)]


def background_row():
    archive = subprocess.run(["git", "archive", RELEASE, "unilog"], cwd=Path(__file__).parents[1], capture_output=True)
    threads, helpers = child(background, None)
    measure = "Background CPU time for a step of 200 series, to MLflow and W&B"
    result = f"{threads * 1e6:.0f} µs in the trainer, and {helpers * 1e6:.0f} µs in the helpers"
    if archive.returncode:
        return Row(measure, result)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        old_threads, old_helpers = child(background, folder)
    shares = f"{threads / old_threads:.2f} and {helpers / old_helpers:.2f} of unilog 0.2's"
    return Row(measure, f"{result}: {shares}", "1/4", threads + helpers <= (old_threads + old_helpers) / 4)


def rows():
    yield from stored_rows()
    yield background_row()
