"""Joins the ranks' samples, so that each host reports once. Pure."""

from __future__ import annotations

from unilog.journal.calls import Sample
from unilog.journal.names import PROCESS, SYSTEM

_PERIODS_MISSED = 3  # after which a rank counts as gone


class Hosts:
    """The series of `own`, which is rank 0's host, have no host in their names."""

    def __init__(self, own: str) -> None:
        self._own = own
        self._latest: dict[str, dict[int, Sample]] = {}  # by host, then by rank in the order of their first samples

    def add(self, sample: Sample) -> dict[str, float]:
        """The host's values, by their series. Empty unless this is the rank that reports for it."""
        ranks = self._latest.setdefault(sample.host, {})
        ranks[sample.rank] = sample
        for other in list(ranks.values()):
            if sample.time - other.time > _PERIODS_MISSED * other.period + 1:
                del ranks[other.rank]
        is_own = sample.rank == 0 or sample.host == self._own
        if sample.rank != (0 if is_own else next(iter(ranks))):
            return {}
        values = dict(sample.values)
        for other in ranks.values():
            for name, value in other.values.items() if other is not sample else ():
                if name.startswith(PROCESS):
                    values[name] = values.get(name, 0) + value
                else:
                    values.setdefault(name, value)  # its GPUs
        prefix = SYSTEM if is_own else f"{SYSTEM}{sample.host}/"
        return {prefix + name: value for name, value in values.items()}
