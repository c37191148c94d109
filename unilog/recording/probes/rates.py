"""The learning rate that each update used, and momentum and weight decay once they move."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from unilog.journal.calls import Scope
from unilog.loggables import device
from unilog.recording.recorder import Recorder

RATES = Scope("train", "step", "last", shared=True, unasked=True)

Group = dict[str, Any]


class Optimizer(Protocol):
    """A torch optimizer."""

    param_groups: list[Group]
    state: dict[object, dict[str, Any]]


def group_labels(groups: Sequence[Group]) -> list[str]:
    if len(groups) == 1:
        return [""]
    return _distinct(str(group.get("name", f"group{number}")) for number, group in enumerate(groups))


def optimizer_labels(optimizers: Sequence[Optimizer]) -> list[str]:
    return [""] if len(optimizers) == 1 else _distinct(type(optimizer).__name__ for optimizer in optimizers)


def _distinct(labels: Iterable[str]) -> list[str]:
    found: list[str] = []
    for label in labels:
        found.append(f"{label}_{len(found)}" if label in found else label)
    return found


def parameters_of(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _rate_before_update(group: Group) -> object:
    """Prodigy and D-Adaptation multiply the given rate by their estimate `d`, and then estimate anew."""
    return group["d"] * group["lr"] if "d" in group and "k" in group else None


def _rate_after_update(optimizer: Optimizer, group: Group) -> object:
    """Schedule-free optimizers warm up by themselves. Adafactor's rate, relative to each weight, falls with time."""
    if "scheduled_lr" in group:
        return group["scheduled_lr"]
    if type(optimizer).__name__ != "Adafactor" or not group.get("relative_step", True):
        return None
    states = (optimizer.state.get(parameter) for parameter in group["params"])
    step = next((float(state["step"]) for state in states if state), None)
    if step is None:
        return None
    if "relative_step" not in group:  # torch's own
        return min(float(group["lr"]), 1 / math.sqrt(step))
    return min(1e-6 * step if group.get("warmup_init") else 1e-2, 1 / math.sqrt(step))


class Rates:
    def __init__(self) -> None:
        self.held: dict[str, object] = {}  # of the step in progress
        self._before_moving: dict[str, float] = {}  # the value that a setting had until the latest update
        self.joins_equal_groups = False  # for a trainer that splits its one rate into groups for weight decay
        self._labels: weakref.WeakKeyDictionary[Optimizer, str | None] = weakref.WeakKeyDictionary()
        self._suffixes: dict[tuple[str, int], list[str]] = {}
        self._updating: list[tuple[str, Group]] = []  # the groups of the update in progress, with their suffixes
        self._owned: dict[str, set[int]] = {}  # the parameters under each label
        self._first: dict[str, float | None] = {}  # None once it has moved

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        self._labels = weakref.WeakKeyDictionary(zip(optimizers, optimizer_labels(optimizers), strict=True))
        self._owned = {
            label: parameters_of(optimizer) for optimizer, label in self._labels.items() if label is not None
        }
        self._suffixes.clear()

    @property
    def has_optimizers(self) -> bool:
        return bool(self._owned)

    def reconsider(self) -> None:
        """There is a new model, which an optimizer that was passed over may be training."""
        for optimizer in [optimizer for optimizer, label in self._labels.items() if label is None]:
            del self._labels[optimizer]

    def knows(self, optimizer: Optimizer) -> bool:
        return self._labels.get(optimizer) is not None

    def meet(self, optimizer: Optimizer, models: Callable[[], list[Any]]) -> bool:
        """Whether `optimizer` is ours. A new one is if it trains one of `models`, perhaps in another's place."""
        if optimizer not in self._labels:
            owned = parameters_of(optimizer)
            label = next((label for label, earlier in self._owned.items() if owned & earlier), None)
            if label is None and any(id(parameter) in owned for model in models() for parameter in model.parameters()):
                label = _distinct([*self._owned, type(optimizer).__name__])[-1] if self._owned else ""
                self._owned[label] = owned
            self._labels[optimizer] = label
        return self._labels[optimizer] is not None

    def read(self, optimizer: Optimizer) -> None:
        """Hold what the update that is about to happen will use."""
        label = self._labels[optimizer] or ""
        groups = optimizer.param_groups
        if self.joins_equal_groups:
            self.joins_equal_groups = len({group.get("lr") for group in groups}) == 1
            groups = groups[:1] if self.joins_equal_groups else groups
        suffixes = self._suffixes.get((label, len(groups)))
        if suffixes is None:
            suffixes = ["".join(f"/{part}" for part in (label, group) if part) for group in group_labels(groups)]
            self._suffixes[label, len(groups)] = suffixes
        self._updating = list(zip(suffixes, groups, strict=True))
        for suffix, group in self._updating:
            if (found := _rate_before_update(group)) is not None:
                self.held["effective_lr" + suffix] = found
            if (rate := group.get("lr")) is not None:
                self.held["lr" + suffix] = rate.clone() if type(rate) is not float and device.is_torch(rate) else rate
            momentum = group["betas"][0] if "betas" in group else group.get("momentum")
            self.note("momentum" + suffix, momentum)
            self.note("weight_decay" + suffix, group.get("weight_decay"))

    def read_after(self, optimizer: Optimizer) -> None:
        """Hold the rate that the optimizer has found for itself in this update, if it does that."""
        for suffix, group in self._updating:
            if (found := _rate_after_update(optimizer, group)) is not None:
                self.held["effective_lr" + suffix] = found
        self._updating = []

    def note(self, name: str, value: object) -> None:
        """Hold a setting if it has ever changed."""
        if isinstance(value, float | int) and (first := self._first.setdefault(name, value)) != value:
            if first is not None:
                self._first[name] = None
                self._before_moving[name] = first
            self.held[name] = value

    def record(self, recorder: Recorder) -> None:
        values = self.held
        self.held = {}
        if recorder.keys.has_own_rate:
            values.pop("lr", None)
        if self._before_moving:
            recorder.record(self._before_moving, RATES, step=recorder.clock.current - 1)
            self._before_moving = {}
        recorder.record(values, RATES)
