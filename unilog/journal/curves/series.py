"""What the journal has declared of its series, and the epoch values that follow from that. Pure."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from unilog.journal.curves.accumulator import NONFINITE, Accumulator, AccumulatorState
from unilog.journal.curves.running import Running
from unilog.journal.entries import Repeats, Role, Series
from unilog.journal.rewinds import EPOCH


@dataclass
class TableState:
    reducers: dict[str, str]
    roles: dict[str, Role]
    epoch_names: dict[str, str]
    repeats: dict[str, Repeats]
    running: Running
    has_training_bests: bool


@dataclass
class EpochState:
    so_far: AccumulatorState
    given: set[str]


class SeriesTable:
    def __init__(self) -> None:
        self.reducers: dict[str, str] = {}
        self.roles: dict[str, Role] = {}
        self.epoch_names: dict[str, str] = {}
        self.repeats: dict[str, Repeats] = {}
        """Of the series whose steps are taken as given."""
        self.running = Running()
        self.has_training_bests = False
        self._points: dict[tuple[str, ...], frozenset[str]] = {}

    def state(self) -> TableState:
        return TableState(
            self.reducers, self.roles, self.epoch_names, self.repeats, self.running, self.has_training_bests
        )

    def restore(self, state: TableState) -> None:
        self.reducers.update(state.reducers)  # the windows share it
        self.roles = state.roles
        self.epoch_names = state.epoch_names
        self.repeats = state.repeats
        self.running = state.running
        self.has_training_bests = state.has_training_bests

    def declare(self, series: Series) -> None:
        name = series["name"]
        self.running.declare(series)
        if series["role"] == "point":  # its best value may be asked for later
            self.running.watched.add(name)
        self.reducers[name] = "last" if name in self.running.totals else series["reduce"]
        self.roles[name] = series["role"]
        self.has_training_bests |= self.roles.get(series.get("best_of", ""), "point") != "point"
        if series["role"] == "train":
            self.epoch_names[name] = series.get("epoch_name", f"train_epoch/{name.removeprefix('train/')}")
        if "repeats" in series:
            self.repeats[name] = series["repeats"]
        self._points.clear()

    def points_among(self, names: tuple[str, ...]) -> frozenset[str]:
        """Those of `names` that are never throttled."""
        points = self._points.get(names)
        if points is None:
            for name in names:
                if name not in self.roles:  # its declaration was damaged
                    role: Role = "train" if name.startswith("train/") else "point"
                    self.declare({"t": "series", "name": name, "key": "", "role": role, "reduce": "mean"})
            if len(self._points) > 1_000:
                self._points.clear()
            points = frozenset(name for name in names if self.roles[name] == "point")
            self._points[names] = points
        return points


class EpochValues:
    """Merges the training values of the epoch in progress."""

    def __init__(self, table: SeriesTable) -> None:
        self.so_far = Accumulator(table.reducers)
        self.given: set[str] = set()
        """Points of this epoch. Among them are the epoch values that a framework has supplied itself."""
        self._table = table

    def state(self) -> EpochState:
        return EpochState(self.so_far.state(), self.given)

    def restore(self, state: EpochState) -> None:
        self.so_far = Accumulator.restored(self._table.reducers, state.so_far)
        self.given = state.given

    def end(self, epoch: int, skips: Collection[str]) -> dict[str, float]:
        """The values of the epoch that ends. For the series in `skips` it goes on."""
        table = self._table
        ended = self.so_far
        self.so_far = Accumulator(table.reducers)
        if skips:
            for name, values in ended.split().items():
                if name in skips:
                    self.so_far.merge(values)
        results = {}
        for name, value in ended.result().items():
            series = name if name in table.roles else name.removeprefix(NONFINITE)
            epoch_name = table.epoch_names.get(series)
            if epoch_name is not None and epoch_name not in self.given and series not in skips:
                results[name.removesuffix(series) + epoch_name] = value
        if EPOCH not in table.roles and EPOCH not in skips:
            results[EPOCH] = float(epoch + 1)
        self.given = set()
        return results
