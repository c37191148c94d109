"""Reading long runs and many runs beside other stores, and going on with a long run."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tracemalloc
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

from timing import TEN, Row, child, interleaved, medians, seconds

SHORT = 100_000
LONG = 1_000_000
NAME = "train/metric3"
TAKEN_BACK = 1_000
ADDED = 100
PATIENCE = 600


def train(run, steps):
    import numpy as np

    generator = np.random.default_rng(run.step)
    for done in range(0, steps, 1_000):
        run.log_steps({name: generator.random(min(1_000, steps - done)) for name in TEN})


def command(*arguments):
    subprocess.run([sys.executable, "-m", "unilog", *map(str, arguments)], check=True, capture_output=True)


def parquet_reader(table):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pandas(table.reset_index()), "run.parquet")
    return lambda: [column.to_numpy() for column in pq.read_table("run.parquet", columns=["step", NAME]).columns]


def trackio_reader(table):
    from trackio.sqlite_storage import SQLiteStorage

    for start in range(0, len(table), 50_000):
        part = table.iloc[start : start + 50_000]
        times = [(datetime(2026, 1, 1) + timedelta(seconds=step)).isoformat() for step in part.index]
        SQLiteStorage.bulk_log("bench", "run", part.to_dict("records"), part.index.tolist(), times)
    return lambda: SQLiteStorage.get_metric_values("bench", "run", NAME)


def mlflow_reader(table):
    from mlflow import MlflowClient

    client = MlflowClient("sqlite:///mlflow.db")
    run_id = client.create_run("0").info.run_id
    insert = "INSERT INTO metrics (key, value, timestamp, run_uuid, step, is_nan) VALUES (?, ?, ?, ?, ?, 0)"
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        for name, column in table.items():
            database.executemany(insert, ((name, value, step, run_id, step) for step, value in column.items()))
    return lambda: client.get_metric_history(run_id, NAME)


def tensorboard_reader(table):
    """One event holds all of a step, which is the layout that its reader takes fastest."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.compat.proto.event_pb2 import Event

    from unilog.backends.tensorboard import frame

    os.mkdir("events")
    with open("events/events.out.tfevents.1", "wb") as file:
        for step, *row in table.itertuples():
            values = [{"tag": tag, "simple_value": value} for tag, value in zip(table.columns, row, strict=True)]
            file.write(frame(Event(wall_time=step, step=step, summary={"value": values}).SerializeToString()))
    return lambda: EventAccumulator("events", size_guidance={"scalars": 0}).Reload().Scalars(NAME)


def once(read, points):
    found = []
    took = seconds(lambda: found.append(read()))
    assert len(found[0]) == points
    return took


def reads(folder, steps):
    import pandas as pd

    import unilog

    def array():
        return unilog.read(folder).array(NAME)

    def timed(rounds, **readers):
        return medians(interleaved({name: lambda one=one: seconds(one) for name, one in readers.items()}, rounds))

    shutil.rmtree(folder / "cache")
    found = {"first": once(lambda: array()[1], steps)}
    table = unilog.read(folder).dataframe(wide=True).filter(like="train/metric")
    found |= timed(15, array=array, parquet=parquet_reader(table))
    found |= timed(
        3,
        scalars=lambda: unilog.read(folder).scalars(NAME),
        dataframe=lambda: unilog.read(folder).dataframe(),
        csv=lambda: pd.read_csv(folder / "csv" / "metrics.csv"),
        show=lambda: command("show", folder),
    )
    tracemalloc.start()
    size = sum(column.nbytes for column in array())
    found["memory"] = tracemalloc.get_traced_memory()[1] / size
    tracemalloc.stop()
    found["trackio"] = once(trackio_reader(table), steps)
    if steps == SHORT:
        found["mlflow"] = once(mlflow_reader(table), steps)
        found["tensorboard"] = once(tensorboard_reader(table), steps)
    return found


def going_on(folder, state):
    import unilog

    def attempt(backends="csv", checkpoint=None, **options):
        with unilog.start(backends, timeout=PATIENCE, **options) as run:
            if checkpoint:
                run.load_state_dict(checkpoint)
            train(run, ADDED)

    def read():
        return seconds(lambda: unilog.read(folder).array(NAME))

    found = {"resume": seconds(lambda: attempt(id="long"))}
    with unilog.start("csv", id="long", timeout=PATIENCE) as run:
        train(run, ADDED)
        run.flush()
        read()
        train(run, ADDED)
        run.flush()
        found["live"] = read()
    found["fork"] = seconds(lambda: attempt([], state, fork=True))
    found["rewind"] = seconds(lambda: attempt(checkpoint=state, id="long"))
    found["rewound"] = read()
    assert unilog.read(folder).array(NAME)[0].tolist() == list(range(1, state["step"] + ADDED + 1))
    return found


def long_run(steps):
    import unilog

    with unilog.start("csv", id="long", timeout=PATIENCE) as run:
        train(run, steps - TAKEN_BACK)
        state = run.state_dict()
        train(run, TAKEN_BACK)
    left_by_training = Path(shutil.copytree(run.dir / "cache", "left"))
    found = reads(run.dir, steps)
    shutil.copytree(left_by_training, run.dir / "cache", dirs_exist_ok=True)
    return found | going_on(run.dir, state)


def many_runs(count):
    import unilog

    for number in range(count):
        hparams = {f"setting{index}": number % (index + 2) for index in range(20)}
        with unilog.start("csv", hparams=hparams, capture=()) as run:
            train(run, 20)
    contenders = {"table": lambda: seconds(lambda: unilog.runs().table()), "ls": lambda: seconds(lambda: command("ls"))}
    found = medians(interleaved(contenders, 3))
    opened = []
    sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
    assert len(unilog.runs().table()) == count
    return {**found, "journals": sum(path.endswith("journal.jsonl") for path in opened)}


def duration(value):
    return f"{value * 1e3:,.{value < 0.01:d}f} ms" if value < 1 else f"{value:.1f} s"


def rows():
    short, long = (child(long_run, steps) for steps in (SHORT, LONG))

    def both(key):
        return f"{duration(short[key])}; {duration(long[key])}"

    def shares(key, peer):
        return [found[key] / found[peer] for found in (short, long)]

    sizes = "at 100,000; 1,000,000 steps"
    ratios = shares("array", "parquet")
    result = f"{both('array')}: {ratios[0]:.1f}; {ratios[1]:.1f} times pyarrow on Parquet"
    yield Row(f"`array` of one series, {sizes}", result, "3 times", max(ratios) <= 3)
    result = f"{short['memory']:.2f}; {long['memory']:.2f} times the arrays' size"
    yield Row("Its peak memory", result, "near 1", long["memory"] <= 1.5)
    result = f"Trackio {both('trackio')}. At 100,000: MLflow {duration(short['mlflow'])}"
    yield Row("The same series from other stores", result)
    for key, what, part in (("scalars", "`scalars` of one series", 10), ("dataframe", "`dataframe` of all ten", 2)):
        ratios = shares(key, "csv")
        result = f"{both(key)}: 1/{1 / ratios[0]:.1f}; 1/{1 / ratios[1]:.1f} of `pandas.read_csv`"
        yield Row(what, result, f"1/{part}", max(ratios) <= 1 / part)
    result = f"{both('first')}. At 100,000: TensorBoard's reader {duration(short['tensorboard'])}"
    yield Row("First read, with no cache", result, "faster", short["first"] < short["tensorboard"])

    for key, what in (
        ("live", f"A live run's series, read again {ADDED} steps later"),
        ("show", "`unilog show`, with Python's start"),
        ("resume", f"Resuming to CSV for {ADDED} steps"),
        ("rewind", f"The same, with a rewind of {TAKEN_BACK:,} steps"),
        ("rewound", "The first read after that"),
    ):
        yield Row(what, both(key), "follows what is new", long[key] <= 2 * short[key] + 0.25)
    yield Row("A fork, with no backend", both("fork"))

    found = child(many_runs, 1_000)
    result = f"{duration(found['table'])}; {duration(found['ls'])}. Journals opened: {found['journals']}"
    met = not found["journals"] and max(found["table"], found["ls"]) <= 1.5
    yield Row("`runs().table()`; `unilog ls`, on 1,000 runs", result, "about 1 s; none", met)
