"""Freezes a call's values on the training thread, and finishes them on the collector's."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from unilog.journal.calls import Call, Item
from unilog.loggables import Scalar, Text, Value, device
from unilog.loggables.base import pending, settle
from unilog.loggables.device import OnDevice
from unilog.loggables.simple import single
from unilog.util import limits
from unilog.util.notices import Notices
from unilog.util.text import encodable

_WEIGHT = ""  # no value has this key


@dataclass
class PendingValues:
    """The part of a call that is not host numbers yet."""

    objects: dict[str, Value] = field(default_factory=dict)
    stacks: list[tuple[list[str], OnDevice]] = field(default_factory=list)
    nbytes: int = 0

    def on_device(self) -> Iterator[OnDevice]:
        yield from (stack for _, stack in self.stacks)
        for value in self.objects.values():
            if (later := pending(value)) is not None and later.waits_for is not None:
                yield later.waits_for

    def number_keys(self) -> list[str]:
        return [key for keys, _ in self.stacks for key in keys if key != _WEIGHT]


def quick_numbers(values: dict[str, Any]) -> dict[str, float] | None:
    """The values as floats, if they are all Python numbers or one-element tensors on the host."""
    tensor, numbers = getattr(sys.modules.get("torch"), "Tensor", None), {}
    eager = "cpu" in device.HOST_DEVICES
    try:
        for key, value in values.items():
            kind = type(value)
            if kind is tensor and eager and value.is_cpu:
                numbers[key] = float(value.item())
            elif kind is float or kind is int:
                numbers[key] = float(value)
            else:
                return None
    except (RuntimeError, TypeError, OverflowError):
        return None
    return numbers


def take(
    values: Mapping[Any, Any], weight: Any, notices: Notices
) -> tuple[dict[str, float], PendingValues | None, float]:
    """A call's host numbers, its other values, and its weight. A bad value is skipped with a warning."""
    if not isinstance(values, Mapping):
        raise TypeError(f"log takes a dict such as {{'loss': loss}}, not a {type(values).__name__}")
    numbers: dict[str, float] = {}
    groups: dict[object, dict[str, Any]] = defaultdict(dict)
    held = PendingValues()
    for key, value in _flatten(values, notices).items():
        try:
            if isinstance(value, Scalar):
                value = value.value
            if isinstance(value, str | Value):
                _hold(held, key, Text(value) if isinstance(value, str) else value)
            elif type(number := single(value)) is float:
                numbers[key] = number
            else:
                groups[_kind_of(number)][key] = number
        except Exception as error:
            notices.skipped(key, error)
    try:
        weight = single(weight)
    except (ValueError, TypeError, OverflowError):
        weight = math.nan
    if type(weight) is not float:
        groups[_kind_of(weight)][_WEIGHT], weight = weight, 1.0
    held.stacks = [(list(group), device.stack(list(group.values()))) for group in groups.values()]
    return numbers, held if held.objects or held.stacks else None, _checked(weight, notices)


def _kind_of(array: Any) -> object:
    return (array.dtype, array.device)


def _hold(held: PendingValues, key: str, value: Value) -> None:
    if isinstance(value, Text):
        limits.check(len(value.text), limits.TEXT_LENGTH, "characters")
        held.nbytes += len(value.text)
    later = pending(value)
    held.nbytes += later.nbytes if later else len(getattr(value, "data", b""))
    held.objects[key] = value


def _checked(weight: float, notices: Notices) -> float:
    if not 0 <= weight < math.inf:
        notices.problem("weight", "weight= takes a finite number of at least 0. A weight of 1 was used instead.")
        return 1.0
    return weight


def _flatten(values: Mapping[Any, Any], notices: Notices) -> dict[str, Any]:
    flat: dict[str, Any] = {}

    def walk(prefix: str, inner: Mapping[Any, Any], parents: tuple[int, ...]) -> None:
        for key, value in inner.items():
            name = prefix + encodable(key if isinstance(key, str) else str(key))
            if len(flat) >= limits.SERIES:
                notices.problem("series", f"Skipped {name[:120]!r}: a run has at most {limits.SERIES:,} series.")
                return
            if value is None:
                continue
            if not 0 < len(name) <= limits.NAME_LENGTH:
                notices.skipped(name, f"a name has 1 to {limits.NAME_LENGTH:,} characters, and this has {len(name):,}")
            elif not isinstance(value, Mapping):
                while name in flat:  # "a/b" beside {"a": {"b": ...}}
                    notices.warn(("twice", name), f"{name!r} occurs twice in one call. The second is {name + '_'!r}.")
                    name += "_"
                flat[name] = value
            elif id(value) in parents or len(parents) >= limits.NESTING:
                notices.skipped(name, f"it holds itself, or is nested deeper than the limit of {limits.NESTING} levels")
            else:
                walk(name + "/", value, (*parents, id(value)))

    walk("", values, (id(values),))
    return flat


def finish(items: list[Item], notices: Notices) -> list[Item]:
    """The same items with host numbers and finished media. All that lies on a device comes over together."""
    held = {index: item for index, item in enumerate(items) if type(item) is tuple and type(item[7]) is PendingValues}
    with suppress(RuntimeError):  # each call tries again below, and names what it loses
        device.fetch(array for item in held.values() for array in item[7].on_device())
    for index, call in held.items():
        items[index] = _finish(call, notices)
    return items


def _finish(call: Call, notices: Notices) -> Call:
    step, at, epoch, time, scope, weight, numbers, held, samples = call
    for keys, stack in held.stacks:
        try:
            numbers.update(zip(keys, map(float, stack.get().tolist()), strict=True))
        except Exception as error:
            notices.skipped(keys[0], error)
    if _WEIGHT in numbers:
        weight = _checked(numbers.pop(_WEIGHT), notices)
        samples = None if samples is None else weight
    objects = {}
    for key, value in held.objects.items():
        try:
            settle(value)
            objects[key] = value
        except Exception as error:
            notices.skipped(key, " ".join(str(error).split())[:300])
    return (step, at, epoch, time, scope, weight, numbers, objects or None, samples)
