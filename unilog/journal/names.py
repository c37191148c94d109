"""How a key says which phase it belongs to. Pure."""

from __future__ import annotations

import re
from typing import NamedTuple

PROCESS = "process_"
"""Begins the names of values that are one rank's own, and so add up over a host's ranks."""

_PHASES = {"training": "train", "valid": "val", "validation": "val", "eval": "val", "testing": "test"}
_WORDS = "train|val|valid|validation|eval|test"
_PREFIX = re.compile(rf"(?i)({_WORDS})([/_])(.+)", re.DOTALL)
_SUFFIX = re.compile(rf"(?i)(.+)/({_WORDS})", re.DOTALL)
_ORDINARY_WORDS = ("valid", "validation")  # as in "valid_tokens"


class PhasedKey(NamedTuple):
    phase: str | None
    bare: str
    """The name within the phase."""

    def __str__(self) -> str:
        return self.bare if self.phase is None else f"{self.phase}/{self.bare}"


def phase_of(word: str) -> str:
    return _PHASES.get(word.lower(), word.lower())


def split_key(phase: str | None, key: str) -> PhasedKey:
    """A key may repeat its call's phase, at its start or as its last segment. A training key may name another."""
    if phase is None:
        return PhasedKey(None, key)
    if key.lower().startswith((f"{phase.lower()}/", f"{phase.lower()}_")) and len(key) > len(phase) + 1:
        return PhasedKey(phase, key[len(phase) + 1 :])
    if match := _PREFIX.fullmatch(key):
        word, separator, bare = match.groups()
        if phase_of(word) == phase.removesuffix("_batch"):
            return PhasedKey(phase, bare)
        if phase == "train" and (separator == "/" or word.lower() not in _ORDINARY_WORDS):
            return PhasedKey(phase_of(word), bare)
    if match := _SUFFIX.fullmatch(key):
        bare, word = match.groups()
        if phase_of(word) == phase.removesuffix("_batch"):
            return PhasedKey(phase, bare)
        if phase == "train":
            return PhasedKey(phase_of(word), bare)
    return PhasedKey(phase, key)


def ends_in_phase(key: str) -> bool:
    return _SUFFIX.fullmatch(key) is not None
