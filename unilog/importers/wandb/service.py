"""A project on W&B's service, through its public API."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import json
import tempfile
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from unilog.backends.errors import CredentialsError
from unilog.backends.wandb.account import LOGIN_ADVICE, Account
from unilog.importers.items import Config, Ending, Item, Launch, Remarks, SourceRun, digest
from unilog.importers.wandb.history import History, Row, tags_of
from unilog.journal.entries import Status
from unilog.util import limits
from unilog.util.notices import describe

if TYPE_CHECKING:
    from wandb.apis.public import Run

_STATUSES: dict[str, Status] = {"finished": "finished", "failed": "failed"}
_ROWS_A_PAGE = 1_000


def find_runs(path: str) -> list[SourceRun]:
    """The runs at `path`, which is ``<entity>/<project>``, or that with ``/<run id>``."""
    parts = path.strip().strip("/").split("/")
    if len(parts) not in (2, 3) or not all(parts):
        raise ValueError(f"Name a W&B project as wandb:<entity>/<project>, not as wandb:{path}.")
    if importlib.util.find_spec("wandb") is None:
        raise ImportError("Importing from W&B needs its package. Run: pip install wandb")
    import wandb

    account = Account.load({})
    if not account.logged_in:  # the SDK would prompt
        raise ValueError("You are not logged in to W&B. Set WANDB_API_KEY, or run: wandb login")
    try:
        account.check()
        api = wandb.Api()
        filters = {"name": parts[2]} if len(parts) == 3 else None
        return [_run(run) for run in api.runs("/".join(parts[:2]), filters, include_sweeps=False, lazy=False)]
    except CredentialsError:
        raise ValueError(f"W&B refuses the key: {LOGIN_ADVICE}") from None
    except Exception as error:
        raise OSError(f"Cannot list the runs of wandb:{path} ({describe(error)}).") from None


def _run(run: Run) -> SourceRun:
    tags = tags_of(
        run.tags or (), group=run.group, job_type=run.job_type, notes=run.notes, sweep=run.sweep_name,
        git_commit=run.commit,
    )  # fmt: skip
    stamp = digest(run.state, run.heartbeat_at, run.history_line_count, run.config, run.summary_metrics)
    return SourceRun(
        "wandb",
        f"wandb:{run.entity}/{run.project}/{run.id}",
        run.name or run.id,
        functools.partial(_read, run),
        id=run.id,
        project=run.project,
        tags=tags,
        stamp=stamp if run.state in _STATUSES else None,
    )


def _read(run: Run, remarks: Remarks) -> Iterator[Item]:
    run.load(force=True)  # a run from a listing has lost W&B's own part of its config
    began = _seconds(run.created_at)
    ended = _seconds(run.heartbeat_at or run.created_at)
    with tempfile.TemporaryFile("w+") as kept:  # the rows are gone through twice
        first_time = _download_rows(run, kept, remarks)
        yield Launch(min(began, first_time))  # a run that was logged offline is created when it is synced
        yield Config(run.config)
        history = History(_axes(run.rawconfig), _rows(kept), remarks)
        for row in _rows(kept):
            yield from history.items({"_timestamp": began, **row}, functools.partial(_fetch, run))
    if run.state != "running":
        yield from history.results(run.summary_metrics, ended)
    if run.system_metrics:
        remarks.left_out["series of system metrics"] += len(run.system_metrics)
    _count_artifacts(run, remarks)
    yield Ending(ended, _STATUSES.get(run.state, "killed"))


def _download_rows(run: Run, file: IO[str], remarks: Remarks) -> float:
    """Write the rows to `file`, and return the earliest time. A page is a range of steps, which may be sparse."""
    expected = run.history_line_count or 0
    sparseness = max((run.lastHistoryStep + 1) // max(expected, 1), 1)
    count = 0
    earliest = float("inf")
    has_cache = "use_cache" in inspect.signature(run.scan_history).parameters  # which may lack a run's latest rows
    options = {"use_cache": False} if has_cache else {}
    for row in run.scan_history(page_size=min(_ROWS_A_PAGE * sparseness, 2**31 - 1), **options):
        file.write(json.dumps(row) + "\n")
        count += 1
        earliest = min(earliest, row.get("_timestamp") or earliest)
    if count < expected:
        remarks.faults.append(f"W&B counts {expected:,} rows of history, and gave {count:,}.")
    return earliest


def _rows(file: IO[str]) -> Iterator[Row]:
    file.seek(0)
    yield from map(json.loads, file)


def _axes(config: Mapping[str, Any]) -> dict[str, str]:
    """Each name's axis. The calls of `define_metric` are kept in the config, under the numbers of their fields."""
    metrics = config.get("_wandb", {}).get("m", [])
    axes = {}
    for metric in metrics:
        place = metric.get("5", 0)  # of its axis in this list, counted from 1
        axis = metrics[place - 1].get("1") if 0 < place <= len(metrics) else metric.get("4")
        name = metric.get("1") or metric.get("2")
        if name and axis:
            axes[name.replace("\\.", ".")] = axis.replace("\\.", ".")
    return axes


def _count_artifacts(run: Run, remarks: Remarks) -> None:
    try:
        if count := len(run.logged_artifacts()):
            remarks.left_out["artifacts"] += count
    except Exception:  # not every key may list them
        remarks.notes.append("Its artifacts, if it has any, are left out.")


def _fetch(run: Run, path: str) -> bytes:
    file = run.file(path)
    limits.check(file.size, limits.VALUE_BYTES, "bytes")
    with tempfile.TemporaryDirectory() as folder, file.download(folder) as opened:
        return Path(opened.name).read_bytes()


def _seconds(text: str) -> float:
    """The service's times are in UTC, with or without the Z."""
    return datetime.fromisoformat(text[:19]).replace(tzinfo=timezone.utc).timestamp()
