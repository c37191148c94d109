"""Keeps the details of a process's latest steps in memory. A rank other than 0 sends those that are asked for."""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from unilog.journal.calls import Details, End, Item, LayerNorms, Seek, Testimony
from unilog.journal.incidents import Evidence
from unilog.loggables import device
from unilog.loggables.device import OnDevice
from unilog.recording.spikes.probe import MOST_CALLS
from unilog.util.masking import mask_text
from unilog.util.text import encodable

_UNJUDGED_SECONDS = 30.0  # for which rank 0 may yet ask for a step
_UNJUDGED_SIZE = 4_000_000  # numbers and characters
_LAST_WORDS = 300_000  # numbers and characters, which a rank sends unasked when it closes the run
_LATE_DETAILS = 1.0  # seconds, within which a step's last details follow its values


class Ring:
    """The details of the latest steps, by step."""

    def __init__(self, keep: int) -> None:
        self.steps: OrderedDict[int, Details] = OrderedDict()
        self.size = 0
        self._keep = keep
        self._sizes: dict[int, int] = {}
        self._on_device: list[OnDevice] = []

    def add(self, new: Details) -> None:
        size = sum(map(self._note, _leaves([new.remembered, new.outputs, new.gradients])))
        self.size += size
        self._sizes[new.step] = self._sizes.get(new.step, 0) + size
        if (known := self.steps.setdefault(new.step, new)) is not new:
            known.remembered = (known.remembered + new.remembered)[-MOST_CALLS:]
            known.outputs = (known.outputs + new.outputs)[-MOST_CALLS:]
            if new.gradients is not None:
                known.gradients, known.may_be_skipped, known.is_sharded = (
                    new.gradients,
                    new.may_be_skipped,
                    new.is_sharded,
                )

    def _note(self, leaf: Any) -> int:
        if isinstance(leaf, OnDevice):
            self._on_device.append(leaf)
            leaf = leaf.get() if (array := leaf.array) is None else array
        return len(leaf) if isinstance(leaf, str) else math.prod(getattr(leaf, "shape", ()))

    def fetch(self) -> bool:
        """Bring over what the device has computed. Returns whether that was all."""
        with suppress(RuntimeError):  # the device has failed, which the step's own values report
            device.fetch([array for array in self._on_device if array.ready()])
        self._on_device = [array for array in self._on_device if array.array is not None]
        return not self._on_device

    def size_of(self, step: int) -> int:
        return self._sizes[step]

    def drop_oldest(self) -> None:
        self.size -= self._sizes.pop(self.steps.popitem(last=False)[0])

    def clear(self) -> None:
        while self.steps:
            self.drop_oldest()

    def gradient_norm(self, step: int) -> float | None:
        """Of all layers together."""
        details = self.steps.get(step)
        return (
            None
            if details is None or details.gradients is None
            else math.hypot(*_host(details.gradients.norms).tolist())
        )

    def evidence(self, step: int) -> Evidence:
        details = self.steps.get(step, Details(step, 0, 0.0))
        earlier = [one for number, one in self.steps.items() if number < step][-self._keep :]
        norms = _by_layer(details.gradients)
        before = [found for one in earlier if (found := _by_layer(one.gradients)).keys() == norms.keys()]
        sound = [list(found.values()) for found in before if math.isfinite(sum(found.values()))]
        ordinary = set(_nonfinite(earlier[-1].outputs)) if earlier else set()  # such as logits that a mask has set
        return {
            "step": step,
            "remembered": _joined(details.remembered),
            "norms": norms,
            "usual": dict(zip(norms, np.median(sound, axis=0).tolist(), strict=True)) if sound and norms else {},
            "is_sharded": details.is_sharded,
            "nonfinite_output": next((name for name in _nonfinite(details.outputs) if name not in ordinary), None),
        }


class Witness:
    """A rank other than 0. It also keeps the steps that rank 0 may not have judged yet, however fast they come."""

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._ring = Ring(keep)
        self._asked: dict[int, float] = {}  # when each step was

    def pass_on(self, items: Sequence[Item], summonses: Iterable[int]) -> list[Item]:
        """The items without details, and with what rank 0 has asked for."""
        ring = self._ring
        self._asked.update(dict.fromkeys(summonses, time.monotonic()))
        passed: list[Item] = []
        for item in items:
            if isinstance(item, Details):
                ring.add(item)
                continue
            if isinstance(item, End) and ring.fetch():
                passed.append(self._testimony([*self._asked, *self._latest()]))
            elif isinstance(item, Seek):
                ring.clear()
            passed.append(item)
        if ring.fetch() and (due := [step for step in self._asked if self._is_whole(step)]):
            passed.append(self._testimony(due))
        while len(ring.steps) > self._keep and self._is_outdated(next(iter(ring.steps.values()))):
            ring.drop_oldest()
        return passed

    def _is_whole(self, step: int) -> bool:
        return next(reversed(self._ring.steps), step) > step or time.monotonic() - self._asked[step] > _LATE_DETAILS

    def _is_outdated(self, oldest: Details) -> bool:
        return self._ring.size > _UNJUDGED_SIZE or time.time() - oldest.time > _UNJUDGED_SECONDS

    def _latest(self) -> Iterator[int]:
        """Rank 0 can ask for nothing once this process has gone."""
        size = 0
        for step in reversed(self._ring.steps):
            yield step
            if (size := size + self._ring.size_of(step) + 200) > _LAST_WORDS:
                return

    def _testimony(self, steps: Iterable[int]) -> Testimony:
        evidence = [self._ring.evidence(step) for step in dict.fromkeys(steps)]
        for one in evidence:
            self._asked.pop(one["step"], None)
        return Testimony(0, 0, time.time(), evidence)


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, LayerNorms):
        yield value.norms
    elif isinstance(value, list | dict):
        for one in value.values() if isinstance(value, dict) else value:
            yield from _leaves(one)
    else:
        yield value


def _host(array: OnDevice | device.Array) -> device.Array:
    return array.get() if isinstance(array, OnDevice) else array


def _by_layer(found: LayerNorms | None) -> dict[str, float]:
    norms: dict[str, float] = {}
    for layer, norm in zip(found.layers, _host(found.norms).tolist(), strict=True) if found else ():
        norms[layer] = math.hypot(norms.get(layer, 0.0), norm)
    return norms


def _nonfinite(outputs: Sequence[LayerNorms]) -> list[str]:
    return [one.layers[index] for one in outputs for index in np.flatnonzero(~np.isfinite(_host(one.norms)))]


def _joined(calls: Sequence[Mapping[str, object]]) -> dict[str, Any]:
    """One step's calls as plain data. A key that they gave different values has a list of those."""
    given: dict[str, list[object]] = {}
    for call in calls:
        for key, value in call.items():
            given.setdefault(encodable(key), []).append(_plain(value))
    return {key: values[0] if values.count(values[0]) == len(values) else values for key, values in given.items()}


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {encodable(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, OnDevice | np.ndarray):
        return _host(value).tolist()
    return mask_text(encodable(value)) if isinstance(value, str) else value
