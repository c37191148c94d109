"""Translates MLflow's runs. One that unilog sent there comes back with the names and kinds that it had."""

from __future__ import annotations

import functools
import json
import math
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

from unilog.backends.mlflow import target, writer
from unilog.importers import decoding
from unilog.importers.items import Config, Ending, Item, Launch, Medium, Numbers, Remarks, SourceRun
from unilog.importers.mlflow import files
from unilog.importers.mlflow.stores import StoredRun, list_runs
from unilog.journal.entries import Status
from unilog.journal.names import SYSTEM
from unilog.loggables.hparams import flatten
from unilog.util.masking import without_credentials
from unilog.util.notices import describe

_STATUSES: dict[str, Status] = {"FINISHED": "finished", "FAILED": "failed"}
_TAGS = {
    "mlflow.source.git.commit": "git_commit",
    "mlflow.source.name": "command",
    "mlflow.note.content": "notes",
    "mlflow.user": "user",
    "mlflow.parentRunId": "group",
}
_CHANGED = "hparams."  # before the tag that holds a param's later value
_HPARAMS = "hparams.json"
_OF_HISTOGRAMS = ("p05", "p25", "p50", "p75", "p95", "min", "max", "mean", "std", "nonfinite")


def find_runs(given: str, stack: ExitStack) -> list[SourceRun]:
    """The runs at a tracking URI, or at MLflow's default one. They can be read until `stack` is closed."""
    uri = target.absolute(given.strip() or target.configured_uri() or target.default_uri())
    return [_source(run, f"mlflow:{without_credentials(uri)}") for run in list_runs(uri, stack)]


def _source(run: StoredRun, address: str) -> SourceRun:
    internal = ("mlflow.", "unilog.", _CHANGED) if _is_unilogs(run) else ("mlflow.", "unilog.")
    tags = {
        _TAGS.get(name) or _original(run, name): value
        for name, value in sorted(run.tags.items(), key=lambda tag: tag[0] not in _TAGS)  # the user's own win
        if name in _TAGS or not name.startswith(internal)
    }
    read = functools.partial(_read, run)
    return SourceRun("mlflow", address, run.name or run.id, read, id=run.id, project=run.experiment, tags=tags)


def _is_unilogs(run: StoredRun) -> bool:
    return "unilog.id" in run.tags


def _original(run: StoredRun, name: str) -> str:
    """The name before unilog changed it for MLflow. A changed one ends in a hash, under which a tag has the first."""
    return run.tags.get(f"unilog.name.{name[-8:]}", name)


def _read(run: StoredRun, remarks: Remarks) -> Iterator[Item]:
    yield Launch(run.began / 1000)
    hparams: dict[str, object] = {}
    media: list[Medium] = []
    try:
        if (artifacts := run.artifacts(remarks)) is not None:
            if _is_unilogs(run) and artifacts.sizes.pop(_HPARAMS, 0):  # whole, and with their types
                hparams = dict(json.loads(artifacts.fetch(_HPARAMS)))
            media = files.media(artifacts, max(run.began, run.ended) / 1000, _is_unilogs(run), remarks)
    except Exception as error:  # the files may lie in a store that this machine cannot reach
        remarks.faults.append(f"Its artifacts could not be listed ({describe(error)}).")
    yield _params(run, set(map(writer.key, hparams)))
    yield Config(hparams)
    for medium in media:
        medium.name = _original(run, medium.name)
    yield from _points(run, _own_metrics(run, {writer.key(medium.name) for medium in media}), remarks)
    yield from media
    remarks.left_out.update(["models"] * run.models)
    yield Ending(run.ended / 1000, _STATUSES.get(run.status, "killed"))


def _params(run: StoredRun, known: set[str]) -> Config:
    """The params but for those `known` already. MLflow keeps them as text, and never changes one."""
    later = {name.removeprefix(_CHANGED): text for name, text in run.tags.items() if name.startswith(_CHANGED)}
    params = run.params | later if _is_unilogs(run) else run.params
    texts = {_original(run, key): text for key, text in params.items() if key not in known}
    return Config({name: decoding.typed(str(text)) for name, text in flatten(texts).items()})


def _own_metrics(run: StoredRun, media: set[str]) -> Iterator[tuple[str, str]]:
    """Each metric's key and name, without unilog's copies of the loss, and of the `media` with these keys."""
    for key in run.metrics:
        stem, _, label = key.rpartition("/")
        is_derived = stem == "_loss" or (not stem and label == "_step") or (label in _OF_HISTOGRAMS and stem in media)
        if not (is_derived and _is_unilogs(run)):
            yield key, _original(run, key)


def _points(run: StoredRun, metrics: Iterable[tuple[str, str]], remarks: Remarks) -> Iterator[Numbers]:
    """The points in the order of their times. MLflow gives one series at a time, so they are sorted on the disk."""
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE points (time INTEGER, step INTEGER, value, name TEXT)")
        for key, name in metrics:
            rows = ((*point, name) for point in run.history(key, remarks))
            database.executemany("INSERT INTO points VALUES (?, ?, ?, ?)", rows)
        for time, step, value, name in database.execute("SELECT * FROM points ORDER BY time, step, rowid"):
            number = math.nan if value is None else float(value)  # SQLite stores NaN as NULL
            yield Numbers(step, time / 1000, {name: number}, system=name.startswith(SYSTEM))
