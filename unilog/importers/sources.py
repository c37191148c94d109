"""Finds the runs in what a user names as the source."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from unilog.importers.items import SourceRun, joined
from unilog.importers.mlflow import runs as mlflow_runs
from unilog.importers.tables import dvclive, trainer_state
from unilog.importers.tables import runs as table_runs
from unilog.importers.tensorboard import runs as tensorboard_runs
from unilog.importers.tensorboard.events import is_event_file
from unilog.importers.wandb import files as wandb_files
from unilog.importers.wandb import service as wandb_service
from unilog.journal.folder import JOURNAL, is_run
from unilog.util.masking import mask_text
from unilog.util.notices import tell

_SOURCES = "`unilog import --help` lists the kinds of source."
_SKIPPED = (".git", ".venv", "node_modules", "site-packages", "__pycache__")


def find_runs(source: str, stack: ExitStack, step: str | None = None) -> list[SourceRun]:
    """The runs in `source`, which can be read until `stack` is closed. `step` names a table's column of steps."""
    tracker, colon, rest = source.partition(":")
    if colon and tracker.strip().lower() == "mlflow":
        runs = mlflow_runs.find_runs(rest, stack)
    elif colon and tracker.strip().lower() in ("wandb", "w&b"):
        runs = wandb_service.find_runs(rest)
    else:
        return _in_path(source, step)
    if not runs:
        raise FileNotFoundError(f"There are no runs in {mask_text(source)}.")
    return runs


def _in_path(source: str, step: str | None) -> list[SourceRun]:
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise FileNotFoundError(f"There is no folder or file {mask_text(source)!r}. {_SOURCES}")
    if is_run(path):
        raise ValueError(f"{path} is one of unilog's runs already. Send it on with: unilog sync {path} --to BACKEND")
    if path.suffix in (".db", ".sqlite") or _is_mlruns(path):
        raise ValueError(f"{path} looks like a store of MLflow's. Name it as mlflow:{path}")
    if path.is_dir():
        root = path.resolve()
        runs = _among(list(_logs_below(root, step)), root, step, is_named=False)
    else:
        root = path.absolute().parent.resolve()
        runs = _among([root / path.name], root, step, is_named=True)
    if not runs:
        raise FileNotFoundError(f"There are no runs to import in {path}. {_SOURCES}")
    return runs


def _is_mlruns(folder: Path) -> bool:
    has_runs = any(folder.glob(f"[0-9]*/{'[0-9a-f]' * 32}/meta.yaml"))
    return has_runs or (folder.name == "mlruns" and any(folder.glob("*/meta.yaml")))


def _logs_below(root: Path, step: str | None) -> Iterator[Path]:
    """The files and folders that are logs. Links to folders are followed, since logs are often gathered so."""
    seen = set()
    for current, folders, names in os.walk(root, followlinks=True):
        real = Path(current).resolve()
        if JOURNAL in names or real in seen or (real != Path(current) and root.is_relative_to(real)):
            folders.clear()
            continue
        seen.add(real)
        wanted = set(folders).difference(_SKIPPED)
        if any(name.endswith(wandb_files.SUFFIX) for name in names):
            wanted.discard(wandb_files.FILES)  # they repeat its history
        if dvclive.is_home(Path(current)):
            wanted.discard(dvclive.PLOTS)
            yield Path(current)
        stores = {name for name in wanted if _is_mlruns(Path(current, name))} | {"mlflow.db"}.intersection(names)
        for store in sorted(Path(current, name) for name in stores):
            tell(logging.WARNING, f"Left out {store}, a store of MLflow's. To import it, name it as mlflow:{store}")
        wanted -= {*stores, "mlruns", "mlartifacts"}  # the files in these are artifacts
        folders[:] = sorted(name for name in wanted if not _leads_within(Path(current, name), root))
        for name in sorted(names):
            if _is_log(path := Path(current, name), step):
                yield path


def _leads_within(folder: Path, root: Path) -> bool:
    """Whether it is a link to what is found under its own name too, as W&B's ``latest-run`` is."""
    return folder.is_symlink() and folder.resolve().is_relative_to(root)


def _is_log(path: Path, step: str | None) -> bool:
    if path.name.startswith("._") or not path.is_file():  # macOS keeps a file's attributes under such a name
        return False
    if is_event_file(path.name) or path.suffix.lower() == wandb_files.SUFFIX or path.name == trainer_state.FILE:
        return True
    return table_runs.is_log(path, step)


def _among(paths: Sequence[Path], root: Path, step: str | None, is_named: bool) -> list[SourceRun]:
    placed = []
    events = defaultdict(list)
    transactions = []
    states = []
    tables = []
    for path in paths:
        if path.is_dir():
            placed.append((path, dvclive.run_of(path)))
        elif is_event_file(path.name):
            events[path.parent].append(path)
        elif path.suffix.lower() == wandb_files.SUFFIX:
            transactions.append(path)
        elif path.suffix.lower() == ".json":
            states.append(path)
        else:
            tables.append(path)
    placed += table_runs.find_runs(tables, step, is_named)
    placed += [*tensorboard_runs.find_runs(events, root).items(), *trainer_state.find_runs(states).items()]
    return _named(placed, root) + wandb_files.find_runs(transactions)


def _named(placed: Sequence[tuple[Path, SourceRun]], root: Path) -> list[SourceRun]:
    """The runs, called by their paths below `root`. Where two loggers wrote to one folder, by their formats too."""
    homes = defaultdict(list)
    for home, run in sorted(placed, key=lambda pair: pair[0]):
        homes[home].append(run)
    runs = []
    for home, own in homes.items():
        name = home.relative_to(root).as_posix() if root in home.parents else home.name
        if any(map(table_runs.fills_its_folder, own)):
            own = [joined(own)]
        runs += [replace(run, name=f"{name} ({run.kind})" if len(own) > 1 else name) for run in own]
    return runs
