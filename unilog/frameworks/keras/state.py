"""True per-step values from Keras, whose batch logs are running results since the epoch began."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from unilog.driver import callers_in, make_readable

_MARK = 2**20  # exact in float32, and no metric's natural result
_LARGE = 2.0**14  # below it, a float32 total moves in steps of under 0.001
_TINY = 1e-30  # keeps 0 / 0 from being NaN


class Variables:
    """Reads and writes scalars. During `fit`, JAX holds them in a private state; a sync each step would cost more."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._places: dict[int, tuple[str, int]] = {}

    def unread(self, variable: Any) -> Any:
        """Its array, which the next batch changes or deletes."""
        place = self._place_of(variable)
        return variable.value if place is None else place[0][place[1]]

    def write_metrics(self, changes: list[tuple[Any, Any]]) -> None:
        """Give each metric's variable its array, for the next batch to start from."""
        if self._place_of(changes[0][0]) is None or (in_loop := _metrics_in_loop()) is None:
            make_readable(self._model)  # JAX's loop then takes its state from the variables again
            for variable, array in changes:
                variable.assign(array)
            return
        for variable, array in changes:
            if (place := self._place_of(variable)) is not None:
                in_model, index = place
                in_loop[index] = in_model[index] = array

    def read(self, variable: Any) -> float:
        return read_now(self.unread(variable))

    def _place_of(self, variable: Any) -> tuple[list[Any], int] | None:
        """The list in JAX's state that has its array, and where. None if the variable itself has that."""
        state = getattr(self._model, "_jax_state", None)
        if not state or self._model._jax_state_synced:  # noqa: SLF001
            return None
        if id(variable) not in self._places:
            self._locate()
        group, index = self._places.setdefault(id(variable), ("", 0))
        return (state[group], index) if group else None

    def _locate(self) -> None:
        groups = {
            "metrics_variables": self._model.metrics_variables,
            "optimizer_variables": self._model.optimizer.variables,
        }
        self._places |= {id(one): (group, index) for group, all_ in groups.items() for index, one in enumerate(all_)}


def keras_loop() -> Mapping[str, Any]:
    """The variables of the `fit` or `evaluate` in progress. Empty if the user's own loop calls the callbacks."""
    return next((variables for variables in callers_in("keras") if "epoch_iterator" in variables), {})


def _metrics_in_loop() -> list[Any] | None:
    """The metrics' arrays that JAX's loop passes from batch to batch. The model's private state is only a copy."""
    arrays = keras_loop().get("state", [None])[-1]
    return arrays if isinstance(arrays, list) else None


def read_now(value: Any) -> float:
    """A scalar as a float. This waits for the device."""
    if keras.backend.backend() == "jax":
        return float(np.asarray(value))
    if hasattr(value, "item"):
        return float(value.item())
    return float(value.numpy() if hasattr(value, "numpy") else value)


def _if_computed(array: Any) -> float:
    """Its value if JAX has that ready, and else NaN. Then the device is behind, and the host has time to spare."""
    return float(np.asarray(array)) if hasattr(array, "is_ready") and array.is_ready() else math.nan


def _leaves(metric: Any) -> Iterator[Any]:
    inner = getattr(metric, "metrics", None)  # compiled metrics sit in containers
    if inner is None:
        yield metric
    else:
        for one in inner:
            yield from () if one is None else _leaves(one)


def _is_additive(metric: Any) -> bool:
    """Whether it is a mean or a sum. Not by isinstance: RMSE subclasses Mean, and is no mean."""
    return type(metric).result in (keras.metrics.Mean.result, keras.metrics.Sum.result)


def _additive_in(model: Any) -> list[Any]:
    return [leaf for metric in model.metrics for leaf in _leaves(metric) if _is_additive(leaf)]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one call on JAX, where each operation of its own is slow."""
    return sys.modules["jax"].jit(function) if keras.backend.backend() == "jax" else function


@compiled
def _split(totals: Mapping[str, Any], limit: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """The totals that stay, and those that are set aside. Each has a 0 in the other's place."""
    kept = {key: keras.ops.where(abs(total) < limit, total, 0.0) for key, total in totals.items()}
    return kept, {key: total - kept[key] for key, total in totals.items()}


@compiled
def _rejoin(
    aside: Mapping[str, Any], fields: Mapping[str, Mapping[str, Any]], results: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The totals and the results, with what was set aside."""
    shares = {key: aside[key] / (fields[key].get("count", 1.0) + _TINY) for key in results}
    totals = {key: fields[key]["total"] + part for key, part in aside.items()}
    return totals, {key: result + shares[key] for key, result in results.items()}


@dataclass(frozen=True)
class Reading:
    """A tracker's variables at one moment."""

    total: float = 0.0
    count: float | None = None
    """A sum has none."""


@dataclass(frozen=True)
class BatchValues:
    """One batch's own values."""

    means: dict[float, dict[str, float]]
    """By their weight."""
    sums: dict[str, float]
    size: float

    @classmethod
    def between(cls, before: Mapping[str, Reading], after: Mapping[str, Reading]) -> BatchValues:
        means: dict[float, dict[str, float]] = defaultdict(dict)
        sums = {}
        size = 0.0
        for key, now in after.items():
            earlier = before.get(key) or Reading()
            if now.count is None:
                sums[key] = now.total - earlier.total
            elif (weight := now.count - (earlier.count or 0.0)) > 0:
                means[weight][key] = (now.total - earlier.total) / weight
                size = weight if key == "loss" else size
        return cls(means, sums, size)


class Meter:
    """Sorts the keys of the batch logs into means and sums, which it differences, other metrics, and raw values.

    A batch's share is lost in a float32 total that is NaN, infinite or large. So such a total is set aside while the
    batch runs, and added again afterwards. Keras's own results stay as they would be.
    """

    def __init__(self, model: Any, variables: Variables) -> None:
        self.running: list[str] = []
        self.raw: list[str] = []
        self._model = model
        self._variables = variables
        self._trackers: dict[str, Any] = {}
        self._known: set[str] = set()
        self._before: dict[int, Reading] | None = None  # by each metric's id. None if batches have passed unread
        self._additive = _additive_in(model)
        self._aside: dict[str, Any] = {}
        is_stock = type(model).train_step is keras.Model.train_step and keras_loop()  # else code may read a result
        self._limit = _LARGE if is_stock else math.inf

    def forget(self) -> None:
        """The metrics may have been reset or used since the last batch."""
        self._before = None

    def note_reset(self) -> None:
        """The metrics have been reset within the batch, so they will hold nothing else."""
        self._before = {}
        self._aside = {}

    def check_baseline(self) -> None:
        """Read the trackers anew if a callback has reset them, or used them for an evaluation, since the last batch."""
        before = self._before
        first = next(iter(self._trackers.values()), None)
        if before is None or (first is not None and self._count(first) != before.get(id(first), Reading()).count):
            self._before = self._readings()

    def set_aside(self, waits: bool) -> None:
        """Before a batch, take out the totals that would swallow it. The device decides on those not known yet."""
        arrays = {}
        for key, tracker in self._trackers.items():
            array = self._variables.unread(tracker.total)
            total = (self._before or {}).get(id(tracker), Reading()).total if waits else _if_computed(array)
            if not abs(total) < self._limit:
                arrays[key] = array
        if arrays:
            kept, self._aside = _split(arrays, self._limit)
            self._write_totals(kept)
            self._before = self._readings() if waits else None

    def put_back(self, logs: dict[str, Any]) -> None:
        """After the batch, add what was set aside to the totals, and to the running results in `logs`."""
        if aside := self._aside:
            self._aside = {}
            fields = {key: self._fields(self._trackers[key]) for key in aside}
            totals, results = _rejoin(aside, fields, {key: logs[key] for key in aside if key in logs})
            self._write_totals(totals)
            logs.update(results)
            self.forget()

    def _write_totals(self, totals: Mapping[str, Any]) -> None:
        self._variables.write_metrics([(self._trackers[key].total, total) for key, total in totals.items()])

    def step(self, logs: Mapping[str, Any]) -> BatchValues:
        self.learn(logs)
        before = self._before or {}
        after = self._before = self._readings()
        ids = {key: id(one) for key, one in self._trackers.items()}
        return BatchValues.between(
            {key: before[one] for key, one in ids.items() if one in before},
            {key: after[one] for key, one in ids.items()},
        )

    def knows(self, logs: Mapping[str, Any]) -> bool:
        return self._known.issuperset(logs)

    def learn(self, logs: Mapping[str, Any]) -> None:
        if not self.knows(logs):
            self._sort(logs)

    def unread(self) -> dict[str, dict[str, Any]]:
        """The fields of each key's `Reading`, still on the device. Whoever takes them works out the batch."""
        self._before = None
        return {key: self._fields(one) for key, one in self._trackers.items()}

    def _fields(self, tracker: Any) -> dict[str, Any]:
        names = [name for name in ("total", "count") if hasattr(tracker, name)]
        return {name: self._variables.unread(getattr(tracker, name)) for name in names}

    def _readings(self) -> dict[int, Reading]:
        return {id(one): Reading(self._variables.read(one.total), self._count(one)) for one in self._additive}

    def _count(self, tracker: Any) -> float | None:
        return self._variables.read(tracker.count) if hasattr(tracker, "count") else None

    def _sort(self, logs: Mapping[str, Any]) -> None:
        model = self._model
        make_readable(model)
        leaves = [leaf for metric in model.metrics for leaf in _leaves(metric)]
        self._additive = _additive_in(model)
        used = [leaf for leaf in self._additive if self._count(leaf) != 0]
        named = _results_by_name(model, used)
        for key in [key for key in logs if key not in self._known]:
            self._known.add(key)
            # A custom train_step may return a metric's result under any key.
            found = named.get(key) or next((leaf for leaf in leaves if _gives(leaf, logs[key])), None)
            if any(found is leaf for leaf in used):
                self._trackers[key] = found
            elif isinstance(logs[key], float):
                (self.raw if found is None else self.running).append(key)


def _results_by_name(model: Any, used: list[Any]) -> dict[str, Any]:
    """The metric behind each name that Keras reports, found by giving every tracker a value that identifies it."""
    marked = [(leaf.total, float(_MARK + number)) for number, leaf in enumerate(used)]
    marked += [(leaf.count, 1.0) for leaf in used if hasattr(leaf, "count")]
    named = {}
    with keras.StatelessScope(marked, initialize_variables=False):
        for metric in model.metrics:
            is_unused = _is_additive(metric) and not any(metric is leaf for leaf in used)
            if is_unused or not any(True for _ in _leaves(metric)):  # a container has none until it is first used
                continue
            result = metric.result()
            for name, value in (result if isinstance(result, dict) else {metric.name: result}).items():
                number = as_number(value) - _MARK
                named[name] = used[int(number)] if number in range(len(used)) else metric
    return named


def as_number(value: Any) -> float:
    array = keras.ops.convert_to_numpy(value)
    return float(array.item()) if array.size == 1 else math.nan


def _gives(metric: Any, value: Any) -> bool:
    result = metric.result()
    return isinstance(value, float) and value != 0 and not isinstance(result, dict) and as_number(result) == value
