"""A W&B run and the one that replaces it. The old one always stays, under a name and tags that say so."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from unilog.backends.base import RunInfo
from unilog.backends.errors import NotReplaceable
from unilog.backends.replacing import REPLACED_BY, REPLACES, SUPERSEDED, superseded_name
from unilog.backends.wandb.account import Account, CannotAskError, RemoteRun
from unilog.backends.wandb.target import Target

_STEM = 40  # characters of the run's id, so that a successor's id fits into a tag


def current(chosen: Target, info: RunInfo, look_up: Callable[[str], RemoteRun | None]) -> Target:
    """`chosen`, or the last of its successors. A folder that the job has left stays with the run that it knows."""
    seen = {chosen.id}
    while chosen.found and (id := _successor_of(chosen.found.tags)) and id not in seen and (found := look_up(id)):
        is_ours = found.start_time is not None and abs(found.start_time - info.start_time) < 1e-3
        if not (is_ours or info.adopted or info.status == "running"):
            break
        seen.add(id)
        chosen = Target(id, found)
    return chosen


def _successor_of(tags: Iterable[str]) -> str | None:
    return next((tag.partition("=")[2] for tag in tags if tag.startswith(f"{REPLACED_BY}=")), None)


def inherited(tags: Iterable[str], old: str) -> list[str]:
    """The tags of the successor of the run `old`."""
    kept = [tag for tag in tags if tag.partition("=")[0] not in (REPLACES, REPLACED_BY, SUPERSEDED)]
    return [*kept, f"{REPLACES}={old}"[:64]]


@dataclass(frozen=True)
class Project:
    """The runs of one W&B project."""

    account: Account
    entity: str | None
    name: str

    def find(self, id: str) -> RemoteRun | None:
        """As `Account.look_up`, but a service that is briefly refusing everything counts as down."""
        try:
            return self.account.look_up(self.entity, self.name, id)
        except CannotAskError:
            self.account.check(strictly=True)
        try:
            return self.account.look_up(self.entity, self.name, id)
        except CannotAskError as error:
            if error.may_pass:
                self.account.check(strictly=True)
            raise NotReplaceable("only W&B's SDK gets through to the service") from None

    def free_id(self, stem: str, old: str) -> str:
        """The id for a successor of `old`. Those that were begun before, and never took over, are labelled."""
        for number in itertools.count():
            id = f"{stem[:_STEM]}-{hashlib.sha256(f'{old} {number}'.encode()).hexdigest()[:8]}"
            if (found := self.find(id)) is None or not (found.rows or SUPERSEDED in found.tags):
                return id
            self.supersede(found, successor=None)
        raise AssertionError

    def supersede(self, run: RemoteRun, successor: str | None) -> None:
        if SUPERSEDED not in run.tags:
            tags = [*run.tags, SUPERSEDED, *([f"{REPLACED_BY}={successor}"] if successor else [])]
            self.account.relabel(run, superseded_name(run.name or "run"), tags)
