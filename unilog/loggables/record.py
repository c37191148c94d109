"""What a backend receives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from unilog.loggables.kinds import Loggable
from unilog.loggables.simple import Scalar


@dataclass(frozen=True, slots=True)
class OnAxis:
    """Where a record lies on the axis that ``x=`` names."""

    name: str
    value: float
    step: int
    """The training step."""


@dataclass(frozen=True, slots=True)
class Record:
    """The values of one step. `epoch` counts from 0, and `time` is in seconds since 1970.

    For a backend with ``x=``, `step` is the value of that axis, rounded, and `x` has the rest.
    """

    step: int
    epoch: int
    time: float
    values: Mapping[str, Loggable]
    position: int = field(default=0, repr=False, compare=False)
    """Rises from record to record, and is the same when a record is sent again."""
    x: OnAxis | None = field(default=None, repr=False)


class Values(Mapping[str, Loggable]):
    """A record's values. Numbers stay floats until someone asks for a `Scalar`."""

    __slots__ = ("numbers", "objects")

    def __init__(self, numbers: dict[str, float], objects: dict[str, Any]) -> None:
        self.numbers = numbers
        self.objects = objects

    def __getitem__(self, name: str) -> Loggable:
        return Scalar(self.numbers[name]) if name in self.numbers else self.objects[name]

    def __iter__(self) -> Iterator[str]:
        yield from self.numbers
        yield from self.objects

    def __len__(self) -> int:
        return len(self.numbers) + len(self.objects)

    def __repr__(self) -> str:
        return repr(dict(self))


def split(record: Record) -> tuple[dict[str, float], dict[str, Any]]:
    """A record's numbers, and all its other values."""
    values = record.values
    if type(values) is Values:
        return values.numbers, values.objects
    numbers = {name: value.value for name, value in values.items() if isinstance(value, Scalar)}
    return numbers, {name: value for name, value in values.items() if name not in numbers}
