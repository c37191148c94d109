"""What `ls` and `show` say of a run, as plain data."""

from __future__ import annotations

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

from unilog.delivery.cursor import Cursor
from unilog.journal.folder import find_runs
from unilog.journal.summary import Summary
from unilog.reading.history import History
from unilog.util.notices import tell

Facts = dict[str, Any]


def of_all(root: Path) -> list[Facts]:
    """From each run's summary alone, oldest first."""
    runs = []
    for folder in find_runs(root):
        try:
            runs.append(_of(folder, Summary.load(folder)))
        except (OSError, ValueError) as error:
            tell(logging.WARNING, f"Skipped {folder}: {error}")
    return sorted(runs, key=lambda run: run["created"])


def _of(folder: Path, summary: Summary) -> Facts:
    start: Any = summary.start or {"id": folder.name, "name": folder.name, "project": folder.parent.name}
    status = summary.status(folder)
    backends = _backends(folder, summary, status)
    return {
        **{field: start[field] for field in ("id", "name", "project")},
        "tags": summary.tags,
        "group": summary.tags.get("group"),
        "parent": summary.label.parent and summary.label.parent._asdict(),
        "dir": str(folder),
        "status": status,
        "steps": summary.step,
        "total_steps": summary.axis.total_steps,
        "epochs": summary.epoch,
        "created": summary.created,
        "updated": summary.updated,
        "metrics": summary.last_values(folder),
        "hparams": summary.hparams,
        "backends": backends,
        "unsent": [backend["type"] for backend in backends if backend["state"] in ("unsent", "offline")],
        "lost": summary.lost,
    }


def _backends(folder: Path, summary: Summary, status: str) -> list[Facts]:
    cursors = {key: Cursor() for key in summary.backends} | Cursor.load_all(folder)
    found = []
    for key, cursor in cursors.items():
        kind = summary.backends[key]["type"] if key in summary.backends else key.rsplit("-", 1)[0]
        state = "sent" if cursor.is_complete(summary.offset, status) else "unsent"
        if (cursor.link or "").startswith("offline"):
            state = "offline"
        elif status == "running" and cursor.link and (kind == "wandb" or cursor.offset > 0.9 * summary.offset - 2**16):
            state = "sending"
        found.append({"type": kind, "state": state, "link": cursor.link, "set_aside": cursor.set_aside})
    uploaded = {backend["type"] for backend in found if backend["state"] == "sent"}
    return [backend for backend in found if backend["state"] != "offline" or backend["type"] not in uploaded]


def in_detail(history: History) -> Facts:
    series = {}
    for name in sorted(history.contents.curves()):
        one = history.contents.outline(name)
        series[name] = {
            "last": one.last,
            "min": one.lowest,
            "max": one.highest,
            "points": one.points,
            "curve": one.means,
        }
    counts = history.contents.media_counts()
    media = {name: {"kind": one.kind.__name__, "count": one.count} for name, one in counts.items()}
    attempts = list(map(dataclasses.asdict, history.attempts))
    return {**_of(history.dir, history.contents.summary), "attempts": attempts, "series": series, "media": media}


def as_json(data: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(data, dict):
        return {key: as_json(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(as_json, data))
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data
