"""Finds the runs in what a user names as the source."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from unilog.importers import csv_logs, trainer_state
from unilog.importers.items import SourceRun
from unilog.importers.mlflow import runs as mlflow_runs
from unilog.importers.tensorboard import folders as tensorboard_folders
from unilog.importers.tensorboard.event_files import is_event_file
from unilog.importers.wandb import files as wandb_files
from unilog.importers.wandb import service as wandb_service
from unilog.journal.folder import JOURNAL, is_run
from unilog.util.masking import mask_text

_SOURCES = (
    "A source is a folder or file (TensorBoard's events, .wandb, Lightning's or Keras's CSV, trainer_state.json), "
    "mlflow:<tracking URI> or wandb:<entity>/<project>."
)
_SKIPPED = (".git", ".venv", "node_modules", "site-packages", "__pycache__")


def find_runs(source: str, stack: ExitStack) -> list[SourceRun]:
    """They can be read until `stack` is closed. Raises if there are none."""
    tracker, colon, rest = source.partition(":")
    if colon and tracker.strip().lower() == "mlflow":
        runs = mlflow_runs.find_runs(rest, stack)
    elif colon and tracker.strip().lower() in ("wandb", "w&b"):
        runs = wandb_service.find_runs(rest)
    else:
        return _in_path(source)
    if not runs:
        raise FileNotFoundError(f"There are no runs in {mask_text(source)}.")
    return runs


def _in_path(source: str) -> list[SourceRun]:
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise FileNotFoundError(f"There is no folder or file {mask_text(source)!r}. {_SOURCES}")
    if is_run(path):
        raise ValueError(f"{path} is one of unilog's runs already. Send it on with: unilog sync {path} --to BACKEND")
    if path.suffix in (".db", ".sqlite") or any(path.glob("[0-9]*/meta.yaml")):
        raise ValueError(f"{path} looks like a store of MLflow's. Name it as mlflow:{path}")
    if path.is_dir():
        root = path.resolve()
        runs = _among(list(_logs_below(root)), root)
    else:
        root = path.absolute().parent.resolve()
        runs = _among([root / path.name], root)
    if not runs:
        raise FileNotFoundError(f"There are no runs to import in {path}. {_SOURCES}")
    return runs


def _logs_below(root: Path) -> Iterator[Path]:
    """Links to folders are followed, since a project's logs are often gathered so, but none twice."""
    seen = set()
    for current, folders, names in os.walk(root, followlinks=True):
        real = Path(current).resolve()
        if JOURNAL in names or real in seen or (real != Path(current) and root.is_relative_to(real)):
            folders.clear()
            continue
        seen.add(real)
        is_wandbs = any(name.endswith(wandb_files.SUFFIX) for name in names)  # whose files repeat its history
        wanted = set(folders).difference(_SKIPPED, [wandb_files.FILES] if is_wandbs else [])
        folders[:] = sorted(name for name in wanted if not _leads_within(Path(current, name), root))
        for name in sorted(names):
            if _is_log(path := Path(current, name)):
                yield path


def _leads_within(folder: Path, root: Path) -> bool:
    """Such as W&B's ``latest-run``, which is found under its own name."""
    return folder.is_symlink() and folder.resolve().is_relative_to(root)


def _is_log(path: Path) -> bool:
    suffix = path.suffix.lower()
    if path.name.startswith("._"):  # macOS keeps a file's attributes there
        return False
    if is_event_file(path.name) or suffix == wandb_files.SUFFIX or path.name == trainer_state.FILE:
        return path.is_file()
    return suffix in csv_logs.SUFFIXES and path.is_file() and csv_logs.is_log(path)


def _among(paths: Sequence[Path], root: Path) -> list[SourceRun]:
    events = defaultdict(list)
    transactions = []
    states = []
    tables = []
    for path in paths:
        if is_event_file(path.name):
            events[path.parent].append(path)
        elif path.suffix.lower() == wandb_files.SUFFIX:
            transactions.append(path)
        elif path.suffix.lower() == ".json":
            states.append(path)
        else:
            tables.append(path)
    placed = [*tensorboard_folders.find_runs(events, root).items(), *trainer_state.find_runs(states).items()]
    for path in tables:
        home = path.parent if path.name.lower() == csv_logs.LIGHTNING else path.with_suffix("")
        placed.append((home, csv_logs.run_of(path)))
    return _named(placed, root) + wandb_files.find_runs(transactions)


def _named(placed: Sequence[tuple[Path, SourceRun]], root: Path) -> list[SourceRun]:
    """A run is called by its path below `root`. Where two loggers wrote to one folder, by its format too."""
    shared = Counter(home for home, _ in placed)
    runs = []
    for home, run in sorted(placed, key=lambda pair: pair[0]):
        name = home.relative_to(root).as_posix() if root in home.parents else home.name
        runs.append(replace(run, name=f"{name} ({run.kind})" if shared[home] > 1 else name))
    return runs
