"""Which W&B run one of our runs is written to, and under what labels."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from unilog.backends.base import RunInfo
from unilog.backends.errors import StartOver
from unilog.backends.wandb.account import CannotAskError, RemoteRun
from unilog.util.text import rename

_TAG_LENGTH = 64


@dataclass(frozen=True)
class Target:
    """A W&B id, and what is there already."""

    id: str
    found: RemoteRun | None = None
    known: bool = True
    """False if the service could not be asked, so that the run may exist although none was found."""


@dataclass(frozen=True)
class Labels:
    """What W&B shows about a run. Tags that are too long stand whole in the notes."""

    tags: tuple[str, ...]
    notes: str | None


def plain_id(info: RunInfo) -> str:
    """The run's id, as W&B takes it."""
    return rename(info.id, r"[^\w.-]", 64)


def choose(info: RunInfo, named: str | None, resume: bool, look_up: Callable[[str], RemoteRun | None]) -> Target:
    """Where to write. `named` is a W&B id that the user gave, and `resume` says that they asked to continue it."""
    wanted = named or plain_id(info)
    apart = f"{wanted[:55]}-{hashlib.sha256(f'{info.id} {info.start_time:.3f}'.encode()).hexdigest()[:8]}"
    earlier = info.state.get("id") or (wanted if info.state.get("opened") else None)  # older cursors have no id
    if earlier and named and earlier != named and not earlier.startswith(f"{named[:55]}-"):
        raise StartOver("another id was given")
    try:
        found = look_up(earlier or wanted)
        if earlier and found is None:
            raise StartOver(f"W&B no longer has the run {earlier}")
        if found is None and not named and (begun := look_up(apart)):  # by a machine that could not ask
            return Target(apart, begun)
        if earlier or found is None or _may_continue(found, info, named=bool(named), resume=resume):
            return Target(earlier or wanted, found)
        return Target(apart, look_up(apart))
    except CannotAskError:
        continues = (named or resume or info.adopted) and "parent" not in info.tags
        return Target(earlier or (wanted if continues else apart), known=False)


def _may_continue(found: RemoteRun, info: RunInfo, named: bool, resume: bool) -> bool:
    if found.start_time is not None and abs(found.start_time - info.start_time) < 1e-3:
        return True
    if found.start_time is None and not found.rows:  # created, and then discarded or killed
        return True
    if "parent" in info.tags:
        return False
    if info.adopted or resume:
        return True
    # Without a start time it is the user's own, or was sent before runs had one. It is not ours if it ended too early.
    return found.start_time is None and (named or found.last_row.time >= info.start_time)


def labels(tags: Mapping[str, str], others: Iterable[str]) -> Labels:
    """Our `tags` as W&B's, after the `others` that it is to have."""
    ours = [f"{name}={value}" if value else name for name, value in tags.items()]
    notes = "\n".join(tag for tag in ours if len(tag) > _TAG_LENGTH)
    return Labels(tuple(dict.fromkeys([*others, *(tag[:_TAG_LENGTH] for tag in ours)])), notes or None)


def added_by_hand(found: Sequence[str], ours: Iterable[str]) -> list[str]:
    """Those of a W&B run's tags that do not stand for one of the names in `ours`."""
    names = {name[:_TAG_LENGTH] for name in ours}
    return [tag for tag in found if tag.partition("=")[0] not in names]


def is_written_by_hand(notes: str | None, ours: Iterable[str], sent: str | None) -> bool:
    """Whether a W&B run's notes are neither those that were last `sent`, nor tags with the names in `ours`."""
    return bool(notes) and notes != sent and bool(added_by_hand(str(notes).splitlines(), ours))
