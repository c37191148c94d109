"""Where a run has been sent, and what is still unsent. Its folder alone tells."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from unilog.journal.cursors import Cursor
from unilog.journal.summary import Summary


@dataclass(frozen=True)
class Link:
    """A run on a tracker."""

    id: str | None
    """The tracker's own id for it. None for a backend that has no ids, such as CSV."""
    url: str
    """Where a person can see it. For a store on the disk, its path or the command that opens it."""


@dataclass(frozen=True)
class Sent:
    """How far one backend has got."""

    type: str
    state: Literal["sent", "sending", "unsent", "offline"]
    link: str | None
    set_aside: int

    @property
    def is_behind(self) -> bool:
        return self.state in ("unsent", "offline")


def sent_to(folder: Path, summary: Summary, status: str) -> list[Sent]:
    """Each backend that the run was started with, or was synced to."""
    found = []
    for key, cursor in _cursors(folder, summary).items():
        kind = _type_of(key, summary)
        state: Literal["sent", "sending", "unsent", "offline"] = "unsent"
        if (cursor.link or "").startswith("offline"):
            state = "offline"
        elif status == "running" and cursor.link and (kind == "wandb" or cursor.offset > 0.9 * summary.offset - 2**16):
            state = "sending"
        elif cursor.is_complete(summary.offset, status):
            state = "sent"
        found.append(Sent(kind, state, cursor.link, cursor.set_aside))
    uploaded = {one.type for one in found if one.state == "sent"}
    return [one for one in found if one.state != "offline" or one.type not in uploaded]


def unsent(folder: Path, summary: Summary, status: str) -> list[str]:
    """The types of the backends that `unilog sync` would still send something."""
    return [one.type for one in sent_to(folder, summary, status) if one.is_behind]


def links(folder: Path, summary: Summary) -> dict[str, Link]:
    """The current tracker run of each type of backend. Of two of one type, it is the one that was opened last."""
    cursors = sorted(_cursors(folder, summary).items(), key=lambda pair: pair[1].opened)
    return {_type_of(key, summary): Link(cursor.current_id, cursor.link) for key, cursor in cursors if cursor.link}


def _cursors(folder: Path, summary: Summary) -> dict[str, Cursor]:
    stored = Cursor.load_all(folder) if summary.cursors is None else {}
    for name, text in (summary.cursors or {}).items():
        with suppress(ValueError):
            stored[name.removesuffix(".json")] = Cursor.model_validate_json(text)
    return {key: Cursor() for key in summary.backends} | stored


def _type_of(key: str, summary: Summary) -> str:
    return summary.backends[key]["type"] if key in summary.backends else key.rsplit("-", 1)[0]
