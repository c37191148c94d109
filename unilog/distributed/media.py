"""Pictures, texts and other media of the ranks other than 0. A name belongs to one rank: to 0, if that has it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from unilog.journal.calls import Call, PendingValues
from unilog.loggables import KINDS, Counted, HParams, Value
from unilog.loggables.base import lazily
from unilog.loggables.kinds import name_of


def media_of(call: Call) -> dict[str, Value]:
    """The values of a call that never merge."""
    objects = call.pending.objects if call.pending is not None else {}
    return {key: value for key, value in objects.items() if not isinstance(value, Counted | HParams)}


def name_of_medium(call: Call, key: str) -> str:
    return "/".join(filter(None, (call.scope.phase, call.scope.evaluation, key)))


def sendable_medium(value: Value) -> tuple[str, str]:
    return name_of(type(value)), value.model_dump_json()


def received_medium(kind: str, fields: str) -> Value:
    return lazily(KINDS[kind], lambda: dict(KINDS[kind].model_validate_json(fields)))


class Owners:
    """On rank 0: which rank each name belongs to. The others hear of it, and then send only what will be kept."""

    def __init__(self, per_rank: bool, warn: Callable[[Hashable, str], None]) -> None:
        self.refused: dict[str, int] = {}
        """The names whose other ranks' values are left out, each with its owner."""
        self._owners: dict[str, int] = {}
        self._per_rank = per_rank
        self._warn = warn

    def kept(self, rank: int, call: Call) -> Iterator[Call]:
        """The calls to write for another rank's media. Rank 0's own are only noted."""
        own, others = {}, {}
        for key, value in media_of(call).items():
            name = name_of_medium(call, key)
            owner = self._owners[name] = self._owners.get(name, rank) if rank else 0
            if name in self.refused:
                self.refused[name] = owner
            if owner == rank:
                own[key] = value
            elif self._per_rank:
                others[key] = value
            else:
                self.refused[name] = owner
                message = f"Several ranks log {name!r}. Of such media, one rank's are kept, and here rank {owner}'s."
                self._warn("media", f"{message} To keep the others as rank<n>/<name>, give per_rank=True.")
        for scope, values in ((call.scope, own), (call.scope._replace(rank=rank), others)):
            if rank and values:
                yield replace(call, scope=scope, numbers={}, samples=None, pending=PendingValues(values))
