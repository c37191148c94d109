"""Translates the rows of a W&B run's history, from a file or from the service."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from unilog.importers import decoding
from unilog.importers.decoding import Fetch
from unilog.importers.items import Item, Medium, Numbers, Remarks, whole
from unilog.importers.wandb import media
from unilog.loggables import Histogram, Value
from unilog.loggables.histograms.kind import counted
from unilog.util import limits
from unilog.util.text import encodable

Row = Mapping[str, Any]

_OWN_KEYS = ("_step", "_timestamp", "_runtime", "_wandb", "_unilog", "_unilog_time", "_unilog_step", "_unilog_start")
_NONFINITE = ("NaN", "Infinity", "-Infinity")  # as the service spells them


def leaves(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A row's values, with nested names joined by dots as W&B shows them. A medium's fields stay together."""
    for key, value in row.items():
        if not prefix and key.partition(".")[0] in _OWN_KEYS:
            continue
        if isinstance(value, dict) and not value.get("_type"):
            yield from leaves(value, f"{prefix}{key}.")
        elif value is not None:
            yield encodable(prefix + key), value


def _number(value: object) -> float | None:
    if isinstance(value, int | float) or (isinstance(value, str) and value in _NONFINITE):
        return float(str(value) if type(value) is int else value)  # a huge integer becomes infinite
    return None


class History:
    """Puts the values of one run's rows on their steps.

    `axes` has the `step_metric` of each name or glob that `define_metric` was called with. A series lies on its axis if
    that holds only whole numbers, which `rows` are searched for. Else it lies on `_step`.
    """

    def __init__(self, axes: Mapping[str, str], rows: Iterable[Row], remarks: Remarks) -> None:
        self.own_step = -1
        """The `_step` of the latest row. In W&B's shared mode rows have none, and are counted."""
        self._axes = dict(axes)
        self._remarks = remarks
        self._fractional: set[str] = set()
        self._positions: dict[str, int] = {}  # the latest value of each axis
        self._axis_names: dict[str, str | None] = {}  # of each name so far
        self._reach = 0
        self._time = 0.0
        self._used = set(axes.values())
        for row in rows if axes else ():
            self._fractional |= {name for name, value in leaves(row) if name in self._used and whole(value) is None}
        for name in sorted(self._fractional):
            remarks.notes.append(f"The axis {name!r} has fractions, so its series lie on W&B's own steps.")

    def items(self, row: Row, fetch: Fetch) -> Iterator[Item]:
        values = dict(leaves(row))
        self._positions |= {name: int(values[name]) for name in (self._used - self._fractional) & values.keys()}
        time = float(row.get("_timestamp") or self._time)
        given = whole(row.get("_step"))
        self.own_step = self.own_step + 1 if given is None else given
        numbers: dict[int, dict[str, float]] = {}
        for name, value in values.items():
            axis = self._axis_of(name)
            if axis == name and name in self._positions:  # its curve would be the steps themselves
                continue
            step = self._positions.get(axis or "", self.own_step)
            self._reach = max(self._reach, step)
            if (number := _number(value)) is not None:
                numbers.setdefault(step, {})[name] = number
            elif isinstance(value, list) and all(_number(one) is not None for one in value):
                numbers.setdefault(step, {}).update({f"{name}/{i}": _number(one) or 0.0 for i, one in enumerate(value)})
            else:
                yield from (Medium(step, time, own, load) for own, load in self._media(name, value, fetch).items())
        self._time = time
        yield from (Numbers(step, time, found) for step, found in numbers.items() if found)

    def results(self, summary: Row, time: float) -> Iterator[Numbers]:
        """The numbers that are only in the summary, on the furthest step."""
        values = {}
        for name, value in leaves(summary):
            is_of_history = name in self._axis_names or name.rpartition(".")[0] in self._axis_names
            if not is_of_history and (number := _number(value)) is not None:
                values[name] = number
            elif not is_of_history:
                self._remarks.leave_out("summary values that are no numbers")
        if values:
            yield Numbers(self._reach, max(time, self._time), values)

    def go_back(self, reach: int) -> None:
        """After a rewind, the furthest step is `reach`."""
        self._reach = reach

    def _axis_of(self, name: str) -> str | None:
        if name not in self._axis_names:
            globs = (glob for glob in self._axes if glob.endswith("*") and fnmatchcase(name, glob.replace("[", "[[]")))
            self._axis_names[name] = self._axes.get(name) or self._axes.get(max(globs, key=len, default=""))
        return self._axis_names[name]

    def _media(self, name: str, value: object, fetch: Fetch) -> dict[str, Callable[[], Value]]:
        """How to load each series' value. A list of media makes a series of each."""
        if not isinstance(value, dict):
            return {name: functools.partial(decoding.text, value if isinstance(value, str) else json.dumps(value))}
        if value["_type"] == "histogram":
            return {name: functools.partial(_histogram, value)}
        if value["_type"] == "table-file" and "path" in value:
            is_chart = name.endswith("_table") and value.get("ncols") in media.CHART_WIDTHS
            if is_chart and (chart := media.chart(value["path"], fetch)) is not None:
                return {name.removesuffix("_table"): lambda: chart}
            return {name: functools.partial(media.table, value["path"], fetch)}
        if path := value.get("path"):
            load = functools.partial(media.picture, value) if value["_type"] == "image-file" else decoding.of_file
            return {name: functools.partial(load, path, fetch)}
        for overlay in ("masks", "boxes"):
            if value.get(f"all_{overlay}"):
                self._remarks.leave_out(f"{overlay} in lists of pictures")
        if not (paths := _paths(value, f"{name}_{self.own_step}")):
            self._remarks.leave_out(f"values of the type {value['_type']}")
        return {f"{name}/{i}": functools.partial(decoding.of_file, path, fetch) for i, path in enumerate(paths)}


def _paths(medium: Row, stem: str) -> list[str]:
    """The files of a list of media. Up to W&B 0.12, a row does not name pictures' files, which begin with `stem`."""
    if medium["_type"] == "images/separated" and "filenames" not in medium:
        count = min(whole(medium.get("count")) or 0, limits.LIST_ITEMS)
        return [f"media/images/{stem}_{index}.{medium.get('format', 'png')}" for index in range(count)]
    listed = medium.get("audio") or medium.get("videos") or medium.get("html") or []
    return medium.get("filenames") or [one["path"] for one in listed if isinstance(one, dict) and "path" in one]


def _histogram(medium: Row) -> Histogram:
    if packed := medium.get("packedBins"):  # the service's short form of equal bins
        return counted([packed["min"] + packed["size"] * n for n in range(packed["count"] + 1)], medium["values"])
    return counted(medium["bins"], medium["values"])


def tags_of(labels: Iterable[str], **named: str | None) -> dict[str, str]:
    """Our tags for W&B's, which are bare labels, and for those `named` facts that a run has."""
    return dict.fromkeys(labels, "") | {name: value for name, value in named.items() if value}
