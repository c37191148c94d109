"""Reads runs back from each real store."""

import csv
import json
import struct
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock


def csv_rows(folder, name="metrics.csv"):
    with open(Path(folder, "csv", name), encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def csv_scalars(folder):
    curves = defaultdict(list)
    for row in csv_rows(folder):
        curves[row["name"]].append((int(row["step"]), float(row["value"])))
    return dict(curves)


def mlflow_client(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri)


def mlflow_runs(uri, id=None):
    client = mlflow_client(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, f"tags.`unilog.id` = '{id}'" if id else "")


def mlflow_run(uri, id=None):
    (run,) = mlflow_runs(uri, id)
    return run


def mlflow_scalars(uri, id=None):
    client, run = mlflow_client(uri), mlflow_run(uri, id)
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return {key: sorted((point.step, point.value) for point in history) for key, history in histories.items()}


def mlflow_files(uri, id=None):
    run = mlflow_run(uri, id)
    root = Path(mlflow_client(uri).download_artifacts(run.info.run_id, ""))
    return {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}


def wandb_records(folder):
    """The offline file is a 7-byte header, then fragments in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).glob("wandb/*run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        if path.parent.is_symlink():
            continue
        data, offset, message = path.read_bytes(), 7, b""
        assert data.startswith(b":W&B")
        while offset + 7 <= len(data):
            if 32768 - offset % 32768 < 7:
                offset += 32768 - offset % 32768
                continue
            _, length, kind = struct.unpack_from("<IHB", data, offset)
            message += data[offset + 7 : offset + 7 + length]
            offset += 7 + length
            if kind in (1, 4):
                yield Record.FromString(message)
                message = b""


def _items(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def wandb_rows(folder):
    return [_items(record.history.item) for record in wandb_records(folder) if record.HasField("history")]


def curves_of(rows):
    curves = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if "step" in row and name != "step" and name[0] != "_" and isinstance(value, int | float):
                curves[name].append((row["step"], value))
    return dict(curves)


def wandb_scalars(folder):
    return curves_of(wandb_rows(folder))


def wandb_config(folder):
    config = {}
    for record in wandb_records(folder):
        config |= _items(record.config.update) | _items(record.run.config.update)
    return config


def wandb_exit_code(folder):
    return [record.exit.exit_code for record in wandb_records(folder) if record.HasField("exit")][-1]


def tensorboard_values(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    values = defaultdict(list)
    for path in sorted(Path(folder, "tensorboard").glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                values[value.tag].append((event.step, value))
    return dict(values)


def tensorboard_scalars(folder):
    return {
        tag: [(step, value.simple_value) for step, value in values]
        for tag, values in tensorboard_values(folder).items()
        if values[0][1].HasField("simple_value")
    }


def rerun_rows(folder):
    from rerun.chunk import RrdReader

    rows = defaultdict(list)
    for path in sorted(Path(folder, "rerun").glob("*.rrd")):
        for chunk in RrdReader(path).stream():
            rows[str(chunk.entity_path).lstrip("/")] += chunk.to_record_batch().to_pylist()
    return dict(rows)


def rerun_scalars(folder):
    return {
        name: [(row["step"], row["Scalars:scalars"][0]) for row in rows]
        for name, rows in rerun_rows(folder).items()
        if "Scalars:scalars" in rows[0]
    }


@contextmanager
def trackio_storage(folder):
    """Trackio's own reader, as its dashboard uses it, on the store in `folder`."""
    from trackio import sqlite_storage

    with mock.patch.object(sqlite_storage, "TRACKIO_DIR", Path(folder)):
        yield sqlite_storage.SQLiteStorage


def trackio_run(folder, name):
    """The only run of that name."""
    with trackio_storage(folder) as storage:
        ((project, id),) = [
            (project, one["id"])
            for project in storage.get_projects()
            for one in storage.get_run_records(project)
            if one["name"] == name
        ]
        return SimpleNamespace(
            project=project,
            id=id,
            rows=storage.get_logs(project, run_id=id),
            config=storage.get_run_config(project, run_id=id),
            system=storage.get_system_logs(project, run_id=id),
            alerts=storage.get_alerts(project, run_id=id),
        )


def trackio_scalars(folder, name):
    curves = {}
    for row in trackio_run(folder, name).rows:
        for key, value in row.items():
            if key != "step" and isinstance(value, int | float):
                curves.setdefault(key, []).append((row["step"], value))
    return curves
