"""Reads runs, one at a time, into as much of a report as there is room for."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from unilog.loggables import ConfusionMatrix, Counted, Histogram, Image, PRCurve, ROCCurve, Table, Text, Value
from unilog.loggables.base import settle
from unilog.reading.history import History
from unilog.reading.names import choose_series
from unilog.reading.query.columns import project_of
from unilog.report import curves, histograms
from unilog.report.data import Frames, Kind, Passage, Picture, Report, Sheet
from unilog.report.frames import Packed, pack_pictures, pack_tables, pack_texts
from unilog.report.layout import Layout, is_aside
from unilog.report.pools import Pools
from unilog.report.room import share
from unilog.report.table import table_of
from unilog.util.text import encodable

T = TypeVar("T")
V = TypeVar("V", bound=Value)

_KINDS: dict[type[Value], Kind] = {Histogram: "histogram", Image: "picture", Table: "table", Text: "text"}
_KINDS |= dict.fromkeys((ConfusionMatrix, PRCurve, ROCCurve), "result")
_MEDIA: tuple[Kind, ...] = ("text", "histogram", "table", "result", "picture")  # what one leaves goes to the next
_PLURALS = {"result": "matrices and curves"}
_NAMES_IN_A_NOTE = 5


@dataclass(frozen=True)
class Choices:
    """What the user asked for."""

    metrics: Sequence[str] = ()
    every: int | str = 1
    x: str | None = None
    title: str | None = None
    without_axis: Sequence[str] = ()
    """The names of the runs that are left out for want of `x`."""


@dataclass(frozen=True)
class _Run:
    number: int
    history: History
    series: Mapping[Kind, list[str]]
    """In the order of the page."""


class Gatherer:
    """`outline` is the report without its series. `fill` puts those in."""

    def __init__(self, histories: Sequence[History], choices: Choices) -> None:
        self._choices = choices
        self._pools = Pools()
        self._unreadable = 0
        held = [_series_of(history, choices.every) for history in _tracked(histories, "Reading")]
        known = {name for series in held for name in series}
        chosen = set(choose_series(choices.metrics, known, histories)) if choices.metrics else known
        by_kind: dict[Kind | None, set[str]] = defaultdict(set)
        for series in held:
            for name in series.keys() & chosen:
                by_kind[series[name]].add(name)
        self._layout = Layout({kind: names for kind, names in by_kind.items() if kind})
        self._runs = [_Run(number, histories[number], self._placed(series)) for number, series in enumerate(held)]
        table = table_of(histories, _results_first(self._layout.in_order("curve", by_kind["curve"])), choices.x)
        self.outline = Report(
            title=encodable(choices.title or _title(histories)),
            written=time.time(),
            x="seconds" if (choices.x or "").lower() == "time" else encodable(choices.x or "step"),
            runs=table.runs,
            columns=table.columns,
            shared=table.shared,
            sections=self._layout.sections,
            notes=[*_choice_notes(choices, len(known - chosen)), *_kind_notes(by_kind[None]), *table.notes],
            axis_remark=_axis_remark(histories, choices.x),
        )

    def fill(self, room: float) -> tuple[Report, Pools]:
        """Runs get equal room. Small ones come first, so that what they leave goes to the large."""
        runs = sorted(self._runs, key=lambda run: run.history.contents.summary.offset)
        for done, run in enumerate(_tracked(runs, "Thinning")):
            room -= self._add(run, room / (len(runs) - done))
        self.outline.notes += _room_notes(self.outline)
        if self._unreadable:
            self.outline.notes.append(f"Pictures and histograms that are missing or damaged: {self._unreadable:,}.")
        return self.outline, self._pools

    def _placed(self, series: Mapping[str, Kind | None]) -> dict[Kind, list[str]]:
        kinds: list[Kind] = ["curve", *_MEDIA]
        return {kind: self._layout.in_order(kind, (name for name in series if series[name] == kind)) for kind in kinds}

    def _add(self, run: _Run, room: float) -> float:
        """Returns the bytes taken. Media may take half of them, and all that the curves do not need."""
        contents = run.history.contents
        found = contents.curves(self._choices.every)
        lengths = [len(found[name]) for name in run.series["curve"]]
        price = curves.ON_STEPS if self._choices.x is None else curves.ON_OTHER_AXIS
        for_media = room - min(room / 2, price.total(lengths, price.most))
        size = 0.0
        kinds = [kind for kind in _MEDIA if run.series[kind]]
        for done, kind in enumerate(kinds):
            size += self._add_media(run, kind, (for_media - size) / (len(kinds) - done))

        given = share(room - size, lengths, price)
        for name in self._fitting(run, "curve", given.series):
            place = self._layout.places["curve", name]
            positions = contents.positions(name, self._choices.x, self._choices.every)
            line = curves.pack_line(run.number, place.phase, positions, found[name], given.limit, self._pools)
            place.panel.items.append(line)
            if self._choices.x is None and (axis := contents.own_axis(name)) not in (None, "step"):
                place.panel.x = "seconds" if axis == "time" else encodable(str(axis))
        return size + given.size

    def _add_media(self, run: _Run, kind: Kind, room: float) -> float:
        files = self._pools.files
        if kind == "histogram":
            return self._add_histograms(run, room)
        if kind == "text":
            return self._add_frames(run, kind, pack_texts(self._media(run, kind, Text), room))
        if kind == "table":
            return self._add_frames(run, kind, pack_tables(self._media(run, kind, Table), room, files))
        logged = self._media(run, kind, Image) if kind == "picture" else self._media(run, kind, Counted)
        return self._add_frames(run, kind, pack_pictures(logged, room, files))

    def _add_histograms(self, run: _Run, room: float) -> float:
        counts = run.history.contents.media_counts()
        given = share(room, [counts[name].count for name in run.series["histogram"]], histograms.PRICE)
        for name in self._fitting(run, "histogram", given.series):
            if logged := [(step, one) for step, one in _values(run, name, Histogram) if self._is_readable(one)]:
                places = run.history.contents.on_axis([step for step, _ in logged], self._choices.x).tolist()
                packed = histograms.pack_histograms(run.number, logged, places, given.limit, self._pools)
                self._layout.places["histogram", name].panel.items.append(packed)
        return given.size

    def _is_readable(self, histogram: Histogram) -> bool:
        try:
            settle(histogram)
        except ValueError:
            self._unreadable += 1
            return False
        return True

    def _add_frames(self, run: _Run, kind: Kind, packed: Packed[Picture] | Packed[Passage] | Packed[Sheet]) -> float:
        counts = run.history.contents.media_counts()
        for name in packed.series:
            panel = self._layout.places[kind, name].panel
            if frames := packed.series[name]:
                panel.items.append(Frames(run.number, counts[name].count, frames))
            elif packed.unreadable[name] < counts[name].count:
                panel.absent.append(run.number)
        self._unreadable += packed.unreadable.total()
        return packed.size

    def _media(self, run: _Run, kind: Kind, value_type: type[V]) -> dict[str, list[tuple[int, V]]]:
        return {name: _values(run, name, value_type) for name in run.series[kind]}

    def _fitting(self, run: _Run, kind: Kind, count: int) -> list[str]:
        """The run's first `count` series of a kind. The others' panels are told that it is absent."""
        for name in run.series[kind][count:]:
            absent = self._layout.places[kind, name].panel.absent
            if run.number not in absent[-1:]:
                absent.append(run.number)
        return run.series[kind][:count]


def _tracked(runs: Sequence[T], doing: str) -> Iterable[T]:
    """With a progress bar on a terminal. The first read of a long run takes seconds."""
    console = Console(stderr=True)
    return track(runs, doing, console=console, transient=True, disable=not console.is_terminal)


def _series_of(history: History, every: int | str) -> dict[str, Kind | None]:
    """Each series' kind, or None for one that the page cannot show."""
    media = {name: _KINDS.get(count.kind) for name, count in history.contents.media_counts().items()}
    return {**media, **dict.fromkeys(history.contents.curves(every), "curve")}


def _values(run: _Run, name: str, value_type: type[V]) -> list[tuple[int, V]]:
    return [(step, value) for step, value in run.history.contents.media(name) if isinstance(value, value_type)]


def _results_first(series: Iterable[str]) -> list[str]:
    """Best values, then validation and test, then training."""
    order = {"best": 0, "val": 1, "test": 1}
    results = [name for name in series if name.startswith("best/") or not is_aside(name)]
    return sorted(results, key=lambda name: order.get(name.partition("/")[0], 2))


def _title(histories: Sequence[History]) -> str:
    if len(histories) == 1:
        return histories[0].name
    projects = dict.fromkeys(map(project_of, histories))
    return ", ".join(projects) if len(projects) <= 3 else "Runs"


def _choice_notes(choices: Choices, not_chosen: int) -> Iterable[str]:
    if choices.without_axis:
        yield encodable(f"Runs that have no {choices.x} are left out: {', '.join(choices.without_axis)}.")
    if not_chosen:
        yield encodable(f"Series other than {', '.join(choices.metrics)} were not asked for: {not_chosen:,}.")
    if choices.every != 1:
        yield f"Training curves are summarised with --every {choices.every}. The table has the last single values."


def _axis_remark(histories: Sequence[History], x: str | None) -> str:
    sparse = [
        one.name for one in histories if (count := one.contents.steps_with_value(x)) is not None and count < one.step
    ]
    if not sparse:
        return ""
    who = ", ".join(sparse[:_NAMES_IN_A_NOTE]) + " and others" * (len(sparse) > _NAMES_IN_A_NOTE)
    return encodable(f"Not every step of {who} has a value of {x}. Between two values, it is interpolated.")


def _kind_notes(other_kinds: set[str]) -> Iterable[str]:
    if other_kinds:
        more = len(other_kinds) - _NAMES_IN_A_NOTE
        names = ", ".join(sorted(other_kinds)[:_NAMES_IN_A_NOTE]) + (f" and {more:,} more" if more > 0 else "")
        yield f"A report holds no sounds, videos, web pages or files. These stay in the runs' folders: {names}."


def _room_notes(report: Report) -> Iterable[str]:
    panels = [panel for section in report.sections for panel in section.panels]
    logged: Counter[Kind] = Counter()
    kept: Counter[Kind] = Counter()
    for panel in panels:
        for item in panel.items:
            logged[panel.kind] += item.logged
            kept[panel.kind] += item.count
    if kept["curve"] < logged["curve"]:
        yield (
            f"Long curves are thinned, to {kept['curve']:,} of {logged['curve']:,} points in all. Each stretch keeps "
            "its lowest and highest value, and its first NaN and infinity, so no spike is lost."
        )
    for kind in _MEDIA:
        if kept[kind] < logged[kind]:
            what = _PLURALS.get(kind, f"{kind}s")
            yield f"The file has {kept[kind]:,} of {logged[kind]:,} {what}, spread over the steps."
    frames = [frame for panel in panels for item in panel.items if isinstance(item, Frames) for frame in item.frames]
    if cut := sum(isinstance(frame, Passage) and frame.is_cut for frame in frames):
        yield f"Long texts are cut short: {cut:,}."
    if cut := sum(isinstance(frame, Sheet) and len(frame.rows) < frame.logged for frame in frames):
        yield f"Long tables have only their first rows: {cut:,}."
    if incomplete := sum(bool(panel.absent) for panel in panels):
        yield (
            f"{incomplete:,} of {len(panels):,} panels lack some or all runs, and say so. "
            "Choose series with --metric, or raise --max-mb."
        )
