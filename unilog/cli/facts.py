"""What `ls` and `show` say of a run, as plain data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from unilog.delivery.servers import sync_command
from unilog.journal import destinations
from unilog.reading.history import History
from unilog.reading.query.columns import Row, project_of
from unilog.reading.query.conditions import Query
from unilog.reading.query.selection import histories_in
from unilog.util.addresses import is_mirrored, shown

Facts = dict[str, Any]


def of_all(root: Path, where: Sequence[str] = (), sort: Sequence[str] = ()) -> list[Facts]:
    """The facts of the runs under `root`, from their summaries alone. Without `sort`, oldest first."""
    return [_of(row) for row in Query.of(histories_in(root), where, sort).rows]


def _of(row: Row) -> Facts:
    history = row.history
    summary = history.contents.summary
    backends = destinations.sent_to(history.dir, summary, history.status)
    return {
        "id": history.id,
        "name": history.name,
        "project": project_of(history),
        "tags": summary.tags,
        "group": summary.tags.get("group"),
        "parent": summary.label.parent and summary.label.parent._asdict(),
        "dir": shown(history.dir),
        "status": history.status,
        "steps": summary.step,
        "total_steps": summary.position.total_steps,
        "epochs": summary.epoch,
        "created": summary.created,
        "updated": summary.updated,
        "metrics": row.metrics,
        "hparams": summary.hparams,
        "backends": list(map(dataclasses.asdict, backends)),
        "unsent": [one.type for one in backends if one.is_behind],
        "size": None if is_mirrored(history.dir) else row.size,  # a bucket would take a request for each run
        "lost": summary.lost,
    }


def in_detail(history: History, chosen: Collection[str] | None = None) -> Facts:
    """A run's facts with its attempts, series and media. With `chosen`, only those series are read."""
    series = {}
    for name in sorted(name for name in history.contents.curves() if chosen is None or name in chosen):
        one = history.contents.outline(name)
        series[name] = {
            "last": one.last,
            "min": one.lowest,
            "max": one.highest,
            "points": one.points,
            "curve": one.means,
        }
    counts = {name: one for name, one in history.contents.media_counts().items() if chosen is None or name in chosen}
    media = {name: {"kind": one.kind.__name__, "count": one.count} for name, one in counts.items()}
    attempts = list(map(dataclasses.asdict, history.attempts))
    command = sync_command(history.dir, history.contents.summary.backends.values())
    incidents = [{"step": one.step, "series": one.series, "text": one.headline()} for one in history.incidents]
    details = {"attempts": attempts, "series": series, "media": media, "incidents": incidents, "sync_command": command}
    return _of(Row(history)) | details


def as_json(data: Any) -> Any:
    """The data with NaN and infinities as strings, since JSON has none."""
    if isinstance(data, dict):
        return {key: as_json(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(as_json, data))
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data
