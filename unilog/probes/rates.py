"""The learning rate that each update used, and momentum and weight decay once they move."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from unilog.loggables import device


def group_labels(groups: Sequence[dict[str, Any]]) -> list[str]:
    if len(groups) == 1:
        return [""]
    return _distinct(str(group.get("name", f"group{number}")) for number, group in enumerate(groups))


def optimizer_labels(optimizers: Sequence[Any]) -> list[str]:
    return [""] if len(optimizers) == 1 else _distinct(type(optimizer).__name__ for optimizer in optimizers)


def _distinct(labels: Iterable[str]) -> list[str]:
    found: list[str] = []
    for label in labels:
        found.append(f"{label}_{len(found)}" if label in found else label)
    return found


def parameters_of(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


class Rates:
    def __init__(self) -> None:
        self.before_moving: dict[str, float] = {}  # the value that a setting had until the latest update
        self.joins_equal_groups = False  # for a trainer that splits its one rate into groups for weight decay
        self._labels: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._suffixes: dict[tuple[str, int], list[str]] = {}
        self._owned: dict[str, set[int]] = {}  # the parameters under each label
        self._first: dict[str, float | None] = {}  # None once it has moved

    def follow(self, optimizers: Sequence[Any]) -> None:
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

    def knows(self, optimizer: Any) -> bool:
        return self._labels.get(optimizer) is not None

    def meet(self, optimizer: Any, models: Callable[[], list[Any]]) -> bool:
        """Whether `optimizer` is ours. A new one is if it trains one of `models`, perhaps in another's place."""
        if optimizer not in self._labels:
            owned = parameters_of(optimizer)
            label = next((label for label, earlier in self._owned.items() if owned & earlier), None)
            if label is None and any(id(parameter) in owned for model in models() for parameter in model.parameters()):
                label = _distinct([*self._owned, type(optimizer).__name__])[-1] if self._owned else ""
                self._owned[label] = owned
            self._labels[optimizer] = label
        return self._labels[optimizer] is not None

    def read(self, optimizer: Any) -> dict[str, Any]:
        label, groups, values = self._labels[optimizer] or "", optimizer.param_groups, {}
        if self.joins_equal_groups:
            self.joins_equal_groups = len({group.get("lr") for group in groups}) == 1
            groups = groups[:1] if self.joins_equal_groups else groups
        suffixes = self._suffixes.get((label, len(groups)))
        if suffixes is None:
            suffixes = ["".join(f"/{part}" for part in (label, group) if part) for group in group_labels(groups)]
            self._suffixes[label, len(groups)] = suffixes
        for suffix, group in zip(suffixes, groups, strict=True):
            if (rate := group.get("lr")) is not None:
                values["lr" + suffix] = rate.clone() if type(rate) is not float and device.is_torch(rate) else rate
            momentum = group["betas"][0] if "betas" in group else group.get("momentum")
            self.note(values, "momentum" + suffix, momentum)
            self.note(values, "weight_decay" + suffix, group.get("weight_decay"))
        return values

    def note(self, values: dict[str, Any], name: str, value: Any) -> None:
        """Add a setting to `values` if it has ever changed."""
        if isinstance(value, float | int) and (first := self._first.setdefault(name, value)) != value:
            if first is not None:
                self._first[name], self.before_moving[name] = None, first
            values[name] = value
