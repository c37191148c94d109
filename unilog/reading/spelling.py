"""Finds the series that a name stands for, however it is spelled."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from unilog.journal.entries import Series
from unilog.journal.names import split_key
from unilog.util.text import spellings


def find_series(name: str, known: Collection[str], declared: Iterable[Series] = ()) -> str | None:
    """``val_loss`` and ``Loss/val`` find ``val/loss``. A bare ``loss`` finds the training series if there is one.

    A series among the `declared` also answers to the key that it was logged under.
    """
    if name in known:
        return name
    lowered = name.strip().lower()
    for spelling in range(3):
        if found := [series for series in known if spellings(series)[spelling] == lowered]:
            return min(found, key=lambda series: (not series.startswith("train/"), series))
    for series in declared:
        key = series["key"].lower()
        phase = series["name"].partition("/")[0]
        if series["name"] in known and lowered in (key, f"train/{key}", f"{phase}/{key}"):
            return series["name"]
        if series.get("epoch_name") in known and lowered == f"train_epoch/{key}":
            return series["epoch_name"]
    as_key = str(split_key("train", lowered))
    return next((series for series in known if series.lower() == as_key), None)
