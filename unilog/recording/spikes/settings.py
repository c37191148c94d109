"""The option ``spikes=``, checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from unilog.backends.base import check_options

_MOST_KEPT = 1_000


@dataclass(frozen=True)
class SpikeSettings:
    series: tuple[str, ...] = ()
    """Names or globs. Without any, it is the loss."""
    keep: int = 20

    @classmethod
    def parse(cls, given: object) -> SpikeSettings | None:
        """None if the option is off."""
        if given is None or isinstance(given, bool):
            return cls() if given else None
        if not isinstance(given, Mapping):
            raise TypeError(f"spikes is True, or a dict such as {{'series': 'train/loss', 'keep': 20}}, not {given!r}.")
        check_options("spikes", given, ("series", "keep"))
        series, keep = given.get("series", ()), given.get("keep", cls.keep)
        words = list(series) if isinstance(series, Iterable) and not isinstance(series, str) else [series]
        if not all(isinstance(word, str) and word.strip() for word in words):
            raise ValueError(f"The series of spikes= is a name, a glob or a list of those, not {series!r}.")
        if type(keep) is not int or not 1 <= keep <= _MOST_KEPT:
            raise ValueError(f"spikes= can keep 1 to {_MOST_KEPT:,} steps, not {keep!r}.")
        return cls(tuple(word.strip() for word in words), keep)
