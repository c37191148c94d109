"""True per-step values from Keras, whose batch logs are running results since the epoch began."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from unilog.driver import make_readable

_MARK = 2**20  # exact in float32, and no metric's natural result


class Variables:
    """Reads scalar variables. During `fit`, JAX holds them in a private state; a sync each step would cost more."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._places: dict[int, tuple[str, int]] = {}

    def unread(self, variable: Any) -> Any:
        """Its array, which the next batch changes or deletes."""
        state = getattr(self._model, "_jax_state", None)
        if state and not self._model._jax_state_synced:  # noqa: SLF001
            if id(variable) not in self._places:
                self._locate()
            group, index = self._places.setdefault(id(variable), ("", 0))
            if group:
                return state[group][index]
        return variable.value

    def read(self, variable: Any) -> float:
        return read_now(self.unread(variable))

    def _locate(self) -> None:
        groups = {
            "metrics_variables": self._model.metrics_variables,
            "optimizer_variables": self._model.optimizer.variables,
        }
        self._places |= {id(one): (group, index) for group, all_ in groups.items() for index, one in enumerate(all_)}


def read_now(value: Any) -> float:
    """This waits for the device."""
    if keras.backend.backend() == "jax":
        return float(np.asarray(value))
    if hasattr(value, "item"):
        return float(value.item())
    return float(value.numpy() if hasattr(value, "numpy") else value)


def _leaves(metric: Any) -> Iterator[Any]:
    inner = getattr(metric, "metrics", None)  # compiled metrics sit in containers
    if inner is None:
        yield metric
    else:
        for one in inner:
            yield from () if one is None else _leaves(one)


def _is_additive(metric: Any) -> bool:
    """Not by isinstance: RMSE subclasses Mean, and is no mean."""
    return type(metric).result in (keras.metrics.Mean.result, keras.metrics.Sum.result)


@dataclass(frozen=True)
class Reading:
    total: float = 0.0
    count: float | None = None
    """A sum has none."""


@dataclass(frozen=True)
class BatchValues:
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
    """Sorts the keys of the batch logs into means and sums, which it differences, other metrics, and raw values."""

    def __init__(self, model: Any, variables: Variables) -> None:
        self.running: list[str] = []
        self.raw: list[str] = []
        self._model = model
        self._variables = variables
        self._trackers: dict[str, Any] = {}
        self._known: set[str] = set()
        self._before: dict[str, Reading] | None = {}  # None if batches have passed unread

    def reset(self) -> None:
        self._before = {}

    def check_baseline(self) -> None:
        """A callback may have reset the metrics, or used them for an evaluation, since the last batch."""
        before = self._before
        key, tracker = next(iter(self._trackers.items()), (None, None))
        if before is None or (key in before and self._count(tracker) != before[key].count):
            self._before = self._readings()

    def step(self, logs: Mapping[str, Any]) -> BatchValues:
        self.learn(logs)
        before = self._before or {}
        self._before = self._readings()
        return BatchValues.between(before, self._before)

    def knows(self, logs: Mapping[str, Any]) -> bool:
        return self._known.issuperset(logs)

    def learn(self, logs: Mapping[str, Any]) -> None:
        if not self.knows(logs):
            self._sort(logs)

    def unread(self) -> dict[str, dict[str, Any]]:
        """The fields of each key's `Reading`, still on the device. Whoever takes them works out the batch."""
        self._before = None
        return {
            key: {name: self._variables.unread(getattr(one, name)) for name in ("total", "count") if hasattr(one, name)}
            for key, one in self._trackers.items()
        }

    def _readings(self) -> dict[str, Reading]:
        return {key: Reading(self._variables.read(one.total), self._count(one)) for key, one in self._trackers.items()}

    def _count(self, tracker: Any) -> float | None:
        return self._variables.read(tracker.count) if hasattr(tracker, "count") else None

    def _sort(self, logs: Mapping[str, Any]) -> None:
        model = self._model
        make_readable(model)
        leaves = [leaf for metric in model.metrics for leaf in _leaves(metric)]
        used = [leaf for leaf in leaves if _is_additive(leaf) and self._count(leaf) != 0]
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
            if _is_additive(metric) and not any(metric is leaf for leaf in used):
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
