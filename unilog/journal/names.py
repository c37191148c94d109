"""The names of series: their phases, those that unilog reserves, and which of them a user's word means. Pure."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import NamedTuple, get_args

from unilog.journal.entries import Mode, Series
from unilog.util.text import one_of

EPOCH = "epoch"
"""The series that counts the ends of epochs."""
INCIDENTS = "incidents"
"""The series of tables that trackers get for incidents."""
BEST = "best/"
NONFINITE = "nonfinite/"
PERF = "perf/"
SYSTEM = "system/"
TRAIN_EPOCH = "train_epoch/"
VAL_BATCH = "val_batch/"
PROCESS = "process_"
"""Begins the names of system metrics that are one rank's own, and so add up over a host's ranks."""

_ONE_RANKS = re.compile(r"rank\d+/")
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


def epoch_name_of(name: str) -> str:
    return TRAIN_EPOCH + name.removeprefix("train/")


def is_detail(name: str) -> bool:
    """Whether a series shows a part of another: one rank's share, or single validation batches."""
    return name.startswith(VAL_BATCH) or _ONE_RANKS.match(name) is not None


def is_bookkeeping(name: str) -> bool:
    """Whether a series is no result of the training: a detail, or what unilog counts and measures."""
    return is_detail(name) or name.startswith((PERF, SYSTEM, NONFINITE))


def mode_of(what: str, given: object) -> Mode:
    """``min`` or ``max``, in any letter case."""
    modes: tuple[Mode, ...] = get_args(Mode)
    return one_of(what, given, modes)


class Form(IntEnum):
    """How a word spells the series ``val/loss``."""

    NAME = 0
    JOINED = 1  # val_loss
    BARE = 2  # loss
    KEY = 3  # as it was logged, with or without its phase
    REPHRASED = 4  # eval_loss, loss/val
    GLOB = 5  # val/*
    BARE_GLOB = 6  # lo*
    REPHRASED_GLOB = 7  # eval_*


class Fit(NamedTuple):
    """How well a word fits a series. Less is better, so an exact name wins over one in another letter case."""

    is_glob: bool
    in_other_case: bool
    form: Form


def spellings(name: str) -> tuple[str, str, str]:
    """The ways people write ``val/loss``: as it is, ``val_loss`` and ``loss``."""
    return name, name.replace("/", "_", 1), name.split("/", 1)[-1]


@functools.lru_cache(maxsize=64)  # one word is held against thousands of names
def rephrased(word: str) -> str | None:
    """``val/loss`` for ``eval_loss`` or ``loss/val``. None if the word spells no phase."""
    split = split_key("train", word)
    return None if split.bare == word else str(split)


def fit(word: str, name: str, key: str = "") -> Fit | None:
    """How well a word or glob fits the series `name`, which was logged as `key`. None if it does not."""
    forms = [_form(word, name, key), _form(word.lower(), name.lower(), key.lower())]
    fits = [Fit(form >= Form.GLOB, bool(case), form) for case, form in enumerate(forms) if form is not None]
    return min(fits, default=None)


def _form(word: str, name: str, key: str) -> Form | None:
    whole, _, bare = spelled = spellings(name)
    if word in spelled:
        return Form(spelled.index(word))
    if key and word in (key, f"{name.partition('/')[0]}/{key}", f"train/{key}"):
        return Form.KEY
    other = rephrased(word)
    if other in spelled:
        return Form.REPHRASED
    if not is_glob(word):
        return None
    if fnmatchcase(whole, word):
        return Form.GLOB
    if fnmatchcase(bare, word):
        return Form.BARE_GLOB
    return Form.REPHRASED_GLOB if other and (fnmatchcase(whole, other) or fnmatchcase(bare, other)) else None


def is_glob(word: str) -> bool:
    return "*" in word or "?" in word or "[" in word


def selects(name: str, glob: str) -> bool:
    """Whether `glob` is a spelling of the name, or fits the whole of it."""
    return _form(glob.lower(), name.lower(), "") in (Form.NAME, Form.JOINED, Form.BARE, Form.GLOB)


def matches(name: str, glob: str) -> bool:
    """As `selects`, but the glob may leave out the phase."""
    return selects(name, glob) or _form(glob.lower(), name.lower(), "") is Form.BARE_GLOB


def find_series(word: str, known: Collection[str], declared: Iterable[Series] = ()) -> str | None:
    """The one of `known` that a word means best. A bare ``loss`` finds the training series if there is one.

    A series among the `declared` also answers to the key that it was logged under.
    """
    if word in known:
        return word
    word = word.strip()
    first = word.partition("/")[0]
    joined = [f"{word[:at]}/{word[at + 1 :]}" for at, letter in enumerate(first) if letter == "_"]
    if usual := [name for name in (word, *joined, f"train/{word}") if name in known]:  # no other fits better
        known, declared = usual, ()
    keys = {}
    for series in declared:
        keys[series["name"]] = series["key"]
        if "epoch_name" in series and word.lower().startswith(TRAIN_EPOCH):
            keys[series["epoch_name"]] = series["key"]
    fits = {name: found for name in known if (found := fit(word, name, keys.get(name, ""))) and not found.is_glob}
    return min(fits, key=lambda name: (fits[name], not name.startswith("train/"), name.count("/"), name), default=None)
