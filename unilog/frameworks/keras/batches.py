"""What a Keras batch logs, and how that is had without waiting for the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from unilog.driver import RATES, TRAIN, Derived, Driver, Group, Scope
from unilog.frameworks.keras.dispatch import Logs
from unilog.frameworks.keras.rates import Optimizer
from unilog.frameworks.keras.state import BatchValues, Meter, Reading

_SUM = Scope("train", "train", "sum")
_RAW = Scope("train", "train", shared=True)
_RUNNING = Scope("train", "step", "last", shared=True)


def groups_of(values: BatchValues, raw: dict[str, Any], running: Mapping[str, Any]) -> list[Group]:
    groups = [
        *(Group(means, TRAIN, weight) for weight, means in values.means.items()),
        Group(values.sums, _SUM),
        Group(raw, _RAW),
        Group({f"{key}_running": value for key, value in running.items()}, _RUNNING),
    ]
    return [group for group in groups if group.numbers]


class Copies:
    """The metrics' and optimizers' variables before a batch and after it. The collector takes their difference.

    Each number is copied under the key ``<part>:<name>``.
    """

    def __init__(self, driver: Driver, meter: Meter, optimizers: Sequence[Optimizer]) -> None:
        self._driver = driver
        self._meter = meter
        self._optimizers = optimizers
        rates = {f"rate:lr{optimizer.suffix}": optimizer.unread_rate() for optimizer in optimizers}
        self._before = driver.snapshot(self._variables("before") | rates)

    def _variables(self, when: str) -> dict[str, object]:
        found = {f"{when} batches:lr{optimizer.suffix}": optimizer.unread_count() for optimizer in self._optimizers}
        for key, fields in self._meter.unread().items():
            found |= {f"{when} {field}:{key}": value for field, value in fields.items()}
        return found

    def record(self, logs: Logs, has_updated: bool) -> None:
        driver = self._driver
        meter = self._meter
        meter.learn(logs)
        after = self._variables("after")
        after |= {f"raw:{key}": logs.get(key) for key in meter.raw}
        after |= {f"running:{key}": logs.get(key) for key in meter.running}
        names = {f"lr{optimizer.suffix}" for optimizer in self._optimizers if has_updated}
        if driver.has_own_rate:
            names.discard("lr")
        driver.record_derived([self._before, driver.snapshot(after)], lambda numbers: _derive(numbers, names))


def _derive(numbers: Mapping[str, float], rate_names: set[str]) -> Derived:
    parts: dict[str, dict[str, float]] = defaultdict(dict)
    for key, number in numbers.items():
        part, _, name = key.partition(":")
        parts[part][name] = number

    def readings(when: str) -> dict[str, Reading]:
        return {key: Reading(total, parts[f"{when} count"].get(key)) for key, total in parts[f"{when} total"].items()}

    values = BatchValues.between(readings("before"), readings("after"))
    rates = {
        name: rate
        for name, rate in parts["rate"].items()
        if name in rate_names and parts["after batches"][name] > parts["before batches"][name]
    }
    return Derived([*groups_of(values, parts["raw"], parts["running"]), Group(rates, RATES)], values.size)
