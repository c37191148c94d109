"""`log_steps`: arrays whose first axis is steps are queued as one call, which the collector unrolls."""

from __future__ import annotations

import dataclasses
import math
import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from unilog.journal.calls import WEIGHT, Barrier, Call, Columns, Item, PendingValues
from unilog.loggables import Value, device
from unilog.loggables.device import Array, OnDevice
from unilog.loggables.shares import as_shared
from unilog.recording import snapshot
from unilog.recording.inbox import CALL_COST, MEDIA_DISCOUNT
from unilog.util import limits
from unilog.util.notices import Notices

_STEPS_AT_ONCE = 2_000
_VALUES_AT_ONCE = 100_000


class _Column(NamedTuple):
    array: OnDevice | Array
    length: int


def take(values: object, weight: Any, notices: Notices) -> PendingValues | None:
    """A snapshot, taken where the arrays lie. A bad one is skipped with a warning."""
    tree = _as_dicts(values, depth=0)
    if not isinstance(tree, Mapping):
        raise TypeError(f"log_steps takes a dict such as {{'loss': losses}}, not a bare {type(tree).__name__}")
    found = {}
    shares = {}
    for key, value in snapshot.flattened(tree, notices).items():
        try:
            if (shared := as_shared(value)) is not None:
                shares[key] = shared.share
                value = shared.local
            found[key] = _column(value)
        except Exception as error:
            notices.skipped(key, error)
    lengths = Counter(column.length for column in found.values())
    length = max(lengths, key=lambda one: (lengths[one], one), default=0)
    arrays = {}
    for key, column in found.items():
        if column.length == length:
            arrays[key] = column.array
        else:
            notices.skipped(key, f"it has {column.length:,} steps, and others have {length:,}; log it in its own call")
    if not length:
        return None
    arrays[WEIGHT] = _weights(weight, length, notices)
    nbytes = len(arrays) * (8 * length + CALL_COST) * MEDIA_DISCOUNT  # numbers get no discount
    return PendingValues(nbytes=nbytes, shares=shares, columns=Columns(arrays, length))


def _as_dicts(node: Any, depth: int) -> object:
    """A pytree as nested dicts. Fields give their names, and the items of a list their numbers."""
    if depth > limits.NESTING:
        raise ValueError(f"the values hold themselves, or are nested deeper than the limit of {limits.NESTING} levels")
    children = _children(node)
    return node if children is None else {key: _as_dicts(child, depth + 1) for key, child in children.items()}


def _children(node: Any) -> Mapping[Any, object] | None:
    """None for a leaf."""
    if isinstance(node, Mapping):
        return node
    if hasattr(node, "_asdict"):
        return dict(node._asdict())
    if isinstance(node, list | tuple):
        return None if node and _is_number(node[0]) else dict(enumerate(node))
    if node is None or hasattr(node, "shape"):
        return None
    if (jax := sys.modules.get("jax")) is not None:
        paths, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
        if paths and paths[0][0]:
            return {jax.tree_util.keystr(path, simple=True): child for path, child in paths}
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _column(value: Any) -> _Column:
    if isinstance(value, str | Value):
        raise ValueError("log_steps takes only numbers; give text and media to log")
    if isinstance(value, list | tuple) and device.on_device(value[0]):
        return _Column(device.stack([device.unwrap(item) for item in value]), len(value))
    if isinstance(value, list | tuple):
        value = [float(device.unwrap(item)) for item in value]
    shape = tuple(np.shape(value))
    if not shape:
        raise ValueError("it has no axis of steps; give it to log")
    if math.prod(shape[1:]) != 1:
        raise ValueError(f"its shape {shape} holds several numbers for each step; reduce it, as with .mean(axis=1)")
    return _Column(device.copy(value), shape[0])


def _weights(weight: Any, length: int, notices: Notices) -> OnDevice | Array:
    """One for each step, or one for all."""
    try:
        if _is_number(weight):
            return device.copy(weight)
        column = _column(weight)
        if column.length in (1, length):
            return column.array
        reason = f"it has {column.length:,} numbers for {length:,} steps"
    except Exception as error:
        reason = str(error)
    notices.problem("weights", f"A weight of 1 was used, since weight= does not fit: {reason}.")
    return np.ones(1)


class Unroller:
    """Makes a call of each step, a bounded number at a time.

    The steps were taken since whatever was logged before them, so their times are spread evenly over that span.
    Otherwise a backend whose windows go by time would see a whole scan as one moment.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._last_time = time.time()

    def is_ready(self, values: PendingValues) -> bool:
        """Whether the device has computed them."""
        ready = snapshot.is_ready(values)
        if not ready:
            values.busy_until = time.time()
        return ready

    def unroll(self, items: list[Item]) -> tuple[list[Item], list[Item]]:
        """The items for this round, and those that must wait for the next."""
        ready: list[Item] = []
        for index, item in enumerate(items):
            if type(item) is Call and item.pending is not None and (columns := item.pending.columns) is not None:
                ready += self._next_calls(item, columns, item.pending.busy_until)
                rest = items[index + (columns.done == columns.length) :]
                if columns.done < columns.length or len(ready) >= _STEPS_AT_ONCE:
                    return ready, rest
            else:
                ready.append(item)
                if not isinstance(item, Barrier):
                    self._last_time = max(self._last_time, item.time)
        return ready, []

    def _next_calls(self, call: Call, columns: Columns, busy_until: float) -> list[Call]:
        first = columns.done
        count = min(columns.length - first, _STEPS_AT_ONCE, max(_VALUES_AT_ONCE // len(columns.arrays), 1))
        left = max(call.time, busy_until) - self._last_time
        interval = max(left, 0) / (columns.length - first)
        values = self._slices(columns, first, count)
        weights = values.pop(WEIGHT, [1.0] * count)
        calls = []
        for offset, (weight, *row) in enumerate(zip(weights, *values.values(), strict=True)):
            step = call.step + (first + offset) * columns.stride
            self._last_time += interval
            checked = snapshot.checked_weight(weight, self._notices)
            numbers = dict(zip(values, row, strict=True))
            one = Call(step, call.at, call.epoch, self._last_time, call.scope, checked, numbers)
            one.pass_number = call.pass_number
            if call.pending is not None and call.pending.shares:
                one.pending = PendingValues(shares=call.pending.shares)
            if call.samples is not None:
                one.at = max(call.at, step)
                one.samples = 0 if one.weight == 1 else one.weight
            calls.append(one)
        columns.done += count
        return calls

    def _slices(self, columns: Columns, first: int, count: int) -> dict[str, list[float]]:
        slices = {}
        for key, array in columns.arrays.items():
            try:
                host = (array.get() if isinstance(array, OnDevice) else array).reshape(-1)
                slices[key] = np.broadcast_to(host, columns.length)[first : first + count].astype(float).tolist()
            except Exception as error:
                self._notices.skipped(key or "weight", error)
        return slices
