"""Freezes a call's values on the thread that logs, and brings them to the host on the collector's."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from unilog.journal.calls import WEIGHT, Call, Item, PendingValues, Stack
from unilog.loggables import Scalar, Text, Value, device
from unilog.loggables.kinds import size_of
from unilog.loggables.lists import spread, wrapped
from unilog.loggables.shares import as_shared
from unilog.loggables.simple import single
from unilog.util import limits
from unilog.util.notices import Notices
from unilog.util.text import encodable


class Snapshot(NamedTuple):
    numbers: dict[str, float]
    pending: PendingValues | None
    weight: float


def host_tensor() -> type | None:
    """torch's tensor class, for `quick_numbers`. Looking it up for each call would cost as much as reading a tensor."""
    return getattr(sys.modules.get("torch"), "Tensor", None) if "cpu" in device.HOST_DEVICES else None


def quick_numbers(values: Any, tensor: type | None) -> dict[str, float] | None:
    """A dict's values as floats, if they are all Python numbers or one-element tensors on the host."""
    numbers: dict[str, Any] = values.copy()
    for value in numbers.values():
        if type(value) is not float:
            break
    else:
        return numbers
    try:
        for key, value in values.items():
            kind = type(value)
            if kind is tensor and value.is_cpu:
                numbers[key] = float(value.item())
            elif kind is float or kind is int:
                numbers[key] = float(value)
            else:
                return None
    except (RuntimeError, TypeError, OverflowError):
        return None
    return numbers


def take(values: object, weight: object, notices: Notices) -> Snapshot:
    """A bad value is skipped with a warning."""
    if isinstance(values, PendingValues):  # taken already
        return Snapshot({}, values, 1.0)
    if not isinstance(values, Mapping):
        raise TypeError(f"log takes a dict such as {{'loss': loss}}, not a {type(values).__name__}")
    numbers: dict[str, float] = {}
    on_device: dict[object, dict[str, object]] = defaultdict(dict)  # by type and device
    others = PendingValues()
    for key, value in flattened(values, notices).items():
        try:
            if isinstance(value, Scalar):
                value = value.value
            if type(value) is not float and (shared := as_shared(value)) is not None:
                others.shares[key] = shared.share
                value = shared.local
            value = wrapped(value)
            if isinstance(value, str | Value):
                _hold(others, key, Text(value) if isinstance(value, str) else value)
            elif isinstance(number := single(value), float):
                numbers[key] = number
            else:
                on_device[number.dtype, number.device][key] = number
        except Exception as error:
            notices.skipped(key, error)
    try:
        number = single(weight)
    except (ValueError, TypeError, OverflowError):
        number = math.nan
    if not isinstance(number, float):
        on_device[number.dtype, number.device][WEIGHT] = number
        number = 1.0
    others.stacks = [Stack(list(group), device.stack(list(group.values()))) for group in on_device.values()]
    has_others = others.objects or others.stacks or others.shares
    return Snapshot(numbers, others if has_others else None, checked_weight(number, notices))


def _hold(others: PendingValues, key: str, value: Value) -> None:
    if isinstance(value, Text):
        limits.check(len(value.text), limits.TEXT_LENGTH, "characters")
    others.nbytes += size_of(value)
    others.objects[key] = value


def checked_weight(weight: float, notices: Notices) -> float:
    if not 0 <= weight < math.inf:
        notices.problem("weight", "weight= takes a finite number of at least 0. A weight of 1 was used instead.")
        return 1.0
    return weight


def flattened(values: Mapping[object, object], notices: Notices) -> dict[str, object]:
    flat: dict[str, object] = {}

    def walk(prefix: str, inner: Mapping[Any, object], parents: tuple[int, ...]) -> None:
        for key, value in inner.items():
            name = prefix + encodable(key if isinstance(key, str) else str(key))
            if len(flat) >= limits.SERIES:
                notices.problem("series", f"Skipped {name[:120]!r}: a run has at most {limits.SERIES:,} series.")
                return
            try:
                value = (spread(value) or value) if isinstance(value, list | tuple) else value
            except ValueError as error:
                notices.skipped(name, error)
                continue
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


def is_ready(values: PendingValues) -> bool:
    """Whether the device has computed them."""
    try:
        return all(array.ready() for array in values.on_device())
    except RuntimeError:  # the device has failed, which `fetch` will report
        return True


def fetch(items: Iterable[Item], notices: Notices) -> None:
    """Bring all that lies on a device to the host, together, and add its numbers to their calls."""
    waiting = [(item, item.pending) for item in items if type(item) is Call and item.pending is not None]
    with suppress(RuntimeError):  # each call tries again below, and names what it loses
        device.fetch(array for _, values in waiting for array in values.on_device())
    for call, values in waiting:
        for keys, array in values.stacks:
            try:
                call.numbers.update(zip(keys, map(float, array.get().tolist()), strict=True))
            except Exception as error:
                notices.skipped(keys[0], error)
        values.stacks = []
        if WEIGHT in call.numbers:
            call.weight = checked_weight(call.numbers.pop(WEIGHT), notices)
            call.samples = None if call.samples is None else call.weight
